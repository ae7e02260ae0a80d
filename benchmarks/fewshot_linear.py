"""Linear classifiers on the frozen backbone, from a few images of each class."""

from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from sslbench.data.dataset import Dataset
from sslbench.encoders.encoder import Encoder
from sslbench.evaluation.benchmark import Context, Counts, Outcome
from sslbench.transfer.backbones import frozen_backbone
from sslbench.transfer.benchmark import TransferBenchmark, train_labels
from sslbench.transfer.fitting import fit
from sslbench.transfer.job import Head, Job, Rows, cosine_schedule, step_schedule
from sslbench.transfer.scores import Fit, accuracies, standard_notes
from sslbench.transfer.settings import BatchSize, FrozenSettings
from sslbench.transfer.subsets import draw_shots

_MILESTONES = (12 / 20, 18 / 20)
_DECAY = 0.1


class FewShotLinear(TransferBenchmark):
    """Accuracy of linear classifiers trained on n images of each class, and on all of them."""

    class Config(FrozenSettings):
        shots: Counts = (1, 2, 4, 8, 16)
        runs: PositiveInt = 5
        """Subsets drawn for each number of shots."""
        full: bool = True
        """Also train once on every image."""
        batch_size: BatchSize = 256
        lr: PositiveFloat = 0.3
        """That of CARP's code. Its paper says 0.03."""
        weight_decay: NonNegativeFloat = 1e-6
        schedule: Literal["steps", "cosine"] = "steps"

    config: Config

    def run(self, encoder: Encoder, dataset: Dataset, context: Context, folder: Path) -> Outcome:
        config, classes, labels = self.config, len(dataset.classes), train_labels(dataset)
        backbone = frozen_backbone(encoder, self.requests(dataset)["test"], config, context.device)
        heads = [Head("sgd", config.lr, config.weight_decay)]
        schedule = step_schedule(config.epochs, _MILESTONES, _DECAY)
        if config.schedule == "cosine":
            schedule = cosine_schedule(config.epochs)

        def train(name: str, rows: Rows, key: tuple[int, int]) -> Fit:
            split = dataset.splits["train"]
            job = Job(
                f"fewshot_linear {name}", split, rows, heads, config.batch_size, schedule, key
            )
            return fit(job, backbone, classes, folder)

        keys = [(config.seed, run) for run in range(config.runs)]
        metrics = {}
        for n in config.shots:
            runs = [train(f"n={n} run {k[1] + 1}", draw_shots(labels, n, k), k) for k in keys]
            metrics |= accuracies(runs, f"_n{n}", classes, context.resampler)
        headline = [f"top1_n{n}" for n in config.shots]
        if config.full:
            result = train("full", np.arange(len(labels)), keys[0])
            metrics |= accuracies([result], "_full", classes, context.resampler)
            headline.append("top1_full")

        notes = standard_notes(classes) + config.notes()
        if small := int((np.bincount(labels) < config.shots[-1]).sum()):
            notes.append(
                f"{small:,} of {classes:,} classes have fewer than {config.shots[-1]} training "
                "images, and give all that they have."
            )
        return Outcome(metrics, headline, config.recorded(), backbone.conditions, notes)
