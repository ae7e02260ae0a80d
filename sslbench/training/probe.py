"""What the networks have learned so far, measured on a sample of the training images."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from sslbench import distributed
from sslbench.clustering.metrics import effective_rank
from sslbench.clustering.neighbours import nearest_neighbours, weighted_vote
from sslbench.data.dataset import Images, Split
from sslbench.data.loader import LARGEST_SMALL_SIDE, ignore_stop_signals, spare_cores
from sslbench.data.preprocessing import CentreCrop, Preprocessing, normalise_pixels
from sslbench.devices import autocast, send, upcast
from sslbench.errors import UsageError
from sslbench.training.method import Method
from sslbench.training.trainer import Trainer

_NEIGHBOURS = 20
_TEMPERATURE = 0.07
_QUERY_SHARE = 0.2


class _CentreViews(Dataset[Tensor | UsageError]):
    def __init__(self, images: Images, view: Preprocessing) -> None:
        self._images = images
        self._view = view

    def __getitem__(self, rows: range) -> Tensor | UsageError:
        try:
            views = (self._view(self._images.load(row)) for row in rows)
            return torch.tensor(np.stack([np.asarray(view) for view in views]))
        except UsageError as error:
            return error  # Raised in a worker, it would arrive wrapped in a traceback.


class Probe:
    """The test split stays unseen, so that settings can be chosen by these figures."""

    def __init__(self, split: Split, trainer: Trainer) -> None:
        config, self._trainer = trainer.config, trainer
        rows = np.random.default_rng(0).permutation(len(split))[: config.runtime.probe_images]
        self._labels = None if split.labels is None or split.labels.ndim > 1 else split.labels[rows]
        self._is_empty = len(rows) < max(2, distributed.world_size())
        own = np.array_split(rows, distributed.world_size())[distributed.rank()]
        views = _CentreViews(split.images.select(own), CentreCrop().at_size(config.input_size))
        size = 2 * trainer.plan.batch_size
        batches = [range(len(own))[start : start + size] for start in range(0, len(own), size)]
        self._pixels: Iterable[Any]
        if config.views.size <= LARGEST_SMALL_SIDE:
            self._pixels = [views[batch] for batch in batches]
        else:
            self._pixels = DataLoader(
                views,
                batch_size=None,
                sampler=batches,
                num_workers=spare_cores()
                if config.runtime.workers is None
                else config.runtime.workers,
                worker_init_fn=ignore_stop_signals,
                generator=torch.Generator(),
            )

    @torch.no_grad()
    def measure(self) -> dict[str, float]:
        """Rank and use of the prototypes for the evaluated branch, and k-NN for each branch."""
        if self._is_empty:
            return {}
        method = self._trainer.method.eval()
        features = self._features()
        evaluated = next(iter(features.values()))
        figures = {"embedding_rank": effective_rank(evaluated)}
        if type(method).assign is not Method.assign:
            figures |= _prototype_use(method, evaluated)
        if self._labels is not None:
            labels = torch.tensor(self._labels, dtype=torch.long, device=evaluated.device)
            figures |= {f"knn_{name}": _knn(rows, labels) for name, rows in features.items()}
        method.train()
        return figures

    def _features(self) -> dict[str, Tensor]:
        """(N, D) for each branch, from all processes."""
        trainer, device = self._trainer, self._trainer.device
        backbones = trainer.method.backbones()
        views = trainer.config.views
        parts: dict[str, list[Tensor]] = {name: [] for name in backbones}
        for pixels in self._pixels:
            if isinstance(pixels, UsageError):
                raise pixels
            images = normalise_pixels(send(pixels, device), views.mean, views.std)
            images = images.to(torch.promote_types(trainer.dtype, torch.float32))
            for name, backbone in backbones.items():
                # `forward` itself, so that a compiled backbone is not compiled again for this.
                with autocast(device, trainer.dtype):
                    parts[name].append(upcast(backbone.forward(images)))
        return {
            name: torch.cat(distributed.gather_objects(torch.cat(part).cpu())).to(device)
            for name, part in parts.items()
        }


def _prototype_use(method: Method, features: Tensor) -> dict[str, float]:
    """How the images spread over their likeliest prototypes; the entropy is in nats."""
    winners = torch.cat([method.assign(chunk).argmax(1) for chunk in features.split(256)])
    shares = winners.cpu().unique(return_counts=True)[1] / len(winners)
    return {
        "prototypes_used": len(shares),
        "assignment_entropy": torch.special.entr(shares).sum().item(),
        "largest_prototype_share": shares.max().item(),
    }


def _knn(features: Tensor, labels: Tensor) -> float:
    """Top-1 in percent of a fifth of the sample, with the rest as the bank."""
    queries = max(round(_QUERY_SHARE * len(features)), 1)
    k = min(_NEIGHBOURS, len(features) - queries)
    similarities, rows = nearest_neighbours(features[queries:], features[:queries], k)
    votes = weighted_vote(similarities, labels[queries:][rows], int(labels.max()) + 1, _TEMPERATURE)
    return 100 * (votes.argmax(1) == labels[:queries]).sum().item() / queries
