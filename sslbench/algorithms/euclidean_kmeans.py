"""Euclidean k-means on the device, with the work shared among processes."""

import torch
from torch import Tensor

from sslbench.runtime.devices import full_precision
from sslbench.runtime.distributed import all_sum, broadcast, rank, world_size

_CPU_SCORES = 2**20
_GPU_SCORES = 2**27


@torch.no_grad()
@full_precision
def euclidean_kmeans(
    points: Tensor, clusters: int, iterations: int, restarts: int = 1
) -> tuple[Tensor, Tensor]:
    """Centroids (K, D) and labels (M,) of points (M, D), all of which every process has.

    Each restart begins at K random points, and a cluster that falls empty moves to another. The
    least summed squared distance wins. Nothing is read back from the device.
    """
    own = slice(rank(), None, world_size())
    rows, fits, errors = points[own], [], []
    for _ in range(restarts):
        order = broadcast(torch.randperm(len(points), device=points.device))
        centroids = points[order[:clusters]]
        for done in range(1, iterations + 1):
            labels = _nearest(rows, centroids)
            sums = all_sum(torch.zeros_like(centroids).index_add_(0, labels, rows))
            sizes = all_sum(
                rows.new_zeros(clusters).index_add_(0, labels, rows.new_ones(len(rows)))
            )
            spares = points[order.roll(-done * clusters)[:clusters]]
            centroids = torch.where(sizes[:, None] > 0, sums / sizes[:, None], spares)
        fits.append(centroids)
        errors.append((rows - centroids[_nearest(rows, centroids)]).square_().sum())
    best = all_sum(torch.stack(errors)).argmin(0, keepdim=True)
    centroids = torch.stack(fits).index_select(0, best)[0]
    labels = torch.zeros(len(points), dtype=torch.long, device=points.device)
    labels[own] = _nearest(rows, centroids)
    return centroids, all_sum(labels)


def _nearest(rows: Tensor, centroids: Tensor) -> Tensor:
    """A row's own length is the same for every centroid, so it is left out of the distance."""
    lengths = centroids.square().sum(1)
    blocks = rows.split(max(1, (_CPU_SCORES if rows.is_cpu else _GPU_SCORES) // len(centroids)))
    return torch.cat([lengths.addmm(block, centroids.T, alpha=-2).min(1)[1] for block in blocks])
