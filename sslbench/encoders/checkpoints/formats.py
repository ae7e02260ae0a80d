"""Reading a weights file, whose format is told from its content and never from its suffix."""

import io
import zipfile
from collections.abc import Iterator
from functools import cache
from pathlib import Path, PurePosixPath
from typing import IO, Any

import safetensors
import torch
from torch import Tensor

from sslbench.encoders.checkpoints.old_formats import read_pickles, read_tar
from sslbench.encoders.checkpoints.storages import fill, storage_resolver, unpickle_tensors
from sslbench.runtime.errors import UsageError

SUFFIXES = (".pth", ".pt", ".tar", ".ckpt", ".torch", ".bin", ".safetensors", ".zip")
METADATA = "__metadata__"
"""Where the content of a safetensors file keeps its header's text fields."""

_MOST_BYTES = 32 * 2**30
_MOST_TENSORS = 200_000
_DEEPEST = 64
_OLD_FORMAT_MAGIC = 0x1950A86A20F9469CFC6C.to_bytes(10, "little")
_MODULE_SLOTS = ("_modules", "_parameters", "_buffers")
_LOOKALIKES = {
    b"version https://git-lfs": "a Git LFS pointer. Fetch the weights with 'git lfs pull'",
    b"<": "a web page. Download the weights themselves, with a browser if the host needs one",
    b"\x1f\x8b": "gzip-compressed. Unpack it first",
}


def read_file(path: Path) -> tuple[str, Any]:
    """The format's name, and the nested content. No code from the file is run."""
    try:
        with path.open("rb") as stream:
            head = stream.read(64)
            if head[8:9] == b"{" and not head.startswith(b"PK\3\4"):
                return "safetensors", _read_safetensors(path)
            return _read_stream(stream, path)
    except (UsageError, MemoryError):
        raise
    except PermissionError as error:
        raise UsageError(f"Cannot read {path}: permission denied.") from error
    except Exception as error:  # Damaged pickles and archives raise errors of every kind.
        raise UsageError(
            f"{path} is damaged or incomplete ({str(error)[:120] or type(error).__name__}). "
            "Download or copy it again."
        ) from error


def _read_safetensors(path: Path) -> dict[str, Any]:
    _check_size(path.stat().st_size, path)
    with safetensors.safe_open(path, "pt") as file:
        names = file.keys()
        return {METADATA: file.metadata()} | {name: file.get_tensor(name) for name in names}


def _read_stream(stream: IO[bytes], path: Path, may_hold_files: bool = True) -> tuple[str, Any]:
    size = stream.seek(0, io.SEEK_END)
    _check_size(size, path)
    stream.seek(0)
    head = stream.read(512)
    stream.seek(0)
    if head.startswith(b"\x80") and _OLD_FORMAT_MAGIC in head:
        return "torch, old format", read_pickles(stream, size)
    if head[257:262] == b"ustar":
        if (content := read_tar(stream, size)) is None:
            raise UsageError(f"{path} is no checkpoint: it is a tar archive. Unpack it first.")
        return "torch, tar format", content
    if head.startswith(b"PK\3\4"):
        with zipfile.ZipFile(stream) as archive:
            _check_size(sum(member.file_size for member in archive.infolist()), path)
            names = [name for name in archive.namelist() if not name.startswith("__MACOSX/")]
            if pickles := [name for name in names if name.partition("/")[2] == "data.pkl"]:
                return "torch", _read_zip_format(archive, pickles[0].removesuffix("data.pkl"), path)
            if may_hold_files and (files := [name for name in names if name.endswith(SUFFIXES)]):
                contents = {
                    PurePosixPath(name).name: _read_stream(
                        io.BytesIO(archive.read(name)), path / name, may_hold_files=False
                    )[1]
                    for name in files
                }
                return "ZIP of torch files", contents if files[1:] else contents.popitem()[1]
    for start, what in _LOOKALIKES.items():
        if head.lstrip().startswith(start):
            raise UsageError(f"{path} is no checkpoint: it is {what}.")
    raise UsageError(
        f"{path} is no checkpoint{'' if size else ': it is empty'}. Give a file written by "
        "torch.save or safetensors. Convert TensorFlow and JAX weights first; give saved "
        "features to --features."
    )


def _check_size(size: int, path: Path) -> None:
    if size > _MOST_BYTES:
        raise UsageError(
            f"{path} holds {size / 2**30:.0f} GiB, and the limit is {_MOST_BYTES // 2**30}. "
            "Save the backbone alone."
        )


def _read_zip_format(archive: zipfile.ZipFile, folder: str, path: Path) -> Any:
    names = archive.namelist()
    if f"{folder}constants.pkl" in names:
        raise UsageError(
            f"{path} is a TorchScript program, and no code from a file is run. "
            "Save its state_dict() with torch.save."
        )
    if f"{folder}byteorder" in names and archive.read(f"{folder}byteorder") == b"big":
        raise UsageError(f"{path} is big-endian. Open it with torch and save it again.")

    @cache
    def read_storage(key: str, dtype: torch.dtype, _: int) -> Tensor:
        member = archive.getinfo(f"{folder}data/{key}")
        with archive.open(member) as stream:
            return fill(torch.empty(member.file_size // dtype.itemsize, dtype=dtype), stream)

    return unpickle_tensors(
        io.BytesIO(archive.read(f"{folder}data.pkl")), storage_resolver(read_storage)
    )


def flatten_tensors(content: Any, path: Path) -> dict[str, Tensor]:
    """Every tensor in nested dicts, lists and pickled modules, under its dotted name."""
    tensors: dict[str, Tensor] = {}
    closed: set[int] = set()  # Containers that are being walked, or were found to be barren.

    def walk(node: Any, prefix: str, depth: int) -> None:
        closed.add(id(node))
        before = len(tensors)
        for key, value in _entries(node):
            if isinstance(value, Tensor):
                tensors[f"{prefix}{key}"] = value.detach()
            elif isinstance(value, dict | list | tuple) and id(value) not in closed:
                walk(value, prefix if key in _MODULE_SLOTS else f"{prefix}{key}.", depth + 1)
        if len(tensors) > _MOST_TENSORS or depth > _DEEPEST:
            raise UsageError(
                f"{path} has over {_MOST_TENSORS:,} tensors or {_DEEPEST} levels of nesting. "
                "Save the backbone alone."
            )
        if len(tensors) > before:
            closed.remove(id(node))

    walk(content, "", 0)
    # A tensor that repeats one value can be far larger than its file.
    _check_size(sum(tensor.nbytes for tensor in tensors.values()), path)
    return tensors


def _entries(node: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(node, dict):
        yield from node.items()
    elif isinstance(node, list | tuple):
        yield from enumerate(node)
