"""Filling a network from stored tensors, all of them or none."""

import re
from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from sslbench.encoders.encoder import (
    COUNTER,
)
from sslbench.encoders.resnets import (
    any_of,
)
from sslbench.runtime.errors import UsageError, some_of

_EXTRA_TOKEN = r"(?!mask_token)\w+_tokens?$"  # A register or distillation token changes the output.


def own_names(network: nn.Module) -> str:
    """A pattern for the names that lie in this network, and not in its classifier.

    A layer that is empty here counts too: a file that fills it holds another network.
    """
    classifier = getattr(network, "pretrained_cfg", {}).get("classifier") or "fc"
    heads = [classifier] if isinstance(classifier, str) else classifier
    layers = any_of(name for name, _ in network.named_children())
    return rf"(?!({any_of(heads)})\.)(({layers})\.|{_EXTRA_TOKEN})"


def load_strictly(
    network: nn.Module,
    prefix: str,
    tensors: Mapping[str, Tensor],
    inside: str,
    stored_name: Callable[[str], str] = str,
) -> list[str]:
    """Fill ``network``, which may be on the meta device, and return the names that were used.

    Args:
        prefix: what comes before the names of ``tensors`` in their file.
        inside: a pattern for those that lie in a layer of the backbone, not in a head.
        stored_name: the name in ``tensors`` of one of the network's own.
    """
    needed = network.state_dict()
    stored = {name: stored_name(name) for name in needed}
    used = [name for name in stored.values() if name in tensors]
    absent = [prefix + name for name in stored.values() if name not in tensors]
    if missing := [name for name in absent if not name.endswith(COUNTER)]:
        raise UsageError(f"the backbone lacks {some_of(missing)}. Use a complete checkpoint.")
    if extra := sorted(prefix + name for name in tensors.keys() - used if re.match(inside, name)):
        raise UsageError(
            f"the backbone has tensors that its architecture does not: {some_of(extra)}. It "
            "cannot be reproduced; if timm has this network, set encoder.arch=timm:NAME."
        )
    state = {}
    for name, like in needed.items():
        if name.endswith(COUNTER):
            tensor = tensors.get(stored[name], torch.zeros(())).sum()  # Some are stored as (1,).
        else:
            tensor = _checked(prefix + stored[name], tensors[stored[name]], like)
        state[name] = tensor.to(like.dtype, copy=True, memory_format=torch.contiguous_format)
    network.load_state_dict(state, assign=True)
    return used


def _checked(name: str, tensor: Tensor, like: Tensor) -> Tensor:
    if tensor.shape != like.shape:
        problem = f"has the shape {tuple(tensor.shape)}, where {tuple(like.shape)} is needed"
    elif like.is_floating_point() and (not tensor.is_floating_point() or tensor.itemsize == 1):
        problem = f"is quantised ({tensor.dtype})"
    elif not tensor.isfinite().all():
        problem = "holds NaN or infinity, as after a run that diverged"
    else:
        return tensor
    raise UsageError(f"the tensor {name} {problem}. Use another checkpoint.")
