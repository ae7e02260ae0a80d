"""Semi-supervised learning: fine-tuning the whole network on a small share of the labels."""

from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from pydantic import AfterValidator, JsonValue, NonNegativeFloat, PositiveFloat, PositiveInt

from sslbench.data.dataset import Dataset
from sslbench.data.readers.imagenet import LISTS
from sslbench.encoders.encoder import Encoder
from sslbench.encoders.extraction import Request
from sslbench.evaluation.benchmark import Context, Counts, NotApplicable, Outcome, labelled_split
from sslbench.evaluation.probes.backbones import Tuned, frozen_backbone
from sslbench.evaluation.probes.benchmark import TransferBenchmark, train_labels
from sslbench.evaluation.probes.fitting import TOP, accuracies, fit, standard_notes
from sslbench.evaluation.probes.job import (
    BatchSize,
    Head,
    Job,
    TrainingSettings,
    draw_percent,
    step_schedule,
)
from sslbench.schema import Metric

_MILESTONES = (12 / 20, 16 / 20)
_DECAY = 0.2


def _at_most_all(percents: tuple[int, ...]) -> tuple[int, ...]:
    if percents[-1] > 100:
        raise ValueError("a percentage is at most 100")
    return percents


class SemiSupervised(TransferBenchmark):
    """Top-5 and top-1 accuracy after fine-tuning on 1% and on 10% of the labels."""

    class Config(TrainingSettings):
        percents: Annotated[Counts, AfterValidator(_at_most_all)] = (1, 10)
        subsets: Literal["simclr", "drawn"] | None = None
        """By default SimCLR's lists on ImageNet, and elsewhere a draw from each class."""
        runs: PositiveInt = 1
        recipe: Literal["carp", "swav"] = "carp"
        backbone_lr: PositiveFloat | None = None
        """None takes the recipe's; likewise ``head_lr``."""
        head_lr: PositiveFloat | None = None
        batch_size: BatchSize = 256
        weight_decay: NonNegativeFloat = 0.0

    config: Config

    def requests(self, dataset: Dataset) -> dict[str, Request]:
        requests = super().requests(dataset)
        if not self._uses_lists(dataset):
            return requests
        view = requests.pop("train").view
        for percent in self.config.percents:
            name = f"train_{percent}pct"
            if name not in LISTS or not _is_imagenet(dataset):
                raise NotApplicable(
                    "SimCLR lists only 1% and 10% of ImageNet. Use --set semisup.subsets=drawn."
                )
            requests[name] = Request(labelled_split(dataset, name), view)
        return requests

    def run(self, encoder: Encoder, dataset: Dataset, context: Context, folder: Path) -> Outcome:
        config, classes = self.config, len(dataset.classes)
        test = self.requests(dataset)["test"]
        plan = {
            percent: [self.job(dataset, percent, run) for run in range(config.runs)]
            for percent in config.percents
        }
        kind = Tuned if next(encoder.parameters(), None) is not None else frozen_backbone
        backbone = kind(encoder, test, config, context.device)
        if isinstance(backbone, Tuned):
            backbone.require_memory_for(plan[config.percents[-1]][0])
        fits = {job: fit(job, backbone, classes, folder) for jobs in plan.values() for job in jobs}
        metrics: dict[str, Metric] = {}
        for percent, jobs in plan.items():
            runs = [fits[job] for job in jobs]
            metrics |= accuracies(runs, f"_{percent}pct", classes, context.resampler)

        notes, uses_lists = standard_notes(fits, classes), self._uses_lists(dataset)
        if not isinstance(backbone, Tuned):
            notes.append("The encoder has no weights, so only the head was trained.")
        if not uses_lists:
            sizes = ", ".join(f"{len(jobs[0].rows):,} for {p}%" for p, jobs in plan.items())
            notes.append(
                f"Of {len(dataset.splits['train']):,} labels, these were drawn, at least one from "
                f"each class: {sizes}."
            )
            if config.runs == 1:
                notes.append("The interval leaves out the luck of that draw; semisup.runs adds it.")
        # Of ten classes, a guess has the right one among its five in half the cases.
        top = TOP if _is_imagenet(dataset) and classes >= TOP else 1
        headline = [f"top{top}_{percent}pct" for percent in config.percents]
        settings: dict[str, JsonValue] = {"subsets": "simclr" if uses_lists else "drawn"}
        return Outcome(metrics, headline, settings, backbone.conditions, notes)

    def passes(self, dataset: Dataset) -> int:
        config, test = self.config, len(dataset.splits["test"])
        sizes = (len(self.job(dataset, percent, 0).rows) for percent in config.percents)
        return config.runs * config.epochs * sum(3 * size + test for size in sizes)

    def job(self, dataset: Dataset, percent: int, run: int) -> Job:
        config, key = self.config, (self.config.seed, run)
        if self._uses_lists(dataset):
            split = dataset.splits[f"train_{percent}pct"]
            rows = np.arange(len(split))
        else:
            split, rows = dataset.splits["train"], draw_percent(train_labels(dataset), percent, key)
        backbone_lr, head_lr = 0.002, 0.5
        if config.recipe == "swav":
            backbone_lr, head_lr = (0.02, 5.0) if percent < 10 else (0.01, 0.2)
        return Job(
            name=f"semisup {percent}%" + (f" run {run + 1}" if config.runs > 1 else ""),
            split=split,
            rows=rows,
            heads=[Head("sgd", config.head_lr or head_lr, config.weight_decay)],
            batch_size=config.batch_size,
            schedule=step_schedule(config.epochs, _MILESTONES, _DECAY),
            key=key,
            backbone_lr=config.backbone_lr or backbone_lr,
        )

    def _uses_lists(self, dataset: Dataset) -> bool:
        return self.config.subsets == "simclr" if self.config.subsets else _is_imagenet(dataset)


def _is_imagenet(dataset: Dataset) -> bool:
    return dataset.is_named and dataset.name == "imagenet"
