"""Nearest centroids over k-means's iterations, skipping the rows whose answer cannot change."""

import torch
from torch import Tensor

_ROWS = 512
_ROUNDING = 1e-5
# With fewer clusters or columns, picking the rows out costs more than their product.
_FEWEST_CLUSTERS = 64
_FEWEST_COLUMNS = 256
_MOST_BOUNDS = 2**26


def bounds_pay(points: Tensor, centroids: Tensor) -> bool:
    """Whether to use ``BoundedSearch`` for points (N, D) and R sets of centroids (R, K, D)."""
    restarts, clusters, width = centroids.shape
    is_large = clusters >= _FEWEST_CLUSTERS and width >= _FEWEST_COLUMNS
    return points.is_cpu and is_large and restarts * clusters * len(points) <= _MOST_BOUNDS


class BoundedSearch:
    """Elkan's bounds, for inner products: a centroid that moves by d adds at most |x| d."""

    def __init__(self, points: Tensor, centroids: Tensor) -> None:
        self._points = points
        self._lengths = points.norm(dim=1, keepdim=True).clamp_(min=1e-30)
        self._centroids = centroids.clone()
        self._labels = torch.zeros(len(points), dtype=torch.int64)
        self._leads = points.new_zeros(len(points), len(centroids))
        """(N, K): the most by which each rival can lead a row's own centroid, over |x|."""

    def __call__(self, centroids: Tensor) -> Tensor:
        """For each point, the row of ``centroids`` (K, D) with the largest inner product."""
        drift = (centroids - self._centroids).norm(dim=1)
        self._centroids.copy_(centroids)
        self._leads.add_(drift).add_(drift[self._labels, None])
        for rows in (self._leads.amax(1) > -_ROUNDING).nonzero()[:, 0].split(_ROWS):
            scores = self._points.index_select(0, rows) @ centroids.T
            best, labels = scores.max(1, keepdim=True)
            leads = scores.sub_(best).div_(self._lengths[rows]).scatter_(1, labels, -torch.inf)
            self._leads[rows], self._labels[rows] = leads, labels[:, 0]
        return self._labels
