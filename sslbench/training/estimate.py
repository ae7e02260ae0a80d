"""A dry run: what a run would cost, judged from a few real batches."""

import sys
import time
from contextlib import closing
from datetime import timedelta
from itertools import pairwise
from statistics import median

import torch

from sslbench.training.batches import BatchStream
from sslbench.training.resolve import Run
from sslbench.training.trainer import Trainer

_WARM_BATCHES = 2
_TIMED_BATCHES = 3


def estimate(run: Run, trainer: Trainer) -> str:
    """The config as YAML, then the step count, time and memory as comments."""
    plan = run.plan
    stream = BatchStream(run.split.images, run.config, plan, trainer.device)
    numbers = range(min(_WARM_BATCHES + _TIMED_BATCHES, plan.position(0).batches))
    with closing(stream.read(numbers[: plan.batches_per_epoch], rehearsal=True)) as some:
        trainer.before_training(some)
    trainer.before_epoch(plan.position(0))
    times = [_now(trainer.device)]
    with closing(stream.read(numbers)) as batches:
        for batch in batches:
            trainer.accumulate(batch, is_last=True)
            trainer.update(batch.position)
            times.append(_now(trainer.device))
    seconds = median([b - a for a, b in pairwise(times)][-_TIMED_BATCHES:])
    total = timedelta(seconds=round(seconds * plan.position(0).batches))
    lines = [
        f"Steps: {plan.steps:,} ({plan.epochs:,} epochs of {plan.steps_per_epoch:,})",
        f"Time: about {total} at {plan.batch_size * plan.processes / seconds:,.0f} images/s, "
        f"from {len(numbers)} batches on {trainer.device}, without each epoch's probe and save",
        f"Memory: {_peak_memory(trainer.device)}",
    ]
    return run.config.to_yaml() + "".join(f"# {line}\n" for line in lines)


def _now(device: torch.device) -> float:
    torch.get_device_module(device).synchronize()
    return time.monotonic()


def _peak_memory(device: torch.device) -> str:
    if device.type == "cuda":
        peak = torch.cuda.max_memory_reserved(device)
    elif device.type == "mps":
        peak = torch.mps.driver_allocated_memory()
    elif sys.platform == "win32":
        return "not measured on Windows without a GPU"
    else:
        import resource

        unit = 1 if sys.platform == "darwin" else 1024
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    return f"{peak / 2**30:.1f} GiB per process at the peak"
