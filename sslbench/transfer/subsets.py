"""Seeded subsets with a given number of images of each class."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from sslbench.transfer.job import Rows, random_ranks


def draw_shots(labels: NDArray[Any], shots: int, key: tuple[int, int]) -> Rows:
    """``shots`` rows of each class, or all of a smaller one."""
    return np.flatnonzero(_places_in_class(labels, key) < shots)


def draw_percent(labels: NDArray[Any], percent: int, key: tuple[int, int]) -> Rows:
    """This share of the rows of each class, rounded, and at least one."""
    quotas = ((np.bincount(labels) * percent + 50) // 100).clip(min=1)
    return np.flatnonzero(_places_in_class(labels, key) < quotas[labels])


def _places_in_class(labels: NDArray[Any], key: tuple[int, int]) -> Rows:
    """(N,) each row's place in a shuffle of its class. So one key gives nested subsets."""
    order = np.lexsort((random_ranks(key, len(labels)), labels))
    sizes = np.bincount(labels)
    places = np.empty(len(labels), np.int64)
    places[order] = np.arange(len(labels)) - np.repeat(sizes.cumsum() - sizes, sizes)
    return places
