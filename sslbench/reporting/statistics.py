"""Tests of differences between scores. They need only what result files hold."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist

from sslbench.schema import Metric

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


def seed_test(
    a: Metric, b: Metric, a_seeds: Sequence[float], b_seeds: Sequence[float]
) -> Difference | None:
    """``paired_test`` for means over training seeds, whose values are in the two lists.

    Each mean's variance over seeds is added to the test sample's, and the reference is Welch's t.
    A side with one value is taken as that fixed checkpoint.
    """
    groups = [(_variance(s) / len(s), len(s) - 1) for s in (a_seeds, b_seeds) if len(s) > 1]
    seed_variance = sum(part for part, _ in groups)
    sample_variance = _paired_variance(a, b)
    if sample_variance is None or seed_variance < _ROUNDING**2:
        return paired_test(a, b)

    from scipy.special import stdtr, stdtrit

    variance = sample_variance + seed_variance
    degrees = variance**2 / sum(part**2 / part_degrees for part, part_degrees in groups)
    value, error = a.value - b.value, math.sqrt(variance)
    margin = float(stdtrit(degrees, 1 - ALPHA / 2)) * error
    p_value = 2 * float(stdtr(degrees, -abs(value) / error))
    return Difference(value, value - margin, value + margin, p_value)


def _paired_variance(a: Metric, b: Metric) -> float | None:
    if not (a.resamples and b.resamples and len(a.resamples) == len(b.resamples) > 1):
        return None
    return _variance([x - y for x, y in zip(a.resamples, b.resamples, strict=True)])


def _variance(values: Sequence[float]) -> float:
    # statistics.variance works in exact fractions, and is far slower.
    mean = sum(values) / len(values)
    return math.dist(values, [mean] * len(values)) ** 2 / (len(values) - 1)


def holm(p_values: Sequence[float], family: int = 0) -> list[float]:
    """Holm's adjusted p-values, in the order given.

    ``family`` counts the tests when some were not made. Those count as p = 1, so no result is
    smaller than if they had been.
    """
    family = max(family, len(p_values))
    adjusted = [1.0] * len(p_values)
    largest = 0.0
    for position, index in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        largest = max(largest, (family - position) * p_values[index])
        adjusted[index] = min(1.0, largest)
    return adjusted
