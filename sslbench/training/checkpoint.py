"""The checkpoint file: plain tensors and values, which ``weights_only=True`` opens."""

from pathlib import Path
from typing import Any

import torch

from sslbench.encoders.checkpoints import OWN_FORMAT, OWN_VERSION
from sslbench.errors import RunError, UsageError
from sslbench.files import atomic_path
from sslbench.training.config import Config
from sslbench.training.method import Method


def describe(method: Method, config: Config) -> dict[str, Any]:
    """The entries with which a checkpoint is evaluated, and its method rebuilt."""
    prefixes = {module: f"{name}." for name, module in method.named_modules()}
    return {
        "format": OWN_FORMAT,
        "version": OWN_VERSION,
        "config": config.model_dump(mode="json"),
        "seed": config.seed,
        "caveat": method.caveat,
        "setup": {name: value for name, value in vars(method.setup).items() if name != "backbone"},
        "encoder": {
            "backbone": config.backbone.model_dump(),
            "input_size": config.input_size,
            "mean": list(config.views.mean),
            "std": list(config.views.std),
            "branches": {name: prefixes[module] for name, module in method.backbones().items()},
        },
    }


def write_checkpoint(path: Path, state: dict[str, Any]) -> None:
    try:
        with atomic_path(path) as scratch, scratch.open("wb") as file:
            torch.save(state, file)
    except (OSError, RuntimeError) as error:
        # torch reports a full disk as a RuntimeError of its own, raised while handling the OSError.
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        kept = " The previous checkpoint is whole." if path.exists() else ""
        raise RunError(
            f"Cannot save {path}: {cause}.{kept} Free some space, then go on with --resume."
        ) from error


def read_checkpoint(path: Path, advice: str) -> dict[str, Any]:
    """A checkpoint made here. ``advice`` says what to do if the file is something else."""
    if not path.is_file():
        raise UsageError(f"There is no file {path}. Check the path.")
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # A damaged pickle can raise anything.
        raise UsageError(f"{path} is damaged, or no checkpoint of sslbench. {advice}") from error
    if not isinstance(state, dict) or state.get("format") != OWN_FORMAT or "optimizer" not in state:
        raise UsageError(f"{path} holds weights, but not the state of an sslbench run. {advice}")
    if state["version"] > OWN_VERSION:
        raise UsageError(f"{path} was written by a later sslbench. Upgrade to open it.")
    return state
