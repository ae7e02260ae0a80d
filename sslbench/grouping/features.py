"""Reading the file given to ``cluster --features``."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sslbench.clustering.blocks import row_blocks
from sslbench.encoders.cache import Features
from sslbench.errors import UsageError
from sslbench.grouping.items import Items, Label


def read_features(path: Path) -> tuple[Items, Features]:
    """The rows of ``features`` (N, D), with their ``labels`` (N,) if the file has them."""
    names, arrays = _load(path)
    if "features" not in arrays:
        raise UsageError(
            f"{path} has no array named 'features', only {', '.join(names[:8]) or 'nothing'}. "
            "Save it with numpy.savez(file, features=..., labels=...); the labels are optional."
        )
    features = arrays["features"]
    if features.ndim != 2 or not features.size or features.dtype.kind not in "fiub":
        raise UsageError(
            f"'features' in {path} holds {features.dtype} of shape {features.shape}. "
            "Save numbers, with one row for each item."
        )
    with np.errstate(over="ignore"):
        features = features.astype(np.float32, copy=False)
    is_finite = np.concatenate([np.isfinite(rows).all(axis=1) for rows in row_blocks(features)])
    if not is_finite.all():
        raise UsageError(
            f"Row {is_finite.argmin():,} of 'features' in {path} holds NaN or an infinite value. "
            "Remove the rows that do."
        )
    count = len(features)
    labels = _labels(arrays["labels"], count, path) if "labels" in arrays else [None] * count
    return Items(path.stem, range(count), labels), features


def _load(path: Path) -> tuple[list[str], dict[str, NDArray[Any]]]:
    """The names of all the file's arrays, and the two that are wanted."""
    if not path.is_file():
        raise UsageError(f"There is no file {path}. Check the path.")
    try:
        with path.open("rb") as file:
            content = np.load(file, allow_pickle=False)
            if isinstance(content, np.ndarray):
                content = {"features": content}
            return list(content), {k: content[k] for k in ("features", "labels") if k in content}
    except MemoryError as error:
        raise UsageError(f"{path} does not fit in memory. Save fewer rows or columns.") from error
    except Exception as error:  # NumPy, zipfile and zlib each have their own.
        raise UsageError(
            f"Cannot read {path}: it is damaged, holds Python objects, or is no NumPy file. "
            "Save arrays of numbers or strings with numpy.savez."
        ) from error


def _labels(labels: NDArray[Any], count: int, path: Path) -> list[Label]:
    if labels.shape not in ((count,), (count, 1)):
        raise UsageError(
            f"{path} has {count:,} rows of features, but labels of shape {labels.shape}. "
            "Save one class for each row, or no labels."
        )
    if labels.dtype.kind == "f" and np.isfinite(labels).all() and not (labels % 1).any():
        labels = labels.astype(np.int64)
    if labels.dtype.kind == "S":
        labels = np.char.decode(labels, errors="backslashreplace")
    if labels.dtype.kind not in "iubU":
        raise UsageError(f"'labels' in {path} must hold whole numbers or class names.")
    return list(labels.ravel().tolist())
