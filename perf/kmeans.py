"""Spherical k-means with ten restarts, beside faiss and scikit-learn."""

from collections.abc import Iterator
from typing import Any
from unittest.mock import patch

import torch
from sklearn.cluster import KMeans as Euclidean
from torch import Tensor
from torch.nn import functional as F

from perf import inputs
from perf.figures import Figure
from perf.products import Products
from perf.race import OURS, race, require
from perf.runner import Options
from sslbench.algorithms import kmeans
from sslbench.algorithms.products import inner_products
from sslbench.benchmarks.kmeans import KMeans, standardiser

CONFIG = KMeans.Config()


def standard_points(clusters: int, rows_per_cluster: int, width: int) -> Tensor:
    rows = inputs.labelled_features(clusters * rows_per_cluster, 0, width, clusters)
    return standardiser(rows["train_features"])(rows["train_features"])


def objective(points: Tensor, centroids: Tensor) -> float:
    """The summed inner product of each point with its closest unit centroid."""
    return float((points @ F.normalize(centroids.to(points)).T).amax(1).double().sum())


def measure(options: Options) -> Iterator[Figure]:
    yield from _compare(options, 10, CONFIG.restarts, options.rounds(3))
    yield from _compare(options, 100, 2, options.rounds(2))


def _compare(options: Options, clusters: int, their_restarts: int, rounds: int) -> Iterator[Figure]:
    import faiss

    points = standard_points(clusters, *options.size((CONFIG.rows_per_cluster, 2048), (40, 32)))
    reached: dict[str, float] = {}

    products, operations = Products(options, clusters // 4), []

    def counted(rows: Tensor, others: Tensor, buffer: Tensor) -> Tensor:
        operations.append(2 * rows.numel() * len(others))
        return inner_products(rows, others, buffer)

    def ours() -> Tensor:
        operations.clear()
        with patch.object(kmeans, "inner_products", counted):
            return kmeans.spherical_kmeans(
                points, clusters, restarts=CONFIG.restarts, iterations=CONFIG.iterations
            )

    def with_faiss() -> Any:
        fit = faiss.Kmeans(
            points.shape[1], clusters, niter=CONFIG.iterations, nredo=their_restarts, spherical=True
        )
        fit.train(points.numpy())
        return fit.centroids

    def with_sklearn() -> Any:
        fit = Euclidean(
            clusters,
            init="random",
            n_init=their_restarts,
            max_iter=CONFIG.iterations,
            random_state=0,
        )
        return fit.fit(points.numpy()).cluster_centers_

    def check(answers: dict[str, Any]) -> None:
        for name in answers.keys() - products.sides.keys():
            reached[name] = objective(points, torch.as_tensor(answers[name]))
        require(min(reached.values()) > 0.95 * max(reached.values()), f"Objectives: {reached}.")

    sides = {**products.sides, OURS: ours, "faiss": with_faiss, "scikit-learn": with_sklearn}
    shares = dict.fromkeys(("faiss", "scikit-learn"), their_restarts / CONFIG.restarts)
    work = f"k-means, {clusters} clusters, {len(points):,} x {points.shape[1]:,}"
    result = race(work, sides, rounds, check, warm_up=False, shares=shares)
    note = ""
    if their_restarts < CONFIG.restarts:
        note = (
            f"The libraries run {their_restarts} of the {CONFIG.restarts} restarts. Their times "
            f"are scaled up, and their objective is the best of those {their_restarts}."
        )
    yield result.speedup("faiss", ("at least", 5), note)
    yield result.speedup("scikit-learn", ("over", 1))
    yield products.share(result, sum(operations), 85)
    gap = 100 * abs(reached[OURS] / reached["faiss"] - 1)
    yield Figure(work, "objective's distance from faiss's", [gap], "%", ("at most", 0.5))
