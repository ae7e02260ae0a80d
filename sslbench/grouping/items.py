"""What is clustered: every image of some data, or every row of a file of features."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from sslbench.console import notice
from sslbench.data.arrays import shards_in
from sslbench.data.dataset import Dataset, Images, Split
from sslbench.data.images import FileImages
from sslbench.data.listing import list_files, natural_order, normalised
from sslbench.data.paths import PathList
from sslbench.data.sources import dataset_name, open_dataset
from sslbench.data.splitting import ROLES, stratified_split
from sslbench.files import absolute
from sslbench.grouping.joined import JoinedSplits, image_names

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
    images: JoinedSplits | None = None
    skipped_images: int = 0

    def __len__(self) -> int:
        return len(self.names)

    @property
    def labelled(self) -> list[int]:
        return [row for row, label in enumerate(self.labels) if label is not None]


def open_images(source: str | Path, *, download: bool, skip_corrupt: bool) -> Items:
    """All the images, whatever their split."""
    folder = absolute(source)
    if source and dataset_name(source) is None and folder.is_dir():
        listing = list_files(folder)
        if listing.images and not shards_in(listing):
            if listing.others:
                notice(f"Files that are not images are left out: {len(listing.others):,}.")
            return _from_folder(folder, listing.images, skip_corrupt)
    return _from_dataset(open_dataset(source, download=download, skip_corrupt=skip_corrupt))


def _from_folder(folder: Path, paths: list[str], skip_corrupt: bool) -> Items:
    """Not through ``open_dataset``, which leaves out the splits that no benchmark would score."""
    images = FileImages(PathList(folder, paths))
    if skip_corrupt:
        images = images.select(images.readable())
    splits = _as_evaluated(images)
    joined = JoinedSplits(splits, key=lambda name: name.split("/"))
    names = joined.arrange(image_names(splits))
    labels = [label for _, label in splits_and_classes(names)]
    return Items(normalised(folder.name), names, labels, joined, len(paths) - len(names))


def splits_and_classes(paths: Sequence[str]) -> list[tuple[str | None, str | None]]:
    """Each image's folders for its split and its class, below the folders that all share."""
    folders = [path.split("/")[:-1] for path in paths]
    shared = len(os.path.commonprefix(folders))  # noqa: RUF071 (they are lists, not strings)
    folders = [parts[shared:] for parts in folders]
    in_splits = [parts for parts in folders if parts and parts[0].lower() in ROLES]
    # `train` beside `bus` and `car` is a class, unless it has folders of its own.
    if len(in_splits) < sum(map(bool, folders)) and all(len(parts) == 1 for parts in in_splits):
        return [(None, parts[0] if parts else None) for parts in folders]
    return [
        (parts[0], parts[1] if len(parts) > 1 else None)
        if parts and parts[0].lower() in ROLES
        else (None, None)
        for parts in folders
    ]


def _as_evaluated(images: Images) -> list[Split]:
    """The splits that ``evaluate`` makes of a labelled folder, whose features may be cached."""
    places = splits_and_classes(image_names([Split(images)]))
    labels = [label for _, label in places if label is not None]
    if len(labels) < len(places):
        return [Split(images)]
    whole = Split(images, np.unique(labels, return_inverse=True)[1])
    folders = np.array([split or "" for split, _ in places])
    if not folders[0]:
        return list(stratified_split(whole).values())
    return [whole.select(np.flatnonzero(folders == name)) for name in np.unique(folders)]


def _from_dataset(dataset: Dataset) -> Items:
    # ImageNet's train_1pct and train_10pct repeat images of train.
    by_name = {key: split for key, split in dataset.splits.items() if not key.startswith("train_")}
    splits = list(by_name.values())
    names = image_names(splits)
    labels: list[Label] = []
    for split in splits:
        if split.labels is None or split.labels.ndim > 1:
            labels += [None] * len(split)
        else:
            labels += [dataset.classes[label] for label in split.labels.tolist()]
    names_repeat = len(set(names)) < len(names)
    if len(splits) > 1 and names_repeat:
        keys = (key for key, split in by_name.items() for _ in range(len(split)))
        names = [f"{key}/{name}" for key, name in zip(keys, names, strict=True)]
    # Where test images were held out of one list, sorting puts them back.
    joined = JoinedSplits(splits, natural_order if len(splits) > 1 and not names_repeat else None)
    return Items(
        dataset.name, joined.arrange(names), joined.arrange(labels), joined, dataset.skipped_images
    )
