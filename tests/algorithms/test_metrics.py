import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

from sslbench.algorithms.metrics import cluster_scores, effective_rank, item_scores, places_of_truth

REFERENCES = {
    "nmi": metrics.normalized_mutual_info_score,
    "ami": metrics.adjusted_mutual_info_score,
    "ari": metrics.adjusted_rand_score,
}


@pytest.mark.golden
def test_golden_scores(golden):
    file = golden("protocols/clustering")
    for row, assignments in enumerate(file["assignments"]):
        for name, value in cluster_scores(file["labels"], assignments).items():
            assert value == pytest.approx(file[name][row], abs=1e-6)
    file = golden("protocols/kmeans")
    scores = cluster_scores(file["test_labels"], file["assignments"])
    assert [scores[name] for name in REFERENCES] == pytest.approx(file["scores"], abs=1e-6)


@given(st.integers(8, 3000), st.integers(1, 5), st.integers(1, 7))
def test_scores_equal_scikit_learns(count, classes, clusters):
    random = np.random.default_rng(count)
    labels = random.integers(classes, size=count)
    assignments = (
        labels + (random.random(count) < 0.4) * random.integers(9, size=count)
    ) % clusters
    scores = cluster_scores(labels, assignments)
    for name, reference in REFERENCES.items():
        assert scores[name] == pytest.approx(100 * reference(labels, assignments), abs=1e-6)


def test_item_scores_are_the_jackknifes():
    random = np.random.default_rng(0)
    labels = np.r_[random.integers(4, size=24), 4]
    assignments = np.where(random.random(25) < 0.6, labels, random.integers(6, size=25))
    for name, reference in REFERENCES.items():
        without = np.array([reference(*np.delete([labels, assignments], i, 1)) for i in range(25)])
        expected = 100 * (reference(labels, assignments) - 24 * (without - without.mean()))
        np.testing.assert_allclose(item_scores(labels, assignments)[name], expected, atol=1e-8)


def test_one_item_has_finite_scores():
    assert cluster_scores([3], [7]) == {"nmi": 100, "ami": 100, "ari": 100, "accuracy": 100}


@pytest.mark.parametrize("shape", [(50, 8), (8, 50)])
def test_effective_rank(shape):
    features = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    shares = np.linalg.svd(features, compute_uv=False)
    shares /= shares.sum()
    assert effective_rank(features) == pytest.approx(np.prod(shares**-shares), rel=1e-5)
    assert effective_rank(np.ones(shape)) == pytest.approx(1, abs=1e-4)
    assert effective_rank(np.zeros(shape)) == 0


@given(st.integers(0, 1000), st.integers(2, 9))
def test_places_are_those_of_a_stable_sort(seed, classes):
    random = np.random.RandomState(seed)
    scores, labels = random.randint(3, size=(2, 30, classes)), random.randint(classes, size=30)
    expected = (np.argsort(-scores, kind="stable") == labels[:, None]).argmax(2)
    found = places_of_truth(torch.tensor(scores).float(), torch.tensor(labels))
    assert found.tolist() == expected.tolist()


def test_nan_is_never_right():
    assert places_of_truth(torch.full((2, 3), torch.nan), torch.arange(2)).tolist() == [3, 3]
