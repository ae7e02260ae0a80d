"""From what a user gives as ``--data`` to a Dataset."""

import os
from pathlib import Path

from sslbench.data import arrays
from sslbench.data.dataset import Dataset
from sslbench.data.digits import read_digits
from sslbench.data.folders import read_folder
from sslbench.data.listing import list_files
from sslbench.errors import UsageError


class DatasetAbsent(UsageError):
    """A named dataset that is not under the data root."""


def is_present(name: str) -> bool:
    return name == "digits"


def open_dataset(
    source: str | Path, *, download: bool = False, skip_corrupt: bool = False
) -> Dataset:
    if source == "digits":
        return read_digits()
    path = Path(os.path.abspath(Path(source).expanduser()))
    if not path.exists():
        raise UsageError(f"There is no file or folder {source}. Check the path.")
    if path.is_file():
        return arrays.read_arrays(path.stem, [path])
    listing = list_files(path)
    if listing.images:
        return read_folder(path, listing, skip_corrupt)
    if shards := [path / name for name in listing.others if name.endswith(arrays.SUFFIXES)]:
        return arrays.read_arrays(path.name, shards)
    raise UsageError(f"There are no images in {source}. Check the path.")
