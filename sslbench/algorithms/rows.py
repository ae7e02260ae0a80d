"""Rows of features: as tensors, a block at a time, and the choice between torch and faiss."""

from collections.abc import Callable, Iterator
from functools import cache
from importlib.metadata import distributions
from importlib.util import find_spec
from typing import Annotated, Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import AfterValidator
from torch import Tensor

from sslbench.runtime.devices import with_float64
from sslbench.runtime.log import logger

_ROWS = 1024


def _installed(engine: str) -> str:
    if engine == "faiss" and find_spec("faiss") is None:
        raise ValueError("it is not installed; install faiss-gpu or faiss-cpu, or use torch")
    return engine


Engine = Annotated[Literal["auto", "torch", "faiss"], AfterValidator(_installed)]
Rows = Tensor | NDArray[Any]
"""(N, D) features. An array may be memory-mapped."""


def pick_engine(engine: Engine, device: torch.device) -> Literal["torch", "faiss"]:
    """``auto`` is faiss where it sees a GPU. On a CPU, torch's matrix products are faster."""
    if engine != "auto":
        return engine
    if faiss_has_gpu(device):
        return "faiss"
    _mention_idle_gpu_extra(device.type)
    return "torch"


@cache
def _mention_idle_gpu_extra(device_type: str) -> None:
    if any(distributions(name="faiss-gpu")):
        logger.info(
            f"faiss-gpu is installed but has no GPU to use, so torch searches and clusters on "
            f"the {device_type} device."
        )


def faiss_has_gpu(device: torch.device) -> bool:
    if device.type != "cuda" or find_spec("faiss") is None:
        return False
    import faiss

    return bool(faiss.get_num_gpus())


def faiss_index(width: int, device: torch.device) -> Any:
    """An empty index for exact search by inner product, on the GPU where faiss can use it."""
    import faiss

    library: Any = faiss  # The CPU build lacks the GPU names.
    index = library.IndexFlatIP(width)
    if faiss_has_gpu(device):
        return library.index_cpu_to_gpu(library.StandardGpuResources(), device.index or 0, index)
    return index


def as_tensor(
    rows: Rows, device: torch.device | None = None, dtype: torch.dtype = torch.float32
) -> Tensor:
    """The rows, rounded to float32. They may share memory with the input, so do not write to them.

    Float64 is on the CPU in place of Apple's GPUs, which have none.
    """
    if not isinstance(rows, Tensor):
        rows = torch.from_numpy(np.require(rows, np.float32, ["C", "W", "E"]))
    if device is not None and dtype == torch.float64:
        device = with_float64(device)
    return rows.detach().to(device, torch.float32).to(dtype)


def unit_rows(rows: Rows, device: torch.device | None = None) -> Tensor:
    """The rows at unit length. A row of zeros stays one."""
    return torch.nn.functional.normalize(as_tensor(rows, device), dim=-1)


def row_blocks(features: Rows) -> Iterator[Rows]:
    return (features[row : row + _ROWS] for row in range(0, len(features), _ROWS))


@torch.no_grad()
def most_probable(probabilities: Callable[[Rows], Tensor], features: Rows) -> tuple[Tensor, Tensor]:
    """Each row's cluster (N,) and its probability (N,) on the CPU, from a map to (n, K)."""
    values, clusters = zip(
        *(probabilities(block).max(dim=1) for block in row_blocks(features)), strict=True
    )
    return torch.cat(clusters).cpu(), torch.cat(values).cpu()


def sample_rows(count: int, most: int, seed: int) -> NDArray[np.int64]:
    """At most ``most`` of ``count`` rows, drawn at random and listed in order."""
    # Only the legacy generator promises the same draws in every release of NumPy.
    return np.sort(np.random.RandomState(seed).permutation(count)[:most])
