"""A run's folder: ``config.yaml``, ``metrics.jsonl`` and ``checkpoint.pth``."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from sslbench.distributed import rank
from sslbench.encoders.checkpoints import RUN_CHECKPOINT
from sslbench.errors import UsageError
from sslbench.files import PARTIAL_SUFFIX, make_folder, write_text
from sslbench.settings import read_yaml
from sslbench.training.checkpoint import read_checkpoint
from sslbench.training.config import Config

Record = dict[str, float | None]


class RunFolder:
    def __init__(self, path: Path) -> None:
        if path.is_file():
            raise UsageError(
                f"--out takes a run's folder, but {path} is a file. To start from its weights, "
                "give it to --init."
            )
        self.path = path
        self.config = path / "config.yaml"
        self.metrics = path / "metrics.jsonl"
        self.checkpoint = path / RUN_CHECKPOINT

    def refuse_if_used(self) -> None:
        for file in (self.checkpoint, self.metrics, self.config):
            if file.exists():
                raise UsageError(
                    f"{self.path} already holds a {file.name}. Add --resume to go on with that "
                    "run, or choose another folder with --out."
                )

    def saved_state(self) -> dict[str, Any] | None:
        """The checkpoint; only a config if the run ended before its first save; else None."""
        if self.checkpoint.exists():
            advice = f"To train from its weights, give --init {self.checkpoint} and a new --out."
            return read_checkpoint(self.checkpoint, advice)
        return {"config": read_yaml(self.config)} if self.config.exists() else None

    @contextmanager
    def claim(self, config: Config) -> Iterator[None]:
        """Hold the folder against other runs. A run that saved nothing leaves no config behind."""
        if rank() != 0:
            yield
            return
        make_folder(self.path)
        try:
            lock = FileLock(self.path / ".lock").acquire(timeout=0)
        except Timeout:
            raise UsageError(
                f"Another run is using {self.path}. Stop it, or choose another folder with --out."
            ) from None
        with lock:
            for leftover in self.path.glob(f".*{PARTIAL_SUFFIX}"):
                leftover.unlink()
            was_there = self.config.exists()
            write_text(self.config, config.to_yaml())
            try:
                yield
            finally:
                if not (was_there or self.checkpoint.exists()):
                    self.config.unlink(missing_ok=True)

    def write_metrics(self, records: list[Record]) -> None:
        write_text(self.metrics, "".join(json.dumps(record) + "\n" for record in records))
