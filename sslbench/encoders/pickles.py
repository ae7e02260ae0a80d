"""Unpickling a torch file without importing or calling anything that it names.

``torch.load(weights_only=True)`` stops at the first Namespace, NumPy scalar or dict subclass, and
released checkpoints are full of them. Here every such name becomes an inert ``StandIn``.
"""

import pickle
from collections.abc import Callable
from typing import IO, Any, Self

import torch
from torch import Tensor

_STORAGE_TYPES = {
    "FloatStorage": torch.float32,
    "DoubleStorage": torch.float64,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
    "ComplexFloatStorage": torch.complex64,
    "ComplexDoubleStorage": torch.complex128,
    "QInt32Storage": torch.int32,
}

StorageReader = Callable[[str, torch.dtype, int], Tensor]
"""(key, dtype, number of elements) to that storage as a 1-D tensor."""
Resolver = Callable[[Any], Any]
"""A pickle's reference to something stored outside it, to that thing."""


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
                self.update(p for p in pairs if type(p) is list and [*map(type, p)][:-1] == [str])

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


def _view(storage: Tensor, offset: int, shape: Any, strides: Any, *_: Any) -> Tensor:
    # torch checks the bounds.
    return storage.as_strided(shape, strides, storage.storage_offset() + offset)


def _first(tensor: Any, *_: Any) -> Any:
    return tensor


def _old_parameter(_: type, tensor: Any = None, *flags: Any) -> Any:
    """Before torch 1.0 a Parameter was made from its tensor, or made empty and given it as state."""
    return torch.empty(0) if tensor is None else tensor


def _subclass(rebuild: Callable[..., Any], _: Any, arguments: Any, state: Any) -> Any:
    return rebuild(*arguments)


_REBUILDERS: dict[str, Callable[..., Any]] = {
    "_rebuild_tensor": _view,
    "_rebuild_tensor_v2": _view,
    "_rebuild_parameter": _first,
    "_rebuild_parameter_with_state": _first,
    "_rebuild_device_tensor_from_cpu_tensor": _first,
    "_rebuild_from_type_v2": _subclass,
}


class _Unpickler(pickle.Unpickler):
    resolve: Resolver

    def find_class(self, module: str, name: str) -> Any:
        # Each answer is a new object, since a pickle can set attributes on what it is given.
        if module in ("torch._utils", "torch._tensor") and name in _REBUILDERS:
            return lambda *arguments: _REBUILDERS[name](*arguments)
        if module in ("torch", "torch.cuda") and name in _STORAGE_TYPES:
            return _STORAGE_TYPES[name]
        if (module, name) == ("torch.nn.parameter", "Parameter"):
            return type(name, (), {"__new__": _old_parameter})
        if name == "getattr":  # How a nested class is named.
            return lambda *_: _stand_in_class()
        return _stand_in_class()

    def persistent_load(self, pid: Any) -> Any:
        return self.resolve(pid)


def unpickle(stream: IO[bytes], resolve: Resolver) -> Any:
    """The next pickle in ``stream``, as builtin values, tensors and stand-ins."""
    unpickler = _Unpickler(stream, encoding="latin1")
    unpickler.resolve = resolve
    return unpickler.load()


def storage_resolver(read_storage: StorageReader) -> Resolver:
    """For the references that ``torch.save`` writes."""

    def resolve(reference: Any) -> Any:
        if reference[0] == "module":  # The old format wraps the class of a pickled nn.Module.
            return reference[1]
        _, dtype, key, _, count, *view = reference
        storage = read_storage(key, dtype if isinstance(dtype, torch.dtype) else torch.uint8, count)
        if view and view[0]:
            _, offset, length = view[0]
            return storage[offset : offset + length]
        return storage

    return resolve


def fill(storage: Tensor, stream: Any) -> Tensor:
    """Read a storage's bytes from ``stream``."""
    if stream.readinto(storage.view(torch.uint8).numpy().data) != storage.nbytes:
        raise EOFError("a tensor is cut short")
    return storage
