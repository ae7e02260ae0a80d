"""Facts about files, remembered while a file's path, inode, size and times stay the same.

The files of one root share a table sorted by a hash of the path, so that a million look-ups are
one vectorised search. A table that is damaged or cannot be written only costs time.
"""

import hashlib
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from sslbench.data.listing import PathList
from sslbench.runtime.errors import UsageError
from sslbench.runtime.files import atomic_path, cache_root, make_folder
from sslbench.runtime.log import progress

# File systems keep time in steps of up to 2 s. A younger file could change again unnoticed.
SETTLED_NS = 2_000_000_000

# Swapping two folders or links changes none of their files' times. The inode tells them apart.
_STAMP = np.dtype([(field, "<i8") for field in ("path", "inode", "size", "modified", "changed")])
_FILES_PER_TASK = 64
_SECONDS_BETWEEN_SAVES = 60

Table = tuple[NDArray[np.void], NDArray[np.uint8]]
"""(N,) stamps and the (N, width) facts that go with them."""


def cached_per_file(
    topic: str, paths: PathList, find: Callable[[Path], bytes], width: int, activity: str
) -> NDArray[np.uint8]:
    """``find(path)`` for each file, as (N, width). Only new and changed files are read."""
    root = hashlib.sha256(os.fsencode(f"{topic} {_STAMP.names} {paths.root}")).hexdigest()[:32]
    store = cache_root() / "fingerprints" / f"{root}.npz"
    settled_before = time.time_ns() - SETTLED_NS
    stamps = np.fromiter(_stamps(paths), _STAMP, len(paths))
    facts, is_known = _look_up(_read(store, width), stamps)
    missing = np.flatnonzero(~is_known)
    if not len(missing):
        return facts

    def find_all(rows: NDArray[np.int64]) -> NDArray[np.int64]:
        found = b"".join(map(find, paths[rows]))
        facts[rows] = np.frombuffer(found, np.uint8).reshape(-1, width)
        return rows

    def save() -> None:
        keep = is_known & (stamps["size"] >= 0) & (stamps["changed"] < settled_before)
        if keep.any():
            _add(store, (stamps[keep], facts[keep]))

    tasks = np.split(missing, range(_FILES_PER_TASK, len(missing), _FILES_PER_TASK))
    pool, saved_at = ThreadPoolExecutor(), time.monotonic()
    try:
        with progress() as bar:
            task = bar.add_task(activity, total=len(missing))
            for rows in pool.map(find_all, tasks):
                is_known[rows] = True
                bar.advance(task, len(rows))
                if time.monotonic() - saved_at > _SECONDS_BETWEEN_SAVES:
                    save()
                    saved_at = time.monotonic()
    finally:
        pool.shutdown(cancel_futures=True)
        save()
    return facts


def _stamps(paths: PathList) -> Iterator[tuple[int, ...]]:
    for path in paths.encoded():
        key = int.from_bytes(hashlib.blake2s(path, digest_size=8).digest(), signed=True)
        try:
            status = os.stat(path)  # noqa: PTH116
        except OSError:
            yield key, 0, -1, 0, 0  # Never remembered; reading the file will tell what is wrong.
        else:
            yield key, status.st_ino % 2**63, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _look_up(table: Table, stamps: NDArray[np.void]) -> tuple[NDArray[np.uint8], NDArray[np.bool_]]:
    known, facts = table
    if not len(known):
        return np.zeros((len(stamps), facts.shape[1]), np.uint8), np.zeros(len(stamps), bool)
    rows = np.searchsorted(known["path"], stamps["path"]).clip(max=len(known) - 1)
    return facts[rows], known[rows] == stamps


def _read(store: Path, width: int) -> Table:
    # The archive's checksums catch damage, which NumPy reports with errors of many types.
    with suppress(Exception), store.open("rb") as file, np.load(file) as arrays:
        return arrays["stamps"], arrays["facts"]
    return np.empty(0, _STAMP), np.empty((0, width), np.uint8)


def _add(store: Path, table: Table) -> None:
    with suppress(OSError, UsageError):
        make_folder(store.parent)
        with FileLock(store.with_suffix(".lock")):
            old = _read(store, table[1].shape[1])
            stamps, facts = np.concatenate([table[0], old[0]]), np.concatenate([table[1], old[1]])
            _, newest = np.unique(stamps["path"], return_index=True)
            with atomic_path(store) as scratch, scratch.open("wb") as file:
                np.savez(file, stamps=stamps[newest], facts=facts[newest])
