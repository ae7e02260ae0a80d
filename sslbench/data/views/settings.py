"""Multi-crop views: their settings, and the random numbers behind each of them."""

from typing import Annotated, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, NonNegativeFloat, PositiveFloat, model_validator

from sslbench.data.views.fixed import IMAGENET_MEAN, IMAGENET_STD, Interpolation
from sslbench.runtime.settings import Probability, Settings

GLOBAL_VIEWS = 2
Side = Annotated[int, Field(ge=4, le=1024)]
Area = Annotated[float, Field(gt=0, le=1)]


class ViewGroup(NamedTuple):
    """The views that share a resolution. ``numbers`` are 0 and 1 for the global ones."""

    numbers: range
    size: int
    area: tuple[float, float]


class ViewSettings(Settings):
    """Two global views and any number of local ones. The defaults are CARP's."""

    size: Side = 224
    area: tuple[Area, Area] = (0.2, 1.0)
    local_views: int = Field(default=6, ge=0, le=64)
    local_size: Side = 96
    local_area: tuple[Area, Area] = (0.05, 0.2)
    interpolation: Interpolation = "bicubic"
    flip: Probability = 0.5
    rotation: float = Field(default=0, ge=0, le=180)
    """Turn each crop by up to this many degrees either way. No paper's recipe does."""
    jitter: Probability = 0.8
    brightness: NonNegativeFloat = 0.4
    contrast: NonNegativeFloat = 0.4
    saturation: NonNegativeFloat = 0.2
    hue: float = Field(default=0.1, ge=0, le=0.5)
    grayscale: Probability = 0.2
    blur: tuple[Probability, Probability, Probability] = (1.0, 0.1, 0.5)
    """For view 0, view 1 and the local views; likewise ``solarize``."""
    blur_radius: tuple[PositiveFloat, PositiveFloat] = (0.1, 2.0)
    solarize: tuple[Probability, Probability, Probability] = (0.0, 0.2, 0.0)
    mean: tuple[float, float, float] = IMAGENET_MEAN
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = IMAGENET_STD

    @model_validator(mode="after")
    def _ranges_rise(self) -> Self:
        for name in ("area", "local_area", "blur_radius"):
            least, most = getattr(self, name)
            if least > most:
                raise ValueError(f"{name} is a range, so give the smaller number first")
        return self

    @property
    def groups(self) -> list[ViewGroup]:
        groups = [ViewGroup(range(GLOBAL_VIEWS), self.size, self.area)]
        if self.local_views:
            numbers = range(GLOBAL_VIEWS, GLOBAL_VIEWS + self.local_views)
            groups.append(ViewGroup(numbers, self.local_size, self.local_area))
        return groups


def _mix(state: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's step: a bijection whose outputs look independent."""
    state = state + np.uint64(0x9E3779B97F4A7C15)
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> np.uint64(31))


def uniform_draws(
    key: tuple[int, ...], views: range, indices: NDArray[np.int64], count: int
) -> NDArray[np.float64]:
    """(V, N, count) numbers in [0, 1), each a hash of the key, the view and the image's index.

    No generator is carried along, so an image's views are the same in any batch, worker or process.
    """
    state = np.zeros(1, dtype=np.uint64)
    parts = (*key, np.asarray(views)[:, None, None], indices[:, None], np.arange(count))
    for part in parts:
        state = _mix(state ^ np.asarray(part, dtype=np.uint64))
    return (state >> np.uint64(11)) / 2.0**53
