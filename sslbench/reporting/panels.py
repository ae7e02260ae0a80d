"""Cutting a grid that is too wide for the page into panels."""

import re
from dataclasses import dataclass, replace
from itertools import groupby
from math import inf

from rich.cells import cell_len

from sslbench.reporting.escaping import one_line
from sslbench.reporting.grid import ABSENT, Entry, Grid, Line, Section


@dataclass(frozen=True)
class Spacing:
    """The characters between columns, and the width above which a heading may take two lines."""

    gap: int = 2
    fold_above: float = inf

    def label_width(self, label: str) -> int:
        return max(map(width_of, folded(label) if width_of(label) > self.fold_above else [label]))

    def span_width(self, widths: list[int], columns: range) -> int:
        return sum(widths[column] + self.gap for column in columns) - self.gap


def folded(label: str) -> list[str]:
    """In two lines, broken after the underscore or space that is nearest to the middle."""
    breaks = [match.end() for match in re.finditer(r"[_ ](?=.)", label)]
    halves = [[label[:end].rstrip(), label[end:]] for end in breaks]
    return min(halves, key=lambda parts: max(map(width_of, parts)), default=[label])


def labelled(entry: Entry) -> str:
    """A name or a heading, with the letters of its footnotes."""
    return one_line(f"{entry.text} ({entry.letters})" if entry.letters else entry.text)


def head_and_tail(entry: Entry) -> tuple[str, str]:
    """A number, which is aligned, and the spread and marks that hang to its right."""
    end = entry.text.find("±", 1) if "±" in entry.text[1:] else len(entry.text)
    return entry.text[:end], entry.text[end:] + entry.mark + entry.letters


def width_of(text: str) -> int:
    return cell_len(one_line(text))


def take_out_dataset(grid: Grid) -> str:
    """Move a dataset that all columns share out of their headings, for use in a title."""
    datasets = {heading.dataset for heading in grid.headings} - {""}
    if len(datasets) != 1:
        return ""
    for heading in grid.headings:
        heading.dataset = ""
    return datasets.pop()


def spanning_headings(grid: Grid) -> list[list[tuple[str, range]]]:
    """The line of benchmarks and the line of datasets."""
    return [
        _spans([(heading.benchmark,) for heading in grid.headings]),
        _spans([(heading.benchmark, heading.dataset) for heading in grid.headings]),
    ]


def _spans(labels: list[tuple[str, ...]]) -> list[tuple[str, range]]:
    """Each run of equal labels, as its last part and its columns."""
    runs = [
        (label, [i for i, _ in run]) for label, run in groupby(enumerate(labels), lambda x: x[1])
    ]
    return [(label[-1], range(columns[0], columns[-1] + 1)) for label, columns in runs]


def entry_widths(grid: Grid, column: int) -> tuple[int, int]:
    """The room for a column's heads, and for its tails."""
    lines = [line for section in grid.sections for line in section.lines]
    parts = [("", ""), *(head_and_tail(line.entries[column]) for line in lines)]
    return max(len(head) for head, _ in parts), max(len(tail) for _, tail in parts)


def column_widths(grid: Grid, spacing: Spacing) -> list[int]:
    widths = [
        max(spacing.label_width(labelled(heading.metric)), sum(entry_widths(grid, column)))
        for column, heading in enumerate(grid.headings)
    ]
    for line in reversed(spanning_headings(grid)):
        for label, columns in line:
            shortfall = spacing.label_width(label) - spacing.span_width(widths, columns)
            widths[columns[-1]] += max(0, shortfall)
    return widths


def split(grid: Grid, room: int, spacing: Spacing) -> list[Grid]:
    """Panels whose columns fit in ``room`` characters, cut between benchmarks where possible."""

    def fits(start: int, stop: int) -> bool:
        widths = column_widths(_slice(grid, start, stop), spacing)
        return sum(width + spacing.gap for width in widths) <= room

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
    """Some columns. Unless they are all, the lines that have nothing in them are left out."""
    if stop - start == len(grid.headings):
        return grid
    sections = []
    for section in grid.sections:
        lines = [Line(line.name, line.entries[start:stop]) for line in section.lines]
        if lines := [line for line in lines if {e.text for e in line.entries} - {"", ABSENT}]:
            sections.append(Section(section.title, lines))
    return replace(grid, headings=grid.headings[start:stop], sections=sections)
