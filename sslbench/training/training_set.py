"""The images that a run trains on, and finding the same ones again when it resumes."""

import hashlib
from contextlib import suppress
from typing import Any, Self

import numpy as np

from sslbench.data.dataset import Dataset, Split
from sslbench.runtime.errors import UsageError, some_of
from sslbench.runtime.log import logger


class TrainingSet:
    """Each image keeps its row for the whole run, since methods keep state by row.

    So an image that turns out to be unreadable is not left out: another stands in for it.

    Attributes:
        split: the rows, with labels only for a method that needs them.
        monitored: what each epoch's figures are measured on.
        id: tells whether two runs have the same images.
    """

    def __init__(self, dataset: Dataset, listed: Split, needs_labels: bool) -> None:
        if needs_labels and (listed.labels is None or listed.labels.ndim > 1):
            raise UsageError(
                f"This method needs one label for each image, and {dataset.name} has not. Give "
                "--data with a folder for each class."
            )
        self.dataset = dataset
        self._listed = listed
        self._needs_labels = needs_labels
        self._rows = np.arange(len(listed))
        """For each of the run's rows, that of the listed images; -1 for one that is gone."""
        self._unreadable: dict[str, int] = {}
        """The run's rows, by name, of the images that stopped it. Their files may since differ."""
        self._others_id = self.id = ""
        self._use(listed)

    @classmethod
    def of(cls, dataset: Dataset, needs_labels: bool) -> Self:
        listed = dataset.splits["train"] if needs_labels else dataset.pretraining
        data = cls(dataset, listed, needs_labels)
        data._others_id = data.id = data._digest(listed)
        return data

    @classmethod
    def resumed(
        cls, dataset: Dataset, needs_labels: bool, saved: dict[str, Any], skip_corrupt: bool
    ) -> Self | None:
        """The images of a saved run, if the dataset has them."""
        for listed in dict.fromkeys([dataset.splits["train"], dataset.pretraining]):
            data = cls(dataset, listed, needs_labels)
            data.id, data._unreadable = saved["data_id"], saved.get("unreadable", {})
            data._others_id = saved.get("others_id", data.id)
            others, present = data._apart()
            if data._digest(others) == data._others_id:
                data._restore_rows(present, skip_corrupt)
                return data
        return None

    def mark_unreadable(self, name: str) -> None:
        """Let this image be mended, removed or skipped when the run resumes."""
        before = self._unreadable
        self._unreadable = before | {name: -1}
        with suppress(UsageError, KeyError):  # If more is amiss, only the data as it was will do.
            others, present = self._apart()
            self._others_id = self._digest(others)
            before = before | {name: int((self._rows == present[name]).argmax())}
        self._unreadable = before

    def state_dict(self) -> dict[str, Any]:
        return {"data_id": self.id, "unreadable": self._unreadable, "others_id": self._others_id}

    def _use(self, split: Split) -> None:
        train = self.dataset.splits["train"]
        self.monitored = split if self._listed is train else train
        self.split = split if self._needs_labels else Split(split.images)

    def _digest(self, split: Split) -> str:
        if not self._needs_labels:
            return split.sampled_digest
        labels = np.asarray(split.labels, "<i8").tobytes()
        return hashlib.sha256(split.sampled_digest.encode() + labels).hexdigest()

    def _apart(self) -> tuple[Split, dict[str, int]]:
        """The listed images that never stopped the run, and the listed rows of those that did."""
        if not self._unreadable:
            return self._listed, {}
        names = enumerate(map(self._listed.images.name, range(len(self._listed))))
        present = {name: row for row, name in names if name in self._unreadable}
        others = np.delete(np.arange(len(self._listed)), list(present.values()))
        return self._listed.select(others), present

    def _restore_rows(self, present: dict[str, int], skip_corrupt: bool) -> None:
        rows = np.delete(self._rows, list(present.values()))
        for name, row in sorted(self._unreadable.items(), key=lambda item: item[1]):
            rows = np.insert(rows, row, present.get(name, -1))
        self._rows, is_usable = rows, rows >= 0
        if skip_corrupt and (readable := getattr(self._listed.images, "readable", None)):
            is_usable &= np.isin(rows, readable())
        if is_usable.all():
            return
        usable = np.flatnonzero(is_usable)
        self._use(
            self._listed.select(rows[usable[usable.searchsorted(range(len(rows)), "right") - 1]])
        )
        gone = [name for name in self._unreadable if name not in present]
        lost = [self._listed.images.name(row) for row in rows[~is_usable & (rows >= 0)]]
        logger.warning(f"For the rest of the run, others stand in for {some_of(gone + lost)}.")
