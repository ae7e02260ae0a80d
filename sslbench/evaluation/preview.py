"""What an evaluation is about to do, and about how long that takes."""

from collections.abc import Iterator, Sequence

from sslbench import distributed
from sslbench.console import duration
from sslbench.data.preprocessing import describe_input
from sslbench.data.sources import EMBEDDED
from sslbench.devices import device_name
from sslbench.evaluation.jobs import Job
from sslbench.evaluation.runner import Runner
from sslbench.lockstep import describe

_WORTH_A_SHORTCUT = 30  # Seconds.


def describe_jobs(groups: Sequence[Sequence[Job]], with_skipped: bool) -> Iterator[str]:
    """A line for each dataset, which needs no image to be read."""
    for jobs in groups:
        ready = [job for job in jobs if job.obstacle is None]
        if ready:
            facts = []
            if dataset := ready[0].dataset:
                facts = [f"{len(split):,} {name}" for name, split in dataset.splits.items()]
                if exif := next(iter(dataset.splits.values())).images.exif:
                    facts.append(f"EXIF rotation {exif}")
            data = ready[0].dataset_name + (f" ({', '.join(facts)})" if facts else "")
            yield f"To run on {data}: {', '.join(job.name for job in ready)}"
        for job in jobs if with_skipped else ():
            if job.obstacle:
                yield f"Cannot run {job.name} on {job.dataset_name}: {describe(job.obstacle)}"


def describe_work(
    runner: Runner, groups: Sequence[Sequence[Job]], saves_features: bool, is_strict: bool
) -> Iterator[str]:
    """How one model is fed, and its time. Unless ``is_strict``, faults are left for the run."""
    encoder, device = runner.extractor.encoder, device_name(runner.extractor.device)
    name = runner.ledger.model.name
    size = f"{encoder.input_size} pixels" if encoder.input_size else "each protocol's size"
    yield f"{name} runs at {size}. {describe_input(encoder.mean, encoder.std)}"
    try:
        loads = [runner.work_left(jobs, saves_features) for jobs in groups]
    except Exception:
        if is_strict:
            raise
        return
    images = sum(load[0] for load in loads)
    seconds = sum(load[1] for load in loads) / distributed.world_size()
    unknown = dict.fromkeys(name for load in loads for name in load[2])
    rest = " and ".join([*unknown, "scoring"])
    if not images:
        yield f"{name} has no features left to extract."
        return
    time = f"about {duration(seconds)} on {device}, plus {rest}"
    yield f"{name} has {images:,} images to encode: {time}."
    on_digits = any(job.dataset_name == EMBEDDED for jobs in groups for job in jobs)
    if on_digits and encoder.input_size is None and seconds > _WORTH_A_SHORTCUT:
        yield (
            "That enlarges 8-pixel digits to the size of photos, so the scores say little. For a "
            "quick trial, add --set encoder.input_size=32. For real scores, give --data."
        )
