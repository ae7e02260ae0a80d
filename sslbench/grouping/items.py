"""What is clustered: every image of some data, or every row of a file of features."""

import hashlib
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from sslbench.console import notice
from sslbench.data.arrays import SUFFIXES, role_of
from sslbench.data.dataset import Dataset, Images
from sslbench.data.images import FileImages
from sslbench.data.listing import list_files, normalised
from sslbench.data.paths import PathList
from sslbench.data.sources import dataset_name, open_dataset
from sslbench.data.splitting import ROLES

Label = str | int | None


@dataclass(frozen=True)
class Items:
    """Images or rows, in the order of the output.

    Attributes:
        name: that of the data.
        names: each image's path within the data, or each row's number.
        labels: each item's class, or None where it has none.
        skipped_images: corrupt images left out at the user's request.
    """

    name: str
    names: Sequence[str] | range
    labels: Sequence[Label]
    images: Images | None = None
    skipped_images: int = 0

    def __len__(self) -> int:
        return len(self.names)

    @property
    def labelled(self) -> list[int]:
        return [row for row, label in enumerate(self.labels) if label is not None]


def open_images(source: str | Path, *, download: bool, skip_corrupt: bool) -> Items:
    """All the images, whatever their split."""
    folder = Path(os.path.abspath(os.path.expanduser(source)))  # noqa: PTH100, PTH111
    if source and dataset_name(source) is None and folder.is_dir():
        listing = list_files(folder)
        has_shards = any(role_of(n) and n.lower().endswith(SUFFIXES) for n in listing.others)
        if listing.images and not (has_shards and len(listing.images) <= len(listing.others)):
            if listing.others:
                notice(f"Files that are not images are left out: {len(listing.others):,}.")
            return _from_folder(folder, listing.images, skip_corrupt)
    return _from_dataset(open_dataset(source, download=download, skip_corrupt=skip_corrupt))


def _from_folder(folder: Path, paths: list[str], skip_corrupt: bool) -> Items:
    """Not through ``open_dataset``, which leaves out the splits that no benchmark would score."""
    images = FileImages(PathList(folder, paths))
    if skip_corrupt:
        images = images.select(images.readable())
    names = [images.name(row) for row in range(len(images))]
    skipped = len(paths) - len(names)
    return Items(normalised(folder.name), names, folder_classes(names), images, skipped)


def folder_classes(paths: Sequence[str]) -> list[str | None]:
    """Each image's first folder, below those that all share and below any split's folder."""
    folders = [path.split("/")[:-1] for path in paths]
    shared = len(os.path.commonprefix(folders))
    folders = [parts[shared:] for parts in folders]
    in_splits = [parts for parts in folders if parts and parts[0].lower() in ROLES]
    # `train` beside `bus` and `car` is a class, unless it has folders of its own.
    if len(in_splits) == sum(map(bool, folders)) or any(len(parts) > 1 for parts in in_splits):
        folders = [parts[1:] if parts and parts[0].lower() in ROLES else [] for parts in folders]
    return [parts[0] if parts else None for parts in folders]


def _from_dataset(dataset: Dataset) -> Items:
    # ImageNet's train_1pct and train_10pct repeat images of train.
    splits = {key: split for key, split in dataset.splits.items() if not key.startswith("train_")}
    images: Images = _JoinedImages([split.images for split in splits.values()])
    names = [images.name(row) for row in range(len(images))]
    labels: list[Label] = []
    for split in splits.values():
        if split.labels is None or split.labels.ndim > 1:
            labels += [None] * len(split)
        else:
            labels += [dataset.classes[label] for label in split.labels.tolist()]
    if len(splits) > 1 and len(set(names)) < len(names):
        keys = (key for key, split in splits.items() for _ in range(len(split)))
        names = [f"{key}/{name}" for key, name in zip(keys, names, strict=True)]
    elif len(splits) > 1:
        # Where test images were held out of one list, this puts them back.
        order = sorted(range(len(names)), key=lambda row: _natural_order(names[row]))
        images = images.select(np.array(order))
        names, labels = [names[row] for row in order], [labels[row] for row in order]
    else:
        [images] = (split.images for split in splits.values())
    return Items(dataset.name, names, labels, images, dataset.skipped_images)


def _natural_order(name: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name)


class _JoinedImages(Images):
    """Several collections end to end, or only ``rows`` of that."""

    def __init__(self, parts: Sequence[Images], rows: NDArray[np.int64] | None = None) -> None:
        self._parts = parts
        self._starts = np.cumsum([0, *map(len, parts)])
        self._rows = np.arange(self._starts[-1]) if rows is None else rows

    def __len__(self) -> int:
        return len(self._rows)

    def load(self, index: int) -> Image.Image:
        part, row = self._find(index)
        return part.load(row)

    def name(self, index: int) -> str:
        part, row = self._find(index)
        return part.name(row)

    def select(self, indices: NDArray[np.int64]) -> "_JoinedImages":
        return _JoinedImages(self._parts, self._rows[indices])

    def digest(self) -> str:
        parts = " ".join(part.digest() for part in self._parts).encode()
        return hashlib.sha256(parts + self._rows.astype("<i8").tobytes()).hexdigest()

    def _find(self, index: int) -> tuple[Images, int]:
        row = self._rows[index]
        place = int(self._starts.searchsorted(row, side="right")) - 1
        return self._parts[place], int(row - self._starts[place])
