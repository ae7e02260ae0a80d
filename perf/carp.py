"""CARP's prototypes and loss, forward and backward."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from perf.figures import Figure
from perf.race import OURS, race, relative_error, require
from perf.runner import Options
from sslbench.methods.carp import carp_loss

_BASELINE, _PRODUCTS = "full logits", "bare products"


def full_logits_loss(
    student: Tensor,
    student_prototypes: Tensor,
    teacher: Tensor,
    teacher_prototypes: Tensor,
    partition: Tensor,
) -> dict[str, Tensor]:
    """``carp_loss`` the ordinary way: all logits, gathered into blocks, and autograd."""

    def probabilities(embeddings: Tensor, prototypes: Tensor) -> Tensor:
        logits = F.linear(embeddings, F.normalize(prototypes, dim=1))
        blocks = logits.gather(2, partition.flatten().expand(*logits.shape[:2], -1))
        return blocks.unflatten(2, partition.shape).float().softmax(-1)

    predictions = probabilities(student, student_prototypes)
    with torch.no_grad():
        targets = probabilities(teacher, teacher_prototypes)
    terms = [
        -(prediction * target).sum(-1).clamp(min=1e-7).log().mean()
        for view, prediction in enumerate(predictions)
        for global_view, target in enumerate(targets)
        if view != global_view
    ]
    mean = torch.cat([predictions, targets]).mean((0, 1))
    kl = math.log(partition.shape[1]) + (mean * mean.log()).sum(-1).mean()
    return {"loss": torch.stack(terms).mean() + kl}


def measure(options: Options) -> Iterator[Figure]:
    for images, views in options.size([(256, 2), (128, 8)], [(16, 2), (8, 8)]):
        yield from _compare(options, images, views)


def _compare(options: Options, images: int, views: int) -> Iterator[Figure]:
    count, size, width = options.size((65536, 512, 256), (1024, 64, 32))
    student = torch.randn(views, images, width, requires_grad=True)
    prototypes = torch.randn(count, width, requires_grad=True)
    teacher = student[:2].detach() + torch.randn(2, images, width)
    teacher_prototypes = prototypes.detach() + 0.1 * torch.randn(count, width)
    partition = torch.randperm(count).view(-1, size)

    def step(loss_of: Callable[..., dict[str, Tensor]]) -> tuple[Tensor, ...]:
        loss = loss_of(student, prototypes, teacher, teacher_prototypes, partition)["loss"]
        return loss, *torch.autograd.grad(loss, (student, prototypes))

    # Written beforehand, so that the products alone are timed, and no page fault.
    logits, rows, pull = (
        torch.zeros(shape)
        for shape in [(views * images, count), (views * images, width), (count, width)]
    )

    @torch.no_grad()
    def products() -> None:
        torch.mm(teacher.flatten(0, 1), teacher_prototypes.T, out=logits[: 2 * images])
        torch.mm(student.flatten(0, 1), prototypes.T, out=logits)
        torch.mm(logits, prototypes, out=rows)
        torch.mm(logits.T, student.flatten(0, 1), out=pull)

    def check(answers: dict[str, Any]) -> None:
        error = max(map(relative_error, answers[OURS], answers[_BASELINE]))
        require(error < 1e-4, f"The loss or a gradient differs by {error:.1e}.")

    sides: dict[str, Callable[[], Any]] = {
        OURS: partial(step, carp_loss),
        _BASELINE: partial(step, full_logits_loss),
        _PRODUCTS: products,
    }
    result = race(f"CARP's loss, {images} x {views} views", sides, options.rounds(3), check)
    yield result.speedup(_BASELINE, ("at least", 4))
    yield result.memory_ratio(f"memory over {_BASELINE}", OURS, _BASELINE, ("at most", 0.25))
    yield result.ratio(f"time over the {_PRODUCTS}", OURS, _PRODUCTS, ("at most", 1.6))
    yield result.ratio("the most speed that those products allow", _BASELINE, _PRODUCTS, None)
