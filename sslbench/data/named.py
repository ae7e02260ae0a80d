"""Opening a named dataset under the data root."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from sslbench.data.catalogue import Entry
from sslbench.data.dataset import Dataset
from sslbench.data.files import FileImages
from sslbench.data.readers import annotated, imagenet, instances, packed
from sslbench.data.readers.layouts import Contents, read_class_folders
from sslbench.runtime import downloads
from sslbench.runtime.errors import RunError, UsageError
from sslbench.runtime.log import logger

READERS: dict[str, Callable[[Path], Contents]] = {
    "imagenet": imagenet.read_imagenet,
    "cifar10": packed.read_cifar10,
    "cifar100": packed.read_cifar100,
    "pets": annotated.read_pets,
    "flowers102": annotated.read_flowers102,
    "aircraft": annotated.read_aircraft,
    "cars": annotated.read_cars,
    "country211": read_class_folders,
    "food101": annotated.read_food101,
    "stl10": packed.read_stl10,
    "gtsrb": annotated.read_gtsrb,
    "voc07": annotated.read_voc07,
    "inat2018": annotated.read_inat2018,
    "roxford5k": partial(instances.read_revisited, "roxford5k"),
    "rparis6k": partial(instances.read_revisited, "rparis6k"),
    "copydays": instances.read_copydays,
    "mnist": packed.read_mnist,
    "fashion_mnist": packed.read_fashion_mnist,
    "usps": packed.read_usps,
}


def read_named(entry: Entry, folder: Path, skip_corrupt: bool) -> Dataset:
    contents, skipped = READERS[entry.name](folder), 0
    if skip_corrupt:
        contents, skipped = _without_corrupt(contents)
    sizes = {key: (len(split), entry.counts[key]) for key, split in contents.splits.items()}
    return Dataset(
        entry.name,
        contents.splits,
        tuple(contents.classes),
        is_named=True,
        partial_splits={key: pair for key, pair in sizes.items() if pair[0] != pair[1]},
        skipped_images=skipped,
        relevance=contents.relevance,
    )


def fetch_extras(entry: Entry, folder: Path) -> None:
    """The dataset is of use without these, so a failure is only a warning."""
    for extra in entry.extras:
        if not imagenet.find_list(folder, extra.file_name):
            try:
                downloads.download(extra.url, folder / extra.file_name, md5=extra.md5)
            except (RunError, UsageError) as error:
                logger.warning(str(error))


def _without_corrupt(contents: Contents) -> tuple[Contents, int]:
    """What is left, and how many images were dropped."""
    kept = {
        key: split.images.readable()
        for key, split in contents.splits.items()
        if isinstance(split.images, FileImages)
    }
    splits = {key: contents.splits[key].select(rows) for key, rows in kept.items()}
    skipped = sum(
        len(contents.splits[key]) - len(rows)
        for key, rows in kept.items()
        if key not in imagenet.LISTS  # Their images are counted in train.
    )
    relevance = contents.relevance
    if relevance is not None:
        relevance = relevance[np.ix_(kept["query"], kept["database"])]
    return replace(contents, splits={**contents.splits, **splits}, relevance=relevance), skipped
