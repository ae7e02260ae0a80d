"""The base of the benchmarks that train a linear head and test it on centre crops."""

from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from sslbench.data.dataset import Dataset
from sslbench.data.views.fixed import CentreCrop, Interpolation
from sslbench.encoders.extraction import Request
from sslbench.evaluation.benchmark import ImageBenchmark, labelled_split, require_two_classes


class TransferBenchmark(ImageBenchmark):
    incidental = ("precision",)
    test_interpolation: ClassVar[Interpolation] = "bilinear"

    def requests(self, dataset: Dataset) -> dict[str, Request]:
        view = CentreCrop(self.test_interpolation)
        requests = {
            name: Request(labelled_split(dataset, name), view) for name in ("train", "test")
        }
        require_two_classes(
            train=train_labels(dataset), test=np.asarray(dataset.splits["test"].labels)
        )
        return requests


def train_labels(dataset: Dataset) -> NDArray[Any]:
    labels = dataset.splits["train"].labels
    assert labels is not None
    return labels
