"""Loading every tensor that a network needs, and no other, or saying which is at fault."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from sslbench.encoders.encoder import COUNTER
from sslbench.errors import UsageError, some_of


def load_strictly(
    network: nn.Module,
    tensors: Mapping[str, Tensor],
    stored_name: Callable[[str], str],
    is_inside: Callable[[str], object],
) -> list[str]:
    """Fill ``network``, which may be on the meta device, and return the names that were used.

    Args:
        stored_name: the name in ``tensors`` of one of the network's own.
        is_inside: whether a name in ``tensors`` lies in a layer of the backbone, not in a head.
    """
    needed = network.state_dict()
    stored = {name: stored_name(name) for name in needed}
    used = [name for name in stored.values() if name in tensors]
    if missing := [n for n in stored.values() if n not in tensors and not n.endswith(COUNTER)]:
        raise UsageError(f"the backbone lacks {some_of(missing)}. Use a complete checkpoint.")
    if extra := sorted(filter(is_inside, tensors.keys() - used)):
        raise UsageError(
            f"the backbone has tensors that its architecture does not: {some_of(extra)}. It "
            "cannot be reproduced; if timm has this network, set encoder.arch=timm:NAME."
        )
    state = {}
    for name, like in needed.items():
        if name.endswith(COUNTER):
            tensor = tensors.get(stored[name], torch.zeros(())).sum()  # Some are stored as (1,).
        else:
            tensor = _checked(stored[name], tensors[stored[name]], like)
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
