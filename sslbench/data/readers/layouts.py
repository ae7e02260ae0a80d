"""What the readers of the named datasets share."""

import io
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from sslbench.data.dataset import Split
from sslbench.data.decoding import Decoding
from sslbench.data.files import FileImages
from sslbench.data.listing import PathList, list_files
from sslbench.data.readers.folders import class_folders
from sslbench.data.splitting import Part, numbered
from sslbench.runtime.errors import UsageError
from sslbench.runtime.files import read_text
from sslbench.runtime.log import logger


@dataclass(frozen=True)
class Contents:
    """What a reader finds. The fields are those of a Dataset."""

    splits: Mapping[str, Split]
    classes: Sequence[str] = ()
    relevance: NDArray[np.int8] | None = None


@contextmanager
def reading(path: Path) -> Iterator[Path]:
    """Blame ``path`` for whatever goes wrong in the block."""
    try:
        yield path
    except (UsageError, MemoryError):
        raise
    except Exception as error:  # Parsers of damaged files raise errors of every type.
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise UsageError(
            f"Cannot read {path}: {getattr(error, 'strerror', None) or cause}. "
            "Replace it with the file that the dataset's host ships."
        ) from error


def lines(path: Path) -> list[str]:
    return [line.strip() for line in read_text(path).split("\n") if line.strip()]


def read_mat(content: bytes) -> dict[str, Any]:
    """A MATLAB file. ``np.atleast_1d`` restores a list of one, which is squeezed away."""
    from scipy.io import loadmat  # Slow to import, and few datasets need it.

    return dict(loadmat(io.BytesIO(content), squeeze_me=True))


def class_numbers(labels: ArrayLike, classes: int, first: int = 0) -> NDArray[np.int64]:
    """Labels that count from ``first`` in a file, counted from 0."""
    numbers = np.asarray(labels).astype(np.int64).reshape(-1) - first
    if not ((numbers >= 0) & (numbers < classes)).all():
        raise ValueError(f"it has labels outside {first} to {classes - 1 + first}")
    return numbers


def listed(root: Path, names: Sequence[str], labels: NDArray[np.integer[Any]]) -> Split:
    """The split that an annotation file lists, without the images that this copy lacks."""

    @cache
    def files_in(folder: str) -> frozenset[str]:
        return frozenset(os.listdir(root / folder) if (root / folder).is_dir() else ())  # noqa: PTH208

    places = (name.rpartition("/") for name in names)
    rows = on_disk(root, names, (file in files_in(folder) for folder, _, file in places))
    return Split(FileImages(PathList(root, names), Decoding.AS_STORED), labels).select(rows)


def on_disk(root: Path, names: Sequence[str], exists: Iterable[bool]) -> NDArray[np.int64]:
    """The indices of the listed images that exist. The others are owned up to in a warning."""
    found = np.fromiter(exists, bool, len(names))
    if not found.any():
        example = f", such as {names[0]}" if names else ""
        raise UsageError(f"{root} has none of the images of a split{example}. Unpack them there.")
    if not found.all():
        logger.warning(
            f"{root} lacks {np.count_nonzero(~found):,} of {len(names):,} listed images, "
            f"such as {names[int(found.argmin())]}."
        )
    return np.flatnonzero(found)


def images_in(folder: Path) -> list[str]:
    if not (names := list_files(folder).images):
        raise UsageError(f"There are no images in {folder}. Unpack them there.")
    return names


def sorted_into_classes(root: Path, split: str) -> Part:
    return class_folders(root, f"{split}/", images_in(root / split), Decoding.AS_STORED)


def by_class_name(root: Path, train: Part, test: Part) -> Contents:
    classes = sorted(set(train.labels or ()))
    parts = {"train": train, "test": test}
    return Contents({key: numbered(str(root), parts[key], classes) for key in parts}, classes)


def read_class_folders(root: Path) -> Contents:
    """``train/CLASS/`` and ``test/CLASS/``."""
    train, test = sorted_into_classes(root, "train"), sorted_into_classes(root, "test")
    return by_class_name(root, train, test)
