"""What is clustered: every image of some data, or every row of a file of features."""

import os
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, TypeVar

import numpy as np
from PIL import Image

from sslbench.data.dataset import UNLABELED, Dataset, Images, Split
from sslbench.data.files import FileImages
from sslbench.data.listing import PathList, list_files, natural_order, normalised
from sslbench.data.readers.arrays import shards_in
from sslbench.data.sources import dataset_name, open_dataset
from sslbench.data.splitting import ROLES, stratified_split
from sslbench.encoders.cache import Features
from sslbench.evaluation.benchmark import Benchmark, NotApplicable
from sslbench.evaluation.feature_files import FeaturesFile
from sslbench.runtime.errors import UsageError
from sslbench.runtime.files import absolute, cache_root
from sslbench.runtime.log import logger

T = TypeVar("T")
Label = str | int | None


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
                logger.info(f"Files that are not images are left out: {len(listing.others):,}.")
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
    by_name = {k: s for k, s in dataset.splits.items() if not k.startswith(("train_", UNLABELED))}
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
