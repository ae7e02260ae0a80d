"""BatchNorm over a batch that is spread over processes.

``nn.SyncBatchNorm`` does not run on a CPU, and knows only the layers that it replaces, where an
encoder may be any module. The trainer builds its own networks, and uses torch's on GPUs.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from sslbench.runtime import distributed


class SyncBatchNorm(TorchFunctionMode):
    """Within its block, BatchNorm in train mode takes its statistics from all processes.

    The images of a process for which ``counts`` is false are left out of them.
    """

    def __init__(self, counts: bool) -> None:
        super().__init__()
        self._counts = counts

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is F.batch_norm and kwargs["training"]:
            function = self._normalise
        return function(*args, **kwargs or {})

    def _normalise(
        self,
        inputs: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        training: bool,
        momentum: float,
        eps: float,
    ) -> Tensor:
        """``F.batch_norm`` of (N, C, ...)."""
        values = inputs.float()
        variance, mean = torch.var_mean(values, [0, *range(2, values.ndim)], correction=0)
        size = torch.full_like(mean, values.numel() // len(mean) * self._counts)
        own = torch.stack([size, mean, variance])
        sizes, means, variances = distributed.all_gather(own[None]).unbind(1)
        total = sizes.sum(0)
        mean = (sizes * means).sum(0) / total
        variance = (sizes * (variances + (means - mean) ** 2)).sum(0) / total
        if running_mean is not None and running_var is not None:
            with torch.no_grad():
                running_mean.lerp_(mean, momentum)
                running_var.lerp_(variance * total / (total - 1), momentum)
        scale = (variance + eps).rsqrt() * (1 if weight is None else weight)
        shift = (0 if bias is None else bias) - mean * scale
        shape = (-1, *[1] * (values.ndim - 2))
        return torch.addcmul(shift.view(shape), values, scale.view(shape)).to(inputs.dtype)
