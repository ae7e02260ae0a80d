"""Linear classifiers on the frozen backbone, from a few images of each class."""

from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from sslbench.data.dataset import Dataset
from sslbench.encoders.encoder import Encoder
from sslbench.evaluation.benchmark import Context, Counts, Outcome
from sslbench.evaluation.probes.backbones import frozen_backbone
from sslbench.evaluation.probes.benchmark import TransferBenchmark, train_labels
from sslbench.evaluation.probes.fitting import accuracies, fit, standard_notes
from sslbench.evaluation.probes.job import (
    BatchSize,
    FrozenSettings,
    Head,
    Job,
    Rows,
    cosine_schedule,
    draw_shots,
    step_schedule,
)
from sslbench.schema import Metric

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

        def job_of(name: str, rows: Rows, key: tuple[int, int]) -> Job:
            name, split = f"fewshot_linear {name}", dataset.splits["train"]
            return Job(name, split, rows, heads, config.batch_size, schedule, key)

        keys = [(config.seed, run) for run in range(config.runs)]
        plan = {
            f"_n{n}": [job_of(f"n={n} run {k[1] + 1}", draw_shots(labels, n, k), k) for k in keys]
            for n in config.shots
        }
        if config.full:
            plan["_full"] = [job_of("full", np.arange(len(labels)), keys[0])]
        fits = {job: fit(job, backbone, classes, folder) for jobs in plan.values() for job in jobs}
        metrics: dict[str, Metric] = {}
        for suffix, jobs in plan.items():
            metrics |= accuracies([fits[job] for job in jobs], suffix, classes, context.resampler)
        headline = [f"top1{suffix}" for suffix in plan]

        notes = standard_notes(fits, classes) + config.notes()
        if small := int((np.bincount(labels) < config.shots[-1]).sum()):
            notes.append(
                f"{small:,} of {classes:,} classes have fewer than {config.shots[-1]} training "
                "images, and give all that they have."
            )
        return Outcome(metrics, headline, config.recorded(), backbone.conditions, notes)

    def passes(self, dataset: Dataset) -> int:
        config, sizes = self.config, np.bincount(train_labels(dataset))
        drawn = config.runs * sum(sizes.clip(max=n).sum() for n in config.shots)
        seen = config.epochs * (drawn + config.full * sizes.sum())
        return int(seen if config.augment else sizes.sum()) + len(dataset.splits["test"])
