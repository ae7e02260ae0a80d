import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sslbench.analysis.assignments import Assignment, KMeansSettings, by_kmeans, typical_first


def test_confidence_compares_the_two_nearest_centres():
    found = by_kmeans(np.array([[9.0], [-1], [0], [1], [11]]), 2, KMeansSettings(), seed=0)
    assert found.clusters.tolist() == [1, 0, 0, 0, 1]
    assert found.confidence == pytest.approx([8 / 9, 10 / 11, 1, 8 / 9, 10 / 11], abs=1e-6)


@pytest.mark.parametrize("distinct", [1, 2])
def test_repeated_rows_fill_fewer_clusters(distinct, capsys):
    found = by_kmeans(
        np.eye(200)[[0, 1, 0, 0] if distinct > 1 else [0] * 4], 3, KMeansSettings(), 0
    )
    assert found.clusters.tolist() == [0, distinct - 1, 0, 0]
    assert found.confidence == pytest.approx(1, abs=1e-5)
    assert f"They fill only {distinct}" in capsys.readouterr().err


def test_the_most_typical_row_is_nearest_to_its_clusters_mean():
    features = np.array([[0.0], [50], [10], [53], [3], [51], [4]])
    members = typical_first(features, np.array([9, 2, 9, 2, 9, 2, 9]))
    assert [(n, rows.tolist()) for n, rows in members.items()] == [
        (9, [6, 4, 0, 2]),
        (2, [5, 1, 3]),
    ]


@given(st.lists(st.integers(0, 9), min_size=1))
def test_renumbering_keeps_the_groups_and_orders_them_by_size(clusters):
    numbers = Assignment(np.array(clusters), np.ones(len(clusters))).numbered_by_size().clusters
    assert len(set(zip(clusters, numbers, strict=True))) == len(set(clusters)) == numbers.max() + 1
    assert (np.diff(np.bincount(numbers)) <= 0).all()
