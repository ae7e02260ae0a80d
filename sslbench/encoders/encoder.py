"""An image encoder, with all that is needed to feed it and to report on it."""

from torch import Tensor, nn

from sslbench.reporting.schema import Model

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


class Encoder(nn.Module):
    """Maps normalised images (N, 3, H, W) to pooled features (N, D).

    Attributes:
        model: what a result file says of it. ``model.sha256`` covers the tensors and everything
            else that decides the network's output, so it can key a cache.
        mean, std: the normalisation of RGB in [0, 1] that the network expects.
        input_size: the side at which an encoder for small images runs every benchmark; None for
            one that follows each protocol's size.
    """

    def __init__(
        self,
        network: nn.Module,
        model: Model,
        mean: tuple[float, float, float] = IMAGENET_MEAN,
        std: tuple[float, float, float] = IMAGENET_STD,
        input_size: int | None = None,
    ) -> None:
        super().__init__()
        self.network = network
        self.model = model
        self.mean = mean
        self.std = std
        self.input_size = input_size

    def forward(self, images: Tensor) -> Tensor:
        features: Tensor = self.network(images)
        return features
