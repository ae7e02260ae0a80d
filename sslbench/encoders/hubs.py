"""Pretrained models from timm, and the errors of a model hub."""

from collections.abc import Iterator
from contextlib import contextmanager

from sslbench.encoders.architectures import backbone_encoder
from sslbench.encoders.backbones import BackboneSettings, timm_backbone
from sslbench.encoders.encoder import Encoder
from sslbench.errors import UsageError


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


def timm_encoder(name: str) -> Encoder:
    """A pretrained timm model without its classifier, with its own pooling and normalisation."""
    from timm.data.config import resolve_model_data_config

    with fetching(f"timm:{name}"):
        network = timm_backbone(name, pretrained=True)
    # The tag after the dot names the weights, not the architecture.
    encoder = backbone_encoder(BackboneSettings(arch=f"timm:{name.partition('.')[0]}"), network)
    config = resolve_model_data_config(network)
    encoder.mean, encoder.std = tuple(config["mean"]), tuple(config["std"])
    return encoder
