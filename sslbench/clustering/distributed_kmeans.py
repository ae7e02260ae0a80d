"""DeepCluster-v2's k-means, over rows that are spread across processes."""

import torch
from torch import Tensor
from torch.nn import functional as F

from sslbench.distributed import all_sum

_CHUNK_ELEMENTS = 2**24


@torch.no_grad()
def distributed_kmeans(rows: Tensor, centroids: Tensor, iterations: int) -> tuple[Tensor, Tensor]:
    """Unit centroids (K, D) and this process's labels (M,), from unit rows (M, D).

    Every process starts from the same ``centroids``. An empty cluster keeps its centroid, where
    the k-means benchmark would split another.
    """
    chunks = rows.split(max(1, _CHUNK_ELEMENTS // len(centroids)))

    def nearest(centroids: Tensor) -> Tensor:
        return torch.cat([(chunk @ centroids.T).argmax(1) for chunk in chunks])

    for _ in range(iterations):
        sums = all_sum(torch.zeros_like(centroids).index_add_(0, nearest(centroids), rows))
        is_used = sums.ne(0).any(1, keepdim=True)
        centroids = torch.where(is_used, F.normalize(sums, dim=1), centroids)
    return centroids, nearest(centroids)
