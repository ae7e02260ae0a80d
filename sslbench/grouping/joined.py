"""The splits of some data as one list of images."""

from collections.abc import Callable, Sequence
from tempfile import TemporaryFile
from typing import Any, TypeVar

import numpy as np
from PIL import Image

from sslbench.data.dataset import Split
from sslbench.encoders.cache import Features
from sslbench.locations import cache_root

T = TypeVar("T")


class JoinedSplits:
    """Splits are extracted one by one, so ``cluster`` and ``evaluate`` share cached features."""

    def __init__(self, splits: Sequence[Split], key: Callable[[str], Any] | None = None) -> None:
        """The images are sorted by the ``key`` of their names, if there is one."""
        self.splits = splits
        self._starts = np.cumsum([0, *map(len, splits)])
        names = image_names(splits)
        rows = range(len(names))
        self._order = np.array(sorted(rows, key=lambda row: key(names[row])) if key else rows)

    def arrange(self, values: Sequence[T]) -> list[T]:
        """Values for the splits laid end to end, put in the order of the images."""
        return [values[place] for place in self._order.tolist()]

    def load(self, row: int) -> Image.Image:
        place = self._order[row]
        split = int(self._starts.searchsorted(place, side="right")) - 1
        return self.splits[split].images.load(int(place - self._starts[split]))

    def join(self, features: Sequence[Features]) -> Features:
        """Each split's features as one array (N, D), on disk since it can outgrow memory."""
        if len(features) == 1 and (np.diff(self._order) > 0).all():
            return features[0]
        rows = np.split(np.argsort(self._order), self._starts[1:-1])
        with TemporaryFile(dir=cache_root() if cache_root().is_dir() else None) as file:
            shape = len(self._order), features[0].shape[1]
            joined = np.memmap(file, np.float32, "w+", shape=shape)
        for places, part in zip(rows, features, strict=True):
            joined[places] = part
        return joined


def image_names(splits: Sequence[Split]) -> list[str]:
    return [split.images.name(row) for split in splits for row in range(len(split))]
