"""Finding the images under a folder, in an order that is the same on every machine."""

import os
import re
import unicodedata
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from sslbench.data.decoding import has_image_header
from sslbench.errors import UsageError

# HEIC and JPEG XL are listed so that they are refused by name, not passed over.
_IMAGE_SUFFIXES = frozenset((
    "jpg", "jpeg", "jpe", "jfif", "mpo", "png", "webp", "tif", "tiff", "bmp", "gif",
    "ppm", "pgm", "pbm", "pnm", "jp2", "avif", "heic", "heif", "jxl",
))  # fmt: skip
_EXTENSION = re.compile(r".\.[A-Za-z]\w{0,6}$")
_CLUTTER = frozenset(("__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin"))
_MOST_ROUTES = 32

_Identity = tuple[int, int]


def normalised(name: str) -> str:
    """One spelling for the two in which systems store an accented letter."""
    return unicodedata.normalize("NFC", name)


def natural_order(name: str) -> str:
    """A key that puts train_2 before train_10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), normalised(name))


def is_clutter(name: str) -> bool:
    """Whether a file or folder is hidden, or was left by an operating system."""
    return name.startswith(".") or name.lower() in _CLUTTER


@dataclass
class Listing:
    """Paths from the folder, with forward slashes, sorted part by part."""

    images: list[str] = field(default_factory=list)
    others: list[str] = field(default_factory=list)


def list_files(folder: Path) -> Listing:
    """Everything under ``folder`` but clutter. Links are followed unless they lead back up."""
    listing = Listing()
    routes: Counter[_Identity] = Counter()

    def visit(path: Path, prefix: str, above: frozenset[_Identity]) -> None:
        identity = _identity(path)
        if identity in above:
            return
        routes[identity] += 1
        if routes[identity] > _MOST_ROUTES:
            raise UsageError(
                f"Symbolic links lead to {path.resolve()} in over {_MOST_ROUTES} ways. "
                "Remove the links between the folders."
            )
        with os.scandir(path) as scan:
            entries = sorted(scan, key=lambda entry: (normalised(entry.name), entry.name))
        for entry in entries:
            name = entry.name
            if is_clutter(name):
                continue
            if entry.is_symlink() and not os.path.exists(entry):  # noqa: PTH110
                if not _EXTENSION.search(name):  # It may have been a whole class.
                    raise UsageError(f"The link {entry.path} leads nowhere. Mend or remove it.")
                is_image = _has_image_suffix(name)
            elif entry.is_dir():
                visit(path / name, f"{prefix}{name}/", above | {identity})
                continue
            else:
                is_image = entry.is_file() and (
                    _has_image_suffix(name)
                    or (not _EXTENSION.search(name) and has_image_header(path / name))
                )
            (listing.images if is_image else listing.others).append(prefix + name)

    try:
        visit(folder, "", frozenset(map(_identity, folder.resolve().parents)))
    except OSError as error:
        raise UsageError(f"Cannot list {error.filename}: {error.strerror}.") from error
    return listing


def _has_image_suffix(name: str) -> bool:
    return name.rpartition(".")[2].lower() in _IMAGE_SUFFIXES


def _identity(folder: Path) -> _Identity:
    status = folder.stat()
    return status.st_dev, status.st_ino
