"""Watching a run: what the networks have learned, a line per epoch, and the warning of collapse."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from sslbench.algorithms.metrics import effective_rank
from sslbench.algorithms.neighbours import nearest_neighbours, weighted_vote
from sslbench.data.dataset import Images, Split
from sslbench.data.views.fixed import CentreCrop, Preprocessing, normalise_pixels
from sslbench.data.views.loader import LARGEST_SMALL_SIDE, ignore_stop_signals, spare_cores
from sslbench.runtime import distributed
from sslbench.runtime.devices import autocast, to_device, upcast
from sslbench.runtime.distributed import rank
from sslbench.runtime.errors import UsageError
from sslbench.runtime.log import logger, progress
from sslbench.schema import COLLAPSED_SHARE
from sslbench.training.batches import Plan
from sslbench.training.method import Method
from sslbench.training.run_folder import Record
from sslbench.training.trainer import Trainer

_NEIGHBOURS = 20
_TEMPERATURE = 0.07
_QUERY_SHARE = 0.2
_SECONDS_BETWEEN_LINES = 10
_PINNED_TOLERANCE = 0.005
_SHOWN = {
    "prototypes_used": "{:.0f} prototypes",
    "embedding_rank": "rank {:.0f}",
    "knn_student": "student k-NN {:.1f}",
    "knn_teacher": "teacher k-NN {:.1f}",
}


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
            images = normalise_pixels(to_device(pixels, device), views.mean, views.std)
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


class Monitor:
    def __init__(self, method: Method, plan: Plan, board_folder: Path | None) -> None:
        self._method = method
        self._plan = plan
        self._board = _open_board(board_folder) if board_folder else None
        self._bar = progress()
        self._task = self._bar.add_task("Starting", total=plan.steps)
        self._last_line = time.monotonic()
        self._has_warned = False

    @contextmanager
    def showing(self, first_step: int, last_step: int) -> Iterator[None]:
        self._bar.reset(self._task, completed=first_step, total=last_step)
        try:
            with self._bar:
                yield
        finally:
            if self._board:
                self._board.close()

    def show_step(self, step: int, terms: dict[str, float], images_per_second: float) -> None:
        status = f"{_terms(terms)}, {images_per_second:,.1f} images/s"
        self._bar.update(self._task, completed=step, description=status)

    def show_epoch(self, history: list[Record], terms: dict[str, float]) -> None:
        record, epoch = history[-1], len(history)
        is_due = time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES
        if is_due or epoch in (1, self._plan.epochs):
            figures = [text.format(record[k]) for k, text in _SHOWN.items() if record.get(k)]
            figures += [f"{record['images_per_second']:,.0f} images/s"]
            self._line(f"Epoch {epoch}/{self._plan.epochs}: {_terms(terms)}, {', '.join(figures)}")
        if self._board:
            for name, value in record.items():
                if value is not None and name != "step":
                    self._board.add_scalar(name, value, record["step"])
            self._board.flush()
        symptom = collapse_symptom(history, self._method.chance_loss())
        if symptom and not self._has_warned:
            logger.warning(
                f"The run may have collapsed: after epoch {epoch}, {symptom}. If that lasts, "
                f"try {self._method.collapse_advice}."
            )
        self._has_warned = symptom is not None

    def _line(self, text: str) -> None:
        logger.info(text)
        self._last_line = time.monotonic()


def _terms(terms: dict[str, float]) -> str:
    return ", ".join(f"{name} {value:.3f}" for name, value in terms.items())


def collapse_symptom(history: list[Record], chance_loss: float | None) -> str | None:
    """What the last two epochs both show of a collapse. One alone may be a slow start."""
    recent = history[-2:]
    if len(recent) < 2:
        return None
    shares = [record.get("largest_prototype_share") or 0 for record in recent]
    if min(shares) > COLLAPSED_SHARE:
        return f"one prototype takes {shares[-1]:.0%} of the images"
    losses = [record["loss"] or 0 for record in recent]
    if chance_loss and all(abs(loss / chance_loss - 1) < _PINNED_TOLERANCE for loss in losses):
        return f"the loss is pinned at chance, {chance_loss:.3f}"
    return None


def _open_board(folder: Path) -> Any:
    try:
        from torch.utils.tensorboard.writer import SummaryWriter
    except ImportError as error:
        raise UsageError(
            "runtime.tensorboard needs TensorBoard. Run `pip install tensorboard`."
        ) from error
    return SummaryWriter(str(folder)) if rank() == 0 else None
