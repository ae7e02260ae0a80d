"""From what a user typed to results with distinct names."""

import glob
from collections import Counter
from collections.abc import Container, Iterable
from itertools import takewhile
from pathlib import Path

from sslbench.reporting.escaping import one_line
from sslbench.runtime.errors import UsageError
from sslbench.schema import Result, read_result

Files = str | Path | Iterable[str | Path]


def find_files(files: Files) -> list[Path]:
    """Each file once, with folders listed and wildcards expanded, as Windows shells do not."""
    found: dict[Path, Path] = {}
    for given in [files] if isinstance(files, str | Path) else files:
        for path in _expand(Path(given).expanduser()):
            found.setdefault(path.resolve(), path)
    if not found:
        raise UsageError("No result files were given. Name those that `sslbench evaluate` wrote.")
    return list(found.values())


def _expand(path: Path) -> list[Path]:
    if path.is_dir():
        # Hidden files include the ._NAME.json that macOS leaves in archives.
        inside = sorted(file for file in path.glob("[!.]*.[jJ][sS][oO][nN]") if file.is_file())
        if not inside:
            raise UsageError(f"The folder {path} holds no .json files. Name one with results.")
        return inside
    if path.exists():
        return [path]
    matches = sorted(glob.glob(str(path), recursive=True))  # noqa: PTH207 (may be absolute)
    if not matches:
        raise UsageError(f"No file matches {path}. Check the path, or run `sslbench evaluate`.")
    return [file for match in matches for file in _expand(Path(match))]


def read_results(paths: list[Path]) -> tuple[dict[str, Result], list[str]]:
    """Results by name, and a note for each name that had to be told apart by its file."""
    results = [read_result(path) for path in paths]
    names = [one_line(result.model.name) for result in results]
    models, stems = Counter(names), Counter(zip(names, (p.stem for p in paths), strict=True))
    named: dict[str, Result] = {}
    for name, path, short, result in zip(names, paths, _short_paths(paths), results, strict=True):
        if models[name] > 1:
            place = path.stem if stems[name, path.stem] == 1 else short
            name = f"{name} ({one_line(place)})"
        named[unused_name(name, named)] = result
    notes = [
        f"{count} files name their model '{name}'. Each has its own row, with its file in brackets."
        for name, count in models.items()
        if count > 1
    ]
    return named, notes


def _short_paths(paths: list[Path]) -> list[str]:
    """Without the folders that all share, so that no report shows one machine's paths."""
    parts = [path.resolve().parts for path in paths]
    shared = list(takewhile(lambda names: len(set(names)) == 1, zip(*parts, strict=False)))
    return ["/".join(names[len(shared) :]) for names in parts]


def unused_name(name: str, taken: Container[str]) -> str:
    while name in taken:
        name += "'"
    return name
