"""Dividing a machine's cores and GPUs among runs that go side by side."""

import os
from dataclasses import dataclass, field

import torch

from sslbench.distributed import cores_per_process
from sslbench.errors import UsageError


@dataclass(frozen=True)
class Share:
    """What one run may use. By default, that is the whole machine."""

    processes: int = 1
    cores: tuple[int, ...] = ()
    variables: dict[str, str] = field(default_factory=dict)


def divide_machine(jobs: int, processes: int, device: str) -> list[Share]:
    """Equal shares. A ``device`` with a number, such as ``cuda:1``, serves all of them."""
    if processes > 1 and device.startswith("cuda:"):
        raise UsageError(f"--processes {processes} needs a GPU for each. Drop --device {device}.")
    if jobs == 1:
        return [Share(processes)]
    if not (each := cores_per_process() // jobs):
        raise UsageError(
            f"--jobs {jobs} needs a core for each. Give at most {cores_per_process()} here."
        )
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    gpus = _visible_gpus() if device in ("auto", "cuda") else []
    if 0 < len(gpus) < jobs * processes:
        raise UsageError(
            f"--jobs {jobs} with --processes {processes} needs {jobs * processes} GPUs, and torch "
            f"sees {len(gpus)}. Lower one of them. Jobs of one process can share --device cuda:0."
        )
    shares = []
    for job in range(jobs):
        variables = {"OMP_NUM_THREADS": str(max(each // processes, 1))}
        if gpus:
            variables["CUDA_VISIBLE_DEVICES"] = ",".join(gpus[job * processes :][:processes])
        shares.append(Share(processes, tuple(cores[job * each :][:each]), variables))
    return shares


def _visible_gpus() -> list[str]:
    count = torch.cuda.device_count()
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    return (listed.split(",") if listed else [str(number) for number in range(count)])[:count]
