"""Testing the heads after an epoch, and the metrics that come of it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sslbench.clustering.metrics import places_of_truth
from sslbench.encoders.cache import Features
from sslbench.evaluation.uncertainty import Resampler
from sslbench.reporting.schema import Metric
from sslbench.transfer.job import Job
from sslbench.transfer.learner import Classifier

TOP = 5
_LOGITS_AT_ONCE = 2**26
_MOST_ROWS = 8192
_UNSTABLE = 1.5  # Times the loss of a guess, which an untrained head slightly exceeds too.
_FEW_STEPS = 500  # The shortest published training, on one shot of iNat-2018, has 640.


@dataclass(frozen=True)
class Marks:
    """How the best head did on the test images after an epoch.

    Attributes:
        epoch: counted from 1.
        loss: the head's mean cross-entropy on the epoch's training images.
        places: one byte per test image: its true class's place, from 0 to at most ``TOP``.
        diverged: how many of the other heads have weights that are no longer finite.
    """

    epoch: int
    head: int
    loss: float
    places: bytes
    diverged: int

    def within(self, top: int) -> NDArray[np.bool_]:
        return np.frombuffer(self.places, np.uint8) < top

    @property
    def top1(self) -> float:
        return 100 * float(self.within(1).mean())


@dataclass(frozen=True)
class Fit:
    """A job's latest epoch, and the first of those with the highest top-1."""

    last: Marks
    best: Marks


@torch.no_grad()
def mark(
    model: Classifier,
    features: Features,
    labels: NDArray[Any],
    is_finite: Tensor,
    losses: Tensor,
    epoch: int,
) -> Marks:
    """Test every head on (N, D) features, and keep the first of the finite ones that do best."""
    classes, device = len(model.biases[0]), model.biases[0].device
    rows = min(max(_LOGITS_AT_ONCE // (len(is_finite) * classes), 1), _MOST_ROWS)
    blocks = [
        places_of_truth(
            model.logits(torch.tensor(features[start : start + rows], device=device)),
            torch.tensor(labels[start : start + rows], dtype=torch.long, device=device),
        )
        .clamp_(max=TOP)
        .to(torch.uint8)
        for start in range(0, len(labels), rows)
    ]
    places = torch.cat(blocks, 1).cpu()
    head = int(torch.where(is_finite, (places == 0).sum(1), -1).argmax())
    diverged = int((~is_finite).sum())
    return Marks(epoch, head, float(losses[head]), places[head].numpy().tobytes(), diverged)


def accuracies(
    runs: Sequence[Fit], suffix: str, classes: int, resampler: Resampler
) -> dict[str, Metric]:
    """``top1<suffix>`` and ``top5<suffix>`` of the last epoch, and with ``_best`` of the best."""
    metrics = {}
    for top in (1, TOP) if classes >= TOP else (1,):
        name = f"top{top}{suffix}"
        metrics[name] = resampler.accuracy([run.last.within(top) for run in runs])
        best = resampler.accuracy([run.best.within(top) for run in runs])
        epochs = [run.best.epoch for run in runs]
        metrics[f"{name}_best"] = best.model_copy(update={"epochs": epochs})
    return metrics


def standard_notes(fits: Mapping[Job, Fit], classes: int) -> list[str]:
    notes = ["Metrics that end in _best pick the epoch on the test split, so they are optimistic."]
    shortest = min(fits, key=lambda job: len(job.rows))
    if (steps := len(shortest.batches(0)) * len(shortest.schedule)) < _FEW_STEPS:
        notes.append(
            f"Training on {len(shortest.rows):,} images takes only {steps} steps, and may not have "
            "converged. More epochs or a smaller batch_size give more."
        )
    worst = max(fits, key=lambda job: fits[job].last.loss)
    if (loss := fits[worst].last.loss) > _UNSTABLE * math.log(classes):
        notes.append(
            f"{worst.name} ended with a training loss of {loss:.3g}, where a guess has "
            f"{math.log(classes):.3g}. The rate is probably too high for this encoder."
        )
    if classes < TOP:
        notes.append(f"Left out top-{TOP} accuracy: there are fewer than {TOP} classes.")
    return notes
