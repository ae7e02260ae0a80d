"""The geometry of the report's plots. Positions are percentages of a plot's side."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from sslbench.reporting.table import Cell, Column, Protocol, Row, Table
from sslbench.schema import number

_SWEPT_METRIC = re.compile(r"(?P<stem>.+)_(?:(?P<variable>[kn])(?P<size>\d{1,9})|full)")
_X_LABELS = {"k": "neighbours", "n": "labelled images per class"}
_HISTORY = {
    "loss": "Loss (each method has its own)",
    "knn_teacher": "k-NN monitor, teacher",
    "knn_student": "k-NN monitor, student",
    "prototypes_used": "Prototypes used",
    "assignment_entropy": "Assignment entropy",
    "embedding_rank": "Embedding rank",
}


@dataclass
class Axis:
    low: float
    high: float
    ticks: dict[float, str]

    def __call__(self, value: float) -> float:
        return round(100 * (value - self.low) / (self.high - self.low), 2)


def axis_over(values: Iterable[float]) -> Axis:
    """An axis a little longer than the values' range, with two to five round ticks."""
    values = list(values)
    margin = (max(values) - min(values)) * 0.05
    if margin <= 1e-6 * abs(values[0]) + 1e-12:
        margin = max(1.0, abs(values[0]) * 0.01)
    low, high = min(values) - margin, max(values) + margin
    power = 10.0 ** math.floor(math.log10((high - low) / 5))
    step = next(power * m for m in (1, 2, 5, 10) if (high - low) / (power * m) <= 5)
    ticks = (i * step for i in range(math.ceil(low / step), math.floor(high / step) + 1))
    return Axis(low, high, {tick: f"{tick:g}" for tick in ticks})


@dataclass
class Interval:
    row: Row
    value: float
    text: str
    bounds: tuple[float, float] | None
    is_filled: bool


@dataclass
class IntervalPlot:
    column: Column
    intervals: list[Interval]
    axis: Axis


def interval_plots(table: Table, of_differences: bool) -> list[IntervalPlot]:
    """For each shown column, its scores or their differences from the reference, highest first."""
    make = _difference if of_differences else _score
    plots = []
    for column in table.shown:
        cells = [(row, row.cells[column]) for row in table.rows if column in row.cells]
        if intervals := [interval for row, cell in cells if (interval := make(row, cell))]:
            intervals.sort(key=lambda interval: -interval.value)
            ends = [end for i in intervals for end in (i.value, *(i.bounds or ()))]
            plots.append(IntervalPlot(column, intervals, axis_over(ends)))
    return plots


def _score(row: Row, cell: Cell) -> Interval:
    metric = cell.metric
    bounds = None if metric.low is None or metric.high is None else (metric.low, metric.high)
    return Interval(row, metric.value, number(metric.value, metric.unit), bounds, cell.is_top)


def _difference(row: Row, cell: Cell) -> Interval | None:
    if cell.difference is None:
        return None
    verdict = cell.verdict
    bounds = (verdict.test.low, verdict.test.high) if verdict else None
    text = number(cell.difference, cell.metric.unit, "+")
    return Interval(row, cell.difference, text, bounds, bool(verdict and verdict.is_significant))


@dataclass
class LinePlot:
    title: str
    x_label: str
    x: Axis
    y: Axis
    lines: list[tuple[Row, list[tuple[float, float]]]]


def sweep_plots(table: Table) -> list[LinePlot]:
    """Headline metrics against the number of neighbours, or of labelled images."""
    sweeps: dict[tuple[Protocol, str], dict[float, Column]] = defaultdict(dict)
    variables = {}
    for column in table.columns:
        if match := _SWEPT_METRIC.fullmatch(column.metric):
            sweeps[column.protocol, match["stem"]][float(match["size"] or "inf")] = column
            if match["variable"]:
                variables[column.protocol, match["stem"]] = match["variable"]
    return [
        _sweep_plot(
            f"{protocol.label}: {stem}",
            _X_LABELS[variables[protocol, stem]],
            columns,
            table.rows,
        )
        for (protocol, stem), columns in sweeps.items()
        if len(columns) > 1 and any(column.is_shown for column in columns.values())
    ]


def _sweep_plot(
    title: str, x_label: str, columns: Mapping[float, Column], rows: list[Row]
) -> LinePlot:
    """Sizes are evenly spaced, which leaves a place for all of the data."""
    sizes = sorted(columns)
    ticks = {float(i): "all" if math.isinf(size) else f"{size:.0f}" for i, size in enumerate(sizes)}
    lines = []
    for row in rows:
        cells = [row.cells.get(columns[size]) for size in sizes]
        if points := [(float(i), cell.metric.value) for i, cell in enumerate(cells) if cell]:
            lines.append((row, points))
    y = axis_over(value for _, points in lines for _, value in points)
    return LinePlot(title, x_label, Axis(-0.2, len(sizes) - 0.8, ticks), y, lines)


def training_plots(table: Table) -> list[LinePlot]:
    """A line per run, for each quantity that some history has."""
    plots = []
    for key, title in _HISTORY.items():
        lines = [
            (row, points)
            for row in table.rows
            for result in row.results.values()
            if (points := _history_points(result.model.history or [], key))
        ]
        if lines:
            epochs, values = zip(*(point for _, points in lines for point in points), strict=True)
            x = axis_over(epochs)
            x.ticks = {tick: text for tick, text in x.ticks.items() if tick == round(tick)}
            plots.append(LinePlot(title, "epoch", x, axis_over(values), lines))
    return plots


def _history_points(history: list[dict[str, float | None]], key: str) -> list[tuple[float, float]]:
    return [
        (position if (epoch := record.get("epoch")) is None else epoch, value)
        for position, record in enumerate(history, start=1)
        if (value := record.get(key)) is not None
    ]
