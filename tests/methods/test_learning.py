"""Every method learns, and keeps the loss curve that it had.

After a change that is meant to move a curve, `python tests/methods/test_learning.py NAME` stores it.
"""

import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest
import torch
from torch.utils.data import TensorDataset

import sslbench
from sslbench.schema import read_result

CURVES = Path(__file__).with_name("loss_curves.json")
# Each with all of its state in play within three epochs of three steps.
SETTINGS = {
    "swav": {"method.queue_length": 24, "method.queue_start_epoch": 0},
    "deepcluster-v2": {"method.prototypes": 5},
    "sela-v2": {"method.prototypes": 5},
    "pcl-v2": {"method.prototypes": 3, "method.warmup_share": 0.3, "method.negatives": 3},
    "obow": {"method.patches": 2, "method.layers": "block1,last"},
}


class Losses(sslbench.Callback, list):
    def on_step_end(self, state, terms):
        self.append(terms["loss"].item())


def loss_curve(method, out):
    pixels = np.random.RandomState(0).randint(0, 256, (38, 3, 12, 12), dtype=np.uint8)
    data = TensorDataset(torch.from_numpy(pixels), torch.arange(38) % 3)
    settings = {"batch_size": 12, "epochs": 3, "views.local_views": 1, "precision": "fp64"}
    settings |= {"runtime.probe_images": 0} | SETTINGS.get(method, {})
    losses = Losses()
    sslbench.train(
        method,
        data={"train": data},
        recipe="tiny",
        set=settings,
        callbacks=[losses],
        out=out,
        device="cpu",
    )
    return list(losses)


def test_the_loss_curve_is_the_stored_one(method):
    # Views and first weights are made in float32, whose last digit depends on the processor.
    stored = json.loads(CURVES.read_text())[method]
    assert loss_curve(method, "run") == pytest.approx(stored, rel=1e-4)


def nmi(weights, out):
    [file] = sslbench.evaluate(weights, data="digits", suite="kmeans", out=out, device="cpu")
    return read_result(file).scores[0].metrics["nmi"].value


def test_on_digits_it_beats_an_untrained_network_by_15_points_of_nmi(method):
    checkpoint = sslbench.train(
        method, data="digits", set={"runtime.probe_images": 0}, device="cpu"
    )
    assert nmi(checkpoint, "trained") > nmi("random", "untrained") + 15


if __name__ == "__main__":
    curves = json.loads(CURVES.read_text())
    for name in sys.argv[1:]:
        with TemporaryDirectory() as folder:
            curves[name] = [round(loss, 7) for loss in loss_curve(name, folder)]
    lines = [f'  "{name}": {json.dumps(curves[name])}' for name in sorted(curves)]
    CURVES.write_text("{\n" + ",\n".join(lines) + "\n}\n")
