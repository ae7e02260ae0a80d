"""The one loop over steps, which pretraining, linear probes and fine-tuning share."""

import time
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator
from contextlib import closing

from torch import Tensor

from sslbench.nn import Position
from sslbench.runtime import distributed
from sslbench.runtime.errors import UsageError
from sslbench.runtime.log import progress
from sslbench.runtime.signals import Overdue, StopRequest
from sslbench.training.batches import on_all_ranks
from sslbench.training.method import Batch
from sslbench.training.trainer import Trainer

# Reading the loss waits for the device, so it happens on a timer.
_SECONDS_BETWEEN_READINGS = 2.0
Terms = dict[str, Tensor]


class Loop(ABC):
    """Decides when to read the loss, to save and to stop, at the same step on every process.

    Attributes:
        step: how many optimiser steps are done.
        pending: how many batches of the next one have added their gradients.
        status: shown beside the progress.
    """

    def __init__(self, trainer: Trainer, status: str) -> None:
        self.trainer, self.plan = trainer, trainer.plan
        self.status = status
        self.step = self.pending = 0

    @abstractmethod
    def read(self, numbers: range) -> Generator[Batch, None, None]:
        """These batches of this process."""

    @abstractmethod
    def save(self, is_urgent: bool) -> None:
        """Store the state, and close an epoch that has just ended. If urgent, a kill may follow."""

    def start_epoch(self, position: Position) -> None:
        self.trainer.before_epoch(position)

    def end_step(self, terms: Terms) -> None:  # noqa: B027
        """Take the terms of a step's last batch, which are still on the device."""

    def wants_stop(self) -> bool:
        return False

    def record(self, batches: list[Terms], start: float) -> None:  # noqa: B027
        """Take the terms of the batches since the last call, which began at this monotonic time."""

    def save_after(self, error: UsageError) -> None:
        """Keep the steps before an image that cannot be read."""
        self.save(is_urgent=True)

    def run_until(self, last_step: int) -> int:
        """Train, and save. Returns the number of the signal that asked for a stop, or 0."""
        plan, minutes = self.plan, self.trainer.config.runtime.checkpoint_minutes
        first = plan.batches_of(self.step)[self.pending]
        numbers = range(first, plan.batches_of(last_step - 1).stop)
        unread: list[Terms] = []
        read_at = saved_at = time.monotonic()
        with (
            StopRequest() as request,
            progress() as bar,
            closing(on_all_ranks(self.read(numbers))) as batches,
        ):
            task = bar.add_task(self.status, total=last_step, completed=self.step)
            while self.step < last_step:
                try:
                    if self.step % plan.steps_per_epoch == 0 and not self.pending:
                        self.start_epoch(plan.position(plan.batches_of(self.step)[0]))
                    self._take_step(batches, unread)
                except (UsageError, Overdue) as error:
                    if unread:
                        self.record(unread, read_at)
                    if isinstance(error, UsageError):
                        if self.step:
                            self.save_after(error)
                        raise
                    # Else the epoch's end was saved, and a pass over the data may be half done.
                    if self.step % plan.steps_per_epoch or self.pending:
                        self.save(is_urgent=True)
                    break
                self.end_step(unread[-1])
                now = time.monotonic()
                timers = now - read_at > _SECONDS_BETWEEN_READINGS, now - saved_at > 60 * minutes
                stop_signal, stops, reads, saves = distributed.all_max(
                    request.signal_number, self.wants_stop() or self.step == last_step, *timers
                )
                saves = saves or stop_signal or stops or self.step % plan.steps_per_epoch == 0
                if reads or saves:
                    self.record(unread, read_at)
                    unread, read_at = [], time.monotonic()
                    bar.update(task, completed=self.step, description=self.status)
                if saves:
                    self.save(is_urgent=bool(stop_signal))
                    read_at = saved_at = time.monotonic()
                if stop_signal or stops or (saves and distributed.all_max(self.wants_stop())[0]):
                    break
            return distributed.all_max(request.signal_number)[0]

    def _take_step(self, batches: Iterator[Batch], unread: list[Terms]) -> None:
        numbers = self.plan.batches_of(self.step)
        for number in numbers[self.pending :]:
            unread.append(self.trainer.accumulate(next(batches), number == numbers[-1]))
            self.pending += 1
        self.trainer.update(self.plan.position(numbers[-1]))
        self.step, self.pending = self.step + 1, 0
