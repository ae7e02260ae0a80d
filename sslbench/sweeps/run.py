"""``sweep``: train and evaluate each run of a grid that is not finished yet."""

import json
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from sslbench import distributed
from sslbench.console import notice, printable, warn
from sslbench.data.sources import open_dataset
from sslbench.errors import RunError, UsageError
from sslbench.evaluation.suites import resolve_suite
from sslbench.files import read_text, write_text
from sslbench.reporting.store import read_result
from sslbench.settings import Overrides, flatten, merge, parse_overrides
from sslbench.sweeps.grid import Evaluation, expand, read_sweep
from sslbench.sweeps.launch import launch, raise_if_stopped
from sslbench.sweeps.shares import Share, divide_machine
from sslbench.training.resolve import Run, resolve
from sslbench.training.stopping import StopRequest
from sslbench.training.trainer import build_method


def sweep(
    file: str | Path,
    *,
    data: str | Path | None = None,
    set: Overrides | None = None,
    out: str | Path | None = None,
    runs: str | Path | None = None,
    jobs: int = 1,
    processes: int = 1,
    dry_run: bool = False,
    device: str = "auto",
) -> Path:
    """Train and evaluate the runs of a sweep file, and return the folder of their results.

    Args:
        data: train and evaluate on this, instead of what the file names.
        set: training settings to lay over every run's.
        out: the folder for result files; by default ``results/`` and the file's stem.
        runs: the folder for the runs' own; by default ``runs/`` and the file's stem.
        jobs: how many runs go side by side, each on its own cores and GPUs.
        processes: how many share each run, one per GPU.
        dry_run: check every run, and print what is left to do.

    Raises:
        UsageError: the file is wrong, or none of its runs can start.
        RunError: some runs failed. All the others were finished first.
    """
    if "RANK" in os.environ or min(jobs, processes) < 1:
        raise UsageError("A sweep starts its own processes. Give --jobs or --processes, from 1 up.")
    shares = divide_machine(jobs, processes, device)
    path = Path(file).expanduser()
    content = read_sweep(path)
    evaluation = content.evaluate
    overrides = parse_overrides(set)
    if data:
        overrides["data"] = str(data)
        evaluation = evaluation.model_copy(update={"data": (str(data),)})
    grid = expand(content, overrides)
    if not (grid or evaluation.weights):
        raise UsageError(f"{path} asks for nothing. Give it a grid, cases or evaluate.weights.")
    resolve_suite(evaluation.suite, merge(evaluation.set))
    planner = _Planner(
        Path(out or Path("results", path.stem)).expanduser(),
        Path(runs or Path("runs", path.stem)).expanduser(),
        evaluation,
        processes,
        device,
    )

    planned, failures = planner.plan(grid)
    if dry_run:
        for name, job in planned.items():
            print(printable(f"{'to do' if job else 'finished':<9}{name}"))
    else:
        failures |= _run_all(planned, shares)
    if failures:
        listed = "".join(f"\n  {name}: {reason}" for name, reason in failures.items())
        raise RunError(f"{len(failures)} of the sweep's runs failed:{listed}")
    return planner.results


@dataclass(frozen=True)
class _Job:
    """What is left to do for one model. The ``receipt`` records its last command's success."""

    commands: list[list[str]]
    receipt: Path | None = None


def _run_all(jobs: dict[str, _Job | None], shares: list[Share]) -> dict[str, str]:
    """The reason for each failure."""
    free: SimpleQueue[Share] = SimpleQueue()
    for share in shares:
        free.put(share)

    def failure_of(number: int, name: str, job: _Job | None) -> str | None:
        raise_if_stopped(request)
        notice(f"[{number}/{len(jobs)}] {name}{'' if job else ' is finished'}")
        if job is None:
            return None
        share = free.get()
        try:
            for words in job.commands:
                launch(words, share, request, label=name if len(shares) > 1 else None)
            if job.receipt:
                write_text(job.receipt, str(job.commands[-1]))
        except RunError as error:
            return str(error)
        finally:
            free.put(share)
        return None

    with StopRequest() as request, ThreadPoolExecutor(len(shares)) as pool:
        reasons = pool.map(failure_of, range(1, len(jobs) + 1), jobs, jobs.values())
        return {name: reason for name, reason in zip(jobs, reasons, strict=True) if reason}


@dataclass(frozen=True)
class _Planner:
    results: Path
    runs: Path
    evaluation: Evaluation
    processes: int
    device: str

    def plan(
        self, grid: dict[str, dict[str, Any]]
    ) -> tuple[dict[str, _Job | None], dict[str, str]]:
        """Check every run first. Returns the jobs, None where finished, and the refused runs."""
        device, open_data = distributed.start(self.device), cache(open_dataset)
        resolve_here = partial(
            resolve, open_data=open_data, device=device, processes=self.processes
        )
        jobs: dict[str, _Job | None] = {}
        refused: dict[str, str] = {}
        trained_on: dict[str, None] = {}
        for name, asked in grid.items():
            check = partial(resolve_here, out=self.runs / name)
            try:
                run = check(asked, resume=False)
                jobs[name] = self._job(name, asked, run, check)
                trained_on[run.config.data] = None
            except UsageError as error:
                refused[name] = str(error)
        if refused and not jobs:
            raise UsageError("No run can start. {}: {}".format(*next(iter(refused.items()))))
        for name, reason in refused.items():
            warn(f"{name} cannot run. {reason}")
        for weights in self.evaluation.weights:
            words = self._evaluate(weights, list(trained_on), f"--out={self.results}")
            jobs[weights] = _Job([words])
        return jobs, refused

    def _job(self, name: str, asked: dict[str, Any], run: Run, check: Callable[..., Run]) -> _Job | None:
        result, checkpoint = self.results / f"{name}.json", run.folder.checkpoint
        evaluate = self._evaluate(
            str(checkpoint), [run.config.data], f"--name={name}", f"--out={result}"
        )
        receipt = run.folder.path / ".evaluated"
        commands = [evaluate]
        if result.exists():
            model = read_result(result).model
            if (model.group, model.seed, model.step) != (
                run.group,
                run.config.seed,
                run.plan.steps,
            ):
                raise UsageError(
                    f"{result} comes from other settings or data. Choose other folders with --out "
                    "and --runs, or delete it and its run."
                )
            # Checkpoints are large, so users delete them and keep the results.
            if not checkpoint.exists() or (
                receipt.exists() and read_text(receipt) == str(evaluate)
            ):
                return None
        else:
            # In full, since a resumed run would keep a setting that was merely left out.
            settings = merge(run.config.model_dump(mode="json"), asked)
            run = check(settings, resume=True)
            build_method(run.method, run.config, run.plan, run.config.init)
            train = ["train", "--resume", f"--out={run.folder.path}", f"--device={self.device}"]
            commands.insert(0, train + _set_flags(settings))
        return _Job(commands, receipt)

    def _evaluate(self, weights: str, default_data: list[str], *flags: str) -> list[str]:
        data = default_data if self.evaluation.data is None else self.evaluation.data
        return [
            "evaluate",
            f"--weights={weights}",
            f"--suite={','.join(self.evaluation.suite)}",
            *(f"--data={source}" for source in data),
            *_set_flags(self.evaluation.set),
            *flags,
            f"--device={self.device}",
        ]


def _set_flags(settings: dict[str, Any]) -> list[str]:
    return [
        f"--set={key}={json.dumps(value, ensure_ascii=False)}"
        for key, value in flatten(settings).items()
    ]
