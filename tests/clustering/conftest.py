import pytest


@pytest.fixture
def short_training(monkeypatch):
    """A third of DeepDPM's steps, which is enough for clusters that lie far apart."""
    monkeypatch.setattr("sslbench.clustering.deepdpm_partition._CLUSTER_STEPS", (40, 15))
    monkeypatch.setattr("sslbench.clustering.deepdpm_partition._SUBCLUSTER_STEPS", (25,))
