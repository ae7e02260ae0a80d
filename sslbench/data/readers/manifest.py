"""A user's CSV of ``path,label,split``, as spreadsheets save it."""

import csv
import io
import math
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from charset_normalizer import from_bytes

from sslbench.data.files import FileImages
from sslbench.data.listing import PathList, normalised
from sslbench.data.splitting import ROLES, Part
from sslbench.runtime.errors import UsageError, some_of
from sslbench.runtime.files import read_bytes
from sslbench.runtime.log import logger

SUFFIXES = (".csv", ".tsv", ".txt")

_COLUMNS = {
    "path": ("path", "filepath", "imagepath", "file", "filename", "image"),
    "label": ("label", "labels", "class", "classname", "category"),
    "split": ("split", "set", "subset"),
}
_DELIMITERS = ",;\t|"
_MOST_TITLE_LINES = 20
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]


def read_manifest(file: Path, skip_corrupt: bool) -> dict[str, Part]:
    """Paths start at the file's folder. Only the column ``path`` is required."""
    rows: dict[str, list[tuple[int, str, str]]] = defaultdict(list)
    first_line: dict[str, int] = {}
    folder = str(file.parent)
    for line, row in _rows(file):
        where, split = f"{file}, line {line}", row.get("split", "train")
        if not row["path"]:
            raise UsageError(f"{where}: the path is empty. Fill it in, or remove the row.")
        if split.lower() not in ROLES:
            raise UsageError(f"{where}: the split is '{split}'. Write train, val or test.")
        path = _existing(folder, row["path"])
        if path is None and not skip_corrupt:
            raise UsageError(
                f"{where}: there is no file {file.parent / row['path']}. "
                "Paths are absolute or start at the folder of the CSV file, and letter case counts."
            )
        path = path or row["path"]
        place = os.path.normpath(os.path.join(folder, path))  # noqa: PTH118
        if (earlier := first_line.setdefault(place, line)) != line:
            raise UsageError(f"{where}: {path} is also on line {earlier}. List each image once.")
        rows[ROLES[split.lower()]].append((line, path, normalised(row.get("label", ""))))
    if not rows:
        raise UsageError(f"{file} lists no images. Add a row for each.")
    return {role: _part(file, members) for role, members in rows.items()}


def _part(file: Path, rows: list[tuple[int, str, str]]) -> Part:
    root, (lines, names, labels) = file.parent, zip(*rows, strict=True)
    if any(labels) and not all(labels):
        line = lines[labels.index("")]
        raise UsageError(f"{file}, line {line}: the label is empty. Label all of a split or none.")
    if any(map(os.path.isabs, names)):
        # Names from the images' own folder, so that the split survives a move to another machine.
        paths = [root / name for name in names]
        root = Path(os.path.commonpath([path.parent for path in paths]))
        names = tuple(path.relative_to(root).as_posix() for path in paths)
    return Part(FileImages(PathList(root, names)), labels if any(labels) else None)


def _existing(folder: str, path: str) -> str | None:
    """The spelling under which the file exists: Windows and macOS each have their own."""
    typed = path.removeprefix("./")
    posix = os.path.expanduser(typed.replace("\\", "/"))  # noqa: PTH111
    spellings = (typed, posix, normalised(posix), unicodedata.normalize("NFD", posix))
    return next((s for s in spellings if os.path.isfile(os.path.join(folder, s))), None)  # noqa: PTH113, PTH118


def text_lines(file: Path, content: bytes) -> list[str]:
    """The lines of a table, whatever its line ends, in Unicode or as Excel's plain CSV."""
    # Given more than one byte to judge by, the library takes some short UTF-8 files for cp1252.
    best = from_bytes(content, 1, 1, math.inf, cp_isolation=_ENCODINGS).best()
    if best is None:
        raise UsageError(f"{file} is not UTF-8 text. Save it as UTF-8.")
    if best.encoding == "cp1252":
        words = dict.fromkeys(w for w in re.split(r"[,;\t|/\\\r\n]", str(best)) if not w.isascii())
        logger.warning(
            f"{file} is not Unicode, so it is read as cp1252: "
            f"{some_of(words, 5)}. If that looks wrong, save it as UTF-8."
        )
    return re.split(r"\r\n?|\n", str(best))


def _rows(file: Path) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row's line, and its cells in those of ``_COLUMNS`` that the file has."""
    import pandas as pd  # Slow to import.

    lines = text_lines(file, read_bytes(file))
    if binary := next((n for n, text in enumerate(lines, start=1) if "\0" in text), None):
        raise UsageError(f"{file}, line {binary}: not text. Save the file as UTF-8 CSV.")
    line, delimiter, header = _header(file, lines)
    places = _places(file, header)
    fix = f"Put cells that hold '{delimiter}' in double quotes, and close every quote."
    # As wide as the widest row, since pandas would cut or shift one that outruns the header.
    columns = range(max(text.count(delimiter) for text in lines[line - 1 :]) + 1)
    try:
        table = pd.read_csv(
            io.StringIO("\n".join(lines[line - 1 :])),
            sep=delimiter,
            names=columns,
            dtype=str,
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
        ).to_numpy()
    except pd.errors.ParserError as error:
        raise UsageError(f"Cannot read {file}: {str(error).strip()}. {fix}") from error
    for cells in table[1:].tolist():
        line += 1 + "".join(cells).count("\n")
        row = {role: cells[place].strip() for role, place in places.items()}
        if "".join(cells[len(header) :]).strip():
            raise UsageError(f"{file}, line {line}: it has more cells than the header. {fix}")
        if "\n" in row.get("label", ""):
            raise UsageError(f"{file}, line {line}: a label runs over several lines. {fix}")
        if "".join(cells).strip():
            yield line, row


def _header(file: Path, lines: list[str]) -> tuple[int, str, list[str]]:
    """Its line, delimiter and plain names. pandas would guess the delimiter from a title row."""
    for number, line in enumerate(lines[:_MOST_TITLE_LINES], start=1):
        for delimiter in sorted(_DELIMITERS, key=line.count, reverse=True):
            cells = next(csv.reader([line[: csv.field_size_limit()]], delimiter=delimiter))
            header = ["".join(filter(str.isalnum, cell)).lower() for cell in cells]
            if set(header) & set(_COLUMNS["path"]):
                return number, delimiter, header
    raise UsageError(f"{file} has no column named path. Start it with the row path,label,split.")


def _places(file: Path, header: list[str]) -> dict[str, int]:
    places = {}
    for role, names in _COLUMNS.items():
        if name := next((name for name in names if name in header), None):
            if header.count(name) > 1:
                raise UsageError(f"{file} has two columns named {name}. Rename one.")
            places[role] = header.index(name)
    unused = [name for place, name in enumerate(header) if name and place not in places.values()]
    if unused and len(places) < len(_COLUMNS):
        logger.info(f"Columns of {file} that are not path, label or split: {', '.join(unused)}.")
    return places
