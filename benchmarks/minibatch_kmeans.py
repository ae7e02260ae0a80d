"""MIEB's clustering task (arXiv 2504.10471): mini-batch k-means on the raw test features."""

import warnings
from collections.abc import Collection

import numpy as np
from pydantic import Field, PositiveInt
from sklearn import cluster
from sklearn.exceptions import ConvergenceWarning

from sslbench import Benchmark, Context, NotApplicable, Outcome, Request
from sslbench.scoring import Arrays, Dataset, class_indices, distinct_rows, labelled_split

__all__ = ["MiniBatchKMeans"]


class MiniBatchKMeans(Benchmark):
    """NMI, AMI, ARI and Hungarian accuracy of scikit-learn's mini-batch k-means on test images."""

    class Config(Benchmark.Config):
        batch_size: PositiveInt = 500
        """The rows in each of scikit-learn's batches."""
        fits: int = Field(default=20, ge=1, le=1000)
        """Starts, seeded from ``seed`` upwards. MIEB reports the first alone."""
        seed: int = Field(default=42, ge=0, lt=2**31)
        """The seed of the first start, which is MIEB's."""

    config: Config
    default_datasets = ("cifar10",)
    repeat_setting = "fits"

    def requests(self, dataset: Dataset) -> dict[str, Request]:
        return {"test": Request(labelled_split(dataset, "test"))}

    def array_names(self, available: Collection[str]) -> tuple[str, ...]:
        is_whole = "features" in available and "test_features" not in available
        return ("features", "labels") if is_whole else ("test_features", "test_labels")

    def score(self, arrays: Arrays, context: Context) -> Outcome:
        features, labels = (arrays[name] for name in self.array_names(arrays))
        classes, [labels] = class_indices(labels)
        if not 1 < len(classes) < len(labels):
            raise NotApplicable(
                "It needs test images of two classes or more, and two of one class."
            )
        distinct, places = distinct_rows(features)
        fits = []
        for seed in range(self.config.seed, self.config.seed + self.config.fits):
            kmeans = cluster.MiniBatchKMeans(
                len(classes), batch_size=self.config.batch_size, n_init=1, random_state=seed
            )
            with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
                kmeans.fit(np.asarray(features))
            fits.append(kmeans.predict(distinct)[places])
        return Outcome(context.resampler.clustering(labels, fits, for_one_run=True), ["nmi"])
