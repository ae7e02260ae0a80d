"""Losses against slow, literal calculations, and on degenerate input."""

import math
from itertools import permutations, product

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from sslbench.algorithms import sinkhorn as sinkhorn_module
from sslbench.algorithms.kmeans import distributed_kmeans
from sslbench.algorithms.sinkhorn import balanced_labels, sinkhorn
from sslbench.methods.carp import carp_loss, plain_carp_loss
from sslbench.methods.simclr import simclr_loss

seeds = st.integers(0, 2**16)


def normal(seed, *shape):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def unit(seed, *shape):
    return F.normalize(normal(seed, *shape), dim=-1)


def carp_by_autograd(student, prototypes, teacher, teacher_prototypes, partition):
    s = (student @ F.normalize(prototypes).T)[..., partition].softmax(-1)
    t = (teacher @ F.normalize(teacher_prototypes).T)[..., partition].softmax(-1)
    pairs = [(v, g) for v, g in product(range(len(s)), range(2)) if v != g]
    consistency = sum(-(s[v] * t[g]).sum(-1).log().mean() for v, g in pairs) / len(pairs)
    mean = torch.cat([s, t]).mean((0, 1))
    return consistency + math.log(partition.shape[1]) + (mean * mean.log()).sum(-1).mean()


@given(seeds, st.integers(2, 5), st.integers(1, 6), st.integers(2, 13))
def test_blockwise_carp_has_the_gradients_of_the_plain_formula(seed, views, images, block):
    student = normal(seed, views, images, 5).requires_grad_()
    prototypes = normal(seed + 1, 13, 5).requires_grad_()
    order = normal(seed + 2, 13).argsort()
    partition = order[: 13 // block * block].view(-1, block)
    rest = normal(seed + 3, 2, images, 5), normal(seed + 4, 13, 5), partition
    found = 3 * carp_loss(student, prototypes, *rest)["loss"]
    expected = 3 * carp_by_autograd(student, prototypes, *rest)
    logits = student @ F.normalize(prototypes).T, rest[0] @ F.normalize(rest[1]).T
    plain = plain_carp_loss(*logits, partition)
    torch.testing.assert_close(carp_loss(student, prototypes, *rest), plain)
    wanted = expected, torch.autograd.grad(expected, [student, prototypes])
    for loss in (found, 3 * plain["loss"]):
        torch.testing.assert_close((loss, torch.autograd.grad(loss, [student, prototypes])), wanted)


def test_half_precision_is_promoted_even_under_autocast():
    student, teacher = normal(0, 3, 4, 5).bfloat16(), normal(1, 2, 4, 5).bfloat16()
    prototypes, partition = normal(2, 8, 5).float(), torch.arange(8).view(2, 4)
    with torch.autocast("cpu", torch.bfloat16):
        found = carp_loss(student, prototypes, teacher, prototypes, partition)["loss"]
    expected = carp_by_autograd(student.float(), prototypes, teacher.float(), prototypes, partition)
    torch.testing.assert_close(found, expected)


@given(seeds, st.integers(2, 4), st.integers(2, 4))
def test_simclr_is_its_formula(seed, views, images):
    embeddings = normal(seed, views, images, 3)
    z = F.normalize(embeddings, dim=-1).numpy()
    terms = []
    for image, (i, p) in product(range(images), permutations(range(views), 2)):
        others = np.delete(z, image, axis=1).reshape(-1, 3)
        positive = math.exp(z[i, image] @ z[p, image] / 0.1)
        terms.append(-math.log(positive / (positive + np.exp(others @ z[i, image] / 0.1).sum())))
    assert simclr_loss(embeddings, 0.1).item() == pytest.approx(np.mean(terms), rel=1e-9)


@given(seeds)
def test_sela_labels_are_the_argmax_of_the_balanced_plan(seed):
    embeddings, prototypes = unit(seed, 30, 4), unit(seed + 1, 5, 4)
    kernel = np.exp((embeddings @ prototypes.T).numpy() / 0.2)
    columns = np.ones(5)
    for _ in range(2000):
        rows = 1 / 30 / (kernel @ columns)
        columns = 1 / 5 / (rows @ kernel)
    found = balanced_labels(embeddings, prototypes, 0.2, 1e-9, 2000)
    assert found.tolist() == (kernel * columns).argmax(1).tolist()


def test_sela_splits_what_one_prototype_would_take(monkeypatch):
    monkeypatch.setattr(sinkhorn_module, "_CHUNK_ELEMENTS", 6)
    angles = torch.linspace(0, 0.7, 8)
    embeddings = torch.stack([angles.cos(), angles.sin()], 1)
    assert balanced_labels(embeddings, torch.eye(2), 0.05, 1e-6, 500).tolist() == [0] * 4 + [1] * 4


@pytest.mark.parametrize("epsilon", [0.05, 1e-4])
def test_sinkhorn_spreads_identical_images_evenly(epsilon):
    scores = (unit(0, 1, 4) @ unit(1, 50, 4).T).float().expand(6, 50)
    torch.testing.assert_close(sinkhorn(scores, epsilon, 3), torch.full((6, 50), 1 / 50))


def test_sinkhorn_does_not_overflow_in_half_precision():
    codes = sinkhorn((unit(0, 9, 3) @ unit(1, 7, 3).T).half(), 0.01, 3)
    torch.testing.assert_close(codes.sum(1), torch.ones(9))


def test_more_clusters_than_distinct_points_leave_the_rest_unused():
    rows = torch.eye(3)[[0, 0, 0, 1, 1, 1]]
    centroids, labels = distributed_kmeans(rows, rows[:5], 4)
    torch.testing.assert_close(centroids[labels], rows)
    torch.testing.assert_close(centroids.norm(dim=1), torch.ones(5))
    labels = balanced_labels(rows, unit(0, 20, 3), 0.05, 0.1, 100)
    assert [len(half.unique()) for half in labels.split(3)] == [1, 1]
