"""The encoders that any trained one should beat."""

from torch import Tensor, nn

from sslbench.encoders.architectures import backbone_encoder, seeded_encoder
from sslbench.encoders.backbones import BackboneSettings
from sslbench.encoders.encoder import Encoder
from sslbench.encoders.sizes import resize
from sslbench.reporting.schema import Model

PIXELS = "pixels"
_SIDE = 32


class CentredPixels(nn.Module):
    """(N, 3, H, W) to (N, 3072): each image at 32 x 32, less its own mean value."""

    def forward(self, images: Tensor) -> Tensor:
        values = resize(images, (_SIDE, _SIDE)).flatten(1)
        return values - values.mean(1, keepdim=True)


def pixels_encoder() -> Encoder:
    model = Model(name=PIXELS, arch=PIXELS, source=PIXELS)
    return Encoder(CentredPixels(), model, (0.0, 0.0, 0.0), (1.0, 1.0, 1.0), _SIDE).seal()


def random_encoder(backbone: BackboneSettings, input_size: int | None) -> Encoder:
    """An untrained backbone, the same at every call."""
    return seeded_encoder(lambda: backbone_encoder(backbone), input_size)
