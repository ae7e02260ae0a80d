"""Long lists of paths, held so that forked workers share them."""

import copy
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import overload

import numpy as np
from numpy.typing import NDArray


class PathList(Sequence[Path]):
    """Files under one root, as a single buffer.

    A list of strings would be copied into each forked worker, as reading a string writes to its
    reference count.
    """

    def __init__(self, root: Path, names: Sequence[str]) -> None:
        self.root = root
        self._buffer = os.fsencode("\0".join([*names, ""]))
        ends = np.flatnonzero(np.frombuffer(self._buffer, np.uint8) == 0)
        self._spans = np.stack([np.r_[0, ends + 1][:-1], ends], axis=1)

    def __len__(self) -> int:
        return len(self._spans)

    @overload
    def __getitem__(self, index: int) -> Path: ...

    @overload
    def __getitem__(self, index: slice | NDArray[np.int64]) -> "PathList": ...

    def __getitem__(self, index: int | slice | NDArray[np.int64]) -> "Path | PathList":
        if not isinstance(index, slice | np.ndarray):
            return self.root / self.name(index)
        chosen = copy.copy(self)
        chosen._spans = self._spans[index]
        return chosen

    def name(self, index: int) -> str:
        """The path from the root."""
        start, end = self._spans[index]
        return os.fsdecode(self._buffer[start:end])

    def encoded(self) -> Iterator[bytes]:
        """The whole paths, several times faster than as ``Path`` objects."""
        prefix = os.fsencode(self.root) + os.sep.encode()
        for start, end in zip(*self._spans.T.tolist(), strict=True):
            yield prefix + self._buffer[start:end]
