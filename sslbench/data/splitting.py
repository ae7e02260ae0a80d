"""From a user's images, class names and split names to a Dataset."""

import hashlib
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from sslbench.data.dataset import Dataset, Images, Split
from sslbench.data.files import FileImages
from sslbench.runtime.errors import UsageError, some_of
from sslbench.runtime.log import logger

TEST_SHARE = 0.2

Role = Literal["train", "val", "test"]
ROLES: Mapping[str, Role] = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}


@dataclass(frozen=True)
class Part:
    """Images with the name of each one's class, if they have any."""

    images: Images
    labels: Sequence[str] | None = None

    def select(self, indices: NDArray[np.int64]) -> "Part":
        labels = self.labels and [self.labels[index] for index in indices.tolist()]
        return Part(self.images.select(indices), labels)


def assemble(
    name: str,
    parts: Mapping[Role, Part],
    *,
    skip_corrupt: bool = False,
    class_order: Sequence[str] | None = None,
) -> Dataset:
    """Match classes by name, and hold out test images if the user set none aside.

    Args:
        class_order: every class that occurs, if they are not to be sorted by name.
    """
    used = _used_parts(name, parts)
    listed = sum(len(part.images) for part in used)
    if skip_corrupt:
        used = [
            part.select(part.images.readable()) if isinstance(part.images, FileImages) else part
            for part in used
        ]
    skipped = listed - sum(len(part.images) for part in used)
    if used[0].labels is None:
        return Dataset(name, {"train": Split(used[0].images)}, skipped_images=skipped)

    present = set(used[0].labels)
    classes = [label for label in class_order or sorted(present) if label in present]
    _warn_of_lookalikes(name, classes)
    train, *held_out = (numbered(name, part, classes) for part in used)
    if held_out:
        splits = {"train": train, "test": held_out[0]}
    else:
        splits = stratified_split(train)
        if "test" not in splits:
            logger.info(
                f"{name} has one image in each class, so none can be tested. Labels are unused."
            )
            return Dataset(name, {"train": Split(train.images)}, skipped_images=skipped)
        logger.info(
            f"{name} has no labelled test split, so {len(splits['test']):,} of its "
            f"{len(train):,} images are held out, the same ones every time."
        )
    return Dataset(name, splits, tuple(classes), skipped_images=skipped)


def numbered(dataset: str, part: Part, classes: Sequence[str]) -> Split:
    """The split whose labels index ``classes``, which are those of the training images."""
    assert part.labels is not None
    index = {label: number for number, label in enumerate(classes)}
    if unknown := sorted(set(part.labels) - set(classes)):
        names = some_of((f"'{label}'" for label in unknown), 5)
        raise UsageError(
            f"{dataset} has test images but no training images of {names}. "
            "Check the spelling, add training images, or remove the class."
        )
    return Split(part.images, np.array([index[label] for label in part.labels], np.int64))


def stratified_split(whole: Split) -> dict[str, Split]:
    """``train``, and as ``test`` a fifth of each class, at least one image but never all.

    A hash of each image's name stands in for a random generator: it is the same on every machine
    and in every NumPy, and adding an image moves at most one other.
    """
    assert whole.labels is not None
    names = (whole.images.name(index).encode(errors="replace") for index in range(len(whole)))
    draws = b"".join(hashlib.blake2s(name, digest_size=8).digest() for name in names)
    sizes = np.bincount(whole.labels)
    quotas = np.minimum(np.rint(sizes * TEST_SHARE).clip(min=1), sizes - 1)
    is_test = places_in_class(whole.labels, np.frombuffer(draws, "<u8")) < quotas[whole.labels]
    rows = {"train": np.flatnonzero(~is_test), "test": np.flatnonzero(is_test)}
    return {name: whole.select(chosen) for name, chosen in rows.items() if len(chosen)}


def places_in_class(labels: NDArray[Any], draws: NDArray[Any]) -> NDArray[np.int64]:
    """(N,) each row's place within its class, when the rows are ordered by ``draws`` (N,)."""
    order = np.lexsort((draws, labels))
    sizes = np.bincount(labels)
    places = np.empty(len(labels), np.int64)
    places[order] = np.arange(len(labels)) - np.repeat(sizes.cumsum() - sizes, sizes)
    return places


def _warn_of_lookalikes(name: str, classes: Sequence[str]) -> None:
    spellings: dict[str | float, str] = {}
    for label in classes:
        if (other := spellings.setdefault(_gist(label), label)) != label:
            logger.warning(
                f"'{other}' and '{label}' are two classes of {name}. If not, spell them alike."
            )
            return


def _gist(label: str) -> str | float:
    """What a label has in common with its other spellings: ``Cat`` and ``cat``, 7 and 7.0."""
    try:
        return float(label)
    except ValueError:
        return " ".join(unicodedata.normalize("NFKC", label).casefold().split())


def _used_parts(name: str, parts: Mapping[Role, Part]) -> list[Part]:
    """The training part, then the part to test on if there is one."""
    if "train" not in parts:
        if len(parts) > 1:
            raise UsageError(f"{name} has val and test splits but no train split. Add one.")
        return list(parts.values())
    candidates: tuple[Role, ...] = ("test", "val")
    scored = [role for role in candidates if role in parts and parts[role].labels is not None]
    if scored and parts["train"].labels is None:
        raise UsageError(
            f"{name} has classes in its {scored[0]} split but none in train. "
            "Label the training images too."
        )
    for role in candidates:
        if role in parts and role not in scored[:1]:
            reason = "test is scored" if role in scored else "it has no labels"
            logger.info(f"The {role} split of {name} is not used, as {reason}.")
    return [parts["train"], *(parts[role] for role in scored[:1])]
