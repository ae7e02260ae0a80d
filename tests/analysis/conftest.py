from pathlib import Path

import numpy as np
import pytest
from PIL import Image

COLOURS = [(220, 30, 30), (30, 220, 30), (30, 30, 220)]


@pytest.fixture
def photos():
    """`photos({"a/1.png": 0})` makes the folder `photos`, each image a noisy one of 3 colours."""

    def make(colours, side=12):
        random = np.random.default_rng(0)
        for name, colour in colours.items():
            path = Path("photos", name)
            path.parent.mkdir(parents=True, exist_ok=True)
            pixels = COLOURS[colour] + random.integers(-20, 20, (side, side, 3))
            Image.fromarray(pixels.astype(np.uint8)).save(path, "png")
        return "./photos"

    return make


@pytest.fixture
def blobs():
    """`blobs.npz`: shuffled clusters of 60, 40 and 20 rows, labelled 0, 1 and 2."""
    random = np.random.default_rng(0)
    labels = random.permutation(np.repeat([0, 1, 2], [60, 40, 20]))
    features = 20 * np.eye(3)[labels] + random.normal(size=(120, 3))
    np.savez("blobs.npz", features=features, labels=labels)
    return features, labels
