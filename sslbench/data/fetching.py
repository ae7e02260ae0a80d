"""Downloading a named dataset, and unpacking it so that half of one never looks present."""

import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from filelock import FileLock

from sslbench.data.catalogue import Entry
from sslbench.runtime.downloads import download
from sslbench.runtime.errors import RunError
from sslbench.runtime.files import PARTIAL_SUFFIX, data_root, make_folder
from sslbench.runtime.log import logger

_ARCHIVES = (".tar", ".tar.gz", ".tgz", ".zip")


def fetch(entry: Entry) -> None:
    """Fill ``entry.home``. An archive that is already in its place is not fetched again."""
    root = data_root()
    make_folder(root)
    with FileLock(root / f".{entry.name}.lock"):
        if entry.locate():  # Another process fetched it meanwhile.
            return
        # Until it is moved into place, all is kept in a hidden copy of the data root.
        staging = root / f".{entry.name}{PARTIAL_SUFFIX}"
        archives = []
        for wanted in entry.downloads:
            place = Path(wanted.into or entry.folders[0], wanted.file_name)
            file = root / place
            if not file.exists():
                file = download(wanted.url, staging / "downloads" / file.name, md5=wanted.md5)
            if file.name.endswith(_ARCHIVES):
                archives.append((file, staging / "files" / place.parent))
            else:
                make_folder(staging / "files" / place.parent)
                shutil.copyfile(file, staging / "files" / place)
        for archive, folder in archives:
            _unpack(archive, folder)
        _move_in(staging / "files", root)
        shutil.rmtree(staging)


def _unpack(archive: Path, folder: Path) -> None:
    logger.info(f"Unpacking {archive.name}")
    try:
        for name, content in _files(archive):
            if Path(name).anchor or ".." in Path(name).parts:
                raise RunError(f"{archive} would write outside its folder ({name}). Remove it.")
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with (folder / name).open("wb") as file:
                shutil.copyfileobj(content, file)
    except (tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise RunError(f"{archive} is damaged. Remove it, and download again.") from error


def _files(archive: Path) -> Iterator[tuple[str, IO[bytes]]]:
    """The plain files: links, devices, owners and modes are left behind."""
    if archive.suffix == ".zip":
        with zipfile.ZipFile(archive) as zipped:
            for entry in zipped.infolist():
                if not entry.is_dir():
                    yield entry.filename, zipped.open(entry)
    else:
        with tarfile.open(archive) as tarred:
            for member in tarred:
                if member.isfile() and (content := tarred.extractfile(member)):
                    yield member.name, content


def _move_in(source: Path, target: Path) -> None:
    """Merge two folders. A file that the user already has is kept."""
    if not target.exists():
        shutil.move(source, target)
    elif source.is_dir():
        # Folders first: the annotation files that show a dataset as present come last.
        for child in sorted(source.iterdir(), key=Path.is_file):
            _move_in(child, target / child.name)
