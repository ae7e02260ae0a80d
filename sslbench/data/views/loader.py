"""Batches of augmented views, on the device.

Small images of one size stay on the device and are cropped there. Others are decoded, cropped and
resized in uint8, by worker processes. Colour and blur always run on the device.
"""

import math
import signal
import time
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from itertools import tee
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from sslbench.data.dataset import ArrayImages, Images
from sslbench.data.views.crops import CROP_DRAWS, crop_batch, crop_image, draw_boxes
from sslbench.data.views.fixed import normalise
from sslbench.data.views.photometric import PHOTOMETRIC_DRAWS, augment
from sslbench.data.views.settings import ViewGroup, ViewSettings, uniform_draws
from sslbench.runtime.devices import to_device
from sslbench.runtime.distributed import cores_per_process
from sslbench.runtime.errors import UsageError
from sslbench.runtime.log import progress

LARGEST_SMALL_SIDE = 64
"""Images and views up to this side are kept in memory, and need no workers."""
_MEMORY_BYTES = 2**30
MOST_WORKERS = 16


class ViewRequest(NamedTuple):
    """The images of one batch. ``key`` and an image's index decide its views."""

    key: tuple[int, ...]
    indices: NDArray[np.int64]

    def crop_draws(self, group: ViewGroup) -> NDArray[np.float64]:
        return uniform_draws((*self.key, 0), group.numbers, self.indices, CROP_DRAWS)

    def photometric_draws(self, group: ViewGroup) -> NDArray[np.float64]:
        return uniform_draws((*self.key, 1), group.numbers, self.indices, PHOTOMETRIC_DRAWS)


class Cropper(Dataset[list[Tensor] | UsageError]):
    """The workers' share: uint8 crops (V, N, S, S, 3) for each resolution."""

    def __init__(self, images: Images | list[Image.Image], settings: ViewSettings) -> None:
        self._load = images.load if isinstance(images, Images) else images.__getitem__
        self._settings = settings

    def __getitem__(self, request: ViewRequest) -> list[Tensor] | UsageError:
        settings = self._settings
        crops = [
            np.empty((len(group.numbers), len(request.indices), group.size, group.size, 3), "uint8")
            for group in settings.groups
        ]
        draws = [request.crop_draws(group) for group in settings.groups]
        for column, index in enumerate(request.indices):
            try:
                image = self._load(index)
            except UsageError as error:
                return error  # Raised in a worker, it would arrive wrapped in a traceback.
            for group, group_draws, views in zip(settings.groups, draws, crops, strict=True):
                boxes = draw_boxes(group_draws[:, column], image.size, group.area, settings.flip)
                for view, box in zip(views, boxes, strict=True):
                    view[column] = crop_image(image, box, group.size, settings.interpolation)
        return [torch.from_numpy(views) for views in crops]


class ViewLoader:
    """Turns requests into views: one normalised tensor (V, N, 3, S, S) per resolution.

    ``workers`` changes only the speed. None is one per spare core for images that are read from
    files, and none for those in memory. ``waiting_seconds`` adds up the waits for crops.
    """

    def __init__(
        self, images: Images, settings: ViewSettings, device: torch.device, workers: int | None
    ) -> None:
        self._settings = settings
        self._device = device
        self.waiting_seconds = 0.0
        self._resident: Tensor | None = None
        self._source: Images | list[Image.Image] = images
        is_small = max(group.size for group in settings.groups) <= LARGEST_SMALL_SIDE
        if is_small and isinstance(images, ArrayImages) and _fits_device(images.pixels):
            self._resident = torch.tensor(images.pixels).permute(0, 3, 1, 2).contiguous().to(device)
        elif is_small:
            self._source = _shrink_into_memory(images, settings) or images
        in_memory = isinstance(self._source, list)
        self._workers = (0 if in_memory else spare_cores()) if workers is None else workers

    def load(self, requests: Iterable[ViewRequest]) -> Generator[tuple[Tensor, ...], None, None]:
        """The views of each request in turn. Closing the generator stops the workers."""
        settings = self._settings
        requests, ahead = tee(requests)
        with closing(self._crops(ahead)) as cropped:
            for request, crops in zip(requests, cropped, strict=True):
                views = []
                for group, images in zip(settings.groups, crops, strict=True):
                    augment(images, request.photometric_draws(group), group.numbers, settings)
                    images = normalise(images, settings.mean, settings.std)
                    views.append(images.unflatten(0, (len(group.numbers), -1)))
                yield tuple(views)

    def _crops(self, requests: Iterable[ViewRequest]) -> Generator[list[Tensor], None, None]:
        """For each request and resolution, (V * N, 3, S, S) in [0, 1]."""
        if self._resident is not None:
            yield from (self._crop_on_device(self._resident, request) for request in requests)
            return
        loader: DataLoader[Any] = DataLoader(
            Cropper(self._source, self._settings),
            batch_size=None,
            sampler=requests,
            num_workers=self._workers,
            pin_memory=self._device.type == "cuda",
            worker_init_fn=ignore_stop_signals,
            generator=torch.Generator(),  # Or starting the loader would draw from the global one.
        )
        loaded: Any = iter(loader)
        try:
            for crops in self._timed(loaded):
                if isinstance(crops, UsageError):
                    raise crops
                sent = (to_device(views, self._device).flatten(0, 1) for views in crops)
                yield [views.permute(0, 3, 1, 2).contiguous() / 255 for views in sent]
        finally:
            if self._workers:
                loaded._shutdown_workers()  # They ignore the SIGTERM that would end them at exit.

    def _timed(self, loaded: Iterator[Any]) -> Iterator[Any]:
        while True:
            start = time.monotonic()
            crops = next(loaded, None)
            self.waiting_seconds += time.monotonic() - start
            if crops is None:
                return
            yield crops

    def _crop_on_device(self, resident: Tensor, request: ViewRequest) -> list[Tensor]:
        settings, (height, width) = self._settings, resident.shape[2:]
        crops = []
        for group in settings.groups:
            draws = request.crop_draws(group).reshape(-1, CROP_DRAWS)
            boxes = to_device(
                draw_boxes(draws, (width, height), group.area, settings.flip), self._device
            )
            rows = to_device(np.tile(request.indices, len(group.numbers)), self._device)
            images = resident.index_select(0, rows).float().div_(255)
            crops.append(crop_batch(images, boxes, group.size, settings.interpolation))
        return crops


def _fits_device(pixels: NDArray[np.uint8]) -> bool:
    return max(pixels.shape[1:3]) <= LARGEST_SMALL_SIDE and pixels.nbytes <= _MEMORY_BYTES


def _shrink_into_memory(images: Images, settings: ViewSettings) -> list[Image.Image] | None:
    """Decode photos once, to the least size at which no crop is enlarged; None if too many."""
    side = max(math.ceil(group.size / math.sqrt(group.area[0])) for group in settings.groups)
    typical_bytes = 4 * side * side * 4 // 3  # Pillow pads RGB to four bytes; photos are near 4:3.
    if len(images) * typical_bytes > _MEMORY_BYTES:
        return None
    shrunk = []
    with progress() as bar:
        for index in bar.track(range(len(images)), description="Reading images"):
            image = images.load(index)
            scale = min(side / min(image.size), 1)
            size = (round(image.width * scale), round(image.height * scale))
            shrunk.append(image.resize(size, Image.Resampling.BICUBIC))
    return shrunk


def spare_cores() -> int:
    return min(max(cores_per_process() - 1, 1), MOST_WORKERS)


def ignore_stop_signals(_: int) -> None:
    """A terminal or scheduler signals the workers too; they must last until the run is saved."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
