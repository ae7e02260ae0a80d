"""Extraction, k-NN and k-means on a device. Each side ends by bringing its answer to the host."""

from collections.abc import Iterator

import torch
from torch.nn import functional as F

from perf import features, inputs
from perf.figures import Figure
from perf.kmeans import objective, standard_points
from perf.knn import CHUNKS, SCRIPT, one_search, require_same_predictions, search_per_k
from perf.race import OURS, race
from perf.runner import Options
from sslbench.algorithms.kmeans import spherical_kmeans
from sslbench.runtime import distributed


def extraction(options: Options) -> Iterator[Figure]:
    device = distributed.start(options.device)
    images = inputs.imagenet_like(options, options.size(8192, 2))
    sides, work = features.extraction_sides(
        options, images, device, options.size(options.threads, 0)
    )
    result = race(work, sides, 1, features.require_same_features, warm_up=False)
    yield Figure(work, "images/s", [len(images) / result.sides[OURS].seconds[0]], "", None)
    yield result.speedup(features.BASELINE, None)


def knn(options: Options) -> Iterator[Figure]:
    device, classes = distributed.start(options.device), 100
    train, test, width = options.size((50_000, 10_000, 2048), (500, 100, 16))
    arrays = inputs.labelled_features(train, test, width, classes)
    bank, queries = (
        F.normalize(torch.tensor(arrays[f"{split}_features"], device=device))
        for split in ("train", "test")
    )
    labels = torch.tensor(arrays["train_labels"], device=device)
    sides = {
        OURS: lambda: one_search(bank, labels, queries, classes).cpu(),
        SCRIPT: lambda: search_per_k(bank, labels, queries, classes, test // CHUNKS).cpu(),
    }
    work = f"k-NN for four k, {train:,} x {test:,} x {width:,}"
    yield race(work, sides, options.rounds(3), require_same_predictions).speedup(SCRIPT, None)


def kmeans(options: Options) -> Iterator[Figure]:
    device = distributed.start(options.device)
    clusters, *shape = options.size((100, 256, 2048), (4, 20, 16))
    points = standard_points(clusters, *shape)
    reached: dict[str, float] = {}

    def fit(name: str, place: torch.device) -> None:
        reached[name] = objective(points, spherical_kmeans(points.to(place), clusters).cpu())

    spherical_kmeans(points[: 2 * clusters].to(device), clusters)  # Loads the kernels.
    sides = {OURS: lambda: fit(OURS, device), "the CPU": lambda: fit("cpu", torch.device("cpu"))}
    work = f"k-means, {clusters} clusters, {len(points):,} x {points.shape[1]:,}"
    yield race(work, sides, 1, warm_up=False).speedup("the CPU", None)
    gap = 100 * abs(reached[OURS] / reached["cpu"] - 1)
    quantity = "objective's distance from the CPU's"
    yield Figure(work, quantity, [gap], "%", ("at most", 0.5), is_check=True)
