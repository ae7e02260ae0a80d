"""RankMe, a score that needs no labels (Garrido et al. 2023, https://arxiv.org/abs/2210.02885)."""

from collections.abc import Collection

from pydantic import Field

from sslbench import Benchmark, Context, Metric, NotApplicable, Outcome, Request
from sslbench.scoring import Arrays, Dataset, effective_rank, sample_rows

__all__ = ["Rank"]

_ARRAYS = ("train_features", "features", "database_features", "original_features", "test_features")


class Rank(Benchmark):
    """How many dimensions the features of the training images use. It is not a percentage."""

    class Config(Benchmark.Config):
        images: int = Field(default=25_600, ge=2)
        """More images are cut to a seeded sample."""

    config: Config
    default_datasets = ("imagenet",)

    def requests(self, dataset: Dataset) -> dict[str, Request]:
        split = dataset.splits.get("train") or next(iter(dataset.splits.values()))
        return {"train": Request(split, rows=sample_rows(len(split), self.config.images, seed=0))}

    def array_names(self, available: Collection[str]) -> tuple[str, ...]:
        return (next((name for name in _ARRAYS if name in available), "features"),)

    def score(self, arrays: Arrays, context: Context) -> Outcome:
        features = arrays[self.array_names(arrays)[0]]
        features = features[sample_rows(len(features), self.config.images, seed=0)]
        images, width = features.shape
        if images < 2:
            raise NotApplicable("It needs at least two images.")
        notes = []
        if images < width:
            notes.append(f"The rank cannot exceed {images:,}, the number of images.")
        return Outcome(
            {"rankme": Metric(value=effective_rank(features), unit="")},
            settings={"images": images},
            conditions={"dimensions": width},
            notes=notes,
        )
