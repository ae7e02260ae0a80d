"""DINOv2's logistic probe, with all 45 strengths, at the size of CIFAR-10 under a ViT-B."""

import time
from collections.abc import Iterator

from perf import inputs
from perf.figures import Figure
from perf.race import require
from perf.runner import Options
from sslbench.benchmarks.logistic import Logistic


def measure(options: Options) -> Iterator[Figure]:
    train, test, width = options.size((50_000, 10_000, 768), (300, 100, 8))
    arrays = inputs.labelled_features(train, test, width, classes=10)
    start = time.perf_counter()
    outcome = Logistic(Logistic.Config()).score(arrays, inputs.cpu_context())
    minutes = (time.perf_counter() - start) / 60
    require(not any("converged" in note for note in outcome.notes), "The fit did not converge.")
    work = f"Logistic regression, 45 strengths, {train:,} x {width:,}"
    yield Figure(work, "time", [minutes], " min", ("under", 10))
