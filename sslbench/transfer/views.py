"""The train view: one random resized crop of each image, flipped at random."""

from collections.abc import Generator, Sequence
from contextlib import closing
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from sslbench.data.loader import ViewLoader, ViewRequest
from sslbench.data.views import ViewGroup, ViewSettings
from sslbench.encoders.encoder import Encoder
from sslbench.transfer.job import Job, Rows, own_share
from sslbench.transfer.settings import TrainingSettings

_SIDE = 224
# What a worker crops, and a frozen backbone takes, at once. Larger batches come in pieces.
_CPU_PIXELS = 8 * _SIDE**2
_GPU_PIXELS = 128 * _SIDE**2


class _OneView(ViewSettings):
    @property
    def groups(self) -> list[ViewGroup]:
        return [ViewGroup(range(1), self.size, self.area)]


def view_side(encoder: Encoder) -> int:
    return encoder.input_size or _SIDE


class TrainViews:
    """A job's images, as the encoder wants them. A view depends only on job, epoch and image."""

    def __init__(
        self, job: Job, encoder: Encoder, settings: TrainingSettings, device: torch.device
    ) -> None:
        view = _OneView.model_construct(
            size=view_side(encoder),
            area=(settings.min_area, 1.0),
            interpolation="bilinear",
            flip=settings.flip,
            jitter=0.0,
            grayscale=0.0,
            blur=(0.0, 0.0, 0.0),
            solarize=(0.0, 0.0, 0.0),
            mean=encoder.mean,
            std=encoder.std,
        )
        self._loader = ViewLoader(job.split.images.select(job.rows), view, device, settings.workers)
        self._key = job.key
        self._piece = max((_CPU_PIXELS if device.type == "cpu" else _GPU_PIXELS) // view.size**2, 1)

    def read(
        self, epoch: int, batches: Sequence[Rows]
    ) -> Generator[Generator[Tensor, None, None], None, None]:
        """For each batch, this process's share in pieces (n, 3, S, S), which must all be taken."""
        shares = [own_share(batch)[0] for batch in batches]
        pieces = [np.split(rows, range(self._piece, len(rows), self._piece)) for rows in shares]
        requests = (ViewRequest((*self._key, epoch), rows) for batch in pieces for rows in batch)
        with closing(self._loader.load(requests)) as loaded:
            for batch in pieces:
                yield (views[0][0] for views in islice(loaded, len(batch)))
