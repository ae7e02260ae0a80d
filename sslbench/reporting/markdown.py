"""The table as GitHub-flavoured Markdown."""

from sslbench.reporting.escaping import markdown_text
from sslbench.reporting.grid import Entry, lay_out
from sslbench.reporting.table import Table


def to_markdown(table: Table) -> str:
    grid = lay_out(table)
    headings = [
        " ".join(
            filter(None, [markdown_text(h.benchmark), markdown_text(h.dataset), _entry(h.metric)])
        )
        for h in grid.headings
    ]
    rows = [["model", *headings], [":--", *["--:"] * len(headings)]]
    for section in grid.sections:
        if section.title:
            rows.append([f"*{markdown_text(section.title)}*", *[""] * len(headings)])
        rows += [list(map(_entry, [line.name, *line.entries])) for line in section.lines]
    lines = [f"| {' | '.join(row)} |" for row in rows]
    notes = [f"- {markdown_text(note)}" for note in grid.notes]
    return "\n".join([*lines, "", *notes, ""])


def _entry(entry: Entry) -> str:
    text = f"**{entry.text}**" if entry.is_bold else markdown_text(entry.text)
    letters = entry.letters and f"({entry.letters})"
    return " ".join(filter(None, [text, markdown_text(entry.mark), letters]))
