"""Weighted k-nearest-neighbour classification (Wu et al. 2018, https://arxiv.org/abs/1805.01978)."""

import numpy as np
import torch
from pydantic import PositiveFloat

from sslbench.clustering.engines import Engine, pick_engine
from sslbench.clustering.metrics import places_of_truth
from sslbench.clustering.neighbours import nearest_neighbours, weighted_vote
from sslbench.evaluation.benchmark import (
    Arrays,
    Benchmark,
    Context,
    Counts,
    NotApplicable,
    Outcome,
    class_indices,
)

HEADLINE_K = 20
_VOTES_AT_ONCE = 2**24


class KNN(Benchmark):
    """Top-1 and top-5 accuracy of a weighted vote among the nearest training images."""

    class Config(Benchmark.Config):
        ks: Counts = (10, 20, 100, 200)
        temperature: PositiveFloat = 0.07
        engine: Engine = "auto"

    config: Config
    incidental = ("engine",)

    def score(self, arrays: Arrays, context: Context) -> Outcome:
        classes, labels = class_indices(arrays["train_labels"], arrays["test_labels"])
        train, test = map(torch.from_numpy, labels)
        ks = [k for k in self.config.ks if k <= len(train)]
        if not ks:
            raise NotApplicable(
                f"Every k exceeds the {len(train)} training images. Try --set knn.ks=1."
            )
        engine = pick_engine(self.config.engine, context.device)
        found = nearest_neighbours(
            arrays["train_features"], arrays["test_features"], ks[-1],
            device=context.device, engine=engine,
        )  # fmt: skip
        columns = (found[0].cpu(), train[found[1].cpu()], test)
        blocks = [column.split(max(1, _VOTES_AT_ONCE // len(classes))) for column in columns]

        metrics = {}
        for k in ks:
            places = [
                places_of_truth(
                    weighted_vote(near[:, :k], votes[:, :k], len(classes), self.config.temperature),
                    truth,
                )
                for near, votes, truth in zip(*blocks, strict=True)
            ]
            for top in (1, 5) if len(classes) >= 5 else (1,):
                metrics[f"top{top}_k{k}"] = context.resampler.accuracy(np.concatenate(places) < top)

        notes = []
        if left_out := ", ".join(str(k) for k in self.config.ks if k not in ks):
            notes.append(f"Left out k = {left_out}: there are only {len(train)} training images.")
        if len(classes) < 5:
            notes.append("Left out top-5 accuracy: there are fewer than 5 classes.")
        if unseen := int((~torch.isin(test, train)).sum()):
            notes.append(
                f"{unseen:,} test images count as wrong: no training image has their class."
            )
        headline = f"top1_k{min(ks, key=lambda k: abs(k - HEADLINE_K))}"
        return Outcome(metrics, [headline], conditions={"engine": engine}, notes=notes)
