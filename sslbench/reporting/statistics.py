"""Tests of differences between scores. They need only what result files hold."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist

from sslbench.reporting.schema import Metric

ALPHA = 0.05
_NORMAL_QUANTILE = NormalDist().inv_cdf(1 - ALPHA / 2)
_ROUNDING = 1e-9


@dataclass(frozen=True)
class Difference:
    """One score minus another, with its 95% interval and its two-sided, uncorrected p-value."""

    value: float
    low: float
    high: float
    p_value: float


def paired_test(a: Metric, b: Metric) -> Difference | None:
    """``a - b`` over the spread of the paired resamples' differences, against a normal.

    None where the resamples say nothing of the noise: they are absent or unpaired, or the scores
    differ by the same amount in each, as with one test image.
    """
    variance = _paired_variance(a, b)
    value = a.value - b.value
    if variance is None:
        return None
    error = math.sqrt(variance)
    if error < _ROUNDING:
        return Difference(0.0, 0.0, 0.0, 1.0) if abs(value) < _ROUNDING else None
    margin = _NORMAL_QUANTILE * error
    p_value = math.erfc(abs(value) / error / math.sqrt(2))
    return Difference(value, value - margin, value + margin, p_value)


def _paired_variance(a: Metric, b: Metric) -> float | None:
    if not (a.resamples and b.resamples and len(a.resamples) == len(b.resamples) > 1):
        return None
    return _variance([x - y for x, y in zip(a.resamples, b.resamples, strict=True)])


def _variance(values: Sequence[float]) -> float:
    # statistics.variance works in exact fractions, and is far slower.
    mean = sum(values) / len(values)
    return math.dist(values, [mean] * len(values)) ** 2 / (len(values) - 1)


def holm(p_values: Sequence[float]) -> list[float]:
    """Holm's adjusted p-values, in the order given."""
    adjusted = [1.0] * len(p_values)
    largest = 0.0
    for position, index in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        largest = max(largest, (len(p_values) - position) * p_values[index])
        adjusted[index] = min(1.0, largest)
    return adjusted
