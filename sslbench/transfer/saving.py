"""The state from which a job resumes. Only the first process touches the disk."""

import io
from pathlib import Path
from typing import Any

import numpy as np
import torch

from sslbench import distributed
from sslbench.console import warn
from sslbench.errors import RunError
from sslbench.files import atomic_path
from sslbench.lockstep import on_first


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

    on_first(write)


def load_state(path: Path) -> dict[str, Any]:
    """The first process's saved state, on every process; empty if there is none."""
    size = on_first(lambda: path.stat().st_size if path.is_file() else 0)
    if not size:
        return {}
    is_first = distributed.rank() == 0
    content = np.fromfile(path, np.uint8) if is_first else np.empty(size, np.uint8)
    distributed.broadcast(torch.from_numpy(content))
    try:
        return dict(torch.load(io.BytesIO(content.data), map_location="cpu", weights_only=True))
    except Exception:  # A damaged pickle can raise anything.
        warn(f"{path} is damaged, so that training starts again.")
        return {}
