"""``train``: from a user's arguments to a checkpoint, or to the estimate of a dry run."""

import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from datetime import timedelta
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import median

import torch

from sslbench.data.sources import open_dataset
from sslbench.data.views.fixed import describe_input
from sslbench.runtime import distributed
from sslbench.runtime.errors import RunError, UsageError
from sslbench.runtime.log import logger
from sslbench.runtime.settings import Overrides, merge, parse_overrides, read_yaml
from sslbench.training.batches import BatchStream
from sslbench.training.config import with_method_group
from sslbench.training.loop import Loop
from sslbench.training.resolve import Run, resolve
from sslbench.training.trainer import Trainer, build_method

_WARM_BATCHES = 2
_TIMED_BATCHES = 3


def train(
    method: str | None = None,
    *,
    data: str | Path | None = None,
    recipe: str | None = None,
    config: str | Path | None = None,
    set: Overrides | None = None,
    epochs: int | None = None,
    max_steps: int | None = None,
    seed: int | None = None,
    out: str | Path | None = None,
    resume: bool = False,
    init: str | Path | None = None,
    dry_run: bool = False,
    device: str = "auto",
    skip_corrupt: bool = False,
) -> Path:
    """Train an encoder, and return the path of its checkpoint, which a dry run does not write.

    Settings come from the recipe, then ``config``, then ``set``, then the other arguments.

    Args:
        method: a registered name, or ``FILE.py:Class``.
        data: a dataset's name or a path. By default ImageNet if it is present, else ``digits``.
        max_steps: stop once the run has taken this many optimiser steps, with its schedules as
            they would have been.
        out: the run's folder; by default ``runs/METHOD-DATA``.
        resume: go on with the run in that folder, or start it if there is none.
        init: weights for the backbone, in any form that ``load_encoder`` takes.
        dry_run: print the config, the step count, and estimates of time and memory.

    Raises:
        UsageError: an argument or a setting is wrong.
        RunError: the loss diverged, or memory or disk space ran out.
        KeyboardInterrupt: Ctrl-C or SIGTERM stopped the run, after it was saved.
    """
    if max_steps is not None and max_steps < 1:
        raise UsageError(f"--max-steps must be 1 or more, but is {max_steps}.")
    chosen = distributed.start(device)
    arguments = {"method": method, "data": data and str(data), "recipe": recipe}
    flags = {**arguments, "epochs": epochs, "seed": seed, "init": init and str(init)}
    layers = [
        read_yaml(Path(config).expanduser()) if config else {},
        parse_overrides(set),
        {key: value for key, value in flags.items() if value is not None},
    ]
    asked = merge(*map(with_method_group, layers))
    folder = Path(out).expanduser() if out else None
    open_data = partial(open_dataset, skip_corrupt=skip_corrupt)
    run = resolve(asked, folder, resume, open_data, chosen, distributed.world_size())
    if not (resume or dry_run):
        run.folder.refuse_if_used()
    distributed.barrier()  # Every process has looked at the folder before the first one writes.

    with _explaining_memory_errors(run):
        network = build_method(
            run.method, run.config, run.plan, None if run.saved else run.config.init
        )
        trainer = Trainer(network, run.config, run.plan, chosen)
        _announce(run, trainer)
        if dry_run:
            report = estimate(run, trainer)
            if distributed.rank() == 0:
                print(report, end="")
        else:
            with run.folder.claim(run.config):
                _train(run, trainer, min(max_steps or run.plan.steps, run.plan.steps), resume)
    distributed.barrier()
    return run.folder.checkpoint


def _train(run: Run, trainer: Trainer, last_step: int, resume: bool) -> None:
    loop = Loop(run, trainer)
    if loop.step >= last_step:
        logger.info(f"{run.folder.path} is already at step {loop.step:,} of {run.plan.steps:,}.")
        if distributed.rank() == 0:
            loop.write_metrics()  # A kill may have come between the checkpoint and these.
        return
    if loop.step:
        logger.info(f"Resuming at step {loop.step:,}.")
    elif resume:
        logger.info(
            f"There is no checkpoint in {run.folder.path} yet, so the run starts at step 0."
        )
    loop.run_until(last_step)
    logger.info(f"Saved step {loop.step:,} of {run.plan.steps:,} in {run.folder.checkpoint}")


def _announce(run: Run, trainer: Trainer) -> None:
    config, plan = run.config, run.plan
    logger.info(
        f"Training {config.method.name} on {run.dataset.name} ({plan.images:,} images): recipe "
        f"{config.recipe}, {config.backbone.arch} at {config.views.size} pixels, {plan.epochs:,} "
        f"epochs, batch {config.batch_size:,}, {trainer.device.type}, "
        f"{str(trainer.dtype).removeprefix('torch.')}."
    )
    logger.info(describe_input(config.views.mean, config.views.std, run.split.images.exif))
    if config.recipe == "cpu":
        logger.info(
            "The cpu recipe is a small stand-in: its scores say little about a ResNet-50's."
        )
    if config.init and not run.saved:
        logger.info(
            f"Only the backbone starts from {config.init}. The head, the prototypes and the "
            "optimiser start afresh."
        )
    if run.has_other_code:
        logger.warning(
            f"The code of {config.method.name} has changed since this run was saved. Any further "
            "steps use the new code, and tables then keep the run apart from its other seeds."
        )
    if run.method.caveat:
        logger.info(f"This method is {run.method.caveat}.")
    if plan.accumulation > 1:
        logger.info(
            f"Each step accumulates {plan.accumulation} batches. BatchNorm and the loss's batch "
            f"statistics see {config.batch_size // plan.accumulation} images at a time."
        )


@contextmanager
def _explaining_memory_errors(run: Run) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        signs = ("out of memory", "can't allocate memory", "not enough memory")
        is_memory = isinstance(error, MemoryError | torch.OutOfMemoryError)
        if not (is_memory or any(sign in str(error) for sign in signs)):
            raise
        plan = run.plan
        if plan.batch_size < 4:
            advice = "Choose a smaller backbone.arch, smaller views or fewer prototypes"
        else:
            parts = 2 * plan.accumulation
            total = plan.batch_size // 2 * parts * plan.processes
            advice = f"Halve that with --set batch_size={total} --set accumulation={parts}"
        if run.folder.checkpoint.exists():
            advice += f", in a new run with --init {run.folder.checkpoint}"
        raise RunError(
            f"Out of memory with {plan.batch_size} images at a time on a device. {advice}."
        ) from error


def estimate(run: Run, trainer: Trainer) -> str:
    """The config as YAML, then the step count, time and memory as comments."""
    plan = run.plan
    stream = BatchStream(run.split.images, run.config, plan, trainer.device)
    numbers = range(min(_WARM_BATCHES + _TIMED_BATCHES, plan.position(0).batches))
    with closing(stream.read(numbers[: plan.batches_per_epoch], other_views=True)) as some:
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
