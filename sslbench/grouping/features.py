"""Reading the file given to ``cluster --features``."""

from collections.abc import Collection
from pathlib import Path

from sslbench.encoders.cache import Features
from sslbench.errors import UsageError
from sslbench.evaluation.benchmark import Benchmark, NotApplicable
from sslbench.evaluation.feature_files import FeaturesFile
from sslbench.grouping.items import Items


class _Unsplit(Benchmark):
    def array_names(self, available: Collection[str]) -> tuple[str, ...]:
        return ("features", "labels") if "labels" in available else ("features",)


def read_features(path: str | Path) -> tuple[Items, Features]:
    """The rows of ``features`` (N, D), with their ``labels`` (N,) if the file has them."""
    file = FeaturesFile(path)
    try:
        arrays = file.arrays_for("cluster", _Unsplit(None))
    except NotApplicable as error:
        raise UsageError(
            f"Cannot cluster {path}. {error} Save it with "
            "numpy.savez(file, features=..., labels=...); the labels are optional."
        ) from error
    rows, labels = range(len(arrays["features"])), arrays.get("labels")
    if labels is None:
        return Items(file.model.name, rows, [None] * len(rows)), arrays["features"]
    if labels.ndim > 1:
        raise UsageError(
            f"'labels' in {path} has the shape {labels.shape}. "
            "Save one class for each row, or no labels."
        )
    classes = labels.tolist() if labels.dtype.kind == "U" else list(map(int, labels.tolist()))
    return Items(file.model.name, rows, classes), arrays["features"]
