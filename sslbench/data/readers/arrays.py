"""A user's images as NumPy arrays: one file, or a folder of shards."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sslbench.data.dataset import ArrayImages, Dataset
from sslbench.data.listing import Listing, natural_order, normalised
from sslbench.data.splitting import ROLES, Part, Role, assemble
from sslbench.runtime.errors import UsageError

SUFFIXES = (".npz", ".npy")

# Arrays of images and of labels in a file that holds several splits; the second is Keras's way.
_SPLIT_KEYS = (("{}_images", "{}_labels"), ("x_{}", "y_{}"))

_Shard = tuple[NDArray[np.uint8], list[str] | None, list[str]]
"""Pixels, class names and image names."""


def read_arrays(name: str, files: Sequence[Path]) -> Dataset:
    """Files named ``train*``, ``val*`` or ``test*`` are shards of that split."""
    files = sorted(files, key=lambda file: natural_order(file.name))
    roles = [_role_of(file.name) for file in files]
    if None in roles and any(roles):
        raise UsageError(
            f"{files[roles.index(None)]} belongs to no split. "
            "Start its name with train, val or test, or move it away."
        )
    shards: dict[Role, list[_Shard]] = defaultdict(list)
    declared: list[str] = []
    for file, file_role in zip(files, roles, strict=True):
        arrays = _load(file)
        classes = _texts(arrays["classes"]) if "classes" in arrays else None
        if twice := [label for label, count in Counter(classes).items() if count > 1]:
            raise UsageError(
                f"'classes' in {file} holds '{twice[0]}' twice. Give each class a name of its own."
            )
        declared += classes or []
        for role, images_key, labels_key in _contents(file, arrays, file_role or "train"):
            pixels = _rgb(arrays[images_key], f"'{images_key}' in {file}")
            labels = None
            if labels_key in arrays:
                labels = _labels(arrays[labels_key], classes, f"'{labels_key}' in {file}")
                if len(labels) != len(pixels):
                    raise UsageError(
                        f"{file} has {len(pixels):,} images but {len(labels):,} labels. "
                        "Save one label for each image."
                    )
            names = _texts(arrays.get("filenames", np.empty(0))) if images_key == "images" else []
            shards[role].append((pixels, labels, names))
    parts = {role: _join(f"{role} files of {name}", group) for role, group in shards.items()}
    found = sorted({label for part in parts.values() for label in part.labels or ()})
    if all(re.fullmatch(r"-?\d+", label) for label in found):
        found.sort(key=int)
    return assemble(name, parts, class_order=list(dict.fromkeys(declared + found)))


def shards_in(listing: Listing) -> list[str]:
    """A folder's array files, if they are its data and its images are not."""
    shards = [n for n in listing.others if "/" not in n and n.lower().endswith(SUFFIXES)]
    # A preview beside the shards is no dataset, and neither are embeddings beside class folders.
    outnumber_images = any(map(_role_of, shards)) and len(listing.images) <= len(shards)
    return shards if outnumber_images or not listing.images else []


def grey_to_rgb(pixels: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """(N, H, W) to (N, H, W, 3)."""
    return np.stack([pixels] * 3, axis=-1)


def _role_of(file_name: str) -> Role | None:
    return next((role for word, role in ROLES.items() if file_name.lower().startswith(word)), None)


def _load(file: Path) -> dict[str, NDArray[Any]]:
    wanted = {"images", "labels", "classes", "filenames"}
    wanted |= {key.format(word) for keys in _SPLIT_KEYS for key in keys for word in ROLES}
    try:
        with file.open("rb") as opened:
            content = np.load(opened, allow_pickle=False)
            if isinstance(content, np.ndarray):
                return {"images": content}
            return {key: content[key] for key in content if key in wanted}
    except MemoryError as error:
        raise UsageError(f"{file} does not fit in memory. Use a folder of images.") from error
    except Exception as error:  # NumPy, zipfile and zlib each have their own.
        raise UsageError(
            f"Cannot read {file}: it is damaged, holds Python objects, or is no NumPy file. "
            "Save arrays of numbers or strings with numpy.savez."
        ) from error


def _contents(file: Path, arrays: Mapping[str, Any], role: Role) -> Iterator[tuple[Role, str, str]]:
    """Each split in the file, with the keys of its images and labels."""
    found = [(role, "images", "labels")]
    for images, labels in _SPLIT_KEYS:
        found += [(ROLES[word], images.format(word), labels.format(word)) for word in ROLES]
    if not any(key in arrays for _, key, _ in found):
        raise UsageError(
            f"{file} has no array named 'images' or 'train_images'. Save the images under one of "
            "these names; embeddings go to --features."
        )
    return (content for content in found if content[1] in arrays)


def _rgb(images: NDArray[Any], origin: str) -> NDArray[np.uint8]:
    shape = images.shape
    if images.ndim == 4 and shape[3] not in (1, 3) and shape[1] in (1, 3):
        images = images.transpose(0, 2, 3, 1)
    if images.ndim == 4 and images.shape[3] == 1:
        images = images[..., 0]
    if not (images.size and images.ndim >= 3 and images.shape[3:] in ((), (3,))):
        raise UsageError(
            f"{origin} has the shape {shape}. Save at least one image, as (N, height, width, 3) "
            "or, in greyscale, (N, height, width)."
        )
    if images.dtype != np.uint8:
        white = 255 if images.dtype.kind in "iu" else 1
        if not (images.dtype.kind in "iufb" and images.min() >= 0 and images.max() <= white):
            raise UsageError(
                f"{origin} holds {images.dtype} values outside 0 to {white}. "
                "Save the pixels as uint8 from 0 to 255, not normalised."
            )
        images = (images if white == 255 else np.rint(images * np.float32(255))).astype(np.uint8)
    return grey_to_rgb(images) if images.ndim == 3 else np.ascontiguousarray(images)


def _texts(values: NDArray[Any]) -> list[str]:
    return [
        normalised(value.decode(errors="backslashreplace") if type(value) is bytes else str(value))
        for value in values.ravel().tolist()
    ]


def _labels(labels: NDArray[Any], classes: list[str] | None, origin: str) -> list[str]:
    if labels.shape[1:] not in ((), (1,)):
        raise UsageError(f"{origin} has the shape {labels.shape}. Save one class for each image.")
    if labels.dtype.kind in "US":
        return _texts(labels)
    is_whole = labels.dtype.kind in "iub" or (
        labels.dtype.kind == "f" and np.isfinite(labels).all() and not (labels % 1).any()
    )
    if not is_whole:
        raise UsageError(f"{origin} must hold whole numbers or class names.")
    numbers = labels.astype(np.int64).ravel()
    if classes is None:
        return _texts(numbers)
    if len(outside := numbers[(numbers < 0) | (numbers >= len(classes))]):
        raise UsageError(
            f"{origin} holds {outside[0]}, but 'classes' names only 0 to {len(classes) - 1}. "
            "Count labels from 0, and name every class."
        )
    return [classes[number] for number in numbers]


def _join(origin: str, shards: list[_Shard]) -> Part:
    if len(sizes := {pixels.shape[1:3] for pixels, _, _ in shards}) > 1:
        raise UsageError(f"The {origin} differ in image size: {sorted(sizes)}. Resize them alike.")
    if len({labels is None for _, labels, _ in shards}) > 1:
        raise UsageError(f"Only some of the {origin} have labels. Label all or none.")
    pixels = np.concatenate([shard[0] for shard in shards]) if len(shards) > 1 else shards[0][0]
    labels = [label for _, labels, _ in shards for label in labels or ()]
    names = [name for _, _, names in shards for name in names]
    return Part(ArrayImages(pixels, names if len(names) == len(pixels) else None), labels or None)
