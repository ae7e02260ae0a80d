"""Letting networks that work on patches, or at one size only, take images of any shape."""

from dataclasses import dataclass

import torch
from pydantic import JsonValue
from torch import Tensor, nn
from torch.nn import functional as F


def resize(images: Tensor, size: tuple[int, ...]) -> Tensor:
    """(N, 3, H, W) to (N, 3, *size)."""
    if images.shape[2:] == size:
        return images
    resized = F.interpolate(images.float(), size, mode="bilinear", antialias=True)
    return resized.to(images.dtype)


@dataclass(frozen=True)
class _Resize:
    """A hook rather than a wrapping module, so that the tensors keep their names."""

    patch: int
    fixed_size: tuple[int, int] | None = None

    def __call__(self, _: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        (images,) = inputs
        patches = [max(1, int(side / self.patch + 0.5)) for side in images.shape[2:]]
        return resize(images, self.fixed_size or tuple(count * self.patch for count in patches))


def accept_any_size(
    network: nn.Module, patch: int, native_size: tuple[int, int] | None
) -> dict[str, JsonValue]:
    """Round the input's sides to ``patch``, or to ``native_size`` if the network takes no other.

    Returns the ``Encoder.conditions`` that say which.
    """
    if native_size and not _takes(network, [side - side % patch for side in (160, 192)]):
        network.register_forward_pre_hook(_Resize(patch, native_size))
        return {"fixed_size": list(native_size)}
    if patch > 1:
        network.register_forward_pre_hook(_Resize(patch))
        return {"patch_size": patch}
    return {}


@torch.no_grad()
def _takes(network: nn.Module, size: list[int]) -> bool:
    try:
        network.eval()(torch.zeros(1, 3, *size))
    except (AssertionError, RuntimeError, ValueError):
        return False
    return True
