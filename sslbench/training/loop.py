"""The loop over steps: when to log, to save and to stop."""

import math
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field

import torch
from torch import Tensor

from sslbench.runtime import distributed
from sslbench.runtime.devices import device_name
from sslbench.runtime.errors import Interrupted, RunError
from sslbench.runtime.signals import StopRequest
from sslbench.training.batches import BatchStream
from sslbench.training.method import Batch
from sslbench.training.monitor import Monitor, Probe
from sslbench.training.resolve import Run
from sslbench.training.run_folder import Record, describe, write_checkpoint
from sslbench.training.trainer import Trainer

# Reading the loss waits for the device, so it happens on a timer.
_SECONDS_BETWEEN_READINGS = 2.0


@dataclass
class _EpochTotals:
    """Sums over the epoch so far."""

    terms: dict[str, float] = field(default_factory=dict)
    batches: int = 0
    seconds: float = 0.0
    waiting_seconds: float = 0.0

    @property
    def mean_terms(self) -> dict[str, float]:
        return {name: total / self.batches for name, total in self.terms.items()}


class Loop:
    """Takes a run from its saved step, or from the start, to a later one."""

    def __init__(self, run: Run, trainer: Trainer) -> None:
        self._run, self._plan, self._trainer = run, run.plan, trainer
        board = run.folder.path / "tensorboard" if run.config.runtime.tensorboard else None
        self._monitor = Monitor(trainer.method, run.plan, board)
        self._stream = BatchStream(run.split.images, run.config, run.plan, trainer.device)
        self._probe = Probe(run.split, trainer)
        self._unread: list[dict[str, Tensor]] = []
        self.step = 0
        self._history: list[Record] = []
        self._tally = _EpochTotals()
        if run.saved:
            trainer.load_state_dict(run.saved)
            self.step, self._history = run.saved["step"], run.saved["history"]
            self._tally = _EpochTotals(**run.saved["tally"])
        self._saved_step = self.step
        self._read_at = self._saved_at = time.monotonic()

    def run_until(self, last_step: int) -> None:
        plan = self._plan
        if self.step == 0:
            with closing(
                self._stream.read(range(plan.batches_per_epoch), other_views=True)
            ) as epoch:
                self._trainer.before_training(epoch)
        numbers = range(plan.batches_of(self.step).start, plan.batches_of(last_step - 1).stop)
        with (
            StopRequest() as request,
            self._monitor.showing(self.step, last_step),
            closing(self._stream.read(numbers)) as batches,
        ):
            self._read_at = time.monotonic()
            while self.step < last_step:
                self._take_step(batches)
                stop_signal, is_reading_due, is_save_due = self._agree(request.signal_number)
                ends_epoch = self.step % plan.steps_per_epoch == 0
                saves = ends_epoch or is_save_due or stop_signal or self.step == last_step
                if is_reading_due or saves:
                    self._read_terms()
                if saves:
                    self._save(ends_epoch, is_urgent=bool(stop_signal))
                if stop_signal and self.step < plan.steps:
                    raise Interrupted(
                        f"Stopped at step {self.step:,} of {plan.steps:,}, and saved in "
                        f"{self._run.folder.path}. Add --resume to go on.",
                        stop_signal,
                    )

    def _take_step(self, batches: Iterator[Batch]) -> None:
        numbers = self._plan.batches_of(self.step)
        if self.step % self._plan.steps_per_epoch == 0:
            self._trainer.before_epoch(self._plan.position(numbers[0]))
        for number in numbers:
            waited = self._stream.waiting_seconds
            batch = next(batches)
            self._tally.waiting_seconds += self._stream.waiting_seconds - waited
            self._unread.append(self._trainer.accumulate(batch, is_last=number == numbers[-1]))
        self._trainer.update(self._plan.position(numbers[-1]))
        self.step += 1

    def _agree(self, signal_number: int) -> tuple[int, bool, bool]:
        """Any process's signal, and whether either timer is up on any."""
        now, minutes = time.monotonic(), self._run.config.runtime.checkpoint_minutes
        timers = (
            now - self._read_at > _SECONDS_BETWEEN_READINGS,
            now - self._saved_at > 60 * minutes,
        )
        signal_number, read, save = distributed.all_max(signal_number, *timers)
        return signal_number, bool(read), bool(save)

    def _read_terms(self) -> None:
        """Bring the terms of the batches since the last reading to the host."""
        names = list(self._unread[0])
        table = torch.stack([terms[name] for terms in self._unread for name in names])
        rows = distributed.all_mean(table).view(-1, len(names)).tolist()
        self._unread.clear()
        for row in rows:
            for name, value in zip(names, row, strict=True):
                if not math.isfinite(value):
                    raise self._diverged(f"The {name} became {value}")
                self._tally.terms[name] = self._tally.terms.get(name, 0.0) + value
        seconds = time.monotonic() - self._read_at
        self._read_at += seconds
        self._tally.batches += len(rows)
        self._tally.seconds += seconds
        latest = dict(zip(names, torch.tensor(rows).mean(0).tolist(), strict=True))
        self._monitor.show_step(self.step, latest, self._images(len(rows)) / seconds)

    def _images(self, batches: int) -> int:
        return batches * self._plan.batch_size * self._plan.processes

    def _record(self) -> Record:
        tally, last_batch = self._tally, self._plan.batches_of(self.step - 1)[-1]
        return {
            "epoch": self.step / self._plan.steps_per_epoch,
            "step": self.step,
            **tally.mean_terms,
            "lr": self._trainer.learning_rate(self._plan.position(last_batch)),
            "images_per_second": self._images(tally.batches) / tally.seconds,
            "data_wait": tally.waiting_seconds / tally.seconds,
        }

    def _save(self, ends_epoch: bool, is_urgent: bool) -> None:
        self._refuse_broken_weights()
        if ends_epoch:
            # A stop signal may soon be followed by a kill, so the probe is then left out.
            measured = {} if is_urgent else self._probe.measure()
            figures = {k: v if math.isfinite(v) else None for k, v in measured.items()}
            self._history.append(self._record() | figures | {"epoch": len(self._history) + 1})
            self._monitor.show_epoch(self._history, self._tally.mean_terms)
            self._tally = _EpochTotals()
        run = self._run
        state = describe(self._trainer.method, run.config) | self._trainer.state_dict()
        state |= {"group": run.group, "data_id": run.data_id, "step": self.step}
        state |= {"code": run.recorded_code, "device": device_name(self._trainer.device)}
        state |= {"history": self._history, "tally": vars(self._tally)}
        if distributed.rank() == 0:
            write_checkpoint(run.folder.checkpoint, state)
            self.write_metrics()
        self._saved_step = self.step
        self._read_at = self._saved_at = time.monotonic()

    def write_metrics(self) -> None:
        """A line for each epoch, and one for the part of an epoch that has been trained."""
        unfinished = [self._record()] if self._tally.batches else []
        self._run.folder.write_metrics(self._history + unfinished)

    def _refuse_broken_weights(self) -> None:
        """The last update may have broken weights that no loss has shown yet."""
        tensors = [t for t in self._trainer.method.state_dict().values() if t.is_floating_point()]
        broken = torch.stack([~tensor.isfinite().all() for tensor in tensors]).sum()
        if distributed.all_sum(broken):
            raise self._diverged("Weights became infinite or NaN")

    def _diverged(self, symptom: str) -> RunError:
        kept = "No checkpoint had been saved yet"
        if self._saved_step:
            kept = f"The last good checkpoint, of step {self._saved_step:,}, is kept"
        return RunError(
            f"{symptom} by step {self.step:,}, so the run stopped. {kept}. Go on with --resume "
            "--set precision=fp32, or start a new run with a lower optimizer.lr or more "
            "optimizer.warmup_epochs."
        )
