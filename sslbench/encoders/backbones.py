"""Untrained backbones by name. Each maps images (N, 3, H, W) to pooled features (N, D)."""

import torch
import torchvision
from torch import Tensor, nn

from sslbench.runtime.errors import UsageError, unknown_name
from sslbench.runtime.settings import Settings

TORCHVISION_RESNETS = (
    "resnet18", "resnet34", "resnet50", "resnet101", "resnet152", "resnext50_32x4d",
    "resnext101_32x8d", "resnext101_64x4d", "wide_resnet50_2", "wide_resnet101_2",
)  # fmt: skip
NARROW = "resnet-narrow"


class BackboneSettings(Settings):
    arch: str = "resnet50"
    """A torchvision ResNet, ``resnet-narrow``, or ``timm:NAME``."""
    small_stem: bool = False
    """Give a torchvision ResNet a 3x3 stride-1 stem and no max-pool, for images of 32 pixels."""
    zero_init_residual: bool = False
    """Start each residual block of a ResNet as the identity."""


class _WideningBlock(nn.Module):
    """One convolution beside a shortcut without weights, which feeds only the first channels."""

    def __init__(self, inputs: int, outputs: int, pool: nn.Module, zero_init: bool) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        self.pool = pool
        self.bn = nn.BatchNorm2d(outputs)
        if zero_init:  # A channel without a shortcut would never leave zero.
            nn.init.zeros_(self.bn.weight[:inputs])

    def forward(self, maps: Tensor) -> Tensor:
        widened: Tensor = self.bn(self.pool(self.conv(maps)))
        widened[:, : maps.shape[1]] += self.pool(maps)
        return widened.relu_()


class NarrowResNet(nn.Module):
    """A stem and two residual blocks, sized so that 32-pixel images train on a CPU.

    In so short a training, max-pooling learns much more than strided convolutions do.
    """

    def __init__(self, zero_init_residual: bool = False) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(3, 32, 4, stride=2, padding=1, bias=False)
        self.pool = nn.MaxPool2d(2, ceil_mode=True)
        self.bn1 = nn.BatchNorm2d(32)
        self.block1 = _WideningBlock(32, 64, nn.MaxPool2d(2, ceil_mode=True), zero_init_residual)
        self.block2 = _WideningBlock(64, 128, nn.Identity(), zero_init_residual)

    def forward(self, images: Tensor) -> Tensor:
        maps = self.bn1(self.pool(self.conv1(images))).relu_()
        features: Tensor = self.block2(self.block1(maps)).mean((2, 3))
        return features


def build_backbone(settings: BackboneSettings) -> nn.Module:
    """A randomly initialised backbone, drawn from torch's global generator."""
    if settings.arch == NARROW:
        return NarrowResNet(settings.zero_init_residual)
    if settings.arch in TORCHVISION_RESNETS:
        return _torchvision_resnet(settings)
    if not settings.arch.startswith("timm:"):
        raise unknown_name("backbone", settings.arch, [*TORCHVISION_RESNETS, NARROW, "timm:NAME"])
    if settings.small_stem:
        raise UsageError(
            "Only torchvision ResNets have a small stem. Set backbone.small_stem=false."
        )
    return timm_backbone(settings.arch.removeprefix("timm:"))


def _torchvision_resnet(settings: BackboneSettings) -> nn.Module:
    network: nn.Module = torchvision.models.get_model(
        settings.arch, zero_init_residual=settings.zero_init_residual
    )
    network.fc = nn.Identity()
    if settings.small_stem:
        network.conv1 = nn.Conv2d(3, 64, 3, padding=1, bias=False)
        network.maxpool = nn.Identity()
    return network


def timm_backbone(name: str, pretrained: bool = False) -> nn.Module:
    """A timm model without its classifier."""
    import timm

    if not timm.is_model(name):
        raise unknown_name(
            "timm model", name, timm.list_pretrained() if pretrained else timm.list_models()
        )
    try:
        # Transformers must take views of every size, and only they know this argument.
        return timm.create_model(name, pretrained, num_classes=0, dynamic_img_size=True)
    except TypeError:
        return timm.create_model(name, pretrained, num_classes=0)


@torch.no_grad()
def feature_width(backbone: nn.Module, sides: list[int]) -> int:
    """D, found by passing a blank image of each side through a backbone on the CPU."""
    was_training = backbone.training
    for side in sides:
        try:
            width: int = backbone.eval()(torch.zeros(1, 3, side, side)).shape[1]
        except (AssertionError, RuntimeError) as error:
            raise UsageError(
                f"The backbone cannot take images of {side} pixels ({error}). Set views.size and "
                "views.local_size to sizes that it takes, or choose another recipe."
            ) from error
    backbone.train(was_training)
    return width
