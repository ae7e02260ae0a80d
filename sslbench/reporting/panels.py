"""Cutting a grid that is too wide for the page into panels, each with every model."""

from dataclasses import replace
from itertools import groupby

from rich.cells import cell_len

from sslbench.reporting.escaping import one_line
from sslbench.reporting.grid import Entry, Grid, Line, Section, filled

GAP = 2


def suffix(entry: Entry) -> str:
    """What follows the text. Letters are set off from a word, but not from a number."""
    is_word = entry.value is None and entry.letters
    return f" ({entry.letters})" if is_word else entry.mark + entry.letters


def width_of(text: str) -> int:
    return cell_len(one_line(text))


def spans(labels: list[tuple[str, ...]]) -> list[tuple[str, range]]:
    """Each run of equal labels, as its last part and its columns."""
    runs = [
        (label, [i for i, _ in run]) for label, run in groupby(enumerate(labels), lambda x: x[1])
    ]
    return [(label[-1], range(columns[0], columns[-1] + 1)) for label, columns in runs]


def spanning_headings(grid: Grid) -> list[list[tuple[str, range]]]:
    """The line of benchmarks and the line of datasets."""
    return [
        spans([(heading.benchmark,) for heading in grid.headings]),
        spans([(heading.benchmark, heading.dataset) for heading in grid.headings]),
    ]


def entry_widths(grid: Grid, column: int) -> tuple[int, int]:
    """The room for a column's numbers, and for the marks that hang to their right."""
    entries = [line.entries[column] for section in grid.sections for line in section.lines]
    return max(len(e.text) for e in entries), max(len(suffix(e)) for e in entries)


def column_widths(grid: Grid) -> list[int]:
    widths = [
        max(width_of(heading.metric.text + suffix(heading.metric)), sum(entry_widths(grid, column)))
        for column, heading in enumerate(grid.headings)
    ]
    for line in reversed(spanning_headings(grid)):
        for label, columns in line:
            room = sum(widths[column] + GAP for column in columns) - GAP
            widths[columns[-1]] += max(0, width_of(label) - room)
    return widths


def split(grid: Grid, room: int) -> list[Grid]:
    """Panels whose columns fit in ``room`` characters, cut between benchmarks where possible."""

    def fits(start: int, stop: int) -> bool:
        return sum(width + GAP for width in column_widths(_slice(grid, start, stop))) <= room

    cuts = [0]
    for _, columns in spanning_headings(grid)[0]:
        if not fits(cuts[-1], columns.stop) and fits(columns.start, columns.stop):
            cuts.append(columns.start)
        for column in columns:
            if column > cuts[-1] and not fits(cuts[-1], column + 1):
                cuts.append(column)
    stops = [*cuts[1:], len(grid.headings)]
    return [_slice(grid, start, stop) for start, stop in zip(cuts, stops, strict=True)]


def _slice(grid: Grid, start: int, stop: int) -> Grid:
    sections = []
    for section in grid.sections:
        lines = [Line(line.name, line.entries[start:stop]) for line in section.lines]
        if sections:
            lines = filled(lines)
        if lines:
            sections.append(Section(section.title, lines))
    return replace(grid, headings=grid.headings[start:stop], sections=sections)
