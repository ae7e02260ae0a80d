"""Small ResNets with known weights, and their features worked out without sslbench."""

import math
from dataclasses import dataclass

import pytest
import torch
from torch.nn import functional as F

LEAST = {"weight": 0.5, "bias": -0.2, "running_mean": -0.5, "running_var": 1}


@dataclass
class KnownResNet:
    """Weights under torchvision's names, and the forward pass written out."""

    state: dict

    def under(self, prefix):
        return {prefix + name: tensor for name, tensor in self.state.items()}

    def features(self, images, same=False, stride_in_1x1=False, stem_padding=None, after=F.relu):
        def unit(maps, conv, norm, stride=1, padding=None):
            weight = self.state[f"{conv}.weight"]
            kernel, groups = weight.shape[2], maps.shape[1] // weight.shape[1]
            maps = F.conv2d(pad(maps, kernel, stride, padding), weight, None, stride, 0, 1, groups)
            leaves = ("running_mean", "running_var", "weight", "bias")
            return F.batch_norm(maps, *(self.state[f"{norm}.{leaf}"] for leaf in leaves))

        def pad(maps, kernel, stride, padding=None):
            if not same:
                return F.pad(maps, [kernel // 2 if padding is None else padding] * 4)
            totals = [max(0, (-(-n // stride) - 1) * stride + kernel - n) for n in maps.shape[2:]]
            return F.pad(maps, [n for t in totals[::-1] for n in (t // 2, t - t // 2)])

        is_small = self.state["conv1.weight"].shape[2] == 3
        maps = unit(images, "conv1", "bn1", 1 if is_small else 2, stem_padding)
        maps = after(maps)
        if not is_small:
            maps = F.max_pool2d(pad(maps, 3, 2), 3, 2)
        for block in [name[:-12] for name in self.state if name.endswith(".conv1.weight")]:
            stride = 2 if block.endswith(".0.") and block != "layer1.0." else 1
            last = 3 if f"{block}conv3.weight" in self.state else 2
            strided = 2 if last == 3 and not stride_in_1x1 else 1
            path = maps
            for n in range(1, last + 1):
                path = unit(path, f"{block}conv{n}", f"{block}bn{n}", stride if n == strided else 1)
                path = path if n == last else path.relu()
            if f"{block}downsample.0.weight" in self.state:
                maps = unit(maps, f"{block}downsample.0", f"{block}downsample.1", stride)
            maps = (maps + path).relu()
        return maps.mean((2, 3))


@pytest.fixture(scope="session")
def resnet():
    """`resnet(seed)` has ResNet-50's layers at a 16th of its width, unless told otherwise."""

    def build(seed=0, depths=(3, 4, 6, 3), width=4, kernel=7, bottleneck=True, inner=1, groups=1):
        generator, state = torch.Generator().manual_seed(seed), {}

        def unit(conv, norm, outputs, inputs, side):
            weight = torch.randn(outputs, inputs, side, side, generator=generator)
            state[f"{conv}.weight"] = weight / math.sqrt(inputs * side**2)
            for leaf, least in LEAST.items():
                state[f"{norm}.{leaf}"] = least + torch.rand(outputs, generator=generator)
            state[f"{norm}.num_batches_tracked"] = torch.tensor(7)

        unit("conv1", "bn1", width, 3, kernel)
        inputs = width
        for stage, depth in enumerate(depths):
            middle, outputs = inner * width << stage, (4 if bottleneck else 1) * width << stage
            for block in (f"layer{stage + 1}.{number}." for number in range(depth)):
                sizes = [(middle, inputs, 1), (middle, middle // groups, 3), (outputs, middle, 1)]
                sizes = sizes if bottleneck else [(outputs, inputs, 3), (outputs, outputs, 3)]
                for number, size in enumerate(sizes, 1):
                    unit(f"{block}conv{number}", f"{block}bn{number}", *size)
                if inputs != outputs:
                    unit(f"{block}downsample.0", f"{block}downsample.1", outputs, inputs, 1)
                inputs = outputs
        return KnownResNet(state)

    return build


@pytest.fixture(scope="session")
def shallow(resnet):
    """One block in each stage."""
    return resnet(depths=(1, 1, 1, 1))


@pytest.fixture(scope="session")
def probe():
    """Two normalised images. One side is odd, so that ways to pad differ along it."""
    return torch.randn(2, 3, 64, 47, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def saved(tmp_path):
    """`saved(content)` gives the path of a file that torch wrote."""

    def save(content, name="weights.pth", old_format=False):
        torch.save(content, tmp_path / name, _use_new_zipfile_serialization=not old_format)
        return tmp_path / name

    return save


@pytest.fixture(scope="session")
def assert_features(probe):
    """`assert_features(encoder, expected)` compares what it makes of `probe`."""

    def check(encoder, expected):
        with torch.no_grad():
            torch.testing.assert_close(encoder(probe), expected, rtol=1e-4, atol=1e-5)

    return check
