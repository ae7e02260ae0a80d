"""The few-shot and full SVMs at VOC07's size, beside a serial loop of LinearSVC."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.svm import LinearSVC

from perf import inputs
from perf.figures import Figure
from perf.race import OURS, race, require
from perf.runner import Options
from sslbench.benchmarks.svm import SVM, few_shot_draws
from sslbench.evaluation.benchmark import Arrays

_BASELINE = "LinearSVC"


def measure(options: Options) -> Iterator[Figure]:
    train, test, width, classes = options.size((5011, 4952, 2048, 20), (150, 100, 32, 3))
    # As in VOC07, an image has one or two objects, and one class is in 40% of them.
    members = torch.rand(train + test, classes) < torch.tensor([0.37] + [0.01] * (classes - 1))
    members[torch.arange(train + test), torch.randint(classes, (train + test,))] = True
    # Classes at half the usual distance, or the full fit would be nearly perfect.
    features = inputs.synthetic_features(members / 2, width).numpy()
    arrays = inputs.split_arrays(features, np.where(members, 1, -1), train)
    config = SVM.Config()

    def check(answers: dict[str, Any]) -> None:
        for name, expected in answers[_BASELINE].items():
            found = answers[OURS].metrics[name].value
            require(abs(found - expected) < 0.05, f"{name} is {found:.3f}, not {expected:.3f}.")

    sides = {
        OURS: lambda: SVM(config).score(arrays, inputs.cpu_context()),
        _BASELINE: lambda: _serial_loop(arrays, config),
    }
    work = f"Few-shot and full SVMs, {train:,} x {width:,}, {classes} classes"
    result = race(work, sides, options.rounds(2), check, warm_up=False)
    yield result.speedup(_BASELINE, ("at least", 1.8))


def _serial_loop(arrays: Arrays, config: SVM.Config) -> dict[str, float]:
    train, test = (
        rows / (np.linalg.norm(rows, axis=1, keepdims=True) + 1e-5)
        for rows in (arrays["train_features"].astype(float), arrays["test_features"].astype(float))
    )
    labels = arrays["train_labels"]
    svm = LinearSVC(
        C=config.cost, class_weight={1: 2, -1: 1}, dual=True, max_iter=2000, random_state=0
    )

    def mean_precision(rows: list[int] | slice) -> float:
        chosen = train[rows]
        weights = np.concatenate([svm.fit(chosen, column).coef_ for column in labels[rows].T])
        scores = weights @ test.T  # The intercept changes no ranking.
        return float(np.mean(list(map(_average_precision, scores, arrays["test_labels"].T == 1))))

    draws = few_shot_draws(labels == 1, config.shots, config.runs, config.seed)
    few_shot = {
        f"map_n{n}": float(np.mean([mean_precision(rows) for rows in runs]))
        for n, runs in zip(config.shots, draws, strict=True)
    }
    return few_shot | {"map_full": mean_precision(slice(None))}


def _average_precision(scores: NDArray[Any], is_positive: NDArray[np.bool_]) -> float:
    ranks = np.flatnonzero(is_positive[np.argsort(-scores)]) + 1
    precisions = np.arange(1, len(ranks) + 1) / ranks
    return float(100 * np.maximum.accumulate(precisions[::-1]).mean())
