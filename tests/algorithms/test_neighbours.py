import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics.pairwise import cosine_similarity

from sslbench.algorithms import neighbours
from sslbench.algorithms import rows as engines
from sslbench.algorithms.neighbours import nearest_neighbours, weighted_vote


@pytest.mark.parametrize("engine", ["torch", "faiss"])
@given(rows=st.integers(1, 90), queries=st.integers(1, 20), k=st.integers(1, 40))
def test_blocked_search_equals_a_full_sort(engine, rows, queries, k):
    if engine == "faiss":
        pytest.importorskip("faiss")
    random = np.random.default_rng(rows)
    bank, queries, k = random.normal(size=(rows, 6)), random.normal(size=(queries, 6)), min(k, rows)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(neighbours, "_CPU_BLOCK", (7, 16))
        similarities, indices = nearest_neighbours(bank, queries, k, engine=engine)
    cosines = cosine_similarity(queries, bank)
    np.testing.assert_allclose(similarities, -np.sort(-cosines)[:, :k], atol=1e-6)
    np.testing.assert_allclose(
        np.take_along_axis(cosines, indices.numpy(), 1), similarities, 0, 1e-6
    )


def test_a_mapped_bank_of_equal_rows_gives_distinct_neighbours(monkeypatch):
    monkeypatch.setattr(neighbours, "_CPU_BLOCK", (2, 4))
    np.save("bank.npy", np.ones((20, 3), np.float32))
    _, indices = nearest_neighbours(np.load("bank.npy", mmap_mode="r"), np.ones((3, 3)), 9)
    assert [len(set(row)) for row in indices.tolist()] == [9, 9, 9]


def test_votes_keep_their_ratios_at_any_temperature():
    similarities, labels = torch.tensor([[0.9, 0.8, 0.7]]), torch.tensor([[2, 0, 0]])
    votes = weighted_vote(similarities, labels, 3, 0.1)[0]
    assert votes[0] / votes[2] == pytest.approx((np.exp(8) + np.exp(7)) / np.exp(9), rel=1e-5)
    assert weighted_vote(similarities, labels, 3, 1e-4).tolist() == [[0, 0, 1]]


@pytest.mark.parametrize(("package", "notices"), [("faiss_gpu", 1), ("faiss_cpu", 0)])
def test_the_gpu_extra_says_once_that_it_is_idle(package, notices, tmp_path, monkeypatch, capsys):
    (tmp_path / f"{package}-1.0.dist-info").mkdir()
    monkeypatch.setattr("sys.path", [str(tmp_path)])
    engines._mention_idle_gpu_extra.cache_clear()
    assert [engines.pick_engine("auto", torch.device("cpu")) for _ in range(2)] == ["torch"] * 2
    assert capsys.readouterr().err.count("has no GPU to use") == notices
