"""The settings that the benchmarks which train on images have in common."""

from typing import Annotated, Literal

from pydantic import Field, JsonValue, NonNegativeFloat, NonNegativeInt, PositiveInt

from sslbench.data.views import Area
from sslbench.evaluation.benchmark import Benchmark, Seed
from sslbench.settings import Probability

BatchSize = Annotated[int, Field(ge=2)]


class TrainingSettings(Benchmark.Config):
    epochs: PositiveInt = 20
    momentum: float = Field(default=0.9, ge=0, lt=1)
    min_area: Area = 0.08
    """The smallest share of an image that a random crop covers."""
    flip: Probability = 0.5
    seed: Seed = 0
    """Decides the subsets, the head's first weights, the order of the images and their crops."""
    precision: Literal["float32", "bfloat16"] = "float32"
    """Of the backbone. Heads and losses are always in float32."""
    # These two change no score. Left out of dumps, they may change when a run resumes.
    workers: NonNegativeInt | None = Field(default=None, exclude=True)
    """Processes that decode training images. By default, one for each spare core."""
    checkpoint_minutes: NonNegativeFloat = Field(default=10.0, exclude=True)
    """How often the state is saved within an epoch. It is also saved after each."""


class FrozenSettings(TrainingSettings):
    augment: bool = True
    """False trains on cached features of the centre view: far faster, and another protocol."""

    def recorded(self) -> dict[str, JsonValue]:
        """For ``Outcome.settings``: leaves out what has no effect."""
        return {} if self.augment else {"min_area": None, "flip": None}

    def notes(self) -> list[str]:
        cached = (
            "Trained on cached features of the centre view, which is not the published protocol."
        )
        return [] if self.augment else [cached]
