"""What a clustering found, as ``clusters.json`` stores it and the terminal shows it."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, JsonValue

from sslbench.clustering.metrics import cluster_scores
from sslbench.grouping.items import Items, Label

Algorithm = Literal["kmeans", "deepdpm", "prototypes"]
ALGORITHM_TITLES = {"kmeans": "k-means", "deepdpm": "DeepDPM", "prototypes": "trained prototypes"}
METRIC_TITLES = {"accuracy": "Accuracy", "nmi": "NMI", "ami": "AMI", "ari": "ARI"}


class Summary(BaseModel):
    """One clustering.

    Attributes:
        model, sha256: the encoder's name and hash; None with ``--features``.
        clusters: how many hold an item.
        labelled: the items that have a label, over which ``metrics`` are taken, in percent.
    """

    data: str
    model: str | None
    sha256: str | None
    algorithm: Algorithm
    settings: dict[str, JsonValue]
    items: int
    skipped_images: int
    clusters: int
    labelled: int
    classes: int
    metrics: dict[str, float]

    def sentence(self) -> str:
        noun = "row" if self.model is None else "image"
        features = "" if self.model is None else f" on the features of {self.model}"
        return (
            f"{counted(self.items, noun)} of {self.data} in {counted(self.clusters, 'cluster')}, "
            f"by {ALGORITHM_TITLES[self.algorithm]}{features}."
        )


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def agreement(items: Items, clusters: NDArray[np.int64]) -> Mapping[str, Any]:
    """The fields of ``Summary`` that compare clusters with labels. One class gives no metrics."""
    rows = items.labelled
    numbers: dict[Label, int] = {}
    labels = [numbers.setdefault(items.labels[row], len(numbers)) for row in rows]
    scores = cluster_scores(labels, clusters[rows]) if len(numbers) > 1 else {}
    metrics = {name: scores[name] for name in METRIC_TITLES if name in scores}
    return {"labelled": len(rows), "classes": len(numbers), "metrics": metrics}


def class_shares(items: Items, rows: NDArray[np.int64], most: int) -> list[tuple[Label, float]]:
    """The commonest classes among the labelled ``rows``, each with its percentage of them."""
    counts = Counter(items.labels[row] for row in rows.tolist())
    del counts[None]
    return [(label, 100 * count / counts.total()) for label, count in counts.most_common(most)]
