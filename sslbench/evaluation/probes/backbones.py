"""What the heads stand on: a frozen encoder, its cached features, or one that is fine-tuned."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sslbench.data.views.loader import ViewLoader, ViewRequest
from sslbench.data.views.settings import ViewGroup, ViewSettings
from sslbench.encoders.cache import Features
from sslbench.encoders.encoder import Encoder
from sslbench.encoders.extraction import Extractor, Request
from sslbench.encoders.inference import ExtractionSettings, exact_float32, fastest
from sslbench.evaluation.probes.job import FrozenSettings, Job, Rows, TrainingSettings, own_share
from sslbench.runtime import distributed
from sslbench.runtime.devices import autocast, require_memory, to_device

_SIDE = 224
# What a worker crops, and a frozen backbone takes, at once. Larger batches come in pieces.
_CPU_PIXELS = 8 * _SIDE**2
_GPU_PIXELS = 128 * _SIDE**2
Feed = Callable[[int, Sequence[Rows]], Generator[Tensor, None, None]]
"""From an epoch and batches of it to this process's inputs for each, on the device."""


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


class _InPrecision(nn.Module):
    """Images (N, 3, S, S) to float32 features (N, D), through a network that may use less."""

    def __init__(self, network: nn.Module, layout: torch.memory_format, precision: str) -> None:
        super().__init__()
        self.network = network
        self._layout = layout
        self._dtype = getattr(torch, precision)

    def forward(self, images: Tensor) -> Tensor:
        with autocast(images.device, self._dtype):
            features: Tensor = self.network(images.contiguous(memory_format=self._layout))
        return features.float()


class Backbone(ABC):
    """Supplies the inputs of training, and the features of the test images.

    Attributes:
        width: D, the length of a feature.
        conditions: what a result records of how the encoder was fed.
    """

    def __init__(
        self, encoder: Encoder, test: Request, settings: TrainingSettings, device: torch.device
    ) -> None:
        self.encoder, self.test, self.settings, self.device = encoder, test, settings, device
        self._extraction = ExtractionSettings(precision=settings.precision)
        self._extractor = Extractor(encoder, device, self._extraction)
        self.conditions: dict[str, Any] = self._extractor.conditions
        side = view_side(encoder)
        self._probe = torch.randn(2, 3, side, side, generator=torch.Generator()).to(device)
        with torch.no_grad(), exact_float32():
            network, self._layout = fastest(encoder.eval(), self._probe)
            self._frozen = _InPrecision(network, self._layout, settings.precision)
            self.width: int = self._frozen(self._probe).shape[1]
        self._test_features: list[Features] | None = None

    def trainable(self) -> nn.Module:
        """What turns the feed's inputs into features, as it is before any training."""
        return nn.Identity()

    @abstractmethod
    def feed(self, job: Job) -> Feed: ...

    def test_features(self, trained: nn.Module) -> list[Features]:
        """[(test images, D)] on the first process, and [] on the others, which must call it too."""
        if self._test_features is None:
            self._test_features = self._extractor.extract([self.test], "the test split")
        return self._test_features


class _FreshViews(Backbone):
    def feed(self, job: Job) -> Feed:
        views = TrainViews(job, self.encoder, self.settings, self.device)

        def features(epoch: int, batches: Sequence[Rows]) -> Generator[Tensor, None, None]:
            with closing(views.read(epoch, batches)) as shares:
                for pieces in shares:
                    with torch.no_grad():
                        share = torch.cat([self._frozen(images) for images in pieces])
                    yield share

        return features


class _CentreViews(Backbone):
    def feed(self, job: Job) -> Feed:
        cached = self._extractor.extract([Request(job.split, self.test.view)], "the train split")

        def features(epoch: int, batches: Sequence[Rows]) -> Generator[Tensor, None, None]:
            for batch in batches:
                # Only the first process has the cache, since machines need not share a disk.
                whole = torch.empty(len(batch), self.width)
                if cached:
                    whole.numpy()[:] = cached[0][job.rows[batch]]
                share = own_share(torch.arange(len(batch)).numpy())[0]
                yield to_device(distributed.broadcast(whole)[share], self.device)

        return features


def frozen_backbone(
    encoder: Encoder, test: Request, settings: TrainingSettings, device: torch.device
) -> Backbone:
    is_cached = isinstance(settings, FrozenSettings) and not settings.augment
    return (_CentreViews if is_cached else _FreshViews)(encoder, test, settings, device)


class Tuned(Backbone):
    """Each job trains a copy of the encoder, in train mode."""

    def trainable(self) -> nn.Module:
        return self._fresh_copy()[0]

    def require_memory_for(self, job: Job) -> None:
        share = -(-min(job.batch_size, len(job.rows)) // distributed.world_size())
        require_memory(
            share * self._fresh_copy()[1],
            self.device,
            f"Fine-tuning {self.encoder.model.name} on {share} images at once",
            "BatchNorm needs the whole batch: spread it over more GPUs with torchrun, or set "
            "semisup.precision=bfloat16 or a smaller semisup.batch_size.",
        )

    def _fresh_copy(self) -> tuple[nn.Module, int]:
        """A fresh copy, and the bytes that its backward pass needs for each image."""
        network = copy.deepcopy(self.encoder).to(self.device, memory_format=self._layout)  # type: ignore[call-overload]
        if not any(weight.requires_grad for weight in network.parameters()):
            network.requires_grad_()
        tuned = _InPrecision(network, self._layout, self.settings.precision).eval()
        return tuned, _trace_backward(tuned, self._probe)

    def feed(self, job: Job) -> Feed:
        views = TrainViews(job, self.encoder, self.settings, self.device)

        def images(epoch: int, batches: Sequence[Rows]) -> Generator[Tensor, None, None]:
            with closing(views.read(epoch, batches)) as shares:
                yield from (torch.cat(list(pieces)) for pieces in shares)

        return images

    def test_features(self, trained: nn.Module) -> list[Features]:
        encoder = trained.get_submodule("network")
        assert isinstance(encoder, Encoder)
        encoder.model.sha256 = None  # These weights pass, so their features stay out of the cache.
        self._extractor = Extractor(encoder, self.device, self._extraction)
        self._extractor.is_quiet = True
        features = self._extractor.extract([self.test], "the test split")
        trained.train()
        return features


def _trace_backward(network: nn.Module, images: Tensor) -> int:
    """The bytes kept per image for the backward pass.

    Also freezes weights that it does not reach, such as a mask token: DDP would wait for them.
    """
    kept: dict[int, int] = {}
    weights = [weight for weight in network.parameters() if weight.requires_grad]
    shapes = {weight.numel() for weight in weights}

    def note(tensor: Tensor) -> Tensor:
        if tensor.numel() not in shapes:  # Not a weight, nor its copy in half precision.
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        total = network(images).sum()
    gradients = torch.autograd.grad(total, weights, allow_unused=True)
    for weight, gradient in zip(weights, gradients, strict=True):
        weight.requires_grad_(gradient is not None)
    return sum(kept.values()) // len(images)
