"""Running an encoder as fast as its exact output allows."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Annotated, Literal

import torch
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from sslbench.data.views.fixed import Preprocessing, normalise_pixels
from sslbench.encoders.encoder import Encoder
from sslbench.runtime.devices import DTYPES, EITHER_SPELLING, autocast
from sslbench.runtime.errors import RunError, UsageError
from sslbench.runtime.settings import Settings

_CPU_PIXELS_PER_THREAD = 3 * 224**2  # A ResNet's activations then stay in the cache.
_GPU_PIXELS = 128 * 224**2
_LARGEST_BATCH = {"cpu": 128, "gpu": 1024}
_AGREEMENT = 1e-4


class ExtractionSettings(Settings):
    precision: Annotated[Literal["fp32", "bf16", "fp16"], EITHER_SPELLING] = "fp32"
    """Lower precision is faster on a GPU, changes scores slightly, and is recorded."""
    batch_size: PositiveInt | None = None
    """Images in one forward pass. By default it follows from their size and the device."""


class Embedder:
    """Turns decoded images into features, on one device."""

    def __init__(
        self, encoder: Encoder, device: torch.device, settings: ExtractionSettings
    ) -> None:
        self.encoder = encoder
        self.device = device
        self.settings = settings
        self._networks: dict[bool, tuple[nn.Module, torch.memory_format]] = {}

    def __call__(
        self, pixels: Tensor, view: Preprocessing, layer: str | None = None, patches: bool = False
    ) -> Tensor:
        """uint8 (N, H, W, 3) to float32 (N, D) on the CPU, or with ``patches`` to (N, h, w, D)."""
        pixels = pixels.to(self.device, non_blocking=True)
        try:
            with torch.no_grad(), exact_float32():
                batches = pixels.split(self._size(pixels))
                parts = [self._batch(batch, view, layer, patches) for batch in batches]
        except torch.OutOfMemoryError as error:
            raise RunError(
                f"Out of memory with {min(self._size(pixels), len(pixels))} images at once. "
                "Use fewer, with --set extraction.batch_size=N."
            ) from error
        features = torch.cat(parts).cpu()
        if not features.isfinite().all():
            raise RunError(
                f"{self.encoder.model.name} gives features that are NaN or infinite in "
                f"{self.settings.precision}. Check its weights."
            )
        return features

    def _size(self, pixels: Tensor) -> int:
        on_cpu = self.device.type == "cpu"
        budget = _CPU_PIXELS_PER_THREAD * torch.get_num_threads() if on_cpu else _GPU_PIXELS
        fitting = max(1, budget // (pixels.shape[1] * pixels.shape[2]))
        return self.settings.batch_size or min(fitting, _LARGEST_BATCH["cpu" if on_cpu else "gpu"])

    def _batch(
        self, pixels: Tensor, view: Preprocessing, layer: str | None, patches: bool
    ) -> Tensor:
        images = normalise_pixels(pixels, self.encoder.mean, self.encoder.std)
        folds = layer is None  # Folding would change what a convolution itself gives.
        if folds not in self._networks:
            self._networks[folds] = fastest(self.encoder.eval(), images[:2], folds)
        network, layout = self._networks[folds]

        def features(scaled: Tensor) -> Tensor:
            scaled = scaled.contiguous(memory_format=layout)
            if not (layer or patches):
                return torch.as_tensor(network(scaled)).float()
            maps = network.feature_map(scaled, layer).float()
            return maps.permute(0, 2, 3, 1) if patches else maps.mean((2, 3))

        with autocast(self.device, DTYPES[self.settings.precision]):
            return torch.stack([features(scaled) for scaled in view.pyramid(images)]).mean(0)


@contextmanager
def exact_float32() -> Iterator[None]:
    """Turn off TF32, which rounds convolutions by default, and products if the caller chose so."""
    convolutions = torch.backends.cudnn.conv  # type: ignore[attr-defined]
    before, convolutions.fp32_precision = convolutions.fp32_precision, "ieee"
    if rounds_products := torch.backends.cuda.matmul.fp32_precision == "tf32":
        torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        convolutions.fp32_precision = before
        if rounds_products:
            torch.set_float32_matmul_precision("high")


def fastest(
    encoder: Encoder, probe: Tensor, folds: bool = True
) -> tuple[nn.Module, torch.memory_format]:
    """A channels-last copy with BatchNorm folded, if it answers ``probe`` as the encoder does."""
    try:
        plain = copy.deepcopy(encoder).to(probe.device)
    except (RuntimeError, TypeError):  # Some modules hold what cannot be copied.
        plain = encoder.to(probe.device)
    expected, pairs = _trace(plain, probe.contiguous())
    if not (isinstance(expected, Tensor) and expected.ndim == 2 and len(expected) == len(probe)):
        found = tuple(expected.shape) if isinstance(expected, Tensor) else type(expected).__name__
        raise UsageError(
            f"{encoder.model.name} maps {len(probe)} images to {found}. "
            "It must pool them to one row of features each."
        )
    # A network may reuse a convolution's output, or call `view` on it. Then it runs as it is.
    with suppress(RuntimeError, TypeError, AttributeError):
        fast = copy.deepcopy(plain)
        for convolution, norm in pairs if folds else ():
            layers = fast.get_submodule(convolution), fast.get_submodule(norm)
            fast.set_submodule(convolution, fuse_conv_bn_eval(*layers))  # type: ignore[type-var, arg-type]
            fast.set_submodule(norm, nn.Identity())
        fast.to(memory_format=torch.channels_last)
        if (fast(probe) - expected).norm() <= _AGREEMENT * expected.norm():
            return fast, torch.channels_last
    return plain, torch.contiguous_format


def _trace(network: nn.Module, images: Tensor) -> tuple[object, list[tuple[str, str]]]:
    """The network's output, and the names of each convolution and the BatchNorm that it feeds."""
    names = {module: name for name, module in network.named_modules()}
    pairs: list[tuple[str, str]] = []
    latest: list[tuple[nn.Module, Tensor]] = []

    def record(module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        if isinstance(module, nn.Conv2d):
            latest[:] = [(module, output)]
        elif latest and inputs and inputs[0] is latest[0][1] and module.running_var is not None:
            pairs.append((names[latest[0][0]], names[module]))

    # Exact types only: subclasses standardise their weights, or add an activation.
    layers = [module for module in names if type(module) in (nn.Conv2d, nn.BatchNorm2d)]
    hooks = [layer.register_forward_hook(record) for layer in layers]
    try:
        return network(images), pairs
    finally:
        for hook in hooks:
            hook.remove()
