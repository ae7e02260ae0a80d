"""From what a user gives as ``--data`` to a Dataset.

A bare name such as ``cifar10`` is always the named dataset, whatever the working folder holds.
``./cifar10``, or any ``Path``, is the user's own files.
"""

import os
from difflib import get_close_matches
from pathlib import Path

from sslbench.data.catalogue import Entry, catalogue
from sslbench.data.dataset import Dataset
from sslbench.data.fetching import fetch
from sslbench.data.listing import list_files, normalised
from sslbench.data.named import fetch_extras, read_named
from sslbench.data.readers import arrays, manifest
from sslbench.data.readers.folders import read_folder
from sslbench.data.readers.packed import read_digits
from sslbench.runtime.errors import UsageError
from sslbench.runtime.files import absolute, data_root
from sslbench.runtime.log import logger

EMBEDDED = "digits"


class DatasetAbsent(UsageError):
    """A named dataset that is not under the data root. The message says how to get it."""


def dataset_names() -> list[str]:
    return [EMBEDDED, *catalogue()]


def dataset_name(source: str | Path) -> str | None:
    """The named dataset that ``source`` means. ``CIFAR-10`` will do, unless it is a path."""
    if not isinstance(source, str):
        return None
    if source in dataset_names():
        return source
    if os.path.lexists(source):
        return None
    return next((name for name in dataset_names() if _loosely(name) == _loosely(source)), None)


def is_present(name: str) -> bool:
    """Whether a named dataset is under the data root. No file is read."""
    return name == EMBEDDED or (name in catalogue() and catalogue()[name].locate() is not None)


def open_dataset(
    source: str | Path, *, download: bool = False, skip_corrupt: bool = False
) -> Dataset:
    """Open a named dataset, a folder of images, a CSV file, or array files.

    No image file is hashed or decoded yet, unless ``skip_corrupt`` asks to find the bad ones.
    """
    name = dataset_name(source)
    if name is None:
        return _open_path(source, skip_corrupt)
    if name == EMBEDDED:
        dataset = read_digits()
    else:
        dataset = _open_named(catalogue()[name], download, skip_corrupt)
    namesake = Path(name)
    if namesake.exists() and data_root().resolve() != Path.cwd():
        logger.info(f"'{name}' is the named dataset. For the files in this folder, write ./{name}")
    return dataset


def _open_named(entry: Entry, download: bool, skip_corrupt: bool) -> Dataset:
    if download and entry.downloads and not entry.locate():
        fetch(entry)
        if entry.remark:
            logger.info(f"{entry.title}: {entry.remark}")
    if (folder := entry.locate()) is None:
        message = f"{entry.why_absent()} {entry.how_to_get()}"
        for own in (f"./{entry.name}", str(data_root() / entry.name)):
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
    return dataset


def _open_path(source: str | Path, skip_corrupt: bool) -> Dataset:
    path = absolute(source)
    if source == "" or not os.path.exists(path):  # noqa: PTH110
        nearest = get_close_matches(str(source).lower(), dataset_names(), n=1)
        hint = f"Did you mean '{nearest[0]}'?" if nearest else "'sslbench data' lists the names."
        raise UsageError(f"'{source}' is no file, folder or dataset name. Check the path. {hint}")
    if not path.is_dir():
        if path.suffix.lower() in arrays.SUFFIXES:
            return arrays.read_arrays(normalised(path.stem), [path])
        if path.suffix.lower() in manifest.SUFFIXES:
            return manifest.read_manifest(path, skip_corrupt)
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
    if shards := arrays.shards_in(listing):
        return arrays.read_arrays(normalised(path.name), [path / name for name in shards])
    if not listing.images:
        example = f", only files such as {listing.others[0]}" if listing.others else ""
        raise UsageError(f"There are no images in {source}{example}. Check the path.")
    return read_folder(path, listing, skip_corrupt)


def _loosely(name: str) -> str:
    return name.lower().replace("-", "").replace("_", "")
