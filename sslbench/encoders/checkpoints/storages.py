"""Rebuilding the tensors in a torch file's pickles from their storages.

``torch.load(weights_only=True)`` stops at the first Namespace, NumPy scalar or dict subclass, and
released checkpoints are full of them.
"""

from collections.abc import Callable
from typing import IO, Any

import torch
from torch import Tensor

from sslbench.data.readers.pickles import Resolver, unpickle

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


def _view(storage: Tensor, offset: int, shape: Any, strides: Any, *_: Any) -> Tensor:
    # torch checks the bounds.
    return storage.as_strided(shape, strides, storage.storage_offset() + offset)


def _first(tensor: Any, *_: Any) -> Any:
    return tensor


def _old_parameter(_: type, tensor: Any = None, *flags: Any) -> Any:
    """Before torch 1.0 a Parameter was made from its tensor, or got it later as its state."""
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


def _find_torch(module: str, name: str) -> Any:
    if module in ("torch._utils", "torch._tensor") and name in _REBUILDERS:
        return lambda *arguments: _REBUILDERS[name](*arguments)
    if (module, name) == ("torch.nn.parameter", "Parameter"):
        return type(name, (), {"__new__": _old_parameter})
    return _STORAGE_TYPES.get(name) if module in ("torch", "torch.cuda") else None


def unpickle_tensors(stream: IO[bytes], resolve: Resolver) -> Any:
    """The next pickle in ``stream``, as builtin values, tensors and stand-ins."""
    return unpickle(stream, _find_torch, resolve)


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
