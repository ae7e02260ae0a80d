"""The table for a terminal of any width."""

from rich.cells import chop_cells
from rich.console import Console
from rich.text import Text

from sslbench.reporting.escaping import one_line
from sslbench.reporting.grid import Grid, lay_out
from sslbench.reporting.panels import (
    Spacing,
    column_widths,
    entry_widths,
    folded,
    head_and_tail,
    labelled,
    spanning_headings,
    split,
    take_out_dataset,
    width_of,
)
from sslbench.reporting.table import Table

_NARROWEST = 40
_NAMES_SHARE = 0.45
_ROOMY_TO_TIGHT = (Spacing(), Spacing(2, fold_above=8), Spacing(1, 8), Spacing(1, 0))


def to_terminal(table: Table, width: int) -> Text:
    """Lines no wider than ``width``. No name is cut: a long one stands above its numbers."""
    width = max(width, _NARROWEST)
    grid = lay_out(table)
    title = f"Scores on {one_line(dataset)}" if (dataset := take_out_dataset(grid)) else ""
    lines = [Text(part, "bold") for part in chop_cells(title, width) if part]
    names = [width_of(labelled(line.name)) for section in grid.sections for line in section.lines]
    name_width = max((size for size in names if size <= _NAMES_SHARE * width), default=0)
    panels, spacing = _layout(grid, width - name_width)
    for panel in panels:
        lines += [*_panel(panel, spacing, name_width, width), Text()]
    console = Console(width=width)
    for note in grid.notes:
        lines += Text(one_line(note)).wrap(console, width)
    for line in lines:
        line.rstrip()
    return Text("\n").join(lines).append("\n")


def _layout(grid: Grid, room: int) -> tuple[list[Grid], Spacing]:
    """Crowding is worth it only to keep the table in one piece."""
    for spacing in _ROOMY_TO_TIGHT:
        if sum(width + spacing.gap for width in column_widths(grid, spacing)) <= room:
            return [grid], spacing
    return split(grid, room, Spacing()), Spacing()


def _panel(grid: Grid, spacing: Spacing, name_width: int, width: int) -> list[Text]:
    widths = [min(size, width - name_width - spacing.gap) for size in column_widths(grid, spacing)]
    metrics = [(labelled(h.metric), range(i, i + 1)) for i, h in enumerate(grid.headings)]
    lines = []
    for level, labels in enumerate([*spanning_headings(grid), metrics]):
        rooms = [(label, spacing.span_width(widths, columns)) for label, columns in labels]
        for row in _heading(rooms, spacing.gap, is_top=level == 0):
            lines.append(Text(" " * name_width + row, "" if level else "bold"))
    rule = Text("-" * (name_width + sum(size + spacing.gap for size in widths)), "dim")
    head_widths = [entry_widths(grid, column)[0] for column in range(len(widths))]
    for section in grid.sections:
        lines.append(rule)
        lines += [Text(part, "italic") for part in chop_cells(section.title, width) if part]
        for line in section.lines:
            name = labelled(line.name)
            if width_of(name) > name_width:
                lines += map(Text, chop_cells(name, width))
                name = ""
            text = Text(_padded(name, name_width))
            for entry, size, head_width in zip(line.entries, widths, head_widths, strict=True):
                head, tail = head_and_tail(entry)
                shown = (head.rjust(head_width) + tail).ljust(size)
                text.append(" " * spacing.gap).append(shown, "bold" if entry.is_bold else "")
            lines.append(text)
    return lines


def _heading(rooms: list[tuple[str, int]], gap: int, is_top: bool) -> list[str]:
    """One line of labels, or more where one is wider than its room. The top ones grow upwards."""
    stacks = [_stacked(one_line(label), room) for label, room in rooms]
    lines = [""] * max(map(len, stacks))
    for parts, (_, room) in zip(stacks, rooms, strict=True):
        blanks = [""] * (len(lines) - len(parts))
        for depth, part in enumerate(blanks + parts if is_top else parts + blanks):
            lines[depth] += " " * gap + _padded(part, room)
    return lines


def _stacked(label: str, room: int) -> list[str]:
    parts = [label] if width_of(label) <= room else folded(label)
    return [piece for part in parts for piece in chop_cells(part, room) if piece]


def _padded(text: str, width: int) -> str:
    return text + " " * (width - width_of(text))
