"""Losses and gradients against the outputs of the official code."""

import pytest
import torch

from sslbench.algorithms.kmeans import distributed_kmeans
from sslbench.methods import carp
from sslbench.methods.carl import carl_loss
from sslbench.methods.deepcluster_v2 import UNLABELLED, deepcluster_loss
from sslbench.methods.dino import dino_loss, moved_center
from sslbench.methods.swav import swav_codes, swav_loss
from sslbench.nn import enqueue

pytestmark = pytest.mark.golden
both_precisions = pytest.mark.parametrize("dtype", [torch.float64, torch.float32])


def check_carp(case, dtype):
    logits = case["student_logits"].requires_grad_()
    identity = torch.eye(logits.shape[-1], dtype=dtype)
    terms = carp.carp_loss(logits, identity, case["teacher_logits"], identity, case["partition"])
    terms["loss"].backward()
    case.check(**terms, grad_student_logits=logits.grad)


@both_precisions
@pytest.mark.parametrize("name", ["carp_2view", "carp_multicrop"])
@pytest.mark.parametrize("group_elements", [1, 2**19])
def test_carp(golden_case, monkeypatch, name, dtype, group_elements):
    monkeypatch.setattr(carp, "_CPU_GROUP_ELEMENTS", group_elements)
    check_carp(golden_case(name, dtype), dtype)


def test_carp_passes_no_gradient_below_its_clamp(golden_case):
    check_carp(golden_case("carp_saturated", torch.float32), torch.float32)


@both_precisions
@pytest.mark.parametrize("gradient", ["grad_logits", "grad_logits_stopgrad"])
def test_carl(golden_case, dtype, gradient):
    case = golden_case("carl", dtype)
    logits = case["logits"].requires_grad_()
    terms = carl_loss(logits, case["kl_weight"], stop_gradient=gradient.endswith("stopgrad"))
    terms["loss"].backward()
    case.check(**terms, **{gradient: logits.grad})


@both_precisions
@pytest.mark.parametrize("name", ["swav", "swav_queue"])
def test_swav(golden_case, name, dtype):
    case = golden_case(name, dtype)
    embeddings, prototypes = case["embeddings"], case["prototypes"].requires_grad_()
    queue = case.get("queue_before")
    codes = swav_codes(embeddings, prototypes, queue, case["epsilon"], case["sinkhorn_iterations"])
    logits = embeddings @ prototypes.T
    logits.retain_grad()
    loss = swav_loss(logits, codes, case["temperature"])
    loss.backward()
    case.check(codes=codes, loss=loss, grad_logits=logits.grad, grad_prototypes=prototypes.grad)
    if name == "swav_queue":
        case.check(queue_after=enqueue(queue.clone(), embeddings[:2]))


@both_precisions
def test_deepcluster_loss(golden_case, dtype):
    case = golden_case("deepclusterv2", dtype)
    logits = case["logits"].requires_grad_()
    loss = deepcluster_loss(logits, case["assignments"][:, case["indices"]], case["temperature"])
    loss.backward()
    case.check(loss=loss, grad_logits=logits.grad)


@both_precisions
def test_deepcluster_kmeans(golden_case, dtype):
    case = golden_case("deepclusterv2_kmeans", dtype)
    assignments, centroids = torch.full_like(case["assignments"], UNLABELLED), []
    for head, rows in enumerate(case["init_rows"]):
        bank = case["memory"][head % 2]
        found, labels = distributed_kmeans(bank, bank[rows], case["iterations"])
        assignments[head, case["memory_indices"]] = labels
        centroids.append(found)
    case.check(centroids=torch.stack(centroids), assignments=assignments)


@both_precisions
def test_dino(golden_case, dtype):
    case = golden_case("dino", dtype)
    student, teacher = case["student_logits"].requires_grad_(), case["teacher_logits"]
    temperatures = case["student_temperature"], case["teacher_temperature"]
    loss = dino_loss(student, teacher, case["center_before"], *temperatures)
    loss.backward()
    center = moved_center(case["center_before"], teacher, case["center_momentum"])
    case.check(loss=loss, grad_student_logits=student.grad, center_after=center)
