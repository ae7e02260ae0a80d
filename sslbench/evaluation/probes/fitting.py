"""Training linear heads in the shared loop, and testing them after each epoch."""

import io
import math
import re
import time
from collections.abc import Mapping, Sequence
from contextlib import closing, nullcontext
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel

from sslbench.algorithms.metrics import places_of_truth
from sslbench.encoders.cache import Features
from sslbench.encoders.inference import exact_float32
from sslbench.evaluation.probes.backbones import Backbone
from sslbench.evaluation.probes.job import Job, own_share
from sslbench.evaluation.uncertainty import Resampler
from sslbench.runtime import distributed
from sslbench.runtime.devices import require_memory, seed_generators, to_device
from sslbench.runtime.distributed import on_every_rank, on_rank_zero
from sslbench.runtime.errors import Interrupted, RunError
from sslbench.runtime.files import atomic_path
from sslbench.runtime.log import logger, progress
from sslbench.runtime.signals import StopRequest
from sslbench.schema import Metric
from sslbench.training.batch_norm import SyncBatchNorm
from sslbench.training.optimizers import LARS

_INITIAL_STD = 0.01
TOP = 5
_LOGITS_AT_ONCE = 2**26
_MOST_ROWS = 8192
_UNSTABLE = 1.5  # Times the loss of a guess, which an untrained head slightly exceeds too.
_FEW_STEPS = 500  # The shortest published training, on one shot of iNat-2018, has 640.
_SECONDS_BETWEEN_NOTICES = 5.0


class Classifier(nn.Module):
    """H linear heads that start alike, on the features of one backbone."""

    def __init__(self, backbone: nn.Module, initial_weight: Tensor, heads: int) -> None:
        super().__init__()
        self.backbone = backbone
        self.weights = nn.ParameterList(initial_weight.clone() for _ in range(heads))
        self.biases = nn.ParameterList(torch.zeros(len(initial_weight)) for _ in range(heads))

    def forward(self, inputs: Tensor) -> Tensor:
        return self.logits(self.backbone(inputs))

    def logits(self, features: Tensor) -> Tensor:
        """(N, D) to (H, N, classes), in one matrix product."""
        logits = F.linear(features, torch.cat([*self.weights]), torch.cat([*self.biases]))
        return logits.view(len(features), len(self.weights), -1).transpose(0, 1)


def initial_weight(classes: int, width: int, key: tuple[int, int]) -> Tensor:
    """(classes, D), normal around zero."""
    draws = np.random.RandomState(key).standard_normal((classes, width))
    return torch.tensor(_INITIAL_STD * draws, dtype=torch.float32)


class Learner:
    """A classifier in training. Nothing in a step waits for its device.

    Args:
        backbone: what is trained below the heads; ``nn.Identity`` when the inputs are features.
        weight: (classes, D), with which every head starts.
    """

    def __init__(
        self, job: Job, backbone: nn.Module, weight: Tensor, momentum: float, device: torch.device
    ) -> None:
        self.model = model = Classifier(backbone, weight, len(job.heads)).to(device).train()
        groups: dict[str, list[dict[str, Any]]] = {"lars": [], "sgd": []}
        for head, *tensors in zip(job.heads, model.weights, model.biases, strict=True):
            group = {"params": tensors, "initial_lr": head.lr, "weight_decay": head.weight_decay}
            groups[head.optimizer].append(group)
        if tuned := [tensor for tensor in backbone.parameters() if tensor.requires_grad]:
            decay = job.heads[0].weight_decay
            groups["sgd"] += [
                {"params": tuned, "initial_lr": job.backbone_lr, "weight_decay": decay}
            ]
        kinds: dict[str, Any] = {"lars": LARS, "sgd": torch.optim.SGD}
        self._optimizers = [
            kinds[name](members, lr=1.0, momentum=momentum)
            for name, members in groups.items()
            if members
        ]
        self._is_shared = distributed.world_size() > 1
        self._parallel = DistributedDataParallel(model) if self._is_shared else model

    def scale_rates(self, factor: float) -> None:
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                group["lr"] = factor * group["initial_lr"]

    def step(self, inputs: Tensor, labels: Tensor, batch_size: int, counts: bool = True) -> Tensor:
        """Learn from this process's share of a batch of ``batch_size`` images.

        Returns:
            (H,) losses before the step. Their mean over the processes is that over the batch.
        """
        with SyncBatchNorm(counts) if self._is_shared else nullcontext():
            logits = self._parallel(inputs)
        heads = len(logits)
        losses = F.cross_entropy(logits.flatten(0, 1), labels.repeat(heads), reduction="none")
        # Gradients are averaged over the processes, whose shares may differ in size.
        losses = losses.view(heads, -1).sum(1) * (counts * distributed.world_size() / batch_size)
        losses.sum().backward()
        for optimizer in self._optimizers:
            optimizer.step()
            optimizer.zero_grad()
        return losses.detach()

    def finite_heads(self) -> Tensor:
        """(H,) on the CPU: whether a head, and the backbone below it, has not diverged."""
        below = list(self.model.backbone.state_dict().values())
        heads = zip(self.model.weights, self.model.biases, strict=True)
        return torch.stack([_are_finite([*head, *below]) for head in heads]).cpu()

    def state_dict(self) -> dict[str, Any]:
        optimizers = [optimizer.state_dict() for optimizer in self._optimizers]
        return {"model": self.model.state_dict(), "optimizers": optimizers}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.model.load_state_dict(state["model"])
        for optimizer, saved in zip(self._optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(saved)


def _are_finite(tensors: list[Tensor]) -> Tensor:
    return torch.stack([tensor.isfinite().all() for tensor in tensors]).all()


def save_state(path: Path, state: dict[str, Any]) -> None:
    """Every process must call this."""

    def write() -> None:
        try:
            with atomic_path(path) as scratch, scratch.open("wb") as file:
                torch.save(state, file)
        except (OSError, RuntimeError) as error:  # torch turns a full disk into a RuntimeError.
            raise RunError(
                f"Cannot save {path}. Free some space there, then run the same command to go on."
            ) from error

    on_rank_zero(write)


def load_state(path: Path) -> dict[str, Any]:
    """The first process's saved state, on every process; empty if there is none."""
    size = on_rank_zero(lambda: path.stat().st_size if path.is_file() else 0)
    if not size:
        return {}
    is_first = distributed.rank() == 0
    content = np.fromfile(path, np.uint8) if is_first else np.empty(size, np.uint8)
    distributed.broadcast(torch.from_numpy(content))
    try:
        return dict(torch.load(io.BytesIO(content.data), map_location="cpu", weights_only=True))
    except Exception:  # A damaged pickle can raise anything.
        logger.warning(f"{path} is damaged, so that training starts again.")
        return {}


@dataclass(frozen=True)
class EpochScores:
    """How the best head did on the test images after an epoch.

    Attributes:
        epoch: counted from 1.
        loss: the head's mean cross-entropy on the epoch's training images.
        places: one byte per test image: its true class's place, from 0 to at most ``TOP``.
        diverged: how many of the other heads have weights that are no longer finite.
    """

    epoch: int
    head: int
    loss: float
    places: bytes
    diverged: int

    def within(self, top: int) -> NDArray[np.bool_]:
        return np.frombuffer(self.places, np.uint8) < top

    @property
    def top1(self) -> float:
        return 100 * float(self.within(1).mean())


@dataclass(frozen=True)
class Fit:
    """A job's latest epoch, and the first of those with the highest top-1."""

    last: EpochScores
    best: EpochScores


@torch.no_grad()
def mark(
    model: Classifier,
    features: Features,
    labels: NDArray[Any],
    is_finite: Tensor,
    losses: Tensor,
    epoch: int,
) -> EpochScores:
    """Test every head on (N, D) features, and keep the first of the finite ones that do best."""
    classes, device = len(model.biases[0]), model.biases[0].device
    rows = min(max(_LOGITS_AT_ONCE // (len(is_finite) * classes), 1), _MOST_ROWS)
    blocks = [
        places_of_truth(
            model.logits(torch.tensor(features[start : start + rows], device=device)),
            torch.tensor(labels[start : start + rows], dtype=torch.long, device=device),
        )
        .clamp_(max=TOP)
        .to(torch.uint8)
        for start in range(0, len(labels), rows)
    ]
    places = torch.cat(blocks, 1).cpu()
    head = int(torch.where(is_finite, (places == 0).sum(1), -1).argmax())
    diverged = int((~is_finite).sum())
    return EpochScores(epoch, head, float(losses[head]), places[head].numpy().tobytes(), diverged)


def accuracies(
    runs: Sequence[Fit], suffix: str, classes: int, resampler: Resampler
) -> dict[str, Metric]:
    """``top1<suffix>`` and ``top5<suffix>`` of the last epoch, and with ``_best`` of the best."""
    metrics = {}
    for top in (1, TOP) if classes >= TOP else (1,):
        name = f"top{top}{suffix}"
        metrics[name] = resampler.accuracy([run.last.within(top) for run in runs])
        best = resampler.accuracy([run.best.within(top) for run in runs])
        epochs = [run.best.epoch for run in runs]
        metrics[f"{name}_best"] = best.model_copy(update={"epochs": epochs})
    return metrics


def standard_notes(fits: Mapping[Job, Fit], classes: int) -> list[str]:
    notes = ["Metrics that end in _best pick the epoch on the test split, so they are optimistic."]
    shortest = min(fits, key=lambda job: len(job.rows))
    if (steps := len(shortest.batches(0)) * len(shortest.schedule)) < _FEW_STEPS:
        notes.append(
            f"Training on {len(shortest.rows):,} images takes only {steps} steps, and may not have "
            "converged. More epochs or a smaller batch_size give more."
        )
    worst = max(fits, key=lambda job: fits[job].last.loss)
    if (loss := fits[worst].last.loss) > _UNSTABLE * math.log(classes):
        notes.append(
            f"{worst.name} ended with a training loss of {loss:.3g}, where a guess has "
            f"{math.log(classes):.3g}. The rate is probably too high for this encoder."
        )
    if classes < TOP:
        notes.append(f"Left out top-{TOP} accuracy: there are fewer than {TOP} classes.")
    return notes


def fit(job: Job, backbone: Backbone, classes: int, folder: Path) -> Fit:
    """Train and test, or recall the result if ``folder`` holds it. Every process must call this."""
    path = folder / (re.sub(r"\W+", "-", job.name) + ".pt")
    saved = load_state(path)
    so_far = saved.get("fit") and Fit(**{k: EpochScores(**v) for k, v in saved["fit"].items()})
    if isinstance(so_far, Fit) and so_far.last.epoch == len(job.schedule):
        return so_far
    device = backbone.device
    require_memory(
        3 * 4 * len(job.heads) * classes * backbone.width,  # Weight, gradient and momentum.
        device,
        f"Training {len(job.heads):,} head(s) for {classes:,} classes",
        "List fewer rates, decays or optimisers.",
    )
    generators = [] if device.type == "cpu" else [device]
    try:
        with torch.random.fork_rng(generators, device_type=device.type), exact_float32():
            return _Loop(job, backbone, classes, path).run(so_far, saved)
    except torch.OutOfMemoryError as error:
        raise RunError(
            f"Out of memory in {job.name}. Use more GPUs with torchrun, or set a smaller "
            "batch_size or precision=bfloat16."
        ) from error


class _Loop:
    def __init__(self, job: Job, backbone: Backbone, classes: int, path: Path) -> None:
        self._job, self._backbone, self._path = job, backbone, path
        trainable = on_every_rank(backbone.trainable)
        weight = initial_weight(classes, backbone.width, job.key)
        self._learner = Learner(job, trainable, weight, backbone.settings.momentum, backbone.device)
        self._feed = on_every_rank(partial(backbone.feed, job))
        self._fit: Fit | None = None
        self._step = 0
        """Batches done in the epoch after that of ``_fit``."""
        self._losses = torch.zeros(len(job.heads), device=backbone.device)
        """(H,) sums over the images of those batches, once averaged over the processes."""
        self._saved_at = time.monotonic()

    def run(self, so_far: Fit | None, saved: dict[str, Any]) -> Fit:
        job, epochs = self._job, len(self._job.schedule)
        self._fit, done = so_far, so_far.last.epoch if so_far else 0
        if saved:
            self._learner.load_state_dict(saved.pop("learner"))
            self._step = saved["step"]
            self._losses.copy_(saved["losses"])
            logger.info(f"{job.name}: resuming after step {self._step:,} of epoch {done + 1}")
        told_at = time.monotonic()
        for epoch in range(done, epochs):
            self._train(epoch)
            last = self._test(epoch)
            best = self._fit.best if self._fit and self._fit.best.top1 >= last.top1 else last
            self._fit, self._step = Fit(last, best), 0
            self._losses.zero_()
            if last.epoch == epochs or time.monotonic() - told_at > _SECONDS_BETWEEN_NOTICES:
                told_at = time.monotonic()
                logger.info(
                    f"{job.name}: epoch {last.epoch}/{epochs} on {len(job.rows):,} images, "
                    f"loss {last.loss:.3f}, top-1 {last.top1:.1f}% "
                    f"(best {best.top1:.1f}% in epoch {best.epoch})"
                )
        assert self._fit is not None
        save_state(self._path, {"fit": asdict(self._fit)})
        return self._fit

    def _train(self, epoch: int) -> None:
        """What is left of the epoch. It ends in a save, and so does a signal to stop."""
        job, device = self._job, self._backbone.device
        assert job.split.labels is not None
        batches = job.batches(epoch)
        left = batches[self._step :]
        self._learner.scale_rates(job.schedule[epoch])
        with StopRequest() as request, closing(self._feed(epoch, left)) as feed, progress() as bar:
            steps = len(batches) * len(job.schedule)
            task = bar.add_task(job.name, total=steps, completed=epoch * len(batches) + self._step)
            for batch in left:
                share, counts = own_share(batch)
                labels = to_device(job.split.labels[job.rows[share]].astype(np.int64), device)
                inputs = on_every_rank(partial(next, feed))
                seed_generators(device, *job.key, epoch, self._step, distributed.rank())
                self._losses += len(batch) * self._learner.step(inputs, labels, len(batch), counts)
                self._step += 1
                bar.advance(task)
                stop_signal, is_save_due = self._agree(request.signal_number)
                if stop_signal:
                    break
                if is_save_due:
                    self._save()
            self._save()
        if stop_signal := self._agree(request.signal_number)[0]:
            raise Interrupted(
                f"Stopped {job.name} after step {self._step:,} of epoch {epoch + 1}, and saved. "
                "Run the same command to go on.",
                stop_signal,
            )

    def _agree(self, signal_number: int) -> tuple[int, bool]:
        """Any process's signal, and whether a save is due on any."""
        minutes = (time.monotonic() - self._saved_at) / 60
        is_due = minutes >= self._backbone.settings.checkpoint_minutes
        signal_number, save = distributed.all_max(signal_number, is_due)
        return signal_number, bool(save)

    def _save(self) -> None:
        self._losses = distributed.all_mean(self._losses)
        state = {"learner": self._learner.state_dict(), "step": self._step, "losses": self._losses}
        save_state(self._path, state | {"fit": self._fit and asdict(self._fit)})
        self._saved_at = time.monotonic()

    def _test(self, epoch: int) -> EpochScores:
        model, labels = self._learner.model, self._backbone.test.split.labels
        assert labels is not None
        is_finite = self._learner.finite_heads()
        if not is_finite.any():
            raise RunError(
                f"Weights became infinite or NaN in epoch {epoch + 1} of {self._job.name}. "
                "Set a lower rate; `sslbench list benchmarks` names the settings."
            )
        features = self._backbone.test_features(model.backbone)
        losses = self._losses / len(self._job.rows)
        return on_rank_zero(lambda: mark(model, features[0], labels, is_finite, losses, epoch + 1))
