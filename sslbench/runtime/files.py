"""Where data and caches live, and writing files whole or not at all."""

import errno
import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from platformdirs import user_cache_path, user_data_path

from sslbench.runtime.errors import DiskFull, UsageError

DATA_VARIABLE = "SSLBENCH_DATA"
CACHE_VARIABLE = "SSLBENCH_CACHE"
PARTIAL_SUFFIX = ".partial"


def data_root() -> Path:
    """The root of the named datasets."""
    return Path(os.environ.get(DATA_VARIABLE) or user_data_path("sslbench")).expanduser()


def cache_root() -> Path:
    """The root of cached features, fingerprints and downloaded weights."""
    return Path(os.environ.get(CACHE_VARIABLE) or user_cache_path("sslbench")).expanduser()


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. Check the path.") from error


def absolute(path: str | Path) -> Path:
    """Without ``~`` and ``..``, and not resolved, so that a link keeps its own name."""
    return Path(os.path.abspath(os.path.expanduser(path)))  # noqa: PTH100, PTH111


def plain_name(text: str) -> str:
    """With a dash for whatever a file's name would need quoting for."""
    return re.sub(r"[^\w.-]+", "-", text)


def make_folder(path: Path) -> None:
    """Create an output folder, or say why nothing can be written there."""
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(
            f"Cannot create the folder {path}: {error.strerror}. Choose another path."
        ) from error
    if not os.access(path, os.W_OK):
        raise UsageError(f"Cannot write in {path}: permission denied. Choose another path.")


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Name the file when the disk is full. torch reports that as an error of its own."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        cause = error if isinstance(error, OSError) else error.__context__
        is_full = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        if not (isinstance(cause, OSError) and cause.errno in is_full):
            raise
        kept = " Its earlier content is whole." if path.exists() else ""
        raise DiskFull(
            f"Cannot write {path}: {cause.strerror}.{kept} Free some space there, and go on."
        ) from error


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a scratch path that replaces ``path`` once the block ends without an error."""
    make_folder(path.parent)
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{PARTIAL_SUFFIX}")
    try:
        with writing(path):
            yield scratch
            with scratch.open("rb+") as written:
                os.fsync(written.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Replace ``path`` atomically with UTF-8 text."""
    with atomic_path(path) as scratch:
        scratch.write_text(text, encoding="utf-8", newline="")
