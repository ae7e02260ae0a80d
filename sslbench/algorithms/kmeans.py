"""Spherical k-means: as faiss defines it, and over rows that are spread across processes."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import embedding_bag, normalize

from sslbench.algorithms.rows import Engine, as_tensor, faiss_index, pick_engine
from sslbench.runtime.distributed import all_sum

_CPU_SCORES = 2**22
_GPU_SCORES = 2**27
_SPLIT_STEP = 1 / 1024
_ROWS = 512
_ROUNDING = 1e-5
# With fewer clusters or columns, picking the rows out costs more than their product.
_FEWEST_CLUSTERS = 64
_FEWEST_COLUMNS = 256
_MOST_BOUNDS = 2**26
_CHUNK_ELEMENTS = 2**24


def spherical_kmeans(
    points: Tensor,
    clusters: int,
    *,
    restarts: int = 10,
    iterations: int = 100,
    seed: int = 0,
    engine: Engine = "torch",
) -> Tensor:
    """Unit centroids (clusters, D) of ``points`` (N, D), which are not themselves normalised.

    Each restart begins at random rows, the same for both engines. The one with the largest summed
    inner product wins. With fewer distinct points than clusters, some clusters stay empty.
    """
    random = np.random.default_rng(seed)
    rows = [np.resize(random.permutation(len(points)), clusters) for _ in range(restarts)]
    starts = normalize(points[torch.from_numpy(np.stack(rows))], dim=2)
    if pick_engine(engine, points.device) == "faiss":
        centroids = torch.stack([_faiss_fit(points, start, iterations) for start in starts])
    else:
        # Not every supported torch has all of these operations for Apple's GPUs.
        device = "cpu" if points.is_mps else points.device
        centroids = _fit(points.to(device), starts.to(device), iterations, random).to(points.device)
    objectives = _closest(points, centroids)[0].cpu().double().sum(0)
    return centroids[int(objectives.argmax())]


def nearest_centroids(points: Tensor, centroids: Tensor) -> Tensor:
    """For each of ``points`` (N, D), the row of ``centroids`` with the largest inner product."""
    return _closest(points, centroids[None])[1][:, 0]


def _closest(points: Tensor, centroids: Tensor) -> tuple[Tensor, Tensor]:
    """The largest inner product (N, R) and its cluster (N, R) in each of R sets (R, K, D)."""
    restarts, clusters, _ = centroids.shape
    on_cpu = points.device.type == "cpu"
    step = max(256, (_CPU_SCORES if on_cpu else _GPU_SCORES) // (restarts * clusters))
    values, indices = [], []
    for block in points.split(step):
        scores = (block @ centroids.flatten(0, 1).T).view(-1, restarts, clusters)
        # NumPy's argmax is vectorised, and several times faster than torch's on a CPU.
        index = torch.from_numpy(scores.numpy().argmax(2)) if on_cpu else scores.argmax(2)
        values.append(scores.gather(2, index[..., None])[..., 0])
        indices.append(index)
    return torch.cat(values), torch.cat(indices)


def _fit(points: Tensor, centroids: Tensor, iterations: int, random: np.random.Generator) -> Tensor:
    """Lloyd's iterations on ``centroids`` (R, K, D), in place. A stable restart drops out."""
    restarts, clusters, width = centroids.shape
    sums = points.new_zeros(restarts * clusters, width)
    # A cell is one cluster of one restart; -1 is none yet.
    cells = torch.full((len(points), restarts), -1, device=points.device)
    active = torch.arange(restarts, device=points.device)
    searches = [BoundedSearch(points, c) for c in centroids if bounds_pay(points, centroids)]
    for _ in range(iterations):
        if searches:
            closest = torch.stack([searches[r](centroids[r]) for r in active.tolist()], dim=1)
        else:
            closest = _closest(points, centroids[active])[1]
        before, after = cells[:, active], closest + active * clusters
        cells[:, active] = after
        moved = before != after
        counts = cells.flatten().bincount(minlength=len(sums)).view(restarts, clusters)
        has_empty = (counts == 0).any(1)
        active = active[moved.any(0) | has_empty[active]]
        if not len(active):
            break
        if moved.any():
            _move(sums, points, moved.nonzero()[:, 0], before[moved], after[moved])
        centroids[active] = normalize(sums.view_as(centroids)[active], dim=2)
        for restart in has_empty.nonzero()[:, 0].tolist():
            _refill(centroids[restart], counts[restart].cpu().numpy(), random)
    return centroids


def _move(sums: Tensor, points: Tensor, rows: Tensor, left: Tensor, joined: Tensor) -> None:
    """Update each cell's sum from the rows that moved, which soon are few."""
    had_cell = left >= 0
    cells, order = torch.cat([joined, left[had_cell]]).sort(stable=True)
    signs = torch.where(order < len(rows), 1.0, -1.0)
    touched, sizes = cells.unique_consecutive(return_counts=True)
    members = torch.cat([rows, rows[had_cell]])[order]
    offsets = sizes.cumsum(0) - sizes
    sums[touched] += embedding_bag(members, points, offsets, mode="sum", per_sample_weights=signs)


def _refill(centroids: Tensor, counts: NDArray[np.int64], random: np.random.Generator) -> None:
    """Let each empty cluster split another, chosen in proportion to its spare rows."""
    empty = np.flatnonzero(counts == 0)
    spare = np.maximum(counts - 1, 0)
    donors = random.choice(len(counts), len(empty), p=spare / spare.sum() if spare.any() else None)
    nudges = random.choice([-_SPLIT_STEP, _SPLIT_STEP], (len(empty), centroids.shape[1]))
    halves = centroids[donors.tolist()] * as_tensor(1 + nudges, centroids.device)
    centroids[empty.tolist()] = normalize(halves, dim=1)


def _faiss_fit(points: Tensor, start: Tensor, iterations: int) -> Tensor:
    import faiss

    clusters, width = start.shape
    fit = faiss.Clustering(width, clusters)
    fit.niter, fit.spherical = iterations, True
    fit.min_points_per_centroid, fit.max_points_per_centroid = 1, 2**31 // (clusters + 1)
    faiss.copy_array_to_vector(start.cpu().numpy().ravel(), fit.centroids)
    rows = points.cpu().numpy()
    if len(rows) <= clusters:  # faiss refuses these, or returns the rows unnormalised.
        rows = np.tile(rows, (clusters // len(rows) + 1, 1))
    fit.train(rows, faiss_index(width, points.device))
    return as_tensor(faiss.vector_to_array(fit.centroids).reshape(clusters, width), points.device)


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
        centroids = torch.where(is_used, normalize(sums, dim=1), centroids)
    return centroids, nearest(centroids)
