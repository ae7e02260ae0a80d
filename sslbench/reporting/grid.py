"""A table as words: what the terminal, Markdown, LaTeX and HTML all show."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import zip_longest
from statistics import median
from string import ascii_lowercase

from sslbench.reporting.escaping import one_line
from sslbench.reporting.protocols import in_all
from sslbench.reporting.table import Cell, Column, Row, Table
from sslbench.runtime.log import duration
from sslbench.schema import Budget, Metric, number

ABSENT = "-"
_MARKS = {"best": "*", "tied": "=", "untested": "?"}
_LEGEND = {"*": "* highest", "=": "= tied with it", "?": "? cannot be tested"}
_UNMARKED = (
    " The column's other measured scores are significantly lower (paired tests, 5%, "
    "Holm-corrected)."
)


@dataclass
class Entry:
    """Text, followed by a mark from the legend and the letters of footnotes."""

    text: str
    mark: str = ""
    letters: str = ""
    is_bold: bool = False
    value: float | None = None
    cell: Cell | None = None


@dataclass
class Heading:
    benchmark: str
    dataset: str
    metric: Entry


@dataclass
class Line:
    name: Entry
    entries: list[Entry]


@dataclass
class Section:
    title: str
    lines: list[Line]


@dataclass
class Grid:
    """Each line of each section has one entry per heading. The first section has no title."""

    headings: list[Heading] = field(default_factory=list)
    sections: list[Section] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def beside(value: float, metric: Metric, sign: str = "") -> str:
    """A spread or a difference, with as many decimals as its score."""
    score = number(metric.value, metric.unit)
    if "e" in score:
        return f"{value:{sign}.2g}"
    return f"{value:{sign}z.{max(len(score.partition('.')[2]), 1)}f}"


class _Footnotes:
    """Letters in order of use. What holds for a whole column or row is noted once, at its head."""

    def __init__(self, table: Table) -> None:
        self.letters: dict[str, str] = {}
        self.of_column = {
            column: column.protocol.notes
            + in_all(row.cells[column].notes for row in table.rows if column in row.cells)
            for column in table.shown
        }

    def refer(self, notes: Iterable[str]) -> str:
        for note in (notes := list(notes)):
            repeats, letter = divmod(len(self.letters), 26)
            self.letters.setdefault(note, f"{ascii_lowercase[letter]}{repeats or ''}")
        return ",".join(sorted({self.letters[note] for note in notes}))

    def of_cells(self, row: Row) -> dict[Column, list[str]]:
        return {
            column: [note for note in row.cells[column].notes if note not in noted]
            for column, noted in self.of_column.items()
            if column in row.cells
        }


def lay_out(table: Table) -> Grid:
    footnotes = _Footnotes(table)
    grid = Grid()
    for column, notes in footnotes.of_column.items():
        metric = Entry(column.metric, letters=footnotes.refer(notes))
        grid.headings.append(Heading(column.protocol.benchmark, column.protocol.data_label, metric))
    group_sizes = {len(row.runs) for row in table.rows if row.runs}
    measured = [_scores(row, table, footnotes, len(group_sizes) > 1) for row in table.rows]
    published = [_scores(row, table, footnotes) for row in table.published]
    others = [row for row in table.rows if table.baseline not in (None, row.name)]
    sections = {
        "": [_margins(table)],
        f"Difference from {table.baseline}, ± its 95% interval": _lines(others, table, _difference),
        "Measured minus published": _lines(table.rows, table, _gap),
        "Published, not measured here": published,
    }
    grid.sections = [Section("", measured)]
    for title, lines in sections.items():
        if filled := [line for line in lines if any(e.value is not None for e in line.entries)]:
            grid.sections.append(Section(title, filled))
    if table.shows_budget:
        budgets = [_budget(row.budget or Budget()) for row in table.rows]
        for title in reversed(budgets[0]):
            if any(budget[title].text != ABSENT for budget in budgets):
                _prepend(grid, "budget", title, [budget[title] for budget in budgets])
    overall = {
        "mean rank": [row.mean_rank for row in table.rows],
        "average": [row.average for row in table.rows],
    }
    for title, values in overall.items():
        if entries := [Entry(number(value), value=value) for value in values if value is not None]:
            _prepend(grid, "overall", title, entries)
    grid.notes = _legend(grid, table, group_sizes)
    grid.notes += [f"({letter}) {note}" for note, letter in footnotes.letters.items()]
    grid.notes += table.notes
    return grid


def _scores(row: Row, table: Table, footnotes: _Footnotes, with_seeds: bool = False) -> Line:
    notes = footnotes.of_cells(row)
    of_row = in_all(notes.values())
    name = f"{row.name} ({len(row.runs)} seeds)" if row.runs and with_seeds else row.name
    line = Line(Entry(name, letters=footnotes.refer(row.caveats + of_row)), [])
    for column in table.shown:
        if (cell := row.cells.get(column)) is None:
            score = row.unfinished(column.protocol)
            line.entries.append(Entry(score.status if score else ABSENT))
            continue
        text = number(cell.metric.value, column.unit)
        if row.kind == "published":  # With every digit that its source printed.
            text = max(text, f"{cell.metric.value:g}", key=len)
        text += "" if cell.spread is None else f"±{beside(cell.spread, cell.metric)}"
        letters = footnotes.refer(note for note in notes[column] if note not in of_row)
        mark = _MARKS.get(cell.standing or "", "")
        line.entries.append(Entry(text, mark, letters, cell.is_top, cell.metric.value, cell))
    return line


def _lines(rows: list[Row], table: Table, entry: Callable[[Cell], Entry | None]) -> list[Line]:
    lines = []
    for row in rows:
        entries = [entry(row.cells[c]) if c in row.cells else None for c in table.shown]
        lines.append(Line(Entry(row.name), [found or Entry(ABSENT) for found in entries]))
    return lines


def _difference(cell: Cell) -> Entry | None:
    if cell.difference is None:
        return None
    text = beside(cell.difference, cell.metric, "+")
    if cell.verdict is None:
        return Entry(text, "?", value=cell.difference)
    text += f"±{beside(cell.verdict.test.high - cell.difference, cell.metric)}"
    is_significant = cell.verdict.is_significant
    return Entry(text, "!" if is_significant else "", "", is_significant, cell.difference)


def _gap(cell: Cell) -> Entry | None:
    return None if cell.gap is None else Entry(beside(cell.gap, cell.metric, "+"), value=cell.gap)


def _margins(table: Table) -> Line:
    line = Line(Entry("median 95% CI"), [])
    for column in table.shown:
        metrics = [row.cells[column].metric for row in table.rows if column in row.cells]
        halves = [(m.high - m.low) / 2 for m in metrics if m.low is not None and m.high is not None]
        half = median(halves) if halves else None
        text = "" if half is None else f"±{beside(half, max(metrics, key=lambda m: m.value))}"
        line.entries.append(Entry(text, value=half))
    return line


def _budget(budget: Budget) -> dict[str, Entry]:
    def entry(value: float | None, text: Callable[[float], str]) -> Entry:
        return Entry(ABSENT if value is None else text(value), value=value)

    several = f"{budget.processes} x " if (budget.processes or 1) > 1 else ""
    return {
        "epochs": entry(budget.epochs, "{:.4g}".format),
        "images": entry(budget.images, "{:,}".format),
        "views": Entry(one_line(budget.views or ABSENT)),
        "time": entry(budget.seconds, duration),
        "device": Entry(one_line(several + budget.device) if budget.device else ABSENT),
    }


def _prepend(grid: Grid, benchmark: str, title: str, entries: list[Entry]) -> None:
    """Add a first column, with an entry for each measured model."""
    grid.headings.insert(0, Heading(benchmark, "", Entry(title)))
    lines = [line for section in grid.sections for line in section.lines]
    for line, entry in zip_longest(lines, entries):
        line.entries.insert(0, entry or Entry(""))


def _legend(grid: Grid, table: Table, group_sizes: set[int]) -> list[str]:
    marks = {e.mark for section in grid.sections for line in section.lines for e in line.entries}
    notes = []
    if used := [meaning for mark, meaning in _LEGEND.items() if mark in marks]:
        notes.append(f"Marks: {'; '.join(used)}.{_UNMARKED if '*' in marks else ''}")
    if table.baseline is not None:
        notes.append("A difference marked ! is significant (paired test, 5%, Holm-corrected).")
    if group_sizes:
        seeds = f"{min(group_sizes)} seeds" if len(group_sizes) == 1 else "seeds"
        notes.append(
            f"Groups of {seeds} show mean ± standard deviation. Intervals (CI) and tests cover the "
            "test sample, and training seeds only for groups."
        )
    else:
        notes.append("Intervals (CI) and tests cover the test sample, not training seeds.")
    return notes
