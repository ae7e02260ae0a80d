"""The parts that benchmarks are built from. The names in ``__all__`` are public."""

from sslbench.algorithms.deepdpm import DeepDPMSettings, fit_deepdpm
from sslbench.algorithms.kmeans import nearest_centroids, spherical_kmeans
from sslbench.algorithms.linear import LogisticPath, fit_svms
from sslbench.algorithms.metrics import effective_rank, places_of_truth
from sslbench.algorithms.rows import Engine, as_tensor, pick_engine, sample_rows
from sslbench.algorithms.ties import Ranking, cosine_distances, distinct_rows, knn_hits, rounded
from sslbench.data.dataset import Dataset, Split
from sslbench.data.sources import open_dataset
from sslbench.data.views.fixed import Squash, Thumbnail
from sslbench.encoders.encoder import Encoder
from sslbench.evaluation.benchmark import (
    Arrays,
    Counts,
    Seed,
    class_indices,
    labelled_split,
    require_two_classes,
)
from sslbench.evaluation.probes.benchmark import LinearProbe
from sslbench.evaluation.probes.job import Head, ProbeJob
from sslbench.runtime.log import progress

__all__ = [
    "Arrays", "Counts", "Dataset", "DeepDPMSettings", "Encoder", "Engine", "Head", "LinearProbe",
    "LogisticPath", "ProbeJob", "Ranking", "Seed", "Split", "Squash", "Thumbnail", "as_tensor",
    "class_indices", "cosine_distances", "distinct_rows", "effective_rank", "fit_deepdpm",
    "fit_svms", "knn_hits", "labelled_split", "nearest_centroids", "open_dataset", "pick_engine",
    "places_of_truth", "progress", "require_two_classes", "rounded", "sample_rows",
    "spherical_kmeans",
]  # fmt: skip
