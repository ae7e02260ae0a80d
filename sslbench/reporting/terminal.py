"""The table for a terminal of any width."""

from rich.cells import chop_cells
from rich.console import Console
from rich.text import Text

from sslbench.reporting.escaping import one_line
from sslbench.reporting.grid import Grid, Line, lay_out
from sslbench.reporting.panels import (
    GAP,
    column_widths,
    entry_widths,
    spanning_headings,
    split,
    suffix,
    width_of,
)
from sslbench.reporting.table import Table

_NARROWEST = 40
_NAMES_SHARE = 0.45


def to_terminal(table: Table, width: int) -> Text:
    """Lines no wider than ``width``. No name is cut: a long one stands above its numbers."""
    width = max(width, _NARROWEST)
    grid = lay_out(table)
    names = [width_of(_name(line)) for section in grid.sections for line in section.lines]
    name_width = max((size for size in names if size <= _NAMES_SHARE * width), default=0)
    lines = []
    for panel in split(grid, width - name_width):
        lines += [*_panel(panel, name_width, width), Text()]
    console = Console(width=width)
    for note in grid.notes:
        lines += Text(one_line(note)).wrap(console, width)
    for line in lines:
        line.rstrip()
    return Text("\n").join(lines).append("\n")


def _name(line: Line) -> str:
    return one_line(line.name.text + suffix(line.name))


def _panel(grid: Grid, name_width: int, width: int) -> list[Text]:
    widths = [min(size, width - name_width - GAP) for size in column_widths(grid)]
    metrics = [
        (heading.metric.text + suffix(heading.metric), range(column, column + 1))
        for column, heading in enumerate(grid.headings)
    ]
    lines = []
    for labels, style in zip([*spanning_headings(grid), metrics], ["bold", "", ""], strict=True):
        lines += _heading(labels, widths, name_width, style)
    rule = Text("-" * (name_width + sum(size + GAP for size in widths)), "dim")
    rooms = [entry_widths(grid, column) for column in range(len(widths))]
    for section in grid.sections:
        lines.append(rule)
        lines += [Text(part, "italic") for part in chop_cells(section.title, width) if part]
        for line in section.lines:
            name = _name(line)
            if width_of(name) > name_width:
                lines += map(Text, chop_cells(name, width))
                name = ""
            text = Text(_padded(name, name_width))
            for entry, size, (room, _) in zip(line.entries, widths, rooms, strict=True):
                shown = (entry.text.rjust(room) + suffix(entry)).ljust(size)
                text.append(" " * GAP).append(shown, "bold" if entry.is_bold else "")
            lines.append(text)
    return lines


def _heading(
    labels: list[tuple[str, range]], widths: list[int], indent: int, style: str
) -> list[Text]:
    """One line, or more where a label is wider than the terminal leaves room for."""
    rooms = [sum(widths[column] + GAP for column in columns) - GAP for _, columns in labels]
    parts = [
        chop_cells(one_line(label), room) for (label, _), room in zip(labels, rooms, strict=True)
    ]
    lines = [Text(" " * indent, style) for _ in range(max(map(len, parts)))]
    for depth, line in enumerate(lines):
        for part, room in zip(parts, rooms, strict=True):
            line.append(" " * GAP + _padded(part[depth] if depth < len(part) else "", room))
    return lines


def _padded(text: str, width: int) -> str:
    return text + " " * (width - width_of(text))
