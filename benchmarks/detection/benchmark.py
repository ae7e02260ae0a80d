"""The schedule, the batches and the scores of detection."""

import copy
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor
from torchvision.transforms.functional import pil_to_tensor

from sslbench import Context, ImageBenchmark, Metric, NotApplicable, Outcome, Request
from sslbench.scoring import (
    Arrays,
    Boxes,
    Counts,
    Dataset,
    Encoder,
    FineTuning,
    Seed,
    boxed_splits,
    predict,
    require_memory,
)

from .detector import Detector, Item
from .evaluator import THRESHOLDS, Detections, Rule, average_precisions

_DECAYS = (18 / 24, 22 / 24)
_FIRST_RATE = 0.001
_METRICS = {"ap": THRESHOLDS > 0, "ap50": THRESHOLDS == 0.5, "ap75": THRESHOLDS == 0.75}
# Of a ResNet's work on one image of 224 pixels, what a region costs.
_LAST_STAGE = 0.2
_NOT_DETECTRON = (
    "The detector is built from torchvision's parts, not Detectron2. Their trainings have not been "
    "compared, so a small gap to a published score may be due to that."
)


class Detection(ImageBenchmark):
    """AP of Faster R-CNN (C4), fine-tuned from a ResNet with MoCo's settings."""

    class Config(ImageBenchmark.Config):
        steps: int = Field(default=24_000, ge=1, le=1_000_000)
        """The steps of SGD. The rate falls tenfold after 3/4 and after 11/12 of them."""
        batch_size: int = Field(default=16, ge=1, le=1024)
        """The images in a step, over all processes."""
        accumulation: PositiveInt = 1
        """Parts of a step, to save memory. BatchNorm then sees only one part at a time."""
        lr: PositiveFloat = 0.02
        """The peak learning rate. The momentum is 0.9."""
        warmup_steps: NonNegativeInt = 100
        """The steps over which the rate rises."""
        weight_decay: NonNegativeFloat = 1e-4
        """The weight decay, which BatchNorm is spared."""
        sides: Counts = tuple(range(480, 801, 32))
        """The shorter side of a training image is one of these, and of a test image the last."""
        longest_side: PositiveInt = 1333
        """The limit of an image's longer side."""
        anchors: Counts = (32, 64, 128, 256, 512)
        """The sizes of the anchors, each of which comes in three shapes."""
        regions: int = Field(default=512, ge=4)
        """The regions that are sampled from each training image."""
        proposals: PositiveInt = 1000
        """The proposals that are kept of each test image."""
        statistics_steps: NonNegativeInt = 200
        """The batches from which BatchNorm's statistics are found anew, before the test."""
        rule: Rule = "11-point"
        """The average precision of VOC 2007, or the area under the curve, as VOC 2012 has it."""
        runs: PositiveInt = 1
        """The score is the mean of this many trainings. MoCo reports the mean of 5."""
        seed: Seed = 0
        """The seed of the first run."""
        # These two change no score. Left out of dumps, they may change when a run resumes.
        workers: NonNegativeInt | None = Field(default=None, exclude=True)
        """Processes that decode images: by default one for each spare core, and none on a CPU."""
        checkpoint_minutes: NonNegativeFloat = Field(default=10.0, exclude=True)
        """How often the state is saved."""

    config: Config
    repeat_setting = "runs"
    default_datasets = ("voc0712",)

    def requests(self, dataset: Dataset) -> dict[str, Request]:
        train, test = (boxes := boxed_splits(dataset)).values()
        if train.is_crowd.all() or test.is_difficult.all():
            raise NotApplicable("It needs boxes in both splits, other than difficult ones.")
        return {name: Request(own.split) for name, own in boxes.items()}

    def annotations(self, dataset: Dataset) -> Arrays:
        return {
            f"{name}_boxes": np.c_[
                own.images, own.labels, own.corners, own.is_difficult, own.is_crowd
            ]
            for name, own in boxed_splits(dataset).items()
        }

    def encoder_passes(self, dataset: Dataset) -> int:
        config, (train, test) = self.config, boxed_splits(dataset).values()

        def passes(boxes: Boxes, side: float, regions: int) -> float:
            return (1 - _LAST_STAGE) * self._pixels(boxes, side) / 224**2 + _LAST_STAGE * regions

        seen = (3 * config.steps + config.statistics_steps) * config.batch_size
        training = seen * passes(train, float(np.mean(config.sides)), config.regions)
        testing = len(test.split) * passes(test, config.sides[-1], config.proposals)
        return round(config.runs * (training + testing))

    def _pixels(self, boxes: Boxes, side: float) -> float:
        """Of a usual image, at this shorter side."""
        longer = side * np.median(boxes.sizes.max(1) / boxes.sizes.min(1))
        return float(side * longer * min(self.config.longest_side / longer, 1) ** 2)

    def run(self, encoder: Encoder, dataset: Dataset, context: Context, folder: Path) -> Outcome:
        config, (train, test) = self.config, boxed_splits(dataset).values()
        weights = np.c_[
            np.ones(len(test.split), np.uint8), context.resampler.counts(len(test.split))
        ]
        precisions = []
        for run in range(config.runs):
            detector = self.train(encoder, train, run, context.device, folder)
            found = self.detect(detector, test, context.device)
            precisions.append(average_precisions(test, found, weights, config.rule))
        metrics = {
            name: _metric(np.array(precisions)[:, which].mean(1), test, context)
            for name, which in _METRICS.items()
        }
        notes = [_NOT_DETECTRON]
        usual, own = self.Config().model_dump(), config.model_dump(exclude={"runs", "seed"})
        if changed := [key for key, value in own.items() if value != usual[key]]:
            notes.append(f"This is not MoCo's protocol: it has other {', '.join(changed)}.")
        if absent := [name for name in test.classes if name not in metrics["ap"].per_class]:
            more = ", ..." * (len(absent) > 10)
            notes.append(f"Left out the classes with no test box: {', '.join(absent[:10])}{more}.")
        return Outcome(metrics, list(metrics), conditions={"input_size": None}, notes=notes)

    def train(
        self, encoder: Encoder, boxes: Boxes, run: int, device: torch.device, folder: Path
    ) -> torch.nn.Module:
        config = self.config

        def build() -> Detector:
            sizes = len(boxes.classes), config.anchors, config.regions, config.proposals
            detector = Detector(copy.deepcopy(encoder), *sizes)
            parts = int(os.environ.get("WORLD_SIZE", 1)) * config.accumulation
            images, pixels = config.batch_size // parts, self._pixels(boxes, config.sides[-1])
            require_memory(
                images * detector.kept_bytes(round(pixels), config.regions),
                device,
                f"Detection on {images} images at once",
                "Use more GPUs with torchrun, or set detection.accumulation.",
            )
            return detector

        return FineTuning(
            name="detection" + f"-{run + 1}" * (config.runs > 1),
            build=build,
            load=_Batches.of(boxes, config, run),
            rates=rates(config),
            batch_size=config.batch_size,
            accumulation=config.accumulation,
            weight_decay=config.weight_decay,
            statistics_steps=config.statistics_steps,
            seed=config.seed + (run << 32),
            workers=config.workers,
            checkpoint_minutes=config.checkpoint_minutes,
        ).run(device, folder)

    def detect(self, detector: torch.nn.Module, boxes: Boxes, device: torch.device) -> Detections:
        """In the coordinates of the images as they are stored."""
        sides = self.config.sides[-1], self.config.longest_side
        found = predict(detector, partial(_test_items, boxes, sides), len(boxes.split), device)
        corners, scores, labels = zip(*(own for [own] in found), strict=True)
        images = np.repeat(np.arange(len(found)), list(map(len, scores)))
        scales = boxes.sizes / [resized(size, *sides) for size in boxes.sizes.tolist()]
        placed = (torch.cat(corners).numpy() * np.tile(scales, 2)[images]).astype(np.float32)
        return Detections(images, torch.cat(labels).numpy() - 1, placed, torch.cat(scores).numpy())


def rates(config: Detection.Config) -> list[float]:
    steps = np.arange(config.steps)
    warmed = (steps / config.warmup_steps).clip(max=1) if config.warmup_steps else 1
    falls = np.searchsorted([round(share * config.steps) for share in _DECAYS], steps, "right")
    return list((config.lr * 0.1**falls * (_FIRST_RATE * (1 - warmed) + warmed)).tolist())


def resized(size: Sequence[int], shorter: int, longest: int) -> tuple[int, int]:
    scale = min(shorter / min(size), longest / max(size))
    return max(int(size[0] * scale + 0.5), 1), max(int(size[1] * scale + 0.5), 1)


def _image(boxes: Boxes, index: int, size: tuple[int, int]) -> Tensor:
    image = boxes.split.images.load(index).resize(size, Image.Resampling.BILINEAR)
    return torch.as_tensor(pil_to_tensor(image))


def _test_items(boxes: Boxes, sides: tuple[int, int], index: int) -> list[Item]:
    return [{"image": _image(boxes, index, resized(boxes.sizes[index].tolist(), *sides))}]


@dataclass(frozen=True)
class _Batches:
    """Each step's images, shorter sides and flips, each (steps, batch_size)."""

    boxes: Boxes
    images: NDArray[np.int64]
    sides: NDArray[np.int64]
    flips: NDArray[np.bool_]
    longest_side: int

    @classmethod
    def of(cls, boxes: Boxes, config: Detection.Config, run: int) -> "_Batches":
        """A batch has only wide images or only tall ones, and none without a box."""
        # Only the legacy generator promises the same draws in every release of NumPy.
        random = np.random.RandomState([config.seed, run])
        shape = config.steps + config.statistics_steps, config.batch_size
        usable = np.unique(boxes.images[~boxes.is_crowd])
        is_wide = (boxes.sizes[:, 0] > boxes.sizes[:, 1]).tolist()
        batches: list[list[int]] = []
        waiting: dict[bool, list[int]] = {False: [], True: []}
        while len(batches) < shape[0]:
            for image in random.permutation(usable).tolist():
                waiting[is_wide[image]].append(image)
                if len(waiting[is_wide[image]]) == config.batch_size:
                    batches.append(waiting[is_wide[image]])
                    waiting[is_wide[image]] = []
        sides, flips = random.choice(config.sides, shape), random.random_sample(shape) < 0.5
        return cls(boxes, np.array(batches[: shape[0]]), sides, flips, config.longest_side)

    def __call__(self, step: int, places: range) -> list[Item]:
        return [self._item(step, place) for place in places]

    def _item(self, step: int, place: int) -> Item:
        boxes, index = self.boxes, int(self.images[step, place])
        size = resized(boxes.sizes[index].tolist(), self.sides[step, place], self.longest_side)
        rows = np.arange(*np.searchsorted(boxes.images, [index, index + 1]))
        rows, ends = rows[~boxes.is_crowd[rows]], np.tile(size, 2)
        corners = (boxes.corners[rows] * ends / np.tile(boxes.sizes[index], 2)).clip(0, ends)
        image = _image(boxes, index, size)
        if self.flips[step, place]:
            image, corners[:, [0, 2]] = image.flip(2), size[0] - corners[:, [2, 0]]
        labels = torch.tensor(boxes.labels[rows] + 1)
        return {"image": image, "boxes": torch.tensor(corners).float(), "labels": labels}


def _metric(precisions: NDArray[Any], test: Boxes, context: Context) -> Metric:
    """From (runs, classes, 1 + resamples), with NaN where a class has no box."""
    means = np.nansum(precisions, 1) / np.isfinite(precisions).sum(1).clip(min=1)
    metric = context.resampler.statistic(means[:, 0], means[:, 1:], len(test.split))
    by_class = zip(test.classes, precisions[..., 0].mean(0).tolist(), strict=True)
    return metric.model_copy(update={"per_class": {n: ap for n, ap in by_class if ap == ap}})
