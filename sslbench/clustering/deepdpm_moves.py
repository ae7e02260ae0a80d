"""DeepDPM's splits and merges, decided for all clusters at once from their moments.

A move returns the new clusters' moments (K', d + 1, d + 1) and their parents (K',): the old cluster
whose network output each inherits.
"""

import torch
from torch import Generator, Tensor

from sslbench.clustering.deepdpm_prior import Prior, means, sizes

MIN_SIZE = 6
"""The fewest points that a split may leave in a cluster."""
_MERGE_NEIGHBOURS = 3


def _accept(log_ratios: Tensor, generator: Generator) -> Tensor:
    """True with probability min(1, ratio)."""
    return torch.rand(log_ratios.shape, generator=generator).log() < log_ratios


def split(
    halves: Tensor, prior: Prior, room: int, generator: Generator, *, force: bool = False
) -> tuple[Tensor, Tensor]:
    """Replace at most ``room`` clusters by their sub-clusters, ``halves`` (K, 2, d + 1, d + 1).

    ``force`` takes every split that leaves enough points, whatever its ratio.
    """
    log_ratios = prior.log_split_ratio(halves[:, 0], halves[:, 1])
    is_split = (sizes(halves) >= MIN_SIZE).all(dim=1) & (_accept(log_ratios, generator) | force)
    best_first = log_ratios.argsort(descending=True, stable=True)
    chosen = best_first[is_split[best_first]][:room]
    moments = halves.sum(dim=1)
    moments[chosen] = halves[chosen, 0]
    parents = torch.cat([torch.arange(len(halves)), chosen])
    return torch.cat([moments, halves[chosen, 1]]), parents


def merge(moments: Tensor, prior: Prior, generator: Generator) -> tuple[Tensor, Tensor]:
    """Join pairs of near clusters. Each joins at most one other, and the best ratio goes first."""
    clusters = len(moments)
    distances = torch.cdist(means(moments), means(moments)).fill_diagonal_(torch.inf)
    nearest = distances.topk(min(_MERGE_NEIGHBOURS, clusters - 1), largest=False).indices
    is_near = torch.zeros(clusters, clusters, dtype=torch.bool).scatter_(1, nearest, True)
    pairs = (is_near | is_near.T).triu().nonzero()

    log_ratios = -prior.log_split_ratio(moments[pairs[:, 0]], moments[pairs[:, 1]])
    best_first = log_ratios.argsort(descending=True, stable=True)
    pairs = _disjoint(pairs[best_first[_accept(log_ratios, generator)[best_first]]])

    larger, smaller = pairs.gather(1, sizes(moments)[pairs].argsort(descending=True)).T
    parents = torch.arange(clusters)[~torch.isin(torch.arange(clusters), smaller)]
    return moments.index_add(0, larger, moments[smaller])[parents], parents


def _disjoint(pairs: Tensor) -> Tensor:
    """Those of the pairs (P, 2) that share no cluster with a pair kept before them."""
    taken: set[int] = set()
    kept = []
    for row, pair in enumerate(pairs.tolist()):
        if taken.isdisjoint(pair):
            taken.update(pair)
            kept.append(row)
    return pairs[kept]
