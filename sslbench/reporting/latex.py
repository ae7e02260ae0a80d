"""The table in booktabs, as a file that compiles alone and also works with ``\\input``."""

import textwrap
from dataclasses import replace

from sslbench.reporting.escaping import latex_text
from sslbench.reporting.grid import Entry, Grid, Section, lay_out
from sslbench.reporting.panels import Spacing, spanning_headings, split
from sslbench.reporting.table import Table

# In characters and lines of \footnotesize, on the page of the article class.
_PAGE_WIDTH, _NAME_WIDTH, _PAGE_LINES = 78, 30, 44

_START = r"""% Compiles as it is. In a paper that loads booktabs, \input it or copy its tables.
\expandafter\ifx\csname @nodocument\endcsname\relax
  \def\sslbenchend{}
\else
  \documentclass{article}\usepackage{booktabs}
  \def\sslbenchend{\end{document}}\begin{document}
\fi
"""


def to_latex(table: Table) -> str:
    grid = lay_out(table)
    longest = max(len(line.name.text) for section in grid.sections for line in section.lines)
    panels = split(grid, _PAGE_WIDTH - min(longest, _NAME_WIDTH), Spacing())
    tables = [_table(page) for panel in panels for page in _pages(panel)]
    notes = [rf"{latex_text(note)}\par" for note in grid.notes]
    small_print = [r"{\footnotesize\raggedright", *notes, "}"]
    return "\n".join([_START, *tables, *small_print, r"\sslbenchend", ""])


def _pages(grid: Grid) -> list[Grid]:
    pages: list[list[Section]] = []
    room = 0
    for section in grid.sections:
        for index, line in enumerate(section.lines):
            if room <= 0:
                pages.append([])
                room = _PAGE_LINES
            if index == 0 or not pages[-1]:
                pages[-1].append(Section(section.title, []))
            pages[-1][-1].lines.append(line)
            room -= 1 + len(line.name.text) // _NAME_WIDTH
    return [replace(grid, sections=sections) for sections in pages]


def _table(grid: Grid) -> str:
    count = len(grid.headings)
    lines = [
        r"\begin{table}[!ht]",
        r"\centering\footnotesize\setlength{\tabcolsep}{5pt}",
        rf"\begin{{tabular}}{{l{'r' * count}}}",
        r"\toprule",
    ]
    benchmarks, datasets = spanning_headings(grid)
    for labels in (benchmarks, datasets):
        cells = [rf"\multicolumn{{{len(span)}}}{{c}}{{{_wrapped(text)}}}" for text, span in labels]
        lines.append(_row(["", *cells]))
        if labels is benchmarks:
            lines.append(
                "".join(rf"\cmidrule(lr){{{s.start + 2}-{s.stop + 1}}}" for _, s in labels)
            )
    lines.append(_row(["Model", *(_entry(heading.metric) for heading in grid.headings)]))
    for section in grid.sections:
        lines.append(r"\midrule")
        if section.title:
            title = rf"\itshape {_wrapped(section.title, 2 * _NAME_WIDTH)}"
            lines.append(_row([rf"\multicolumn{{{count + 1}}}{{l}}{{{title}}}"]))
        lines += [_row(list(map(_entry, [line.name, *line.entries]))) for line in section.lines]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", r"\end{table}", ""])


def _row(cells: list[str]) -> str:
    return " & ".join(cells) + r" \\"


def _entry(entry: Entry) -> str:
    text = _wrapped(entry.text) if entry.value is None else latex_text(entry.text)
    if entry.value is not None:
        text = text.replace("-", "$-$")
    if entry.is_bold:
        text = rf"\textbf{{{text}}}"
    if not (raised := entry.mark + entry.letters):
        return text
    # A short mark takes no room, so that the digits of a column stay aligned.
    superscript = rf"\textsuperscript{{{raised}}}"
    return text + (rf"\rlap{{{superscript}}}" if len(raised) <= 2 else superscript)


def _wrapped(text: str, width: int = _NAME_WIDTH) -> str:
    if len(text) <= width:
        # Braces keep "(" after a rule from being read as its argument.
        return f"{{{latex_text(text)}}}" if text.startswith("(") else latex_text(text)
    parts = map(latex_text, textwrap.wrap(text, width))
    return r"\begin{tabular}[b]{@{}l@{}}" + r"\\".join(parts) + r"\end{tabular}"
