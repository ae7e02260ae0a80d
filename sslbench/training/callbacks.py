"""Watching a run from Python, and ending it early."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from sslbench.runtime.errors import UsageError
from sslbench.training.method import Method


@dataclass
class TrainingState:
    """What a callback is told.

    Attributes:
        method: the live networks, on the device.
        config: the settings, nested as in ``config.yaml``.
        step, steps: the optimiser steps that are done, and those of the whole run.
        should_stop: set it to save and return. ``resume=True`` can go on from there.
    """

    method: Method
    config: Mapping[str, Any]
    folder: Path
    step: int
    steps: int
    should_stop: bool = False


class Callback:
    """Override any of these. They are called on the first process alone."""

    def on_train_start(self, state: TrainingState) -> None:
        """Also when a run resumes."""

    def on_step_end(self, state: TrainingState, terms: Mapping[str, Tensor]) -> None:
        """The terms of the step's last batch. Reading their values makes a GPU wait."""

    def on_epoch_end(self, state: TrainingState, record: Mapping[str, float | None]) -> None:
        """The epoch's line of ``metrics.jsonl``. The checkpoint has been saved."""

    def on_train_end(self, state: TrainingState) -> None:
        """However the run ends."""


class TensorBoard(Callback):
    def __init__(self) -> None:
        try:
            from torch.utils.tensorboard.writer import SummaryWriter
        except ImportError as error:
            raise UsageError(
                "runtime.tensorboard needs TensorBoard. Run `pip install tensorboard`."
            ) from error
        self._open = SummaryWriter

    def on_train_start(self, state: TrainingState) -> None:
        self._writer = self._open(str(state.folder / "tensorboard"))

    def on_epoch_end(self, state: TrainingState, record: Mapping[str, float | None]) -> None:
        for name, value in record.items():
            if value is not None and name != "step":
                self._writer.add_scalar(name, value, state.step)
        self._writer.flush()

    def on_train_end(self, state: TrainingState) -> None:
        self._writer.close()
