"""The encoders that any trained one should beat."""

from torch import Tensor, nn

from sslbench.encoders.architectures import SMALL_INPUT_SIZE, backbone_encoder, seeded_encoder
from sslbench.encoders.backbones import NARROW, TORCHVISION_RESNETS, BackboneSettings
from sslbench.encoders.encoder import Encoder
from sslbench.encoders.sizes import resize
from sslbench.reporting.schema import Model

PIXELS = "pixels"


class Pixels(nn.Module):
    """(N, 3, H, W) to (N, 3072): each image at 32 x 32."""

    def forward(self, images: Tensor) -> Tensor:
        return resize(images, (SMALL_INPUT_SIZE, SMALL_INPUT_SIZE)).flatten(1)


def pixels_encoder() -> Encoder:
    model = Model(name=PIXELS, arch=PIXELS, source=PIXELS)
    return Encoder(Pixels(), model, (0.5, 0.5, 0.5), (1.0, 1.0, 1.0), SMALL_INPUT_SIZE).seal()


def random_encoder(backbone: BackboneSettings, input_size: int | None) -> Encoder:
    """An untrained backbone, the same at every call."""
    return seeded_encoder(lambda: backbone_encoder(backbone), input_size)


def random_encoder_named(arch: str) -> Encoder:
    """``random:ARCH``. A name that only timm has needs no ``timm:`` before it."""
    if arch not in (*TORCHVISION_RESNETS, NARROW):
        import timm

        arch = f"timm:{arch}" if timm.is_model(arch) else arch
    return random_encoder(BackboneSettings(arch=arch), SMALL_INPUT_SIZE if arch == NARROW else None)
