"""Showing a run: the progress bar, a line per epoch, TensorBoard, and the warning of collapse."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from sslbench.console import notice, progress, warn
from sslbench.distributed import rank
from sslbench.errors import UsageError
from sslbench.reporting.schema import COLLAPSED_SHARE
from sslbench.training.batches import Plan
from sslbench.training.method import Method
from sslbench.training.run_folder import Record

_SECONDS_BETWEEN_LINES = 10
_PINNED_TOLERANCE = 0.005
_SHOWN = {
    "prototypes_used": "{:.0f} prototypes",
    "embedding_rank": "rank {:.0f}",
    "knn_student": "student k-NN {:.1f}",
    "knn_teacher": "teacher k-NN {:.1f}",
}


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
            warn(
                f"The run may have collapsed: after epoch {epoch}, {symptom}. If that lasts, "
                f"try {self._method.collapse_advice}."
            )
        self._has_warned = symptom is not None

    def _line(self, text: str) -> None:
        notice(text)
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
