"""The names of the output formats, apart so that ``--help`` imports nothing else."""

SUFFIXES = {
    ".txt": "table",
    ".md": "markdown",
    ".csv": "csv",
    ".tex": "latex",
    ".json": "json",
    ".html": "html",
}
FORMATS = tuple(SUFFIXES.values())
