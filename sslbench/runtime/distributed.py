"""The collectives of a ``torchrun`` launch, and steps that fail on every rank or on none.

In a single process, each is the identity.
"""

import atexit
import os
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from sslbench.runtime.errors import RunError, UsageError

T = TypeVar("T")

# The others wait while the first process lists a dataset or scores a benchmark.
_TIMEOUT = timedelta(hours=6)
_FAREWELL_TIMEOUT = timedelta(seconds=60)


def start(device: str = "auto") -> torch.device:
    """Pick this process's device (CUDA, MPS, CPU), and join the others under ``torchrun``."""
    is_launched = int(os.environ.get("WORLD_SIZE", "1")) > 1 and "RANK" in os.environ
    chosen = _pick_device(device, is_launched)
    if chosen.type == "cuda":
        torch.cuda.set_device(chosen)
    if is_launched and not dist.is_initialized():
        # Gloo stays available beside NCCL, for flags that must not wait for the GPU.
        backend = "cpu:gloo,cuda:nccl" if chosen.type == "cuda" else "gloo"
        dist.init_process_group(backend, timeout=_TIMEOUT)
        atexit.register(_leave, dist.new_group(backend="gloo", timeout=_FAREWELL_TIMEOUT))
    return chosen


def _leave(farewell: Any) -> None:
    """NCCL's orderly exit waits for all processes, so one that failed alone must not take it."""
    if dist.is_initialized():
        with suppress(RuntimeError):
            dist.all_reduce(torch.zeros(1), group=farewell)
            dist.destroy_process_group()


def _pick_device(name: str, is_launched: bool) -> torch.device:
    has_mps = torch.backends.mps.is_available() and not is_launched
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if has_mps else "cpu"
    if name == "cpu" or (name == "mps" and has_mps):
        return torch.device(name)
    kind, _, number = name.partition(":")
    number = number or (os.environ.get("LOCAL_RANK", "0") if is_launched else "0")
    if kind == "cuda" and number.isdigit() and int(number) < torch.cuda.device_count():
        return torch.device("cuda", int(number))
    raise UsageError(
        f"The device '{name}' is not available to this process (torch sees "
        f"{torch.cuda.device_count()} CUDA devices). Use --device auto or cpu, and start at most "
        "one process per GPU."
    )


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if world_size() > 1 else 0


def local_processes() -> int:
    """How many of the launch's processes share this machine."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def cores_per_process() -> int:
    """This process's share of the machine's cores, rounded down."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return (cores or 1) // local_processes()


def barrier() -> None:
    all_sum(torch.zeros(1))


def gather_objects(value: T) -> list[T]:
    """Every process's value, in rank order."""
    if world_size() == 1:
        return [value]
    values: list[Any] = [None] * world_size()
    dist.all_gather_object(values, value)
    return values


def gather_to_rank_zero(value: T) -> list[T]:
    """Every process's value on the first process, and an empty list on the others."""
    if world_size() == 1:
        return [value]
    values: list[Any] = [None] * world_size() if rank() == 0 else []
    dist.gather_object(value, values or None, dst=0)
    return values


def broadcast(tensor: Tensor) -> Tensor:
    """Overwrite ``tensor`` with the first process's."""
    if world_size() > 1:
        dist.broadcast(tensor, src=0)
    return tensor


class _AllSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        total = tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return all_sum(gradient)


def all_sum(tensor: Tensor) -> Tensor:
    """The sum over processes. Its gradient is summed too, as a loss that they share needs."""
    if world_size() == 1:
        return tensor
    total: Tensor = _AllSum.apply(tensor)
    return total


def all_mean(tensor: Tensor) -> Tensor:
    """The mean over processes, with gradient."""
    return all_sum(tensor) / world_size()


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        parts = [tensor.new_empty(tensor.shape) for _ in range(world_size())]
        dist.all_gather(parts, tensor.contiguous())
        return torch.cat(parts)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return all_sum(gradient).chunk(world_size())[rank()]


def all_gather(tensor: Tensor) -> Tensor:
    """(N, ...) from each of W processes to (W * N, ...) in rank order, with gradient."""
    if world_size() == 1:
        return tensor
    gathered: Tensor = _AllGather.apply(tensor)
    return gathered


def all_max(*values: int) -> list[int]:
    """The largest of each value over the processes. This stays on the host."""
    return all_gather(torch.tensor([values])).amax(0).tolist()


def on_every_rank(step: Callable[[], T]) -> T:
    """Run ``step`` on every process. If it fails on any, all raise the first error."""
    if world_size() == 1:
        return step()
    value, error, report = None, None, None
    try:
        value = step()
    except Exception as caught:
        error = caught
        # Not every exception can be pickled, so its kind and message travel instead.
        report = (type(error) if isinstance(error, UsageError) else RunError, describe(error))
    for owner, failure in enumerate(gather_objects(report)):
        if failure is not None:
            raise error if error and owner == rank() else failure[0](failure[1])
    return cast(T, value)


def on_rank_zero(step: Callable[[], T]) -> T:
    """Run ``step`` on the first process, and give its value or its error to all."""
    value = on_every_rank(lambda: step() if rank() == 0 else None)
    return cast(T, gather_objects(value)[0])


def rank_zero_first(step: Callable[[], T]) -> T:
    """Run ``step`` on every process, once the first has done its downloading and hashing."""
    is_first = rank() == 0
    value = on_every_rank(lambda: step() if is_first else None)
    return cast(T, on_every_rank(lambda: value if is_first else step()))


def describe(error: Exception) -> str:
    """An error's message, after its type unless it was written for users."""
    is_ours = isinstance(error, UsageError | RunError)
    return str(error) if is_ours else f"{type(error).__name__}: {error}"
