"""From what a user gives as ``data`` to a Dataset.

A bare name such as ``cifar10`` is always the named dataset, whatever the working folder holds.
``./cifar10``, or any ``Path``, is the user's own files.
"""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, TypeAlias

import numpy as np

from sslbench.data.catalogue import Entry, catalogue, fetch, fetch_extras
from sslbench.data.dataset import UNLABELED, Dataset
from sslbench.data.files import FileImages
from sslbench.data.listing import list_files, normalised
from sslbench.data.readers import arrays, manifest, objects
from sslbench.data.readers.folders import read_folder
from sslbench.data.splitting import ROLES, Part, assemble
from sslbench.runtime.errors import UsageError
from sslbench.runtime.files import absolute, data_root
from sslbench.runtime.log import logger

Data: TypeAlias = str | Path | objects.Indexable | Mapping[str, str | Path | objects.Indexable]
"""A dataset's name, a path, an object that holds images, or split names with a path or object."""

EMBEDDED = next(name for name, entry in catalogue().items() if not entry.needs)
"""The named dataset that needs no files."""

_SPLITS = ROLES | dict.fromkeys(("unlabeled", "unlabelled"), UNLABELED)


class DatasetAbsent(UsageError):
    """A named dataset that is not under the data root. The message says how to get it."""


def dataset_names() -> list[str]:
    return list(catalogue())


def dataset_name(source: Data) -> str | None:
    """The named dataset that ``source`` means. ``CIFAR-10`` will do, unless it is a path."""
    if not isinstance(source, str) or (source not in catalogue() and os.path.lexists(source)):
        return None
    return next((name for name in catalogue() if _loosely(name) == _loosely(source)), None)


def _loosely(name: str) -> str:
    return name.lower().replace("-", "").replace("_", "")


def is_present(name: str) -> bool:
    """Whether a named dataset is under the data root. No file is read."""
    return name in catalogue() and catalogue()[name].locate() is not None


def default_training_data() -> str:
    """The named dataset that training takes when it is given none."""
    ranks = {name: entry.default_rank for name, entry in catalogue().items() if entry.default_rank}
    return min(filter(is_present, ranks), key=ranks.__getitem__)


def several(data: Data | Iterable[Data] | None) -> list[Data]:
    """The datasets in an argument that takes any number. A list of images or of pairs is one."""
    given: Any = data
    if isinstance(given, list | tuple) or objects.is_plain_iterable(given):
        given = list(given)
        return [given] if given and objects.is_item(given[0]) else given
    return [] if given is None else [given]


def open_dataset(
    source: Data, *, download: bool = False, skip_corrupt: bool = False, every_image: bool = False
) -> Dataset:
    """Open a named dataset, a folder of images, a CSV file, array files or an object.

    No image file is hashed or decoded yet, unless ``skip_corrupt`` asks to find the bad ones. An
    object is read whole. With ``every_image``, the user's data keeps the splits that no benchmark
    would score, and need not be fit for scoring.
    """
    if name := dataset_name(source):
        return _open_named(catalogue()[name], download, skip_corrupt)
    read = _read_splits if isinstance(source, Mapping) else _read
    name, parts = read(source, skip_corrupt, every_image)
    dataset = assemble(name, parts, skip_corrupt=skip_corrupt, every_image=every_image)
    is_path = isinstance(source, str | os.PathLike)
    return replace(dataset, location=str(absolute(str(source)).resolve()) if is_path else None)


def _open_named(entry: Entry, download: bool, skip_corrupt: bool) -> Dataset:
    if download and entry.downloads and not entry.locate():
        fetch(entry)
        if entry.remark:
            logger.info(f"{entry.title}: {entry.remark}")
    name = entry.name
    if (folder := entry.locate()) is None:
        message = f"{entry.why_absent()} {entry.how_to_get()}"
        for own in (f"./{name}", str(data_root() / name)):
            if Path(own).exists():
                raise DatasetAbsent(f"{message} To read {own} as your own files, give that path.")
        raise DatasetAbsent(message)
    if download:
        fetch_extras(entry, folder)
    dataset = read_named(entry, folder, skip_corrupt)
    if dataset.is_subset:
        counts = ", ".join(
            f"{key} has {size:,} images for the official {official:,}"
            for key, (size, official) in dataset.partial_splits.items()
        )
        logger.warning(f"This copy of {entry.title} is marked as a subset: {counts}.")
    if Path(name).exists() and data_root().resolve() != Path.cwd():
        logger.info(f"'{name}' is the named dataset. For the files in this folder, write ./{name}")
    hints = {key: hint for key, hint in entry.hints.items() if key not in dataset.splits}
    return replace(dataset, location=name, recipe=entry.recipe, hints=hints)


def read_named(entry: Entry, folder: Path, skip_corrupt: bool) -> Dataset:
    dataset: Dataset = resolve_name(f"sslbench.data.readers.{entry.reader}")(folder, entry)
    splits, kept, skipped = dict(dataset.splits), {}, 0
    for key, split in dataset.splits.items():
        if skip_corrupt and isinstance(split.images, FileImages):
            kept[key] = split.images.readable()
            splits[key] = split.select(kept[key])
            skipped += 0 if is_share_of_train(key) else len(split) - len(splits[key])
    if kept and dataset.relevance is not None:
        relevance = dataset.relevance[np.ix_(kept["query"], kept["database"])]
        dataset = replace(dataset, relevance=relevance)
    sizes = {key: (len(split), entry.counts[key]) for key, split in splits.items()}
    partial = {key: pair for key, pair in sizes.items() if pair[0] != pair[1]}
    return replace(
        dataset, splits=splits, is_named=True, partial_splits=partial, skipped_images=skipped
    )


def is_share_of_train(split: str) -> bool:
    """Whether a named dataset's split repeats images of ``train``, as ``train_1pct`` does."""
    return split.startswith("train_")


def _read_splits(source: Any, skip_corrupt: bool, every_image: bool) -> tuple[str, dict[str, Part]]:
    """A mapping of split names to paths or objects. It takes the name of its training data."""
    members = {_SPLITS.get(str(key).lower(), ""): member for key, member in source.items()}
    if not members or "" in members or len(members) < len(source):
        raise UsageError(
            f"The mapping of splits has the keys {list(map(str, source))}. Give train, and at "
            "most one each of val, test and unlabeled."
        )
    names: list[str] = []
    parts: dict[str, Part] = {}
    for split in sorted(members, key=lambda split: split != "train"):
        member = members[split]
        has_splits = dataset_name(member) or isinstance(member, Mapping)
        name, found = ("", {}) if has_splits else _read(member, skip_corrupt, every_image)
        if has_splits or len(found.keys() - {UNLABELED}) > 1:
            raise UsageError(
                f"What is given as the {split} split has splits of its own. Give it as the whole "
                "dataset, or give one of its splits."
            )
        names.append(name)
        if UNLABELED in found:  # Only some of an object's images have labels.
            is_free = split == "train" and UNLABELED not in members
            parts[UNLABELED if is_free else f"{UNLABELED}_{split}"] = found.pop(UNLABELED)
        [part] = found.values()
        if isinstance(part.images, FileImages) and not part.labels and "train" in parts:
            # The reader passes through a lone class folder, as it does an archive's.
            folder = normalised(part.images.paths.root.name)
            if folder in (parts["train"].labels or ()):
                part = replace(part, labels=[folder] * len(part.images))
        parts[split] = replace(part, labels=None) if split == UNLABELED else part
    return names[0], parts


def _read(source: Any, skip_corrupt: bool, every_image: bool) -> tuple[str, dict[str, Part]]:
    """The name and the parts of a path or an object."""
    if not isinstance(source, str | os.PathLike):
        return objects.read_object(source, skip_corrupt)
    path = absolute(os.fspath(source))
    if source == "" or not os.path.exists(path):  # noqa: PTH110
        nearest = get_close_matches(str(source).lower(), dataset_names(), n=1)
        hint = f"Did you mean '{nearest[0]}'?" if nearest else "'sslbench data' lists the names."
        raise UsageError(f"'{source}' is no file, folder or dataset name. Check the path. {hint}")
    if not path.is_dir():
        if path.suffix.lower() in arrays.SUFFIXES:
            return normalised(path.stem), arrays.read_arrays([path])
        if path.suffix.lower() in manifest.SUFFIXES:
            return normalised(path.stem), manifest.read_manifest(path, skip_corrupt)
        raise UsageError(
            f"{source} is no dataset. Give a folder of images, a .csv file or an .npz file; "
            "unpack an archive, and save a spreadsheet as CSV."
        )
    for entry in catalogue().values():
        if root := entry.root_above(path):
            logger.warning(
                f"{source} is read as your own files, but looks like {entry.title}. For the "
                f"official splits and labels, give the name {entry.name} with --data-root {root}"
            )
    listing = list_files(path)
    shards = arrays.shards_in(listing)
    if not (shards or listing.images):
        example = f", only files such as {listing.others[0]}" if listing.others else ""
        raise UsageError(f"There are no images in {source}{example}. Check the path.")
    if unread := [*(listing.images if shards else ()), *sorted({*listing.others} - {*shards})]:
        kind = "its arrays" if shards else "images"
        logger.info(
            f"Files in {path} that are not {kind} are left out: {len(unread):,}, "
            f"such as {unread[0]}."
        )
    if shards:
        return normalised(path.name), arrays.read_arrays([path / name for name in shards])
    return normalised(path.name), read_folder(path, listing.images, every_image)
