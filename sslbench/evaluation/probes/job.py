"""What one linear probe or fine-tuning is: its settings, images, heads, batches and schedule."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, JsonValue, NonNegativeFloat, NonNegativeInt, PositiveInt

from sslbench.data.dataset import Split
from sslbench.data.splitting import places_in_class
from sslbench.data.views.settings import Area, uniform_draws
from sslbench.evaluation.benchmark import Benchmark, Seed
from sslbench.nn import warmup_cosine
from sslbench.runtime import distributed
from sslbench.runtime.settings import Probability

Rows = NDArray[np.int64]
OptimizerName = Literal["lars", "sgd"]
BatchSize = Annotated[int, Field(ge=2)]


class Head(NamedTuple):
    """How one linear classifier is trained."""

    optimizer: OptimizerName
    lr: float
    weight_decay: float

    def __str__(self) -> str:
        return f"{self.optimizer.upper()} at rate {self.lr:g}, weight decay {self.weight_decay:g}"


@dataclass(frozen=True, eq=False)
class Job:
    """Heads that learn side by side from the same batches.

    Attributes:
        name: unique within a benchmark. It labels the progress and names the saved state.
        rows: the images of ``split`` to train on.
        batch_size: over all processes.
        schedule: for each epoch, the factor on every rate.
        key: the seed and the number of the run, from which all that is random follows.
        backbone_lr: for a backbone that is fine-tuned.
    """

    name: str
    split: Split
    rows: Rows
    heads: Sequence[Head]
    batch_size: int
    schedule: Sequence[float]
    key: tuple[int, int]
    backbone_lr: float = 0.0

    def batches(self, epoch: int) -> list[Rows]:
        """Every position in ``rows`` once, shuffled, the same for any number of processes.

        A single image that is left over joins the batch before it, as BatchNorm needs two.
        """
        count = len(self.rows)
        order = random_ranks((*self.key, epoch, 2), count).argsort()
        return np.split(order, range(self.batch_size, count - 1, self.batch_size))


def random_ranks(key: tuple[int, ...], count: int) -> NDArray[np.float64]:
    """(count,) numbers to shuffle by, the same in every release of NumPy."""
    return uniform_draws(key, range(1), np.arange(count), 1).ravel()


def own_share(batch: Rows) -> tuple[Rows, bool]:
    """This process's part of a batch, and whether it counts.

    A process that is left with nothing gets a stand-in, so that it takes part in the exchanges.
    """
    share = np.array_split(batch, distributed.world_size())[distributed.rank()]
    return (share, True) if len(share) else (batch[:1], False)


def cosine_schedule(epochs: int) -> list[float]:
    return [warmup_cosine(epoch, epochs, 1.0, 0.0) for epoch in range(epochs)]


def step_schedule(epochs: int, shares: Sequence[float], factor: float) -> list[float]:
    """Multiply by ``factor`` once each of these shares of the epochs is done."""
    milestones = [round(share * epochs) for share in shares]
    return [factor ** sum(epoch >= stone for stone in milestones) for epoch in range(epochs)]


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


def draw_shots(labels: NDArray[Any], shots: int, key: tuple[int, int]) -> Rows:
    """``shots`` rows of each class, or all of a smaller one."""
    return np.flatnonzero(_shuffled_places(labels, key) < shots)


def draw_percent(labels: NDArray[Any], percent: int, key: tuple[int, int]) -> Rows:
    """This share of the rows of each class, rounded, and at least one."""
    quotas = ((np.bincount(labels) * percent + 50) // 100).clip(min=1)
    return np.flatnonzero(_shuffled_places(labels, key) < quotas[labels])


def _shuffled_places(labels: NDArray[Any], key: tuple[int, int]) -> Rows:
    """(N,) each row's place in a shuffle of its class. So one key gives nested subsets."""
    return places_in_class(labels, random_ranks(key, len(labels)))
