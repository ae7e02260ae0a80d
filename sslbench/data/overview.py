"""What ``sslbench data`` tells of each dataset."""

from dataclasses import dataclass
from typing import Literal

from sslbench.data.catalogue import catalogue
from sslbench.data.dataset import Dataset
from sslbench.data.sources import DatasetAbsent, dataset_name, open_dataset
from sslbench.runtime.errors import RunError, UsageError


@dataclass(frozen=True)
class Finding:
    """The state of one dataset, with its counts or with what to do."""

    name: str
    status: Literal["ready", "subset", "absent", "broken", "failed"]
    detail: str


def examine(source: str, *, download: bool, skip_corrupt: bool) -> Finding:
    """A fault in a named dataset is a finding. One in the user's own files is raised."""
    name = dataset_name(source)
    try:
        dataset = open_dataset(source, download=download, skip_corrupt=skip_corrupt)
    except (UsageError, RunError) as error:
        if name is None:
            raise
        if isinstance(error, DatasetAbsent):
            return Finding(name, "absent", str(error))
        return Finding(name, "broken" if isinstance(error, UsageError) else "failed", str(error))
    return Finding(dataset.name, "subset" if dataset.is_subset else "ready", _counts(dataset))


def _counts(dataset: Dataset) -> str:
    entry = catalogue().get(dataset.name) if dataset.is_named else None
    official = entry.counts if entry else {}
    parts = []
    for key, split in dataset.splits.items():
        short = f" of {official[key]:,}" if official.get(key, len(split)) != len(split) else ""
        parts.append(f"{key} {len(split):,}{short}")
    if "train" in dataset.splits:
        parts.append(f"{len(dataset.classes):,} classes" if dataset.classes else "no labels")
    if dataset.skipped_images:
        parts.append(f"{dataset.skipped_images:,} unreadable left out")
    if entry and official.keys() - dataset.splits.keys():
        files = " and ".join(extra.file_name for extra in entry.extras)
        parts.append(f"--download adds {files}")
    return ", ".join(parts)
