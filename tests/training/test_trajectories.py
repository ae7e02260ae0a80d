"""Three epochs of each official training script, replayed through `sslbench.train`.

A subclass of the method swaps in the recorded weights, views and random draws. All else is real.
"""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import sslbench
from sslbench.methods.carp import CARP
from sslbench.methods.deepcluster_v2 import DeepClusterV2
from sslbench.methods.dino import DINO
from sslbench.methods.swav import SwAV

pytestmark = pytest.mark.golden
METHODS = {
    "carp": CARP,
    "swav": SwAV,
    "deepclusterv2": DeepClusterV2,
    "dino_lars": DINO,
    "dino_adamw": DINO,
}
TOLERANCES = {"fp64": (1e-10, 1e-8), "fp32": (1e-5, 1e-3)}
OPTIMIZER = (
    "lr", "scale_lr", "start_lr", "final_lr", "warmup_epochs", "weight_decay", "final_weight_decay",
    "momentum", "trust", "clip_norm",
)  # fmt: skip


def settings_of(file, kind):
    given = {k.removeprefix("settings."): v.item() for k, v in file.items() if "settings." in k}
    if "frozen_steps" in given:
        given["frozen_epochs"] = given["frozen_steps"] / given["batches_per_epoch"]
    given["clip_norm"] = given.get("clip_norm") or None
    return {
        "method": {key: given[key] for key in kind.Config.model_fields if key in given},
        "optimizer": {key: given[key] for key in OPTIMIZER if key in given},
        "optimizer.name": given["optimizer"],
        "epochs": given["epochs"],
        "accumulation": given["accumulation"],
        "batch_size": given["batch_size"] * given["accumulation"],
    }


def under(prefix, file):
    return {key.removeprefix(prefix): v for key, v in file.items() if key.startswith(prefix)}


def backbone_of(file):
    width = len(file["initial.backbone.0.weight"])
    layers = nn.Conv2d(3, width, 3, padding=1, bias=False), nn.BatchNorm2d(width), nn.ReLU()
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())


def replayed(kind, file, dtype, seen):
    """The method, fed from the file. What it computes on the way is appended to `seen`."""

    def recorded(batch, views, indices):
        number = batch.position.batch
        groups = tuple(torch.tensor(file[key][number], dtype=dtype) for key in views)
        return replace(batch, views=groups, indices=torch.tensor(file[indices][number]))

    def keep(**values):
        for name, value in values.items():
            seen.setdefault(name, []).append(value.detach().clone().numpy())

    class Replayed(kind):
        def __init__(self, config, setup):
            super().__init__(config, setup)
            self.to(dtype)
            initial = under("initial.", file)
            for network in filter(None, (self.student, getattr(self, "teacher", None))):
                assert dict(network.named_parameters()).keys() == initial.keys()
                for name, weight in network.named_parameters():
                    weight.data.copy_(torch.tensor(initial[name]))
            seen["names"] = [name for name, _ in self.student.named_parameters()]
            self.partitions = iter(file.get("partitions", ()))
            self.starts = (rows for epoch in file.get("kmeans_rows", ()) for rows in epoch)

        def draw_partition(self, device):
            return torch.tensor(next(self.partitions))

        def draw_starts(self):
            return torch.tensor(next(self.starts))

        def before_training(self, batches):
            if "filled_memory" in file:
                keys = ["fill_global_views"], "fill_indices"
                super().before_training(recorded(batch, *keys) for batch in batches)
                seen["filled_memory"] = self.memory.clone().numpy()

        def before_epoch(self, position):
            super().before_epoch(position)
            if "centroids" in file:
                keep(centroids=self.prototypes, assignments=self.labels)

        def forward(self, batch):
            assert batch.views[0].dtype == dtype
            terms = super().forward(recorded(batch, ["global_views", "local_views"], "indices"))
            keep(**terms)
            return terms

    return Replayed


def optimizer_state(checkpoint, names, is_adamw):
    """By the file's keys. AdamW holds the matrices first, and then the tensors without decay."""
    if is_adamw:
        names = sorted(names, key=lambda name: checkpoint["model"][f"student.{name}"].ndim < 2)
    return {
        f"{moment}.{names[index]}": tensor
        for index, state in checkpoint["optimizer"]["state"].items()
        for moment, tensor in state.items()
    }


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("name", METHODS)
def test_the_official_run_is_replayed(golden, name, precision):
    file, seen = golden(f"trajectories/{name}"), {}
    dtype = torch.float64 if precision == "fp64" else torch.float32
    method = replayed(METHODS[name], file, dtype, seen)
    path = sslbench.train(
        method,
        data=TensorDataset(torch.zeros(int(file["settings.images"]), 3, 8, 8, dtype=torch.uint8)),
        backbone=backbone_of(file),
        recipe="tiny",
        set=settings_of(file, METHODS[name]) | {"precision": precision},
        device="cpu",
    )

    checkpoint = torch.load(path)
    found = seen | {f"final.{key}": tensor for key, tensor in checkpoint["model"].items()}
    found |= optimizer_state(checkpoint, seen["names"], name == "dino_adamw")
    inputs = ("settings.", "initial.", "schedule.", "fill_")
    drawn = ("global_views", "local_views", "indices", "partitions", "kmeans_rows")
    outputs = [key for key in file if not key.startswith(inputs) and key not in drawn]
    assert {"loss", "final.student.backbone.1.running_var"} < set(outputs)
    atol, rtol = TOLERANCES[precision]
    for key in outputs:
        np.testing.assert_allclose(np.asarray(found[key]), file[key], rtol, atol, err_msg=key)
    rates = file["schedule.lr"].reshape(file["settings.epochs"], -1)[:, -1]
    assert [record["lr"] for record in checkpoint["history"]] == pytest.approx(rates, rel=1e-8)
