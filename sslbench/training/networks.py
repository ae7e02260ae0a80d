"""Parts that several methods build their networks from."""

import copy
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sslbench.devices import full_precision
from sslbench.training.method import Position
from sslbench.training.schedules import warmup_cosine


def mlp(
    widths: Sequence[int],
    activation: Callable[[], nn.Module] = nn.ReLU,
    batch_norm: bool = True,
    init_std: float | None = None,
) -> nn.Sequential:
    """Linear layers through ``widths``. ``init_std`` asks for normal weights and zero biases."""
    layers = nn.Sequential()
    for inputs, outputs in pairwise(widths):
        if layers:
            layers.extend([nn.BatchNorm1d(inputs), activation()] if batch_norm else [activation()])
        linear = nn.Linear(inputs, outputs)
        if init_std is not None:
            nn.init.trunc_normal_(linear.weight, std=init_std)
            nn.init.zeros_(linear.bias)
        layers.append(linear)
    return layers


@full_precision
def inner_products(embeddings: Tensor, prototypes: Tensor) -> Tensor:
    """(..., K) from (..., D) and (K, D). A low temperature would magnify bf16's rounding."""
    return embeddings @ prototypes.T


class Network(nn.Module):
    """A backbone, a head and, if asked for, K prototypes of the head's output width.

    The prototypes are a plain (K, D) weight: each method has its own way to keep them unit length.
    """

    def __init__(self, backbone: nn.Module, head: nn.Sequential, prototypes: int = 0) -> None:
        super().__init__()
        self.backbone = backbone
        self.head = head
        if prototypes:
            width = [layer for layer in head if isinstance(layer, nn.Linear)][-1].out_features
            self.prototypes = nn.Linear(width, prototypes, bias=False).weight

    def forward(self, views: Sequence[Tensor]) -> Tensor:
        """Embeddings (V, N, D) of all views.

        The backbone runs once per resolution and the head once, which sets BatchNorm's statistics.
        """
        features = torch.cat([self.backbone(group.flatten(0, 1)) for group in views])
        embeddings: Tensor = self.head(features)
        return embeddings.view(-1, views[0].shape[1], embeddings.shape[1])

    def scores(self, embeddings: Tensor) -> Tensor:
        """Inner products (..., K) of embeddings (..., D) with the normalised prototypes."""
        return inner_products(embeddings, F.normalize(self.prototypes, dim=1))

    def frozen_copy(self) -> Self:
        """A teacher: the same weights, with no gradient."""
        return copy.deepcopy(self).requires_grad_(False)

    @torch.no_grad()
    def follow(self, student: "Network", momentum: float, position: Position) -> None:
        """Move this teacher towards the student. The momentum rises to 1 on a cosine.

        Only weights are averaged: the teacher keeps BatchNorm statistics of its own.
        """
        current = warmup_cosine(position.batch, position.batches, momentum, 1.0)
        torch._foreach_lerp_([*self.parameters()], [*student.parameters()], 1 - current)


def freeze(weight: Tensor, epochs: float, position: Position) -> None:
    """Keep a weight out of the first epochs' steps. A zero gradient would still decay it."""
    if position.batch < epochs * position.batches_per_epoch:
        weight.grad = None
