"""What features are wanted of which images, and the decoding that serves several wants at once."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from sslbench.data.dataset import Split
from sslbench.data.edits import strong_edit
from sslbench.data.preprocessing import CentreCrop, Preprocessing
from sslbench.errors import UsageError

_CENTRE = CentreCrop()


@dataclass(frozen=True, eq=False)
class Request:
    """One feature for each image of a split.

    Attributes:
        view: by default the bicubic centre crop of 224 pixels that k-NN uses.
        rows: only these images, in ascending order.
        crop: first cut each image to its box in ``split.boxes``.
        edit_seed: first turn each image into a strongly edited copy.
    """

    split: Split
    view: Preprocessing = _CENTRE
    rows: NDArray[np.int64] | None = None
    crop: bool = False
    edit_seed: int | None = None

    def __post_init__(self) -> None:
        if not len(self.indices) or (np.diff(self.indices) <= 0).any():
            raise ValueError("A request needs at least one image, and rows in ascending order.")

    @property
    def indices(self) -> NDArray[np.int64]:
        return np.arange(len(self.split)) if self.rows is None else self.rows

    def apply(self, image: Image.Image, index: int) -> Image.Image:
        if self.crop and self.split.boxes is not None:
            image = image.crop(tuple(self.split.boxes[index]))
        if self.edit_seed is not None:
            image = strong_edit(image, f"{self.edit_seed} {index}")
        return self.view(image)


Chunk = list[list[Tensor]]
"""For each request, its images in order, as uint8 (n, H, W, 3) runs of one size."""


class Chunks(torch.utils.data.Dataset[Chunk | UsageError]):
    """The images that requests on one split want, ``size`` at a time and each decoded once."""

    def __init__(self, requests: Sequence[Request], size: int) -> None:
        self.requests = requests
        self.size = size
        self.images = requests[0].split.images
        self._wanted = np.zeros((len(self.images), len(requests)), bool)
        for column, request in enumerate(requests):
            self._wanted[request.indices, column] = True
        self.indices = np.flatnonzero(self._wanted.any(1))

    def __len__(self) -> int:
        return -(-len(self.indices) // self.size)

    def __getitem__(self, chunk: int) -> Chunk | UsageError:
        views: list[list[NDArray[np.uint8]]] = [[] for _ in self.requests]
        for index in self.indices[chunk * self.size : (chunk + 1) * self.size].tolist():
            try:
                image = self.images.load(index)
            except UsageError as error:
                return error  # Raised in a worker, its message would gain a traceback.
            for request, seen, wants in zip(self.requests, views, self._wanted[index], strict=True):
                if wants:
                    seen.append(np.asarray(request.apply(image, index)))
        return [
            [torch.from_numpy(np.stack(list(run))) for _, run in groupby(seen, np.shape)]
            for seen in views
        ]
