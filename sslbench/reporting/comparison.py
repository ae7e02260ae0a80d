"""From result files to a ``Table``."""

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from pathlib import Path

from sslbench.reporting.budgets import add_budgets
from sslbench.reporting.inputs import read_results
from sslbench.reporting.protocols import caveats, find_protocols, unfinished_notes
from sslbench.reporting.published import attach_published
from sslbench.reporting.ranking import judge, summarise
from sslbench.reporting.seeds import group_seeds
from sslbench.reporting.table import Cell, Column, Protocol, Row, Table
from sslbench.runtime.errors import UsageError, unknown_name
from sslbench.schema import Result


def build_table(
    paths: list[Path],
    *,
    baseline: str | None = None,
    published: bool = False,
    metrics: str | Iterable[str] | None = None,
    ungroup: bool = False,
    budget: bool = False,
) -> Table:
    results, notes = read_results(paths)
    protocols = find_protocols(results)
    if not protocols:
        why = " ".join(unfinished_notes(results)) or "Run `sslbench evaluate` first."
        raise UsageError(f"These files hold no finished score. {why}")
    columns = [column for protocol in protocols for column in _columns(protocol)]
    if metrics:
        columns = _chosen(columns, metrics)
    rows = _rows(results, columns)
    if not ungroup:
        rows, seed_notes = group_seeds(rows, baseline)
        notes += seed_notes
    if baseline is not None and baseline not in (names := [row.name for row in rows]):
        raise unknown_name("baseline", baseline, {*names, *results})
    for column in columns:
        judge(column, rows, baseline)
    notes += summarise(columns, rows)
    add_budgets(rows)
    if budget and not any(row.budget for row in rows):
        notes.append("No budget is known: only checkpoints that were trained here record one.")
    table = Table(protocols, columns, rows, [], baseline, notes, budget)
    if published:
        attach_published(table)
    table.notes += unfinished_notes(results)
    return table


def _columns(protocol: Protocol) -> list[Column]:
    scores = protocol.scores.values()
    units = {name: metric.unit for score in scores for name, metric in score.metrics.items()}
    headline = {name for score in scores for name in score.headline if name in units} or units
    return [Column(protocol, name, unit, name in headline) for name, unit in units.items()]


def _chosen(columns: list[Column], metrics: str | Iterable[str]) -> list[Column]:
    """The columns that ``all``, or patterns of ``METRIC``, ``BENCHMARK`` or both, pick."""
    names = {
        column: (column.metric, benchmark, f"{benchmark}.{column.metric}", "all")
        for column in columns
        for benchmark in [column.protocol.benchmark]
    }
    chosen: set[Column] = set()
    for pattern in metrics.split(",") if isinstance(metrics, str) else metrics:
        pattern = pattern.strip()
        matches = [c for c in columns if any(fnmatchcase(name, pattern) for name in names[c])]
        if not matches:
            raise unknown_name("metric", pattern, {n for c in columns for n in names[c]})
        chosen.update(matches)
    for column in columns:
        column.is_shown = column in chosen
    return [column for column in columns if column.is_shown]


def _rows(results: Mapping[str, Result], columns: list[Column]) -> list[Row]:
    rows = {name: Row(name, "model", {name: result}) for name, result in results.items()}
    notes = caveats(dict.fromkeys(column.protocol for column in columns))
    for column in columns:
        for name, score in column.protocol.scores.items():
            if metric := score.metrics.get(column.metric):
                if score.fingerprint is None:
                    metric.resamples = None
                rows[name].cells[column] = Cell(
                    metric,
                    is_collapsed=score.collapsed,
                    is_doubtful=score.collapsed or results[name].model.has_collapsed,
                    notes=notes[column.protocol, name],
                )
    return list(rows.values())
