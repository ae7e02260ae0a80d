"""Spherical k-means on standardised features, scored against the test labels."""

from collections.abc import Collection

import numpy as np
from pydantic import Field, JsonValue, PositiveInt

from sslbench.algorithms.kmeans import assign, sample_rows, spherical_kmeans, standardiser
from sslbench.algorithms.metrics import item_scores
from sslbench.algorithms.rows import Engine, pick_engine
from sslbench.algorithms.ties import distinct_rows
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
)


class KMeans(Benchmark):
    """NMI, AMI, ARI and Hungarian accuracy of test images in clusters fitted on training images."""

    class Config(Benchmark.Config):
        clusters: int | None = Field(default=None, ge=1, le=100_000)
        """None is the number of classes."""
        restarts: PositiveInt = 10
        iterations: PositiveInt = 100
        rows_per_cluster: PositiveInt = 256
        """A fit sees at most this many random rows for each cluster, as in faiss."""
        fits: PositiveInt = 5
        """The score is the mean over this many fits, and its interval includes their spread."""
        fit_split: str = "train"
        seed: Seed = 0
        engine: Engine = "auto"

    config: Config
    incidental = ("seed", "engine")

    def requests(self, dataset: Dataset) -> dict[str, Request]:
        splits = {"train": self.config.fit_split, "test": "test"}
        view = CentreCrop("bilinear")
        return {name: Request(labelled_split(dataset, key), view) for name, key in splits.items()}

    def array_names(self, available: Collection[str]) -> tuple[str, ...]:
        names = super().array_names(available)
        return tuple(name for name in names if name != "train_labels" or name in available)

    def score(self, arrays: Arrays, context: Context) -> Outcome:
        config, train = self.config, arrays["train_features"]
        labelled = [arrays[name] for name in ("test_labels", "train_labels") if name in arrays]
        classes, (labels, *_) = class_indices(*labelled)
        if not 1 < len(np.unique(labels)) < len(labels):
            raise NotApplicable(
                "It needs test images of two classes or more, and two of one class."
            )
        clusters = config.clusters or len(classes)
        engine = pick_engine(config.engine, context.device)
        standardise = standardiser(train, context.device)
        distinct, places = distinct_rows(arrays["test_features"])
        test = standardise(distinct)

        fits = []
        for seed in np.random.SeedSequence(config.seed).generate_state(config.fits).tolist():
            rows = sample_rows(len(train), clusters * config.rows_per_cluster, seed)
            centroids = spherical_kmeans(
                standardise(train[rows]),
                clusters,
                restarts=config.restarts,
                iterations=config.iterations,
                seed=seed,
                engine=engine,
            )
            fits.append(item_scores(labels, assign(test, centroids).cpu().numpy()[places]))

        metrics = {
            name: context.resampler.mean([fit[name] for fit in fits], signed=name in ("ami", "ari"))
            for name in fits[0]
        }
        notes = []
        if clusters > len(train):
            notes.append(
                f"Of {clusters:,} clusters, {len(train):,} training images fill only some."
            )
        fit_split = config.fit_split if context.dataset else None
        settings: dict[str, JsonValue] = {"clusters": clusters, "fit_split": fit_split}
        return Outcome(metrics, ["nmi"], settings, {"engine": engine}, notes)
