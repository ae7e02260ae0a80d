"""The named datasets: where each is looked for, what it should hold, and where it comes from."""

from functools import cache
from pathlib import Path

from sslbench.runtime.files import data_root
from sslbench.runtime.settings import Settings, read_yaml


class Download(Settings):
    """A file to fetch. ``into`` is where it is saved and unpacked, if not the dataset's folder."""

    url: str
    md5: str | None = None
    into: str | None = None

    @property
    def file_name(self) -> str:
        return self.url.rpartition("/")[2]


class Entry(Settings):
    """One named dataset.

    Attributes:
        folders: where it may lie under the data root. Downloads make the first.
        needs: what shows that it is there, as patterns with alternatives between ``|``.
        counts: the official size of each split.
        remark: what to tell someone who downloads it.
        size: of the download, where that should give pause.
        by_hand: how to get a dataset that has no ``downloads``.
        extras: small files that can be fetched to complete a copy got by hand.
    """

    name: str
    title: str
    folders: tuple[str, ...]
    needs: tuple[str, ...]
    counts: dict[str, int]
    downloads: tuple[Download, ...] = ()
    remark: str | None = None
    size: str | None = None
    by_hand: str | None = None
    extras: tuple[Download, ...] = ()

    @property
    def home(self) -> Path:
        return data_root().absolute() / self.folders[0]

    def locate(self) -> Path | None:
        """The folder that holds everything needed."""
        return next((place for place in self._places() if not self._lacking(place)), None)

    def root_above(self, path: Path) -> Path | None:
        """The data root under which ``path`` would be this dataset, or the folder around it."""
        for folder in map(Path, self.folders):
            for depth, part in enumerate(folder.parts):
                if part == path.name and depth < len(path.parents):
                    root = path.parents[depth]
                    if not self._lacking(root / folder):
                        return root
        return None

    def why_absent(self) -> str:
        for place in self._places():
            if len(lacking := self._lacking(place)) < len(self.needs):
                return f"{self.title} is incomplete: {place} lacks {', '.join(lacking)}."
        return f"{self.title} is not in {self.home}."

    def how_to_get(self) -> str:
        size = f" ({self.size})" if self.size else ""
        return self.by_hand or f"Fetch it with 'sslbench data {self.name} --download'{size}."

    def in_brief(self) -> str:
        """How it is got and where it goes, for a table."""
        size = f" ({self.size})" if self.size else ""
        return f"{'--download' if self.downloads else 'by hand'}{size}, into {self.folders[0]}/"

    def _places(self) -> list[Path]:
        # Many people give each dataset a root of its own, named after it.
        root = data_root().absolute()
        return [
            *(top / folder for top in (root, root / self.name) for folder in self.folders),
            root / self.name,
        ]

    def _lacking(self, place: Path) -> list[str]:
        alternatives = (need.split("|") for need in self.needs)
        return [
            patterns[0].rstrip("*")
            for patterns in alternatives
            if not any(any(place.glob(pattern)) for pattern in patterns)
        ]


@cache
def catalogue() -> dict[str, Entry]:
    entries = read_yaml(Path(__file__).with_suffix(".yaml"))
    return {name: Entry(name=name, **fields) for name, fields in entries.items()}
