"""Encoders around networks whose architecture is known, so that they have an untrained twin."""

from collections.abc import Callable
from functools import partial

import torch
from pydantic import JsonValue
from torch import nn

from sslbench.encoders.backbones import TORCHVISION_RESNETS, BackboneSettings, build_backbone
from sslbench.encoders.encoder import Encoder
from sslbench.encoders.options import EncoderSettings
from sslbench.encoders.resnets import ResNetShape, build_resnet, departures
from sslbench.encoders.sizes import accept_any_size
from sslbench.reporting.schema import Model

RANDOM = "random"
SMALL_INPUT_SIZE = 32
"""The input size of networks that are built for small images, and of ``pixels``."""
_TIMM_POOLINGS = {"token": "cls", "avg": "average", "map": "attention"}


def seeded_encoder(build: Callable[[], Encoder], input_size: int | None) -> Encoder:
    """What ``build`` makes from a fixed seed. The caller's random state is left alone."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        encoder = build()
    encoder.input_size = input_size
    encoder.model.source = RANDOM
    return encoder.seal()


def backbone_encoder(backbone: BackboneSettings, network: nn.Module | None = None) -> Encoder:
    """An encoder around ``network``, or around a new one with random weights."""
    # Blocks that start as the identity would make the baseline a much shallower network.
    backbone = backbone.model_copy(update={"zero_init_residual": False})
    network = build_backbone(backbone) if network is None else network
    conditions: dict[str, JsonValue] = {"small_stem": True} if backbone.small_stem else {}
    pooling = "average"
    if backbone.arch.startswith("timm:"):
        pooling, conditions = _timm_pooling(network), _accept_any_size_in_timm(network)
    return Encoder(
        network,
        Model(name=RANDOM, arch=backbone.arch, pooling=pooling),
        conditions=conditions,
        make_untrained=partial(seeded_encoder, partial(backbone_encoder, backbone)),
    )


def resnet_encoder(shape: ResNetShape, settings: EncoderSettings) -> Encoder:
    """An encoder around a new ResNet of this shape."""
    conditions = departures(shape, settings)
    build = partial(resnet_encoder, shape, settings)
    if shape.name in TORCHVISION_RESNETS and conditions.keys() <= {"small_stem"}:
        # So that `random` is one model, whichever file of this architecture it stands beside.
        backbone = BackboneSettings(arch=shape.name, small_stem=shape.kernel == 3)
        build = partial(backbone_encoder, backbone)
    return Encoder(
        build_resnet(shape, settings),
        Model(name=RANDOM, arch=shape.name, pooling="average"),
        conditions=conditions,
        make_untrained=partial(seeded_encoder, build),
    )


def _timm_pooling(network: nn.Module) -> str:
    pool = getattr(network, "global_pool", None)
    if pool is None:
        pool = getattr(getattr(network, "head", None), "global_pool", None)
    kind = getattr(pool, "pool_type", pool)
    return _TIMM_POOLINGS.get(kind, kind) if isinstance(kind, str) and kind else "model's own"


def _accept_any_size_in_timm(network: nn.Module) -> dict[str, JsonValue]:
    config = getattr(network, "pretrained_cfg", {})
    native_size = tuple(config["input_size"][1:]) if config.get("fixed_input_size") else None
    embedding = getattr(network, "patch_embed", None)
    patch = embedding.feat_ratio() if embedding and hasattr(embedding, "feat_ratio") else 1
    return accept_any_size(network, patch, native_size)
