"""Taking a job from its saved state, or from the start, to its last epoch."""

import re
import time
from contextlib import closing
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from sslbench import distributed
from sslbench.console import notice, progress
from sslbench.devices import seed_generators, send
from sslbench.encoders.inference import exact_float32
from sslbench.errors import Interrupted, RunError
from sslbench.lockstep import on_all, on_first
from sslbench.stopping import StopRequest
from sslbench.transfer.backbones import Backbone
from sslbench.transfer.job import Job, own_share
from sslbench.transfer.learner import Learner, initial_weight
from sslbench.transfer.memory import require_memory
from sslbench.transfer.saving import load_state, save_state
from sslbench.transfer.scores import Fit, Marks, mark

_SECONDS_BETWEEN_NOTICES = 5.0


def fit(job: Job, backbone: Backbone, classes: int, folder: Path) -> Fit:
    """Train and test, or recall the result if ``folder`` holds it. Every process must call this."""
    path = folder / (re.sub(r"\W+", "-", job.name) + ".pt")
    saved = load_state(path)
    so_far = saved.get("fit") and Fit(**{k: Marks(**v) for k, v in saved["fit"].items()})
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
        trainable = on_all(backbone.trainable)
        weight = initial_weight(classes, backbone.width, job.key)
        self._learner = Learner(job, trainable, weight, backbone.settings.momentum, backbone.device)
        self._feed = on_all(partial(backbone.feed, job))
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
            notice(f"{job.name}: resuming after step {self._step:,} of epoch {done + 1}")
        told_at = time.monotonic()
        for epoch in range(done, epochs):
            self._train(epoch)
            last = self._test(epoch)
            best = self._fit.best if self._fit and self._fit.best.top1 >= last.top1 else last
            self._fit, self._step = Fit(last, best), 0
            self._losses.zero_()
            if last.epoch == epochs or time.monotonic() - told_at > _SECONDS_BETWEEN_NOTICES:
                told_at = time.monotonic()
                notice(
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
                labels = send(job.split.labels[job.rows[share]].astype(np.int64), device)
                inputs = on_all(partial(next, feed))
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

    def _test(self, epoch: int) -> Marks:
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
        return on_first(lambda: mark(model, features[0], labels, is_finite, losses, epoch + 1))
