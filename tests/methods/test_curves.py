"""Every method keeps the loss curve that it had.

`python tests/methods/test_curves.py NAME...` stores a new method's, or one that is meant to move.

The run is in float64, and its weights, views, order and draws come from NumPy's `RandomState`,
whose stream is frozen. torch's initialisers and the resizing of images differ between builds.
"""

import json
import sys
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import pytest
import torch
from numpy.random import RandomState
from torch.nn import functional as F
from torch.utils.data import TensorDataset

import sslbench
from sslbench.runtime import plugins

CURVES = Path(__file__).with_name("loss_curves.json")
IMAGES, BATCH = 38, 12
# Each with all of its state in play within three epochs of three steps.
SETTINGS = {
    "swav": {"method.queue_length": 24, "method.queue_start_epoch": 0},
    "deepcluster-v2": {"method.prototypes": 5},
    "sela-v2": {"method.prototypes": 5},
    "pcl-v2": {"method.prototypes": 3, "method.warmup_share": 0.3, "method.negatives": 3},
    "obow": {"method.patches": 2, "method.layers": "block1,last"},
}


def normal(seed, *shape):
    return torch.from_numpy(RandomState(seed).randn(*shape))


def with_fixed_views(batch):
    """Each image has a colour, and each of its views noise."""
    colours = normal(0, IMAGES, 3, 1, 1)[batch.indices]
    seed = [batch.position.batch, *batch.indices.tolist()]
    return replace(batch, views=tuple(colours + normal(seed, *v.shape) for v in batch.views))


def in_fixed_order(batch):
    order = torch.from_numpy(RandomState(batch.position.epoch).permutation(IMAGES))
    indices = order.split(BATCH)[batch.position.batch_in_epoch]
    return with_fixed_views(replace(batch, indices=indices, labels=indices % 3))


def portable(kind, losses):
    class Portable(kind):
        def __init__(self, config, setup):
            super().__init__(config, setup)
            # Seeded by shape, a teacher starts as its student, and a tensor's name is free.
            for tensor in self.double().state_dict().values():
                if tensor.is_floating_point() and len(tensor.unique()) > 1:
                    rows = F.normalize(normal(tensor.shape, *tensor.shape), dim=-1)
                    tensor.copy_(rows * (0.1 if tensor.ndim == 4 else 1))

        def before_training(self, batches):
            super().before_training(map(in_fixed_order, batches))

        def between_epochs(self, read, position):
            super().between_epochs(lambda crops: map(with_fixed_views, read(crops)), position)

        def forward(self, batch):
            terms = super().forward(in_fixed_order(batch))
            losses.append(terms["loss"].item())
            return terms

    return Portable


def loss_curve(method, out):
    losses, random = [], RandomState(0)
    draws = {
        "randperm": lambda count, **_: torch.from_numpy(random.permutation(count)),
        "rand": lambda *shape, **_: torch.from_numpy(
            random.random_sample(torch.empty(*shape).shape)
        ),
        "rand_like": lambda tensor: torch.rand(tensor.shape),
    }
    kind = portable(plugins.load("method", method, sslbench.Method), losses)
    images = TensorDataset(torch.zeros(IMAGES, 3, 8, 8).byte(), torch.arange(IMAGES) % 3)
    data = {"train": images, "test": images}
    settings = {"batch_size": BATCH, "epochs": 3, "views.local_views": 1, "precision": "fp64"}
    settings |= {"runtime.probe_images": 0} | SETTINGS.get(method, {})
    with patch.multiple(torch, **draws):
        recipe = "tiny-vit" if kind.needs_vit else "tiny"
        sslbench.train(kind, data=data, recipe=recipe, set=settings, out=out, device="cpu")
    return losses


def test_the_loss_curve_is_the_stored_one(method):
    stored = json.loads(CURVES.read_text())[method]
    assert loss_curve(method, "run") == pytest.approx(stored, rel=1e-7)


if __name__ == "__main__":
    curves = json.loads(CURVES.read_text())
    for name in sys.argv[1:]:
        with TemporaryDirectory() as folder:
            curves[name] = [float(f"{loss:.11g}") for loss in loss_curve(name, folder)]
    lines = [f'  "{name}": {json.dumps(curves[name])}' for name in sorted(curves)]
    CURVES.write_text("{\n" + ",\n".join(lines) + "\n}\n")
