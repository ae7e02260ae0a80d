"""A user's CSV of ``path,label,split``, as spreadsheets save it."""

import csv
import io
import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from sslbench.data.files import FileImages
from sslbench.data.listing import PathList, normalised
from sslbench.data.splitting import ROLES, Part
from sslbench.runtime.errors import UsageError
from sslbench.runtime.files import read_text
from sslbench.runtime.log import logger

SUFFIXES = (".csv", ".tsv", ".txt")

_COLUMNS = {
    "path": ("path", "filepath", "imagepath", "file", "filename", "image"),
    "label": ("label", "labels", "class", "classname", "category"),
    "split": ("split", "set", "subset"),
}
_DELIMITERS = ",;\t|"
_MOST_TITLE_LINES = 20


class _Row(NamedTuple):
    line: int
    path: str
    label: str | None
    split: str | None


def read_manifest(file: Path, skip_corrupt: bool) -> dict[str, Part]:
    """Paths start at the file's folder. Only the column ``path`` is required."""
    rows: dict[str, list[_Row]] = defaultdict(list)
    first_line: dict[str, int] = {}
    folder = str(file.parent)
    for row in _rows(file):
        where = f"{file}, line {row.line}"
        if not row.path:
            raise UsageError(f"{where}: the path is empty. Fill it in, or remove the row.")
        role = "train" if row.split is None else ROLES.get(row.split.lower())
        if role is None:
            raise UsageError(f"{where}: the split is '{row.split}'. Write train, val or test.")
        path = _existing(folder, row.path)
        if path is None and not skip_corrupt:
            raise UsageError(
                f"{where}: there is no file {file.parent / row.path}. "
                "Paths are absolute or start at the folder of the CSV file, and letter case counts."
            )
        path = path or row.path
        place = os.path.normpath(os.path.join(folder, path))  # noqa: PTH118
        if (earlier := first_line.setdefault(place, row.line)) != row.line:
            raise UsageError(f"{where}: {path} is also on line {earlier}. List each image once.")
        rows[role].append(row._replace(path=path))
    if not rows:
        raise UsageError(f"{file} lists no images. Add a row for each.")
    return {role: _part(file, members) for role, members in rows.items()}


def _part(file: Path, rows: list[_Row]) -> Part:
    labels = [normalised(row.label) for row in rows if row.label]
    if 0 < len(labels) < len(rows):
        line = next(row.line for row in rows if not row.label)
        raise UsageError(f"{file}, line {line}: the label is empty. Label all of a split or none.")
    root, names = file.parent, [row.path for row in rows]
    if any(map(os.path.isabs, names)):
        # Names from the images' own folder, so that the split survives a move to another machine.
        paths = [root / name for name in names]
        root = Path(os.path.commonpath([path.parent for path in paths]))
        names = [path.relative_to(root).as_posix() for path in paths]
    return Part(FileImages(PathList(root, names)), labels or None)


def _existing(folder: str, path: str) -> str | None:
    """The spelling under which the file exists: Windows and macOS each have their own."""
    for spelling in _spellings(path.removeprefix("./")):
        if os.path.isfile(os.path.join(folder, spelling)):  # noqa: PTH113, PTH118
            return spelling
    return None


def _spellings(path: str) -> Iterator[str]:
    yield path
    path = os.path.expanduser(path.replace("\\", "/"))  # noqa: PTH111
    yield from (path, normalised(path), unicodedata.normalize("NFD", path))


def _text(file: Path) -> str:
    try:
        return read_text(file)
    except UsageError as error:
        if not isinstance(error.__cause__, UnicodeDecodeError):
            raise
        try:
            text = file.read_text("cp1252")  # Excel's plain "CSV".
        except UnicodeDecodeError:  # Replacing these bytes could make two labels one.
            raise error from None
    logger.info(f"{file} is not UTF-8 text, so it is read as Windows-1252.")
    return text


def _rows(file: Path) -> Iterator[_Row]:
    text = io.StringIO(_text(file))
    header_line, delimiter, header = _header(file, text)
    columns = [_column(file, header, role) for role in _COLUMNS]
    if None in columns and (unused := [n for i, n in enumerate(header) if n and i not in columns]):
        logger.info(f"Columns of {file} that are not path, label or split: {', '.join(unused)}.")
    reader = csv.reader(text, delimiter=delimiter, skipinitialspace=True)
    try:
        for raw in reader:
            line, cells = header_line + reader.line_num, [cell.strip() for cell in raw]
            if any(cells[len(header) :]):
                raise csv.Error("it has more cells than the header")
            if any("\0" in cell for cell in cells):
                raise UsageError(f"{file}, line {line}: not text. Save the file as UTF-8 CSV.")
            if any(cells):
                cells += [""] * (len(header) - len(cells))
                path, label, split = (None if i is None else cells[i] for i in columns)
                if label and "\n" in label:
                    raise csv.Error("a label runs over several lines")
                yield _Row(line, path or "", label, split)
    except csv.Error as error:
        raise UsageError(
            f"{file}, line {header_line + reader.line_num}: {error}. "
            f"Put cells that hold '{delimiter}' in double quotes, and close every quote."
        ) from error


def _header(file: Path, text: io.StringIO) -> tuple[int, str, list[str]]:
    """Read past any title rows. Gives the header's line, its delimiter and its plain names."""
    for number in range(1, _MOST_TITLE_LINES + 1):
        line = text.readline()[: csv.field_size_limit()]
        headers = {
            delimiter: [_plain(cell) for cell in next(csv.reader([line], delimiter=delimiter), [])]
            for delimiter in _DELIMITERS
        }
        for delimiter in sorted(headers, key=lambda delimiter: -len(headers[delimiter])):
            if set(headers[delimiter]) & set(_COLUMNS["path"]):
                return number, delimiter, headers[delimiter]
    raise UsageError(f"{file} has no column named path. Start it with the row path,label,split.")


def _plain(name: str) -> str:
    return "".join(filter(str.isalnum, name)).lower()


def _column(file: Path, header: list[str], role: str) -> int | None:
    name = next((name for name in _COLUMNS[role] if name in header), None)
    if name and header.count(name) > 1:
        raise UsageError(f"{file} has two columns named {name}. Rename one.")
    return header.index(name) if name else None
