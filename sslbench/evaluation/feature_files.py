"""The ``.npz`` files that ``--features`` reads and ``--save-features`` writes.

An array called ``BENCHMARK.NAME`` takes the place of ``NAME`` for that benchmark alone, since
protocols look at the same images in different ways.
"""

import hashlib
import struct
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from sslbench.evaluation.benchmark import Arrays, Benchmark, NotApplicable
from sslbench.runtime.devices import upcast
from sslbench.runtime.errors import UsageError
from sslbench.runtime.files import atomic_path
from sslbench.runtime.log import logger
from sslbench.schema import Model

FEATURES = "features"
"""How the name of every array of features ends, and the dataset's name in such a result."""
_MAPPED_FROM = 2**26
_ROWS_AT_ONCE = 4096
_LARGEST_VALUE = 1e15  # The squares of a row must sum within float32.
_ZIP_HEADER = struct.Struct("<26xHH")


Features = str | Path | NDArray[Any] | Tensor | Mapping[str, Any]
"""An ``.npz`` file, its arrays by name, or the one array that it would call ``features``."""


class FeaturesFile:
    """A user's embeddings. A large array in a file that is not compressed is mapped, not read."""

    def __init__(self, source: Features) -> None:
        self._loaded: dict[str, NDArray[Any]] = {}
        self._members: dict[str, Any]
        digest = hashlib.sha256()
        if isinstance(source, str | Path):
            self.path, self._is_file = Path(source).expanduser(), True
            if not self.path.is_file():
                raise UsageError(f"There is no file {source}. --features takes an .npz file.")
            self._stamp = self._stamp_now()
            with self._archive() as archive:
                self._members = {m.filename.removesuffix(".npy"): m for m in archive.infolist()}
                for name in sorted(name for name in self._members if name.endswith(FEATURES)):
                    with archive.open(self._members[name]) as member:
                        part = hashlib.file_digest(member, "sha256")  # type: ignore[call-overload]
                    digest.update(name.encode() + part.digest())
        else:
            self.path, self._is_file = Path(FEATURES), False
            self._members = dict(source) if isinstance(source, Mapping) else {FEATURES: source}
            for name in sorted(name for name in self._members if name.endswith(FEATURES)):
                digest.update(name.encode() + _npy_digest(self._array(name)))
        name = self.path.stem if self._is_file else f"{FEATURES}-{digest.hexdigest()[:8]}"
        self.model = Model(name=name, sha256=digest.hexdigest(), source=self.path.name)

    def arrays_for(self, name: str, benchmark: Benchmark) -> Arrays:
        """The checked arrays that a benchmark reads."""
        own = {
            key.removeprefix(f"{name}."): key for key in self._members if key.startswith(f"{name}.")
        }
        stored = {key: key for key in self._members if "." not in key} | own
        wanted = benchmark.array_names(stored.keys())
        if missing := [key for key in wanted if key not in stored]:
            raise NotApplicable(
                f"It needs {', '.join(missing)}, and {self.path.name} holds "
                f"{', '.join(list(stored)[:20]) or 'nothing'}."
            )
        arrays = {key: self._array(stored[key]) for key in wanted}
        self._check_together(arrays)
        return arrays

    def require_unchanged(self) -> None:
        """Refuse a score whose arrays may not be those that the hash covers."""
        if self._is_file and self._stamp_now() != self._stamp:
            raise UsageError(f"{self.path} changed while it was scored. Run the command again.")

    def _stamp_now(self) -> tuple[int, int] | None:
        status = self.path.stat() if self.path.exists() else None
        return status and (status.st_size, status.st_mtime_ns)

    @contextmanager
    def _archive(self) -> Iterator[zipfile.ZipFile]:
        try:
            with zipfile.ZipFile(self.path) as archive:
                yield archive
        except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError) as error:
            raise UsageError(
                f"{self.path} is no readable .npz file ({error}). Write it with numpy.savez."
            ) from error

    def _array(self, name: str) -> NDArray[Any]:
        if name not in self._loaded:
            try:
                array = self._read(self._members[name])
            except UsageError:
                raise
            except ValueError as error:
                raise self._fault(f"'{name}' is no array of numbers or of text") from error
            check = self._checked_features if name.endswith(FEATURES) else self._checked_annotation
            self._loaded[name] = check(name, array)
            self._loaded[name].flags.writeable = False
        return self._loaded[name]

    def _read(self, member: Any) -> NDArray[Any]:
        if isinstance(member, Tensor):
            return upcast(member.detach()).cpu().numpy()
        if not self._is_file:
            array = np.asarray(member)
            return np.array(array.tolist()) if array.dtype == object else array.view()
        if member.compress_type != zipfile.ZIP_STORED or member.file_size < _MAPPED_FROM:
            with self._archive() as archive, archive.open(member) as file:
                return np.lib.format.read_array(file, allow_pickle=False)
        with self.path.open("rb") as file:
            file.seek(member.header_offset)
            file.seek(sum(_ZIP_HEADER.unpack(file.read(_ZIP_HEADER.size))), 1)
            is_first_format = np.lib.format.read_magic(file) == (1, 0)
            header = getattr(np.lib.format, f"read_array_header_{1 if is_first_format else 2}_0")
            shape, by_column, dtype = header(file)
            if dtype.hasobject:
                raise ValueError("Objects cannot be mapped.")
            return np.memmap(self.path, dtype, "r", file.tell(), shape, "F" if by_column else "C")

    def _checked_features(self, name: str, array: NDArray[Any]) -> NDArray[Any]:
        if array.ndim != 2 or not array.size or array.dtype.kind not in "fiub":
            raise self._fault(
                f"'{name}' must be numbers with a row for each image, "
                f"but is {array.dtype} of shape {array.shape}"
            )
        for start in range(0, len(array), _ROWS_AT_ONCE):
            block = array[start : start + _ROWS_AT_ONCE]
            ends = np.abs(np.array([block.min(1), block.max(1)], np.float64))
            if len(bad := np.flatnonzero(~(ends <= _LARGEST_VALUE).all(0))):
                raise self._fault(
                    f"row {start + bad[0]} of '{name}' holds NaN, infinity or a value beyond "
                    f"{_LARGEST_VALUE:g}"
                )
        return array

    def _checked_annotation(self, name: str, array: NDArray[Any]) -> NDArray[Any]:
        if array.dtype.kind == "S":
            array = np.char.decode(array, errors="replace")
        if array.dtype.kind not in "fiubU":
            raise self._fault(f"'{name}' is {array.dtype}, which is neither numbers nor text")
        if not name.endswith("labels"):
            return array
        if array.dtype.kind == "f" and not (np.isfinite(array) & (array == array.round())).all():
            raise self._fault(f"'{name}' holds a number that is not whole")
        return array[:, 0] if array.shape[1:] == (1,) else array

    def _check_together(self, arrays: Arrays) -> None:
        features = {name: array for name, array in arrays.items() if name.endswith(FEATURES)}
        if len({array.shape[1] for array in features.values()}) > 1:
            widths = ", ".join(f"'{name}' has {rows.shape[1]}" for name, rows in features.items())
            raise self._fault(f"the features differ in their number of columns: {widths}")
        for name, rows in features.items():
            for other in (name.removesuffix(FEATURES) + kind for kind in ("labels", "names")):
                if other in arrays and arrays[other].shape[:1] != (len(rows),):
                    raise self._fault(
                        f"'{name}' has {len(rows):,} rows, but '{other}' has the shape "
                        f"{arrays[other].shape}"
                    )
        labels = {name: array for name, array in arrays.items() if name.endswith("labels")}
        if len({(array.dtype.kind == "U", array.shape[1:]) for array in labels.values()}) > 1:
            kinds = ", ".join(f"'{name}' is {a.dtype} {a.shape}" for name, a in labels.items())
            raise self._fault(f"the labels are of different kinds: {kinds}")

    def _fault(self, cause: str) -> UsageError:
        return UsageError(f"In {self.path}, {cause}. Mend the array, and give it again.")


def _npy_digest(array: NDArray[Any]) -> bytes:
    """That of the array's file, so that features are the same model in memory as once saved."""
    digest = hashlib.sha256()
    np.lib.format.write_array(SimpleNamespace(write=digest.update), array)
    return digest.digest()


def save_features(path: Path, by_benchmark: Mapping[str, Arrays]) -> None:
    """Write what each benchmark scores, so that ``--features`` gives the same values."""
    stored: dict[str, NDArray[Any]] = {}
    for benchmark, arrays in by_benchmark.items():
        for name, array in arrays.items():
            if not _are_equal(stored.setdefault(name, array), array):
                stored[f"{benchmark}.{name}"] = array
    with atomic_path(path) as scratch, scratch.open("wb") as file:
        np.savez(file, **stored)  # type: ignore[arg-type]
    logger.info(f"Wrote {path}")


def _are_equal(a: NDArray[Any], b: NDArray[Any]) -> bool:
    if a is b or a.shape != b.shape or not a.ndim:
        return a is b
    blocks = (slice(start, start + _ROWS_AT_ONCE) for start in range(0, len(a), _ROWS_AT_ONCE))
    return all(np.array_equal(a[block], b[block]) for block in blocks)
