"""DeepDPM's networks. Weights come from a given generator, so a fit leaves torch's own alone."""

import torch
from torch import Generator, Tensor, nn
from torch.nn.functional import cross_entropy, embedding, linear

from sslbench.clustering.deepdpm_prior import e_step

_CLUSTER_HIDDEN = 128
_SUBCLUSTER_HIDDEN = 16


def _uniform(*shape: int, inputs: int, generator: Generator) -> nn.Parameter:
    return nn.Parameter((2 * torch.rand(shape, generator=generator) - 1) / inputs**0.5)


class ClusterNet(nn.Module):
    """Points (N, d) to logits (N, K). It starts with one cluster."""

    def __init__(self, width: int, generator: Generator) -> None:
        super().__init__()
        self.hidden_weight = _uniform(_CLUSTER_HIDDEN, width, inputs=width, generator=generator)
        self.hidden_bias = _uniform(_CLUSTER_HIDDEN, inputs=width, generator=generator)
        self.weight = nn.Parameter(torch.zeros(1, _CLUSTER_HIDDEN))
        self.bias = nn.Parameter(torch.zeros(1))

    def forward(self, points: Tensor) -> Tensor:
        hidden = linear(points, self.hidden_weight, self.hidden_bias).relu()
        return linear(hidden, self.weight, self.bias)

    def loss(self, points: Tensor, mixture: Tensor) -> Tensor:
        """KL(E-step ‖ network), up to a constant."""
        return cross_entropy(self(points), e_step(points, mixture))

    def inherit(self, parents: Tensor) -> None:
        """Make output k a copy of output ``parents[k]``: a split repeats one, a merge drops one."""
        parents = parents.to(self.weight.device)
        self.weight = nn.Parameter(self.weight.detach()[parents])
        self.bias = nn.Parameter(self.bias.detach()[parents])


class SubclusterNets(nn.Module):
    """One small network per cluster, run together: each point looks up its cluster's weights."""

    def __init__(self, clusters: int, width: int, generator: Generator) -> None:
        super().__init__()
        hidden = _SUBCLUSTER_HIDDEN
        self.hidden_weight = _uniform(clusters, hidden * width, inputs=width, generator=generator)
        self.hidden_bias = _uniform(clusters, hidden, inputs=width, generator=generator)
        self.weight = nn.Parameter(torch.zeros(clusters, 2 * hidden))
        self.bias = nn.Parameter(torch.zeros(clusters, 2))

    def forward(self, points: Tensor, members: Tensor) -> Tensor:
        """Points (N, d) of the clusters ``members`` (N,) to logits (N, 2)."""

        def layer(inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
            weights: Tensor = embedding(members, weight).unflatten(1, (bias.shape[1], -1))
            return (weights * inputs[:, None]).sum(dim=2) + embedding(members, bias)

        hidden = layer(points, self.hidden_weight, self.hidden_bias).relu()
        return layer(hidden, self.weight, self.bias)

    def loss(self, points: Tensor, members: Tensor, centres: Tensor) -> Tensor:
        """The isotropic loss: the expected squared distance to sub-cluster centres (K, 2, d)."""
        distances = (points[:, None] - centres[members]).square().sum(dim=2)
        shares: Tensor = self(points, members).softmax(dim=1)
        return (shares * distances).sum(dim=1).mean()
