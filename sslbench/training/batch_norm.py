"""BatchNorm over a batch that is spread over processes.

``nn.SyncBatchNorm`` does not run on a CPU, waits for the host, and knows only the layers that it
replaces, where a backbone may be any module.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from sslbench.runtime.devices import upcast
from sslbench.runtime.distributed import all_gather, all_sum


class SyncBatchNorm(TorchFunctionMode):
    """Within its block, BatchNorm in train mode takes its statistics from all processes.

    The images of a process for which ``counts`` is false are left out of them.
    """

    def __init__(self, counts: bool = True) -> None:
        super().__init__()
        self._counts = counts

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is not F.batch_norm or not kwargs["training"]:
            return function(*args, **kwargs or {})
        inputs, running_mean, running_var = args
        with torch.no_grad():
            mean, variance, total = self._statistics(upcast(inputs))
            if running_mean is not None:
                running_mean.lerp_(mean, kwargs["momentum"])
                running_var.lerp_(variance * total / (total - 1), kwargs["momentum"])
        affine = kwargs["weight"], kwargs["bias"]
        return _Normalise.apply(
            inputs, *affine, mean, variance, self._counts / total, kwargs["eps"]
        )

    def _statistics(self, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each channel's mean, variance and number of values (C,), from (N, C, ...)."""
        variance, mean = torch.var_mean(values, [0, *range(2, values.ndim)], correction=0)
        size = torch.full_like(mean, values.numel() // len(mean) * self._counts)
        sizes, means, variances = all_gather(torch.stack([size, mean, variance])[None]).unbind(1)
        total = sizes.sum(0)
        mean = (sizes * means).sum(0) / total
        return mean, (sizes * (variances + (means - mean) ** 2)).sum(0) / total, total


class _Normalise(torch.autograd.Function):
    """Keeps only its input for the backward pass, as torch's own layer does."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, *others: Any) -> Tensor:
        weight, bias, mean, variance, share, eps = others
        ctx.save_for_backward(inputs, weight, mean, (variance + eps).rsqrt(), share)
        return torch.batch_norm(inputs, weight, bias, mean, variance, False, 0.0, eps, False)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight, mean, inverse, share = ctx.saved_tensors
        axes, shape = [0, *range(2, inputs.ndim)], (-1, *[1] * (inputs.ndim - 2))
        gradient = upcast(gradient)
        normalised = (inputs - mean.view(shape)).mul_(inverse.view(shape))
        sums = torch.stack([(gradient * normalised).sum(axes), gradient.sum(axes)])
        # The statistics pass gradient between the images of all processes.
        slope, offset = (part.view(shape) for part in all_sum(sums) * share)
        scale = (inverse if weight is None else inverse * weight).view(shape)
        own = normalised.mul_(-slope).add_(gradient).sub_(offset).mul_(scale).to(inputs.dtype)
        affine = (part if ctx.needs_input_grad[1 + i] else None for i, part in enumerate(sums))
        return own, *affine, None, None, None, None
