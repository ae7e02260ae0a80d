"""Decoding in worker processes, and batches of augmented views on the device.

Small images of one size stay on the device and are cropped there. Others are decoded, cropped and
resized in uint8, by the workers. Colour and blur always run on the device.
"""

import math
import signal
import time
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from itertools import tee
from typing import Any, NamedTuple, TypeVar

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
from sslbench.data.views.settings import ViewGroup, uniform_draws
from sslbench.runtime.devices import to_device
from sslbench.runtime.distributed import cores_per_process
from sslbench.runtime.errors import UsageError
from sslbench.runtime.log import progress

LARGEST_SMALL_SIDE = 64
"""Images and views up to this side are kept in memory, and need no workers."""
_MEMORY_BYTES = 2**30
MOST_WORKERS = 16
Key = TypeVar("Key")
Decoded = TypeVar("Decoded")


def in_workers(
    work: Callable[[Key], Decoded], keys: Iterable[Key], workers: int, device: torch.device
) -> Generator[Decoded, None, None]:
    """``work`` on each key in turn, done ahead by ``workers``. Closing the generator stops them."""
    loader = DataLoader(
        _Work(work),
        batch_size=None,
        sampler=keys,
        num_workers=workers,
        pin_memory=device.type == "cuda",
        worker_init_fn=_ignore_stop_signals,
        generator=torch.Generator(),  # Or starting the loader would draw from the global one.
    )
    loaded: Any = iter(loader)
    try:
        for result in loaded:
            if isinstance(result, UsageError):
                raise result
            yield result
    finally:
        if workers:
            loaded._shutdown_workers()  # They ignore the SIGTERM that would end them at exit.


class _Work(Dataset[Any]):
    def __init__(self, work: Callable[[Any], Any]) -> None:
        self._work = work

    def __getitem__(self, key: Any) -> Any:
        try:
            return self._work(key)
        except UsageError as error:
            return error  # Raised in a worker, it would arrive wrapped in a traceback.


class ViewRequest(NamedTuple):
    """The images of one batch. ``key`` and an image's index decide its views."""

    key: tuple[int, ...]
    indices: NDArray[np.int64]

    def crop_draws(self, group: ViewGroup) -> NDArray[np.float64]:
        return uniform_draws((*self.key, 0), group.numbers, self.indices, CROP_DRAWS)

    def photometric_draws(self, group: ViewGroup) -> NDArray[np.float64]:
        return uniform_draws((*self.key, 1), group.numbers, self.indices, PHOTOMETRIC_DRAWS)


class Cropper:
    """The workers' share: uint8 crops (V, N, S, S, 3) for each group."""

    def __init__(self, images: Images | list[Image.Image], groups: Sequence[ViewGroup]) -> None:
        self._images = images
        self._groups = groups

    def __call__(self, request: ViewRequest) -> list[Tensor]:
        shapes = [
            (len(g.numbers), len(request.indices), *[g.settings.size] * 2, 3) for g in self._groups
        ]
        crops = [np.empty(shape, np.uint8) for shape in shapes]
        draws = [request.crop_draws(group) for group in self._groups]
        for column, index in enumerate(request.indices):
            image = self._load(index)
            for group, own_draws, views in zip(self._groups, draws, crops, strict=True):
                size, interpolation = group.settings.size, group.settings.interpolation
                boxes = draw_boxes(own_draws[:, column], image.size, group)
                for view, box in zip(views, boxes, strict=True):
                    view[column] = crop_image(image, box, size, interpolation)
        return [torch.from_numpy(views) for views in crops]

    def _load(self, index: int) -> Image.Image:
        if isinstance(self._images, list):
            return self._images[index]
        try:
            return self._images.load(index)
        except UsageError as error:
            error.image = self._images.name(index)
            raise


class ViewLoader:
    """Turns requests into views: one normalised tensor (V, N, 3, S, S) for each group.

    ``workers`` changes only the speed. None is one per spare core for images that are read from
    files, and none for those in memory. ``waiting_seconds`` adds up the waits for crops.
    """

    def __init__(
        self, images: Images, groups: Sequence[ViewGroup], device: torch.device, workers: int | None
    ) -> None:
        self._groups = groups
        self._device = device
        self.waiting_seconds = 0.0
        self._resident: Tensor | None = None
        self._source: Images | list[Image.Image] = images
        is_small = max(group.settings.size for group in groups) <= LARGEST_SMALL_SIDE
        if is_small and isinstance(images, ArrayImages) and _fits_device(images.pixels):
            self._resident = torch.tensor(images.pixels).permute(0, 3, 1, 2).contiguous().to(device)
        elif is_small:
            self._source = _shrink_into_memory(images, groups) or images
        in_memory = isinstance(self._source, list)
        self._workers = (0 if in_memory else spare_cores()) if workers is None else workers

    def load(self, requests: Iterable[ViewRequest]) -> Generator[tuple[Tensor, ...], None, None]:
        """The views of each request in turn. Closing the generator stops the workers."""
        requests, ahead = tee(requests)
        with closing(self._crops(ahead)) as cropped:
            for request, crops in zip(requests, cropped, strict=True):
                views = []
                for group, images in zip(self._groups, crops, strict=True):
                    augment(images, request.photometric_draws(group), group.numbers, group.settings)
                    images = normalise(images, group.settings.mean, group.settings.std)
                    views.append(images.unflatten(0, (len(group.numbers), -1)))
                yield tuple(views)

    def _crops(self, requests: Iterable[ViewRequest]) -> Generator[list[Tensor], None, None]:
        """For each request and group, (V * N, 3, S, S) in [0, 1]."""
        if self._resident is not None:
            yield from (self._crop_on_device(self._resident, request) for request in requests)
            return
        cropper = Cropper(self._source, self._groups)
        with closing(in_workers(cropper, requests, self._workers, self._device)) as loaded:
            asked = time.monotonic()
            for crops in loaded:
                self.waiting_seconds += time.monotonic() - asked
                sent = (to_device(views, self._device).flatten(0, 1) for views in crops)
                yield [views.permute(0, 3, 1, 2).contiguous() / 255 for views in sent]
                asked = time.monotonic()

    def _crop_on_device(self, resident: Tensor, request: ViewRequest) -> list[Tensor]:
        height, width = resident.shape[2:]
        crops = []
        for group in self._groups:
            draws = request.crop_draws(group).reshape(-1, CROP_DRAWS)
            boxes = to_device(draw_boxes(draws, (width, height), group), self._device)
            rows = to_device(np.tile(request.indices, len(group.numbers)), self._device)
            images = resident.index_select(0, rows).float().div_(255)
            crops.append(
                crop_batch(images, boxes, group.settings.size, group.settings.interpolation)
            )
        return crops


def _fits_device(pixels: NDArray[np.uint8]) -> bool:
    return max(pixels.shape[1:3]) <= LARGEST_SMALL_SIDE and pixels.nbytes <= _MEMORY_BYTES


def _shrink_into_memory(images: Images, groups: Sequence[ViewGroup]) -> list[Image.Image] | None:
    """Decode photos once, to the least size at which no crop is enlarged; None if too many."""
    side = max(math.ceil(g.settings.size / math.sqrt(g.settings.area[0])) for g in groups)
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


def _ignore_stop_signals(_: int) -> None:
    """A terminal or scheduler signals the workers too; they must last until the run is saved."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
