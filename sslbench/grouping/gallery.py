"""One offline HTML page that shows each cluster's most and least typical images."""

import base64
import io
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import islice

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps
from pydantic import Field

from sslbench.console import progress
from sslbench.grouping.items import Items, Label
from sslbench.grouping.summary import METRIC_TITLES, Summary, class_shares, counted
from sslbench.reporting.pages import render_page
from sslbench.settings import Settings

_SIDE = 128
_LARGEST_LOSSLESS = 64
_LEAST_TYPICAL = 2
_CLASSES_NAMED = 3


class GallerySettings(Settings):
    clusters: int = Field(default=100, ge=1, le=1000)
    """How many of the largest clusters are shown."""
    images: int = Field(default=8, ge=1, le=50)
    """How many of the most typical images stand for each."""


@dataclass(frozen=True)
class _Tile:
    name: str
    label: Label
    confidence: float
    source: str | None


@dataclass(frozen=True)
class _Section:
    number: int
    size: int
    confidence: float
    classes: list[tuple[Label, float]]
    typical: list[_Tile]
    outlying: list[_Tile]


def render_gallery(
    summary: Summary,
    items: Items,
    members: Mapping[int, NDArray[np.int64]],
    confidence: NDArray[np.float32],
    settings: GallerySettings,
) -> str:
    """``members`` has each cluster's rows from most to least typical, the largest cluster first."""

    def tiles(rows: NDArray[np.int64]) -> list[_Tile]:
        return [
            _Tile(
                str(items.names[row]),
                items.labels[row],
                float(confidence[row]),
                _thumbnail(items.images.load(row)) if items.images else None,
            )
            for row in rows.tolist()
        ]

    shown = list(islice(members.items(), settings.clusters))
    with progress() as bar:
        sections = [
            _Section(
                number,
                len(rows),
                float(confidence[rows].mean()),
                class_shares(items, rows, _CLASSES_NAMED),
                tiles(rows[: settings.images]),
                tiles(rows[settings.images :][-_LEAST_TYPICAL:]),
            )
            for number, rows in bar.track(shown, description="Gallery")
        ]
    return render_page(
        "gallery.html",
        __name__,
        summary=summary,
        sections=sections,
        noun="image" if items.images else "row",
        metric_titles=METRIC_TITLES,
        counted=counted,
    )


def _thumbnail(image: Image.Image) -> str:
    """The central square, which is about what the encoder saw, as a data address."""
    side = min(_SIDE, *image.size)
    small = ImageOps.fit(image, (side, side))
    small.info.clear()  # A photo's comment and colour profile would otherwise travel with it.
    kind = "png" if side <= _LARGEST_LOSSLESS else "jpeg"
    encoded = io.BytesIO()
    small.save(encoded, kind, quality=80)
    return f"data:image/{kind};base64,{base64.b64encode(encoded.getvalue()).decode()}"
