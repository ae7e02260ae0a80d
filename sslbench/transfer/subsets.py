"""Seeded subsets with a given number of images of each class."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from sslbench.data.splitting import places_in_class
from sslbench.transfer.job import Rows, random_ranks


def draw_shots(labels: NDArray[Any], shots: int, key: tuple[int, int]) -> Rows:
    """``shots`` rows of each class, or all of a smaller one."""
    return np.flatnonzero(_shuffled_places(labels, key) < shots)


def draw_percent(labels: NDArray[Any], percent: int, key: tuple[int, int]) -> Rows:
    """This share of the rows of each class, rounded, and at least one."""
    quotas = ((np.bincount(labels) * percent + 50) // 100).clip(min=1)
    return np.flatnonzero(_shuffled_places(labels, key) < quotas[labels])


def _shuffled_places(labels: NDArray[Any], key: tuple[int, int]) -> Rows:
    """(N,) each row's place in a shuffle of its class. So one key gives nested subsets."""
    return places_in_class(labels, random_ranks(key, len(labels)))
