"""The trained method whose prototypes are the clusters."""

from pathlib import Path

import torch
from torch import nn

from sslbench.encoders.backbones import build_backbone
from sslbench.encoders.checkpoints.checkpoint import RUN_CHECKPOINT
from sslbench.runtime import plugins
from sslbench.runtime.errors import UsageError
from sslbench.runtime.settings import validate
from sslbench.training.config import config_type
from sslbench.training.method import Method, Setup
from sslbench.training.run_folder import read_checkpoint

_ADVICE = "Only a checkpoint trained here has prototypes; cluster with --k instead."


def open_method(
    weights: object, reference: str | type[Method] | None, backbone: nn.Module | None
) -> Method:
    """The method in a checkpoint or a run's folder, in eval mode on the CPU.

    Args:
        reference: the method's class as the user names it. A checkpoint may come from anyone, so
            a file that only the checkpoint names is never run.
    """
    if not (isinstance(weights, str | Path) and (path := Path(weights).expanduser()).exists()):
        name = weights if isinstance(weights, str | Path) else "A module"
        raise UsageError(f"{name} is no file or run's folder. {_ADVICE}")
    state = read_checkpoint(path / RUN_CHECKPOINT if path.is_dir() else path, _ADVICE)
    trained_with = state["config"]["method"]["name"]
    if reference is None and plugins.is_file_reference(trained_with):
        raise UsageError(
            f"{path} was trained with {trained_with}, and a file is never run because a checkpoint "
            "names it. If you trust it, name it with --method FILE.py:Class; or cluster with --k."
        )
    if reference is not None and _class_name(reference) != _class_name(trained_with):
        raise UsageError(
            f"{path} was trained with {trained_with}, not {reference}. Check --method."
        )
    kind = plugins.load("method", reference or trained_with, Method)
    if kind.assign is Method.assign:
        raise UsageError(f"{kind.__name__} has no prototypes. Cluster with --k instead.")
    config = validate(config_type(kind), state["config"])
    with torch.random.fork_rng(devices=[]):
        setup = Setup(build_backbone(config.backbone, backbone), **state["setup"])
        method = kind(config.method, setup)
    try:
        method.load_state_dict(state["model"])
    except RuntimeError as error:
        raise UsageError(
            f"The tensors in {path} do not fit {kind.__name__} as it is now. Use the code that it "
            "was trained with, or cluster with --k."
        ) from error
    return method.eval()


def _class_name(reference: str | type[Method]) -> str:
    """What stays the same when a method's file is moved."""
    if isinstance(reference, str) and ":" in reference:
        return reference.rpartition(":")[2]
    return plugins.load("method", reference, Method).__name__
