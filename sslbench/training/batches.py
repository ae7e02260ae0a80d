"""Which images each process sees in each batch, and how batches add up to optimiser steps."""

import math
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray

from sslbench.data.dataset import Images
from sslbench.data.views.loader import ViewLoader, ViewRequest
from sslbench.data.views.settings import ViewSettings
from sslbench.runtime.devices import to_device
from sslbench.runtime.distributed import rank
from sslbench.runtime.errors import UsageError
from sslbench.training.config import Config
from sslbench.training.method import Batch, Position

# 128 images with 2x224 + 6x96 views, of which a ResNet-50 keeps some 17 GB in half precision.
_CUDA_BATCH_PIXELS = 128 * (2 * 224**2 + 6 * 96**2)


@dataclass(frozen=True)
class Plan:
    """The arithmetic of a run. ``batch_size`` is that of one batch on one process."""

    images: int
    batch_size: int
    processes: int
    accumulation: int
    epochs: int

    @classmethod
    def of(cls, config: Config, images: int, device: torch.device, processes: int) -> "Plan":
        total = config.batch_size
        if total > images:
            raise UsageError(
                f"The batch of {total:,} is larger than the training set of {images:,} images. "
                + (f"Set batch_size to at most {images}." if images > 1 else "Add images.")
            )
        parts = config.accumulation or _fewest_batches(total // processes, config.views, device)
        if total % (processes * parts) or total // parts < 2:
            unit = processes * parts
            nearest = unit * max(round(total / unit), math.ceil(2 / processes))
            raise UsageError(
                f"batch_size ({total}) must split evenly over {processes} process(es) times "
                f"accumulation ({parts}), into batches of two images or more. Change one of them, "
                f"as in --set batch_size={nearest}."
            )
        return cls(images, total // (processes * parts), processes, parts, config.epochs)

    @property
    def batches_per_epoch(self) -> int:
        return self.images // (self.batch_size * self.processes)

    @property
    def steps_per_epoch(self) -> int:
        """An epoch's last step may have fewer batches than the others."""
        return math.ceil(self.batches_per_epoch / self.accumulation)

    @property
    def steps(self) -> int:
        return self.epochs * self.steps_per_epoch

    def batches_of(self, step: int) -> range:
        epoch, step_in_epoch = divmod(step, self.steps_per_epoch)
        first = epoch * self.batches_per_epoch + step_in_epoch * self.accumulation
        return range(first, min(first + self.accumulation, (epoch + 1) * self.batches_per_epoch))

    def position(self, batch: int) -> Position:
        return Position(batch, self.batches_per_epoch, self.epochs)


def _fewest_batches(images: int, views: ViewSettings, device: torch.device) -> int:
    pixels = sum(len(group.numbers) * group.size**2 for group in views.groups)
    # Without CUDA, activations are float32 and share the system's memory.
    most = max(_CUDA_BATCH_PIXELS // (1 if device.type == "cuda" else 8) // pixels, 2)
    return next((n for n in range(1, images + 1) if images % n == 0 and images // n <= most), 1)


class BatchStream:
    """This process's batches. Each follows from the seed and its number, so no state is kept."""

    def __init__(self, images: Images, config: Config, plan: Plan, device: torch.device) -> None:
        self._loader = ViewLoader(images, config.views, device, config.runtime.workers)
        self._seed = config.seed
        self._plan = plan
        self._device = device
        self._dtype = torch.float64 if config.precision == "fp64" else torch.float32

    @property
    def waiting_seconds(self) -> float:
        return self._loader.waiting_seconds

    def read(self, numbers: range, other_views: bool = False) -> Generator[Batch, None, None]:
        """These batches, in order. A ``other_views`` has the same images in other views."""

        def requests() -> Iterator[ViewRequest]:
            for position in map(self._plan.position, numbers):
                yield ViewRequest(
                    (self._seed, position.epoch, other_views), self._indices(position)
                )

        with closing(self._loader.load(requests())) as loaded:
            for position, views in zip(map(self._plan.position, numbers), loaded, strict=True):
                views = tuple(group.to(self._dtype) for group in views)
                yield Batch(views, to_device(self._indices(position), self._device), position)

    def _indices(self, position: Position) -> NDArray[np.int64]:
        start = (position.batch_in_epoch * self._plan.processes + rank()) * self._plan.batch_size
        order = _epoch_order(self._seed, position.epoch, self._plan.images)
        return order[start : start + self._plan.batch_size].copy()


@lru_cache(maxsize=2)
def _epoch_order(seed: int, epoch: int, images: int) -> NDArray[np.int64]:
    return np.random.default_rng([seed, epoch]).permutation(images)
