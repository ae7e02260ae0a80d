"""The two formats that torch wrote before its ZIP archives."""

import io
import tarfile
from typing import IO, Any

import torch
from torch import Tensor

from sslbench.encoders.checkpoints.storages import fill, storage_resolver, unpickle_tensors

_TAR_MEMBERS = ("storages", "tensors", "pickle")


def read_pickles(stream: IO[bytes], size: int) -> Any:
    """Before torch 1.6: three header pickles, the content, the storages' keys, their bytes."""
    storages: dict[str, Tensor] = {}

    def reserve(key: str, dtype: torch.dtype, count: int) -> Tensor:
        return storages.setdefault(key, _empty(count, dtype, size))

    *_, content, keys = [unpickle_tensors(stream, storage_resolver(reserve)) for _ in range(5)]
    if sorted(keys) != sorted(storages):
        raise EOFError("a tensor has no data")
    for key in keys:
        stream.read(8)  # The number of elements, again.
        fill(storages[key], stream)
    return content


def read_tar(stream: IO[bytes], size: int) -> Any:
    """torch's first format, that of torchvision's early ResNets. None for another tar archive."""
    with tarfile.open(fileobj=stream, mode="r:") as archive:
        if not set(_TAR_MEMBERS) <= set(archive.getnames()):
            return None
        storages, tensors, content = (
            archive.extractfile(name) or io.BytesIO() for name in _TAR_MEMBERS
        )
        objects: dict[int, Tensor] = {}

        def resolve(reference: Any) -> Any:
            return reference[0] if isinstance(reference, tuple) else objects[int(reference)]

        for _ in range(unpickle_tensors(storages, resolve)):
            key, _, dtype = unpickle_tensors(storages, resolve)
            objects[key] = fill(_empty(_integer(storages), dtype, size), storages)
        for key, whole, offset, count in unpickle_tensors(storages, resolve):
            objects[key] = objects[whole][offset : offset + count]
        for _ in range(unpickle_tensors(tensors, resolve)):
            key, storage, _ = unpickle_tensors(tensors, resolve)
            rank = _integer(tensors) & 0xFFFFFFFF  # The upper half was never initialised.
            shape, strides = ([_integer(tensors) for _ in range(rank)] for _ in range(2))
            offset = objects[storage].storage_offset() + _integer(tensors)
            objects[key] = objects[storage].as_strided(shape, strides, offset)
        return unpickle_tensors(content, resolve)


def _integer(stream: IO[bytes]) -> int:
    if len(content := stream.read(8)) < 8:
        raise EOFError("a tensor is cut short")
    return int.from_bytes(content, "little")


def _empty(count: int, dtype: torch.dtype, file_size: int) -> Tensor:
    if count * dtype.itemsize > file_size:
        raise EOFError("a tensor is cut short")
    return torch.empty(count, dtype=dtype)
