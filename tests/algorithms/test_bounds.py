import pytest
import torch
from torch.nn.functional import normalize

from sslbench.algorithms import kmeans
from sslbench.algorithms.kmeans import BoundedSearch, bounds_pay


@pytest.mark.parametrize("step", [0.0, 0.003, 0.05, 1.0])
def test_bounds_give_the_full_searchs_answers_as_centroids_wander(step):
    torch.manual_seed(0)
    points = torch.randn(700, 4, dtype=torch.float64) * torch.rand(700, 1) * 100
    points[0] = 0
    centroids = normalize(torch.randn(9, 4, dtype=torch.float64))
    search = BoundedSearch(points, centroids)
    for _ in range(30):
        assert torch.equal(search(centroids), (points @ centroids.T).argmax(1))
        centroids.copy_(normalize(centroids + step * torch.randn(9, 4) * (torch.rand(9, 1) < 0.5)))


def test_a_fit_is_the_same_with_and_without_bounds(monkeypatch):
    torch.manual_seed(0)
    points = torch.randn(600, 6) @ torch.randn(6, 256)
    assert bounds_pay(points, torch.empty(3, 64, 256))
    bounded = kmeans.spherical_kmeans(points, 64, restarts=3)
    monkeypatch.setattr(kmeans, "bounds_pay", lambda *_: False)
    torch.testing.assert_close(bounded, kmeans.spherical_kmeans(points, 64, restarts=3))
