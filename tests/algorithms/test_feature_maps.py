import pytest
import timm
import torch
import torchvision
from torch import nn

from sslbench import UsageError
from sslbench.nn import feature_maps, patch_tokens

IMAGES = torch.randn(2, 3, 64, 96, generator=torch.Generator().manual_seed(0))


def vit(**arguments):
    torch.manual_seed(0)
    return timm.create_model("test_vit", num_classes=0, dynamic_img_size=True, **arguments).eval()


def test_a_resnets_maps_are_its_stages():
    network = torchvision.models.resnet18().eval()
    network.fc = nn.Identity()
    third = nn.Sequential(*list(network.children())[:7])(IMAGES)
    pooled, maps = feature_maps(network, IMAGES, ["layer3", "last"])
    torch.testing.assert_close(maps, [third, network.layer4(third)])
    torch.testing.assert_close(pooled, network(IMAGES))
    assert not any(layer._forward_hooks for layer in network.modules())
    with pytest.raises(UsageError, match="Did you mean 'layer"):
        feature_maps(network, IMAGES, ["layer5"])


@pytest.mark.parametrize("registers", [0, 3])
def test_a_vits_maps_and_tokens_are_timms(registers):
    network = vit(reg_tokens=registers)
    [expected] = network.forward_intermediates(IMAGES, [1], intermediates_only=True)
    torch.testing.assert_close(feature_maps(network, IMAGES, ["blocks.1"])[1], [expected])
    tokens = network.forward_features(IMAGES)[:, 1 + registers :]
    torch.testing.assert_close(patch_tokens(network, IMAGES), (network(IMAGES), tokens))


def test_a_masked_patch_is_not_seen_and_its_token_learns():
    network, token = vit(), nn.Parameter(torch.ones(64))
    mask = torch.zeros(2, 24, dtype=torch.bool)
    mask[:, 7] = True  # The second patch of the second row.
    painted = IMAGES.clone()
    painted[..., 16:32, 16:32] = 9
    pooled, tokens = patch_tokens(network, IMAGES, mask, token)
    torch.testing.assert_close(patch_tokens(network, painted, mask, token)[1], tokens)
    assert not torch.allclose(patch_tokens(network, painted)[1], tokens, atol=1e-3)
    assert torch.autograd.grad(pooled[0, 0], token)[0].any()
