"""Float32 matrix products, by the library that is fastest on this processor.

The libraries round differently in the last digit. So the choice follows from the kind of
processor, and never from a timing, which could fall another way in the next run.
"""

import math
import platform
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

_ALIGNMENT = 64  # As torch's. MKL's rounding depends on it.
_USUAL_TOKENS = 1024  # oneDNN lays weights out for a number of rows, but then takes any.


@cache
def prefers_onednn() -> bool:
    """Whether the processor has AVX-512 and is not Intel's, so that torch's MKL is slow on it.

    NumPy's product is no candidate: it trails oneDNN's, and its threads compete with torch's.
    """
    backends = torch.backends
    has_both = backends.mkl.is_available() and backends.mkldnn.is_available()
    is_wide = backends.cpu.get_cpu_capability() == "AVX512"
    return has_both and is_wide and "GenuineIntel" not in _processor()


def _processor() -> str:
    with suppress(OSError), Path("/proc/cpuinfo").open() as file:
        return file.read(1024)
    return platform.processor()


def workspace(like: Tensor, *shape: int) -> Tensor:
    """``like.new_empty(shape)``, for a large tensor that is filled many times.

    NumPy asks Linux for huge pages, and torch does not. They are quicker to touch and to walk.
    """
    if not like.is_cpu:
        return like.new_empty(shape)
    size = math.prod(shape) * like.element_size()
    memory = torch.from_numpy(np.empty(size + _ALIGNMENT, np.uint8))
    start = -memory.data_ptr() % _ALIGNMENT
    return memory[start : start + size].view(like.dtype).view(shape)


def inner_products(rows: Tensor, others: Tensor, buffer: Tensor | None = None) -> Tensor:
    """(N, M): each of ``rows`` (N, D) with each of ``others`` (M, D). No gradient passes.

    Args:
        buffer: at least N * M values, in which the answer may be put to save an allocation.
    """
    if rows.is_cpu and rows.dtype == torch.float32 and prefers_onednn():
        return onednn_linear(rows, others)
    shape = len(rows), len(others)
    out = None if buffer is None else buffer[: shape[0] * shape[1]].view(shape)
    return torch.mm(rows.detach(), others.detach().T, out=out)


class OneDNNLinear(nn.Linear):
    """For inference on a CPU, with weights that no longer change."""

    def forward(self, inputs: Tensor) -> Tensor:
        is_exact = inputs.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
        if torch.is_grad_enabled() or not is_exact:
            return super().forward(inputs)
        return onednn_linear(inputs, self._packed, self.bias)

    @cached_property
    def _packed(self) -> Tensor:
        packed: Tensor = torch.ops.mkldnn._reorder_linear_weight(self.weight, _USUAL_TOKENS)
        return packed


@torch.no_grad()
def onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """``F.linear`` by oneDNN, through the operator that ``torch.compile`` uses for it."""
    outputs: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return outputs
