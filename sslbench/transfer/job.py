"""What one training run is: its images, heads, batches and schedule."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sslbench import distributed
from sslbench.data.dataset import Split
from sslbench.data.views import uniform_draws
from sslbench.training.schedules import warmup_cosine

Rows = NDArray[np.int64]
OptimizerName = Literal["lars", "sgd"]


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
