"""Unpickling without importing or calling anything that the file names.

Released checkpoints and datasets are full of Namespaces, NumPy scalars and objects of their
authors' modules. Each name that the caller does not rebuild becomes an inert ``StandIn``.
"""

import math
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, Self

import numpy as np
from numpy.typing import NDArray

Finder = Callable[[str, str], Any]
"""(module, name) to what takes its place, or to None for a ``StandIn``.

A pickle can set attributes on what it is given, so a function or class must be new at each call.
"""
Resolver = Callable[[Any], Any]
"""A pickle's reference to something stored outside it, to that thing."""


def unpickle(stream: IO[bytes], find: Finder, resolve: Resolver | None = None) -> Any:
    """The next pickle in ``stream``, as builtin values, what ``find`` rebuilds, and stand-ins."""

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if name == "getattr":  # How a nested class is named.
                return lambda *_: _stand_in_class()
            return find(module, name) or _stand_in_class()

        def persistent_load(self, pid: Any) -> Any:
            return resolve(pid) if resolve else StandIn()

    return Unpickler(stream, encoding="latin1").load()


def read_pickle(path: Path) -> dict[str, Any]:
    """The dict in a pickle of CIFAR, Oxford or Paris. ``np.asarray`` makes its arrays real."""
    with path.open("rb") as file:
        content = unpickle(file, _find_numpy)
    return {key.decode() if type(key) is bytes else key: value for key, value in content.items()}


class StandIn(dict[Any, Any]):
    """Takes the place of any object, and keeps its items and attributes as entries."""

    __hash__ = object.__hash__  # type: ignore[assignment]  # It may have been a key or in a set.

    def __new__(cls, *arguments: Any, **keywords: Any) -> Self:
        return super().__new__(cls)

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        # An OrderedDict of Python 2 is made from a list of pairs, and some configs from a dict.
        match arguments:
            case [dict() as items]:
                self.update(items)
            case [list() as pairs]:
                for pair in pairs:
                    if type(pair) is list and len(pair) == 2 and type(pair[0]) is str:
                        self[pair[0]] = pair[1]

    def __call__(self, *arguments: Any) -> "StandIn":
        return StandIn()

    def __setstate__(self, state: Any) -> None:
        for part in state if isinstance(state, tuple) else [state]:
            if isinstance(part, dict):
                self.update({key: value for key, value in part.items() if key not in self})

    def append(self, item: Any) -> None:
        self[len(self)] = item

    add = append


def _stand_in_class() -> type:
    return type("StandIn", (StandIn,), {})


# NumPy's own constructors would let a file build object arrays out of raw addresses.
class _DataType:
    def __init__(self, code: str, *_: object) -> None:
        self.numpy = np.dtype(code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.numpy = self.numpy.newbyteorder(state[1])


class _Array:
    def __init__(self, *_: object) -> None:
        self._values: Any = np.empty(0)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        shape, kind, is_fortran, content = state[-4:]
        self._values = _from_buffer(content, kind, shape, "F" if is_fortran else "C")

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        if isinstance(self._values, StandIn):
            raise ValueError("it holds an array of something other than numbers")
        return np.array(self._values, dtype)


def _from_buffer(content: str | bytes, kind: _DataType, shape: Any, order: Any) -> Any:
    if kind.numpy.kind not in "iufb":
        return StandIn()
    buffer = _bytes(content) if isinstance(content, str) else content
    values = np.frombuffer(buffer, kind.numpy, math.prod(shape)).reshape(shape, order=order)
    return values if shape else values.item()


def _bytes(text: str = "", _encoding: str = "latin1") -> bytes:
    return text.encode("latin1")


_REBUILDERS: dict[tuple[str, str], Callable[..., Any]] = {
    ("numpy", "dtype"): _DataType,
    ("numpy", "_reconstruct"): _Array,
    ("numpy", "_frombuffer"): _from_buffer,
    ("numpy", "scalar"): lambda kind, content: _from_buffer(content, kind, (), "C"),
    ("_codecs", "encode"): _bytes,
    ("__builtin__", "bytes"): _bytes,
}


def _find_numpy(module: str, name: str) -> Any:
    rebuild = _REBUILDERS.get((module.partition(".")[0], name))
    return (lambda *arguments: rebuild(*arguments)) if rebuild else None
