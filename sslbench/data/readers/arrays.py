"""A user's images as NumPy arrays: one file, or a folder of shards."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from sslbench.data.dataset import ArrayImages, Pixels
from sslbench.data.listing import Listing, natural_order, normalised
from sslbench.data.splitting import ROLES, Part
from sslbench.runtime.errors import UsageError

SUFFIXES = (".npz", ".npy")

# Each name of an array of images, with that of its labels and its split. x and y are Keras's.
_KEYS = {
    "images": ("labels", None),
    **{f"{word}_images": (f"{word}_labels", role) for word, role in ROLES.items()},
    **{f"x_{word}": (f"y_{word}", role) for word, role in ROLES.items()},
}

_Shard = tuple[Pixels, list[str] | None, list[str]]
"""Pixels, class names and image names."""


def read_arrays(files: Sequence[Path]) -> dict[str, Part]:
    """Files named ``train*``, ``val*`` or ``test*`` are shards of that split."""
    files = sorted(files, key=lambda file: natural_order(file.name))
    roles = [_role_of(file.name) for file in files]
    if None in roles and any(roles):
        raise UsageError(
            f"{files[roles.index(None)]} belongs to no split. "
            "Start its name with train, val or test, or move it away."
        )
    shards: dict[str, list[_Shard]] = defaultdict(list)
    declared: list[str] = []
    for file, file_role in zip(files, roles, strict=True):
        arrays = _load(file)
        classes = declared_classes(arrays.get("classes", ()), f"'classes' in {file}")
        declared += classes
        if not (keys := [key for key in _KEYS if key in arrays]):
            raise UsageError(
                f"{file} has no array named 'images' or 'train_images'. Save the images under one "
                "of these names; embeddings go to --features."
            )
        for key in keys:
            pixels, labels = rgb_pixels(arrays[key], f"'{key}' in {file}"), None
            labels_key, role = _KEYS[key]
            if labels_key in arrays:
                labels = class_names(arrays[labels_key], classes, f"'{labels_key}' in {file}")
                if len(labels) != len(pixels):
                    raise UsageError(
                        f"{file} has {len(pixels):,} images but {len(labels):,} labels. "
                        "Save one label for each image."
                    )
            names = [] if role else _texts(arrays.get("filenames", ()))
            shards[role or file_role or "train"].append((pixels, labels, names))
    return {
        role: _join(f"{role} arrays in {files[0].parent}", group, declared)
        for role, group in shards.items()
    }


def shards_in(listing: Listing) -> list[str]:
    """A folder's array files, if they are its data and its images are not."""
    shards = [n for n in listing.others if "/" not in n and n.lower().endswith(SUFFIXES)]
    # A preview beside the shards is no dataset, and neither are embeddings beside class folders.
    outnumber_images = any(map(_role_of, shards)) and len(listing.images) <= len(shards)
    return shards if outnumber_images or not listing.images else []


def _role_of(file_name: str) -> str | None:
    return next((role for word, role in ROLES.items() if file_name.lower().startswith(word)), None)


def _load(file: Path) -> Mapping[str, NDArray[Any]]:
    wanted = {"classes", "filenames", *_KEYS, *(labels for labels, _ in _KEYS.values())}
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


def rgb_pixels(images: NDArray[Any], origin: str) -> Pixels:
    """uint8 (N, H, W, 3), from colour or grey images with their channels first or last."""
    shape = images.shape
    if images.ndim == 4 and shape[3] not in (1, 3) and shape[1] in (1, 3):
        images = images.transpose(0, 2, 3, 1)
    if images.ndim == 4 and images.shape[3] == 1:
        images = images[..., 0]
    if not (images.size and images.ndim >= 3 and images.shape[3:] in ((), (3,))):
        raise UsageError(
            f"{origin} has the shape {shape}. Give at least one image, as (N, height, width, 3) "
            "or, in greyscale, (N, height, width)."
        )
    if images.dtype != np.uint8:
        is_scaled = images.dtype.kind in "fb"
        # Rounded first, since resizing in floats can overshoot 1 by a hair.
        levels = np.rint(images * np.float32(255)) if is_scaled else images
        if not (levels.dtype.kind in "iuf" and levels.min() >= 0 and levels.max() <= 255):
            raise UsageError(
                f"{origin} holds {images.dtype} values outside 0 to {1 if is_scaled else 255}. "
                "Give the pixels as uint8 or as floats from 0 to 1, not normalised."
            )
        images = levels.astype(np.uint8)
    return np.stack([images] * 3, axis=-1) if images.ndim == 3 else np.ascontiguousarray(images)


def _texts(values: ArrayLike) -> list[str]:
    return [
        normalised(value.decode(errors="backslashreplace") if type(value) is bytes else str(value))
        for value in np.ravel(values).tolist()
    ]


def declared_classes(names: ArrayLike, origin: str) -> list[str]:
    classes = _texts(names)
    if twice := [label for label, count in Counter(classes).items() if count > 1]:
        raise UsageError(f"{origin} holds '{twice[0]}' twice. Give each class a name of its own.")
    return classes


def class_names(labels: NDArray[Any], classes: list[str], origin: str) -> list[str]:
    """The name of each label: itself, or for a number its entry in any ``classes``."""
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
    if not classes:
        return _texts(numbers)
    if len(outside := numbers[(numbers < 0) | (numbers >= len(classes))]):
        raise UsageError(
            f"{origin} holds {outside[0]}, but 'classes' names only 0 to {len(classes) - 1}. "
            "Count labels from 0, and name every class."
        )
    return [classes[number] for number in numbers]


def _join(origin: str, shards: list[_Shard], classes: list[str]) -> Part:
    if len(sizes := {pixels.shape[1:3] for pixels, _, _ in shards}) > 1:
        raise UsageError(f"The {origin} differ in image size: {sorted(sizes)}. Resize them alike.")
    if len({labels is None for _, labels, _ in shards}) > 1:
        raise UsageError(f"Only some of the {origin} have labels. Label all or none.")
    pixels = np.concatenate([shard[0] for shard in shards]) if len(shards) > 1 else shards[0][0]
    labels = [label for _, labels, _ in shards for label in labels or ()]
    names = [name for _, _, names in shards for name in names]
    images = ArrayImages(pixels, names if len(names) == len(pixels) else None)
    return Part(images, labels or None, classes)
