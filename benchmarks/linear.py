"""The linear probe: a classifier on the frozen backbone, which sees fresh crops in each epoch."""

from itertools import product
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import AfterValidator, Field, NonNegativeFloat, PositiveFloat, PositiveInt

from sslbench.data.dataset import Dataset
from sslbench.encoders.encoder import Encoder
from sslbench.evaluation.benchmark import Context, Outcome
from sslbench.evaluation.probes.backbones import frozen_backbone
from sslbench.evaluation.probes.benchmark import TransferBenchmark
from sslbench.evaluation.probes.fitting import Fit, accuracies, fit, standard_notes
from sslbench.evaluation.probes.job import (
    BatchSize,
    FrozenSettings,
    Head,
    Job,
    OptimizerName,
    cosine_schedule,
)

_GRID_RATES = [float(f"{digit}e{power}") for power in range(-4, 1) for digit in range(1, 10)]
RECIPES: dict[str, dict[str, Any]] = {
    # CARP's code.
    "lars": {"optimizer": ["lars"], "lr": [1.0], "weight_decay": [0.0], "batch_size": 2048},
    # CARP's paper, after iBOT.
    "grid": {
        "optimizer": ["lars", "sgd"],
        "lr": _GRID_RATES,
        "weight_decay": [0.0, 1e-6],
        "batch_size": 1024,
    },
    # CARP's draft, with what it leaves unsaid taken from SwAV.
    "sgd": {"optimizer": ["sgd"], "lr": [0.3], "weight_decay": [1e-6], "batch_size": 256},
}
_FEWEST_STEPS = 16
_SMALLEST_BATCH = 16
_AXIS = Field(min_length=1), AfterValidator(lambda values: tuple(sorted(set(values))))


def batch_for(images: int, batch_size: int) -> int:
    """Halve a recipe's batch while an epoch has too few steps for the head to converge."""
    while batch_size > _SMALLEST_BATCH and images < _FEWEST_STEPS * batch_size:
        batch_size //= 2
    return batch_size


class Linear(TransferBenchmark):
    """Top-1 and top-5 accuracy of a linear classifier trained on the frozen backbone."""

    class Config(FrozenSettings):
        """None takes the recipe's value. Each combination of the three lists is one head."""

        recipe: Literal["lars", "grid", "sgd"] = "lars"
        epochs: PositiveInt = 100
        batch_size: BatchSize | None = None
        optimizer: Annotated[tuple[OptimizerName, ...], *_AXIS] | None = None
        lr: Annotated[tuple[PositiveFloat, ...], *_AXIS] | None = None
        weight_decay: Annotated[tuple[NonNegativeFloat, ...], *_AXIS] | None = None
        scale_lr: bool | None = None
        """Multiply the rates by batch_size / 256. All recipes but ``lars`` do."""

    config: Config
    test_interpolation = "bicubic"

    def run(self, encoder: Encoder, dataset: Dataset, context: Context, folder: Path) -> Outcome:
        config, classes = self.config, len(dataset.classes)
        train, recipe = dataset.splits["train"], RECIPES[config.recipe]
        chosen = self.protocol(len(train))
        scale = chosen["batch_size"] / 256 if chosen["scale_lr"] else 1
        grid = product(chosen["optimizer"], chosen["lr"], chosen["weight_decay"])
        heads = [Head(*values) for values in grid]
        job = Job(
            name="linear",
            split=train,
            rows=np.arange(len(train)),
            heads=[head._replace(lr=head.lr * scale) for head in heads],
            batch_size=chosen["batch_size"],
            schedule=cosine_schedule(config.epochs),
            key=(config.seed, 0),
        )
        backbone = frozen_backbone(encoder, self.requests(dataset)["test"], config, context.device)
        result = fit(job, backbone, classes, folder)

        notes = _grid_notes(heads, result) + standard_notes({job: result}, classes) + config.notes()
        if config.batch_size is None and job.batch_size != recipe["batch_size"]:
            notes.append(
                f"The recipe's batch of {recipe['batch_size']:,} was cut to {job.batch_size:,}, "
                f"for {len(train):,} training images."
            )
        metrics = accuracies([result], "", classes, context.resampler)
        return Outcome(metrics, ["top1"], chosen | config.recorded(), backbone.conditions, notes)

    def passes(self, dataset: Dataset) -> int:
        train, test = (len(dataset.splits[name]) for name in ("train", "test"))
        return train * (self.config.epochs if self.config.augment else 1) + test

    def protocol(self, images: int) -> dict[str, Any]:
        """The recipe for this many training images, with the user's changes."""
        recipe = RECIPES[self.config.recipe] | {"scale_lr": self.config.recipe != "lars"}
        recipe["batch_size"] = batch_for(images, recipe["batch_size"])
        return recipe | self.config.model_dump(mode="json", include=set(recipe), exclude_none=True)


def _grid_notes(heads: list[Head], result: Fit) -> list[str]:
    if len(heads) == 1:
        return []
    notes = [
        f"The best of {len(heads)} heads is picked on the test split, so every metric is "
        f"optimistic. Last epoch: {heads[result.last.head]}. Best epoch: {heads[result.best.head]}."
    ]
    if result.last.diverged:
        notes.append(f"{result.last.diverged} of the heads diverged.")
    return notes
