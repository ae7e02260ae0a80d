"""Clustering without a given K: DeepDPM (Ronen, Finder and Freifeld, CVPR 2022)."""

from collections.abc import Collection

import numpy as np
from pydantic import Field

from sslbench import Benchmark, Context, Metric, NotApplicable, Outcome
from sslbench.scoring import Arrays, DeepDPMSettings, class_indices, distinct_rows, fit_deepdpm

__all__ = ["DeepDPM"]


class DeepDPM(Benchmark):
    """The number of clusters that DeepDPM finds, and how well they agree with the labels."""

    class Config(DeepDPMSettings, Benchmark.Config):
        fits: int = Field(default=3, ge=1, le=100)
        """Scores are the mean of this many fits, seeded from ``seed`` upwards."""
        seed: int = Field(default=0, ge=0, lt=2**31)
        """The seed of the first fit."""

    config: Config
    version = 2
    default_datasets = ("cifar10", "stl10")
    repeat_setting = "fits"
    incidental = ("seed",)

    def array_names(self, available: Collection[str]) -> tuple[str, ...]:
        """A file without splits is fitted and scored whole, as in the paper."""
        is_whole = "features" in available and "test_features" not in available
        if is_whole:
            return ("features", "labels")
        return ("train_features", "test_features", "test_labels")

    def score(self, arrays: Arrays, context: Context) -> Outcome:
        fitted, scored = ("train_", "test_") if "test_features" in arrays else ("", "")
        classes, [labels] = class_indices(arrays[f"{scored}labels"])
        if not 1 < len(classes) < len(labels):
            raise NotApplicable("It needs labels of two classes or more, and two of one class.")
        distinct, places = distinct_rows(arrays[f"{scored}features"])
        found, fits, is_capped = [], [], False
        for seed in range(self.config.seed, self.config.seed + self.config.fits):
            model = fit_deepdpm(
                arrays[f"{fitted}features"], self.config, seed=seed, device=context.device
            )
            found.append(float(model.clusters))
            is_capped |= model.gaussians == self.config.max_clusters
            fits.append(model.assign(distinct)[0].numpy()[places])
        metrics = context.resampler.clustering(labels, fits)
        metrics["clusters"] = Metric(
            value=float(np.mean(found)), unit="clusters", runs=found if len(found) > 1 else None
        )
        notes = [f"The labels have {len(classes):,} classes, which the fit is not told."]
        if is_capped:
            notes.append("A fit stopped at deepdpm.max_clusters, so there may be more clusters.")
        return Outcome(
            metrics,
            headline=["accuracy", "nmi", "ari", "clusters"],
            settings={"fit_split": "train" if fitted else "all"},
            notes=notes,
        )
