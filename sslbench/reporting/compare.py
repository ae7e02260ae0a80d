"""``sslbench compare`` and ``sslbench.compare``."""

import shutil
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.console import Console

from sslbench.reporting.comparison import build_table
from sslbench.reporting.formats import FORMATS, SUFFIXES
from sslbench.reporting.inputs import Files, find_files
from sslbench.reporting.latex import to_latex
from sslbench.reporting.markdown import to_markdown
from sslbench.reporting.records import to_csv, to_json, to_records
from sslbench.reporting.table import Table
from sslbench.reporting.terminal import to_terminal
from sslbench.runtime.errors import UsageError, unknown_name
from sslbench.runtime.files import write_text
from sslbench.runtime.log import logger
from sslbench.schema import read_result

if TYPE_CHECKING:
    from pandas import DataFrame

_FILE_WIDTH = 80
_NUMBERS = (
    "value", "low", "high", "difference", "difference_low", "difference_high", "p_value", "spread",
    "gap", "budget_epochs", "budget_seconds",
)  # fmt: skip


def compare(
    files: Files,
    *,
    baseline: str | None = None,
    published: bool = False,
    metrics: str | Iterable[str] | None = None,
    ungroup: bool = False,
    budget: bool = False,
    format: str | None = None,
    out: str | Path | None = None,
) -> "DataFrame":
    """Compare result files, and return a row per model and metric.

    Args:
        files: result files, folders of them, or wildcards.
        baseline: the model to take differences from, instead of each metric's leader.
        published: add published scores, where the data and the settings are theirs.
        metrics: only these metrics or benchmarks, or ``"all"``.
        ungroup: keep runs apart that differ only in seed.
        budget: show each model's training budget as columns. The frame always has them.
        format: also print the comparison as table, markdown, csv, latex, json or html.
        out: write it to this file instead, by default in the format of its suffix.

    The frame's ``attrs["notes"]`` say what was skipped, failed or left out.
    """
    from pandas import DataFrame

    table = build_table(
        find_files(files),
        baseline=baseline,
        published=published,
        metrics=metrics,
        ungroup=ungroup,
        budget=budget,
    )
    if format or out:
        _deliver(table, format, out)
    types = dict.fromkeys(_NUMBERS, "float") | {"significant": "boolean"}
    types |= dict.fromkeys(("seeds", "budget_images", "budget_processes"), "Int64")
    frame = DataFrame(to_records(table)).astype(types)
    frame.attrs["notes"] = table.notes
    return frame


def print_comparison(
    files: Files, *, format: str | None = None, out: str | Path | None = None, **choices: Any
) -> None:
    """``compare`` without the frame, and so without pandas. By default it prints the table."""
    _deliver(build_table(find_files(files), **choices), format, out)


def _deliver(table: Table, format: str | None, out: str | Path | None) -> None:
    path = Path(out).expanduser() if out else None
    if path is not None:
        _check_destination(path)
    format = format or (_format_of(path) if path else "table")
    if format not in FORMATS:
        raise unknown_name("format", format, FORMATS)
    if path is not None:
        write_text(path, _render(table, format))
        logger.info(f"Wrote {path}")
    elif format == "table":
        _print_table(table)
    else:
        _print_utf8(_render(table, format))
    if format in ("csv", "json"):
        for note in table.notes:
            logger.info(note)


def _format_of(path: Path) -> str:
    if path.suffix.lower() not in SUFFIXES:
        raise UsageError(
            f"The name {path} implies no format. Add --format, or end it in {', '.join(SUFFIXES)}."
        )
    return SUFFIXES[path.suffix.lower()]


def _check_destination(path: Path) -> None:
    if path.is_dir():
        raise UsageError(f"{path} is a folder. Give --out a file, such as {path / 'report.html'}.")
    holds_scores = False
    with suppress(UsageError):
        holds_scores = path.is_file() and bool(read_result(path))
    if holds_scores:
        raise UsageError(f"{path} is a result file, and would be lost. Give --out another name.")


def _render(table: Table, format: str) -> str:
    if format == "html":
        from sslbench.reporting.report import to_html  # The others need not wait for jinja2.

        return to_html(table)
    if format == "table":
        return to_terminal(table, _FILE_WIDTH).plain
    return {"markdown": to_markdown, "csv": to_csv, "latex": to_latex, "json": to_json}[format](
        table
    )


def _print_table(table: Table) -> None:
    console = Console()
    text = to_terminal(table, shutil.get_terminal_size().columns)
    text.plain = text.plain.encode(console.encoding, "replace").decode(console.encoding)
    console.print(text, end="", soft_wrap=True)


def _print_utf8(text: str) -> None:
    """A redirected file is UTF-8 whatever the locale. A notebook's stdout takes only text."""
    if hasattr(sys.stdout, "buffer"):
        sys.stdout.flush()
        sys.stdout.buffer.write(text.encode())
        sys.stdout.buffer.flush()
    else:
        sys.stdout.write(text)
