"""The settings ``read.*``: what a user's files leave open, and only the user can say."""

import codecs
from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from pydantic import JsonValue, PositiveInt, field_validator

from sslbench.runtime.log import logger
from sslbench.runtime.settings import Settings
from sslbench.schema import Model


class ReadSettings(Settings):
    """None of them applies to a named dataset. Bands, pages and columns count from 1."""

    bands: tuple[PositiveInt, ...] | None = None
    """The bands shown as red, green and blue, or one shown as grey."""
    alpha: bool | None = None
    """If true, a band that is marked as transparency is that, whatever it looks like."""
    page: PositiveInt | Literal["middle", "max"] | None = None
    """Which page of a stack. ``max`` is the brightest value of all pages at each pixel."""
    range: tuple[float, float] | Literal["full", "image"] | None = None
    """The values shown as black and white."""
    layout: Literal["folders"] | None = None
    """Go by the folders alone, and leave lists, tables, shards and annotations unread."""
    tables: tuple[str, ...] | None = None
    """The lists or tables of a folder to use, by their paths within it."""
    image: str | None = None
    """The column of the images, where its name does not tell."""
    label: str | None = None
    """The column of the labels, likewise. ``none`` reads no labels."""
    split: str | None = None
    """The column of the splits, likewise. ``none`` reads no split."""
    encoding: str | None = None
    """The encoding of lists and tables that are not Unicode."""

    is_first_reader: ClassVar[bool] = False

    @field_validator("range", mode="before")
    @classmethod
    def _read_range(cls, value: Any) -> Any:
        if value in (None, "full", "image"):
            return value
        ends = value.split(",") if isinstance(value, str) else value
        if not (isinstance(ends, list | tuple) and len(ends) == 2):
            raise ValueError("expected LOW,HIGH as in 0,4095, or full, or image")
        if float(ends[0]) >= float(ends[1]):
            raise ValueError("expected the lower value first")
        return ends

    @field_validator("bands")
    @classmethod
    def _check_bands(cls, bands: tuple[int, ...] | None) -> tuple[int, ...] | None:
        if bands is not None and len(bands) not in (1, 3):
            raise ValueError("expected one band or three")
        return bands

    @field_validator("image", "label", "split", mode="before")
    @classmethod
    def _read_column(cls, value: Any) -> Any:
        return str(value) if type(value) is int else value

    @field_validator("encoding")
    @classmethod
    def _check_encoding(cls, name: str | None) -> str | None:
        try:
            return name and codecs.lookup(name).name
        except LookupError:
            raise ValueError("expected an encoding such as cp1251 or shift_jis") from None

    @property
    def chosen(self) -> dict[str, JsonValue]:
        """The settings that were given, as results and checkpoints record them."""
        return self.model_dump(mode="json", exclude_none=True)

    @property
    def pixel_key(self) -> str:
        """For fingerprints. Empty where the pixels are those that any viewer would show."""
        page = None if self.page == 1 else self.page
        choice = self.bands, page, None if self.range == "full" else self.range
        return repr(choice) if any(choice) else ""

    def warn_if_unlike(self, model: Model) -> None:
        """An encoder that was trained on other bands or values may do worse on these."""
        trained = {key: model.read[key] for key in ("bands", "page", "range") if key in model.read}
        if any(self.chosen.get(key) != value for key, value in trained.items()):
            logger.warning(
                f"{model.name} was trained with {as_flags(trained)}. Give that to show it images "
                "in the same way."
            )


class _FirstReader(ReadSettings):
    is_first_reader: ClassVar[bool] = True


AUTOMATIC = ReadSettings()
FIRST_READER = _FirstReader(layout="folders", page=1, range="full", alpha=True)
"""How data was read before these settings existed. A run from then resumes with its own images."""


def as_flags(chosen: Mapping[Any, Any]) -> str:
    """Recorded settings as a user would type them."""
    values = {
        k: ",".join(map(_plain, v)) if type(v) is list else _plain(v) for k, v in chosen.items()
    }
    return " ".join(f"--set read.{key}={value}" for key, value in values.items())


def _plain(value: object) -> str:
    return f"{value:.10g}" if isinstance(value, float) else str(value)
