"""DINOv2's logistic regression on frozen features (Oquab et al. 2023, arXiv 2304.07193)."""

from collections.abc import Iterator
from typing import Annotated

import numpy as np
import torch
from pydantic import AfterValidator, Field, PositiveFloat, PositiveInt
from torch import Tensor

from sslbench.algorithms.linear import LogisticPath
from sslbench.algorithms.metrics import places_of_truth
from sslbench.algorithms.rows import Rows, as_tensor, row_blocks
from sslbench.algorithms.ties import rounded
from sslbench.data.dataset import Dataset
from sslbench.data.views.fixed import CentreCrop
from sslbench.encoders.extraction import Request
from sslbench.evaluation.benchmark import (
    Arrays,
    Benchmark,
    Context,
    NotApplicable,
    Outcome,
    Seed,
    class_indices,
    labelled_split,
    require_two_classes,
)
from sslbench.runtime.devices import require_memory, with_float64
from sslbench.runtime.log import progress
from sslbench.schema import Metric

GRID = tuple(10 ** (power / 4) for power in range(-24, 21))
_HELD_OUT_ONE_IN = 10
_FEW_HELD_OUT = 100
_CHOICE_TOLERANCE, _FINAL_TOLERANCE = 1e-7, 1e-10


class Logistic(Benchmark):
    """Accuracy of a logistic regression whose strength is chosen on held-out training images."""

    class Config(Benchmark.Config):
        costs: (
            Annotated[
                tuple[PositiveFloat, ...],
                Field(min_length=1),
                AfterValidator(lambda c: (*sorted({*c}),)),
            ]
            | None
        ) = None
        """The values of C to choose from. None is DINOv2's 45, from 1e-6 to 1e5."""
        iterations: PositiveInt = 1000
        seed: Seed = 0
        """Decides which training images are held out."""

    config: Config

    def requests(self, dataset: Dataset) -> dict[str, Request]:
        view = CentreCrop("bicubic", resize=224)
        return {name: Request(labelled_split(dataset, name), view) for name in ("train", "test")}

    def score(self, arrays: Arrays, context: Context) -> Outcome:
        classes, (train, test) = class_indices(arrays["train_labels"], arrays["test_labels"])
        require_two_classes(train=train, test=test)
        features, labels = arrays["train_features"], torch.from_numpy(train)
        device, costs = with_float64(context.device), self.config.costs or GRID
        require_memory(
            4 * features.size,
            device,
            f"A logistic regression on {len(features):,} images",
            "Use a device with more memory, or the benchmark linear.",
        )
        cost, notes = self._choose(features, labels, costs, device)
        fit = _Fit(features, labels, len(classes), device)
        if not fit.solve(cost, self.config.iterations, _FINAL_TOLERANCE):
            notes.append("The fit stopped at logistic.iterations before it had converged.")
        places = fit.places(arrays["test_features"], torch.from_numpy(test)).numpy()
        tops = (1, 5) if len(classes) >= 5 else (1,)
        metrics = {f"top{top}": context.resampler.accuracy(places < top) for top in tops}
        return Outcome(metrics | {"cost": Metric(value=cost, unit="")}, notes=notes)

    def _choose(
        self, features: Rows, labels: Tensor, costs: tuple[float, ...], device: torch.device
    ) -> tuple[float, list[str]]:
        """The smallest of the costs that do best on a random tenth of the training images."""
        if len(costs) == 1:
            return costs[0], []
        generator = torch.Generator().manual_seed(self.config.seed)
        order = torch.randperm(len(labels), generator=generator).numpy()
        held, kept = map(np.sort, np.split(order, [len(order) // _HELD_OUT_ONE_IN]))
        if not len(held) or len(labels[kept].unique()) < 2:
            raise NotApplicable(
                f"It holds out a tenth of the training images, and {len(labels)} are too few. "
                "Give it one strength, as in --set logistic.costs=1."
            )
        fit, correct = _Fit(features[kept], labels[kept], int(labels.max()) + 1, device), []
        with progress() as bar:
            for cost in bar.track(costs, description="Choosing logistic's strength"):
                fit.solve(cost, self.config.iterations, _CHOICE_TOLERANCE)
                correct.append(int((fit.places(features[held], labels[held]) == 0).sum()))
        best = costs[correct.index(max(correct))]
        notes = []
        if len(held) < _FEW_HELD_OUT:
            notes.append(f"Only {len(held)} held-out images chose the strength, so it may be poor.")
        elif best in (costs[0], costs[-1]):
            notes.append(f"The best C, {best:g}, is at an end of logistic.costs.")
        return best, notes


class _Fit:
    """A regression on the classes that have training rows. The others are never predicted."""

    def __init__(self, features: Rows, labels: Tensor, classes: int, device: torch.device) -> None:
        self._known, dense = labels.unique(return_inverse=True)
        self._path = LogisticPath(features, dense, device)
        self._classes = classes

    def solve(self, cost: float, iterations: int, tolerance: float) -> bool:
        self._weights, has_converged = self._path.fit(cost, iterations, tolerance)
        return has_converged

    def places(self, features: Rows, labels: Tensor) -> Tensor:
        """(N,) each label's place among the classes; 0 is the prediction."""
        blocks = zip(self._logits(features), row_blocks(labels), strict=True)
        return torch.cat([places_of_truth(logits, torch.as_tensor(own)) for logits, own in blocks])

    def _logits(self, features: Rows) -> Iterator[Tensor]:
        matrix, bias = self._weights[:, :-1], self._weights[:, -1]
        for block in row_blocks(features):
            logits = torch.full((len(block), self._classes), -torch.inf, dtype=torch.float64)
            rows = as_tensor(block, bias.device).double()
            logits[:, self._known] = rounded(torch.addmm(bias, rows, matrix.T)).cpu()
            yield logits
