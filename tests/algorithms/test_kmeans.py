import numpy as np
import pytest
import torch
from sklearn.preprocessing import StandardScaler
from torch.nn.functional import normalize

from sslbench.algorithms import kmeans
from sslbench.algorithms.kmeans import nearest_centroids, spherical_kmeans
from sslbench.benchmarks.kmeans import standardiser


@pytest.fixture(params=["torch", "faiss"])
def engine(request):
    pytest.importorskip(request.param)
    return request.param


def blobs(count=400, width=8):
    generator = torch.Generator().manual_seed(0)
    centres = torch.randn(6, width, generator=generator)
    return centres[torch.arange(count) % 6] + 0.6 * torch.randn(count, width, generator=generator)


def test_standardiser_equals_scikit_learns():
    features = blobs(2500).numpy() * 3 + 100
    features[:, 2] = 0.1
    expected = StandardScaler().fit(features.astype(float)).transform(features[:9] + 1.0)
    np.testing.assert_allclose(standardiser(features)(features[:9] + 1), expected, atol=1e-4)


def test_centroids_are_the_unit_means_of_their_rows(engine):
    points = blobs()
    centroids = spherical_kmeans(points, 9, engine=engine)
    clusters = nearest_centroids(points, centroids)
    means = torch.stack([points[clusters == cluster].mean(0) for cluster in range(9)])
    torch.testing.assert_close(centroids, normalize(means), atol=1e-5, rtol=0)


@pytest.mark.parametrize("kept_scores", [0, 2**26])
@pytest.mark.parametrize("iterations", [1, 3, 100])
def test_a_fit_is_the_best_of_plain_lloyds_restarts(monkeypatch, kept_scores, iterations):
    monkeypatch.setattr(kmeans, "_MOST_KEPT_SCORES", kept_scores)
    monkeypatch.setattr(kmeans, "_CPU_SCORES", 1)  # Several blocks.
    points, random, fits = blobs(700).double(), np.random.default_rng(4), []
    for _ in range(3):
        centroids = normalize(points[random.permutation(700)[:9]])
        for _ in range(iterations):
            labels = (points @ centroids.T).argmax(1)
            centroids = normalize(torch.stack([points[labels == k].mean(0) for k in range(9)]))
        fits.append(centroids)
    expected = max(fits, key=lambda centroids: (points @ centroids.T).amax(1).sum())
    found = spherical_kmeans(points.float(), 9, restarts=3, iterations=iterations, seed=4)
    torch.testing.assert_close(found, expected.float(), atol=1e-5, rtol=0)


def test_the_engines_agree():
    pytest.importorskip("faiss")
    ours, theirs = (
        spherical_kmeans(blobs(), 9, restarts=3, seed=4, engine=name) for name in ("torch", "faiss")
    )
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=0)


def test_an_empty_cluster_splits_another():
    points = torch.cat([torch.tensor([[1.0, 1.0]]).repeat(200, 1), blobs(10, 2)])
    assert len(nearest_centroids(points, spherical_kmeans(points, 4, restarts=1)).unique()) == 4


@pytest.mark.parametrize(
    ("points", "distinct"),
    [
        (torch.zeros(30, 4), 1),
        (torch.ones(30, 4), 1),
        (torch.eye(3).repeat(9, 1), 3),
        (torch.eye(2), 2),
    ],
)
def test_more_clusters_than_distinct_points(engine, points, distinct):
    centroids = spherical_kmeans(points, 5, engine=engine)
    assert centroids.isfinite().all()
    assert len(nearest_centroids(points, centroids).unique()) == distinct


@pytest.mark.golden
def test_golden_assignments(golden):
    file = golden("protocols/kmeans")
    test = standardiser(file["train_features"])(file["test_features"])
    clusters = nearest_centroids(test, torch.from_numpy(file["centroids"]).float())
    np.testing.assert_array_equal(clusters, file["assignments"])
