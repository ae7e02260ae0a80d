import numpy as np
import pytest

from sslbench.runtime import plugins

METHODS = sorted({plugins.canonical_name("method", name) for name in plugins.registered("method")})


@pytest.fixture(params=METHODS)
def method(request):
    return request.param


@pytest.fixture(scope="session")
def noise(tmp_path_factory):
    """A folder whose training split has 36 images, in three classes."""
    folder, random = tmp_path_factory.mktemp("noise"), np.random.RandomState(0)
    for split, count in {"train": 36, "test": 6}.items():
        pixels = random.randint(0, 256, (count, 12, 12, 3), dtype=np.uint8)
        np.savez(folder / f"{split}.npz", images=pixels, labels=np.arange(count) % 3)
    return folder
