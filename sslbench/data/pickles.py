"""Reading the pickles of CIFAR, Oxford and Paris as plain data, without running code."""

import math
import pickle
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray


def read_pickle(path: Path) -> dict[str, Any]:
    """The pickled dict. ``np.asarray`` turns its pickled arrays into real ones."""
    with path.open("rb") as file:
        content = _Unpickler(file, encoding="latin1").load()
    return {key.decode() if type(key) is bytes else key: value for key, value in content.items()}


# NumPy's own constructors would let a file build object arrays out of raw addresses.
class _DataType:
    def __init__(self, code: str, *_: object) -> None:
        self.numpy = np.dtype(code)
        if self.numpy.kind not in "iufb":
            raise pickle.UnpicklingError("it holds an array of something other than numbers")

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.numpy = self.numpy.newbyteorder(state[1])


class _Array:
    def __init__(self, *_: object) -> None:
        self._values: NDArray[Any] = np.empty(0)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        shape, kind, is_fortran, content = state[-4:]
        self._values = _from_buffer(content, kind, shape, "F" if is_fortran else "C")

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self._values, dtype)


def _from_buffer(content: str | bytes, kind: _DataType, shape: Any, order: Any) -> NDArray[Any]:
    buffer = _bytes(content) if isinstance(content, str) else content
    return np.frombuffer(buffer, kind.numpy, math.prod(shape)).reshape(shape, order=order)


def _scalar(kind: _DataType, content: str | bytes) -> Any:
    return _from_buffer(content, kind, (), "C").item()


def _bytes(text: str = "", _encoding: str = "latin1") -> bytes:
    return text.encode("latin1")


_STAND_INS = {
    ("numpy", "dtype"): _DataType,
    ("numpy", "ndarray"): _Array,
    ("numpy", "_reconstruct"): _Array,
    ("numpy", "_frombuffer"): _from_buffer,
    ("numpy", "scalar"): _scalar,
    ("_codecs", "encode"): _bytes,
    ("__builtin__", "bytes"): _bytes,
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (stand_in := _STAND_INS.get((module.partition(".")[0], name))) is None:
            raise pickle.UnpicklingError(f"it asks to run {module}.{name}, which was refused")
        # A fresh function, as a pickle can also set attributes on whatever it is handed.
        return lambda *arguments: stand_in(*arguments)  # type: ignore[operator]
