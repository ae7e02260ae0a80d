"""Pretrained models from timm, and from transformers, which is the optional extra ``hf``."""

import copy
import inspect
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from sslbench.encoders.architectures import (
    RANDOM,
    accept_any_size,
    backbone_encoder,
    seeded_encoder,
)
from sslbench.encoders.backbones import BackboneSettings, timm_backbone
from sslbench.encoders.checkpoints.checkpoint import Checkpoint
from sslbench.encoders.encoder import COUNTER, Encoder, apply_input_settings
from sslbench.runtime.errors import UsageError, some_of
from sslbench.runtime.log import stderr
from sslbench.schema import Model


@contextmanager
def fetching(source: str) -> Iterator[None]:
    """Shorten the many errors of a hub, its client and the network to one."""
    try:
        yield
    except (UsageError, MemoryError):
        raise
    except Exception as error:
        reason = str(error).strip().partition("\n")[0][:200].rstrip(".") or type(error).__name__
        raise UsageError(
            f"Cannot load {source}: {reason}. Check the name, and that the hub can be reached."
        ) from error


def timm_encoder(name: str, settings: Mapping[str, Any]) -> Encoder:
    """A pretrained timm model without its classifier, with its own pooling and normalisation."""
    from timm.data.config import resolve_model_data_config

    # The tag after the dot names the weights, not the architecture.
    arch = name.partition(".")[0]
    # DINOv2's positions are for 518 pixels, so its authors' way to resize them matters at 224.
    positions = settings.get("positions") or ("dino" if arch.endswith("patch14_dinov2") else None)
    args: dict[str, Any] = {} if positions in (None, "antialiased") else {"positions": positions}
    with fetching(f"timm:{name}"):
        network = timm_backbone(name, pretrained=True, args=args)
    encoder = backbone_encoder(BackboneSettings(arch=f"timm:{arch}", args=args), network)
    config = resolve_model_data_config(network)
    encoder.mean, encoder.std = tuple(config["mean"]), tuple(config["std"])
    apply_input_settings(encoder, {key: settings[key] for key in settings.keys() - {"positions"}})
    return encoder


class Pooled(nn.Module):
    """A transformers model as a map from images (N, 3, H, W) to features (N, D)."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        names = [name for name, _ in model.named_parameters()]
        self.has_class_token = any(n.endswith(("cls_token", "class_embedding")) for n in names)
        parameters = inspect.signature(model.forward).parameters
        self.arguments = dict.fromkeys(parameters.keys() & {"interpolate_pos_encoding"}, True)

    def poolings(self, images: Tensor) -> dict[str, Tensor]:
        """Each way to pool that the model has, by name. The last is the one in use."""
        output = self.model(pixel_values=images, **self.arguments)
        hidden = output.last_hidden_state
        found = {"average": hidden.mean((2, 3) if hidden.ndim == 4 else 1)}
        if self.has_class_token and hidden.ndim == 3:
            found["cls"] = hidden[:, 0]
        if getattr(output, "pooler_output", None) is not None:
            found["model's own"] = output.pooler_output.flatten(1)
        return found

    def forward(self, images: Tensor) -> Tensor:
        return self.poolings(images).popitem()[1]


def huggingface_encoder(repository: str, settings: Mapping[str, Any]) -> Encoder:
    """The image model of a repository or a local folder. No code from it is run."""
    source = f"hf:{repository}"
    with _quiet_transformers() as transformers, fetching(source):
        config = transformers.AutoConfig.from_pretrained(repository, trust_remote_code=False)
        takes_images = hasattr(getattr(config, "vision_config", config), "num_channels")
        if not takes_images or getattr(config, "is_encoder_decoder", False):
            raise UsageError(
                f"{source} is a {config.model_type} model, not an image encoder. If a ResNet is "
                "part of it, give its file of weights instead."
            )
        if hasattr(config, "mask_ratio"):
            config.mask_ratio = 0.0  # A masked autoencoder hides patches even in eval mode.
        if not {"mean", "std"} <= settings.keys():
            settings = {**_normalisation(transformers, repository), **settings}
        whole, report = transformers.AutoModel.from_pretrained(
            repository, config=config, trust_remote_code=False, output_loading_info=True
        )
    model = _image_model(whole.float())
    kept = {id(tensor) for tensor in model.state_dict(keep_vars=True).values()}
    needed = {name for name, t in whole.state_dict(keep_vars=True).items() if id(t) in kept}
    missing = needed & set(report["missing_keys"])
    if missing := {name for name in missing if not name.endswith((COUNTER, "mask_token"))}:
        raise UsageError(f"{source} lacks {some_of(sorted(missing))}. Use a complete model.")
    if _is_plain_resnet(config):
        # With torchvision's layers it can be exported, and can initialise a training run.
        values = {"stride_in_1x1": config.downsample_in_bottleneck, "depths": config.depths}
        checkpoint = Checkpoint(source, "transformers", model.state_dict(), {**values, **settings})
        checkpoint.search()
        return checkpoint.load(checkpoint.choose(None))[0]
    encoder = _pooled_encoder(model, source)
    apply_input_settings(encoder, settings)
    return encoder


@contextmanager
def _quiet_transformers() -> Iterator[Any]:
    """The library, without its report of the heads that it drops."""
    try:
        import transformers
    except ImportError:
        raise UsageError("hf: models need transformers. Run `pip install transformers`.") from None
    logging = transformers.utils.logging
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    hides_bars = logging.is_progress_bar_enabled() and not stderr.is_terminal
    if hides_bars:
        logging.disable_progress_bar()
    try:
        yield transformers
    finally:
        logging.set_verbosity(verbosity)
        if hides_bars:
            logging.enable_progress_bar()


def _normalisation(transformers: Any, repository: str) -> dict[str, Any]:
    try:
        steps = transformers.AutoImageProcessor.from_pretrained(repository, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise UsageError(
            f"hf:{repository} does not say how to normalise images. Set encoder.mean and "
            "encoder.std."
        ) from error
    for step in ("do_flip_channel_order", "rescale_offset", "include_top"):
        if getattr(steps, step, False):
            raise UsageError(
                f"hf:{repository} prepares images with {step}, which cannot be reproduced. "
                "Use its timm version."
            )
    if not getattr(steps, "do_normalize", False):
        return {"mean": (0, 0, 0), "std": (1, 1, 1)}
    return {"mean": steps.image_mean, "std": steps.image_std}


def _image_model(whole: Any) -> Any:
    """The image tower, without the dense 'pooler' that most ViT releases never trained."""
    model = getattr(whole, "vision_model", whole)
    if hasattr(getattr(model, "pooler", None), "dense"):
        model.pooler = None
    return model


def _is_plain_resnet(config: Any) -> bool:
    if config.model_type != "resnet" or config.downsample_in_first_stage:
        return False
    doubling = [config.hidden_sizes[0] << stage for stage in range(4)]
    return config.hidden_act == "relu" and list(config.hidden_sizes) == doubling


@torch.no_grad()
def _pooled_encoder(model: Any, source: str) -> Encoder:
    config, network = model.config, Pooled(model).eval()
    side, patch = getattr(config, "image_size", 224), getattr(config, "patch_size", 1)
    height, width = (side, side) if isinstance(side, int) else side
    patch = patch if isinstance(patch, int) else max(patch)
    conditions = accept_any_size(network, patch, (height, width))
    probe_size = (height, width) if "fixed_size" in conditions else (224 - 224 % patch,) * 2
    try:
        images = torch.rand(1, 3, *probe_size)
        poolings, features = network.poolings(images), network(images)
    except (AttributeError, RuntimeError, TypeError, ValueError) as error:
        raise UsageError(f"{source} does not turn RGB images alone into features.") from error
    same = [
        name
        for name, pooled in poolings.items()
        if pooled.shape == features.shape and torch.allclose(pooled, features, atol=1e-3)
    ]
    if not same:
        raise UsageError(f"{source} gives other features at each call, so it cannot be scored.")
    return Encoder(
        network,
        Model(name=RANDOM, arch=f"hf:{config.model_type}", pooling=same[0]),
        conditions=conditions,
        definition=_definition(config),
        make_untrained=partial(seeded_encoder, partial(_untrained, type(model), config, source)),
    )


def _definition(config: Any) -> str:
    """The config, which holds choices that no tensor shows, such as the number of heads."""
    incidental = ("_name_or_path", "transformers_version")
    values = {k: v for k, v in config.to_diff_dict().items() if k not in incidental}
    return json.dumps(values, sort_keys=True, default=str)


def _untrained(kind: Any, config: Any, source: str) -> Encoder:
    return _pooled_encoder(_image_model(kind(copy.deepcopy(config))), source)
