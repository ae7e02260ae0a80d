"""A user's own module as an Encoder."""

import copy
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from sslbench.encoders.encoder import Encoder, describe_options
from sslbench.encoders.options import apply_input_settings
from sslbench.errors import UsageError
from sslbench.reporting.schema import Model


class _OwnModule(nn.Module):
    """A user's module, held to giving one vector for each image."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, images: Tensor) -> Tensor:
        output = self.module(images)
        if isinstance(output, Tensor) and output.ndim > 1 and output.shape[2:].numel() == 1:
            return output.flatten(1)
        found = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
        raise UsageError(f"The module must return features (N, D), but gave {found}. Pool them.")


def module_encoder(module: nn.Module, settings: Mapping[str, Any]) -> Encoder:
    """A copy, so that the caller's module keeps its mode and device."""
    if isinstance(module, Encoder):
        encoder: Encoder = _copy(module)
        is_known = not module.has_changed()
    else:
        name = type(module).__name__
        encoder = Encoder(_OwnModule(_copy(module)), Model(name=name, arch=name))
        is_known = False
    apply_input_settings(encoder, settings)
    if is_known:
        return encoder.cpu().seal() if settings and encoder.model.sha256 else encoder.cpu().eval()
    # No hash can cover all the code that a module runs, so its features are never cached.
    # The name keeps the scores of two sets of weights, or of options, in two files.
    encoder.definition += describe_options(encoder.network)
    encoder.model.sha256 = encoder.model.release = None
    encoder.model.name += f"-{encoder.digest()[:8]}"
    encoder.model.source = encoder.model.name  # Still tells them apart under one --name.
    return encoder.cpu().eval()


def _copy(module: Any) -> Any:
    # Tensors that were computed, as by weight_norm, refuse to be deep-copied.
    computed = {
        id(value): value.detach().clone()
        for layer in module.modules()
        for value in vars(layer).values()
        if isinstance(value, Tensor) and not value.is_leaf
    }
    try:
        return copy.deepcopy(module, computed)
    except (TypeError, RuntimeError) as error:
        raise UsageError(
            f"The module cannot be copied ({error}). Remove what blocks it."
        ) from error
