"""Pretrained models from timm and from Hugging Face transformers."""

from collections.abc import Iterator
from contextlib import contextmanager

from sslbench.encoders.architectures import backbone_encoder
from sslbench.encoders.backbones import BackboneSettings
from sslbench.encoders.encoder import Encoder
from sslbench.errors import UsageError, unknown_name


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
    import timm
    from timm.data.config import resolve_model_data_config

    if not timm.is_model(name):
        raise unknown_name("timm model", name, timm.list_pretrained())
    with fetching(f"timm:{name}"):
        try:
            network = timm.create_model(name, pretrained=True, num_classes=0, dynamic_img_size=True)
        except TypeError:  # Only transformers take that argument.
            network = timm.create_model(name, pretrained=True, num_classes=0)
    # The tag after the dot names the weights, not the architecture.
    encoder = backbone_encoder(BackboneSettings(arch=f"timm:{name.partition('.')[0]}"), network)
    config = resolve_model_data_config(network)
    encoder.mean, encoder.std = tuple(config["mean"]), tuple(config["std"])
    return encoder
