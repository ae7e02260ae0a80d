"""Notices and progress bars. They go to stderr, and only from the first process."""

import os

from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    TextColumn,
    TimeRemainingColumn,
)

# No markup or emoji codes: messages quote users' paths and names.
stderr = Console(stderr=True, markup=False, highlight=False, emoji=False)


def printable(text: str) -> str:
    """Spell out control characters but the newline, so that a name cannot drive the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def is_first_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def notice(message: str) -> None:
    if is_first_process():
        stderr.print(printable(message), soft_wrap=True)


def warn(message: str) -> None:
    if is_first_process():
        stderr.print(f"Warning: {printable(message)}", style="yellow", soft_wrap=True)


def progress() -> Progress:
    """A bar with a count and the time left, drawn only on a terminal."""
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=None),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        console=stderr,
        transient=True,
        disable=not (stderr.is_terminal and is_first_process()),
    )
