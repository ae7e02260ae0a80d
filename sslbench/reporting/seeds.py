"""Runs that differ only in their training seed, as one row."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from statistics import fmean, stdev

from sslbench.reporting.escaping import one_line
from sslbench.reporting.inputs import unused_name
from sslbench.reporting.statistics import seed_test
from sslbench.reporting.table import Cell, Row
from sslbench.schema import Metric, Model


def group_seeds(rows: list[Row], baseline: str | None) -> tuple[list[Row], list[str]]:
    """The rows with each group in place of its runs, and notes. A baseline's group stays apart."""
    candidates: dict[Hashable, list[Row]] = defaultdict(list)
    for row in rows:
        model = _model(row)
        is_run = model.group is not None and model.seed is not None
        candidates[(model.group, model.code, _stage(model)) if is_run else row].append(row)
    names = {row.name for row in rows}
    stages = Counter(_model(runs[0]).group or "" for runs in candidates.values() if len(runs) > 1)
    labels = _short_labels(stages, names)
    grouped, notes = [], _notes_on_code(rows)
    edited = _codes(rows)
    for runs in candidates.values():
        model = _model(runs[0])
        group = model.group or ""
        if len(runs) == 1 or any(run.name == baseline for run in runs):
            grouped += runs
        elif len({_model(run).seed for run in runs}) < len(runs):
            grouped += runs
            notes.append(f"The runs of '{group}' are not grouped, as a seed is repeated.")
        else:
            name = labels[group] + (f" ({_stage(model)})" if stages[group] > 1 else "")
            if (shared := _name_without_seed(runs)) and shared not in names:
                name = shared
            if len(edited[group]) > 1:
                name += f" ({_code_label(model.code)})"
            name = unused_name(one_line(name), names)
            names.add(name)
            grouped.append(_group(name, runs))
    return grouped, notes


def _codes(rows: list[Row]) -> dict[str, dict[str | None, list[str]]]:
    """For each group, the names of its runs by the code of their method."""
    codes: dict[str, dict[str | None, list[str]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        if group := _model(row).group:
            codes[group][_model(row).code].append(row.name)
    return codes


def _code_label(code: str | None) -> str:
    return "code " + "+".join(part[:6] for part in code.split("+")) if code else "code not recorded"


def _notes_on_code(rows: list[Row]) -> list[str]:
    return [
        f"The runs of '{group}' are kept apart, as their method's code is not the same: "
        + "; ".join(f"{', '.join(names)} ({_code_label(code)})" for code, names in codes.items())
        + "."
        for group, codes in _codes(rows).items()
        if len(codes) > 1
    ]


def _name_without_seed(runs: list[Row]) -> str | None:
    """``small-swav`` for ``small-swav-seed0`` and ``small-swav-seed1``, as a sweep names them."""
    stems = set()
    for run in runs:
        words = run.name.split("-")
        if (seed := f"seed{_model(run).seed}") not in words:
            return None
        stems.add("-".join(word for word in words if word != seed))
    return stems.pop() if len(stems) == 1 else None


def _short_labels(groups: Iterable[str], taken: set[str]) -> dict[str, str]:
    """Without the hash that ends a group's label, where the rest tells it from all others."""
    short = {group: re.sub(r" #[0-9a-f]+$", "", group) for group in groups}
    uses = Counter([*short.values(), *taken])
    return {group: label if uses[label] == 1 else group for group, label in short.items()}


def _model(row: Row) -> Model:
    return row.results[row.name].model


def _stage(model: Model) -> str:
    """What tells checkpoints of one run apart."""
    step = model.step or (model.history or [{}])[-1].get("step")
    parts = [model.branch, model.pooling, step and f"step {step:.0f}"]
    return ", ".join(part for part in parts if part)


def _group(name: str, runs: list[Row]) -> Row:
    group = Row(name, "group", runs=runs)
    for run in runs:
        run.kind = "run"
        group.results |= run.results
    for column in dict.fromkeys(column for run in runs for column in run.cells):
        cells = [run.cells[column] for run in runs if column in run.cells]
        mean = group.cells[column] = _mean([cell.metric for cell in cells])
        mean.notes = list(dict.fromkeys(note for cell in cells for note in cell.notes))
        mean.is_doubtful = any(cell.is_doubtful for cell in cells)
        mean.is_collapsed = all(cell.is_collapsed for cell in cells)
        if collapsed := sum(cell.is_collapsed for cell in cells) % len(cells):
            mean.notes.append(f"Features have collapsed in {collapsed} of the {len(cells)} seeds.")
        if len(cells) < len(runs):
            mean.notes.append(f"Only {len(cells)} of the {len(runs)} seeds have this score.")
    return group


def _mean(metrics: list[Metric]) -> Cell:
    seeds = [metric.value for metric in metrics]
    if len(metrics) == 1:
        return Cell(metrics[0], seeds)
    mean = Metric(value=fmean(seeds), unit=metrics[0].unit)
    resamples = [metric.resamples or [] for metric in metrics]
    if len(set(map(len, resamples))) == 1:
        mean.resamples = list(map(fmean, zip(*resamples, strict=True)))
    # The mean's interval is that of its difference from a constant zero.
    zero = Metric(value=0, resamples=[0.0] * len(mean.resamples or []))
    if interval := seed_test(mean, zero, seeds, []):
        is_signed = any(metric.low is None or metric.low < 0 for metric in metrics)
        mean.low = interval.low if is_signed else max(interval.low, 0.0)
        mean.high = min(interval.high, 100.0) if mean.unit == "%" else interval.high
    return Cell(mean, seeds, stdev(seeds))
