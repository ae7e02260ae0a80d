"""DeepDPM's state: a clustering net with its clusters, and the training that follows a move."""

import copy
from collections.abc import Callable, Iterable

import torch
from pydantic import Field
from torch import Generator, Tensor, nn

from sslbench.clustering import deepdpm_moves as moves
from sslbench.clustering.deepdpm_networks import ClusterNet, SubclusterNets
from sslbench.clustering.deepdpm_prior import cluster_moments, fit_prior, means, scatters, sizes
from sslbench.settings import Settings

_LEARNING_RATE = 0.01
# Adam steps before each M-step. The first stretch is longer: the network has new outputs to learn.
_CLUSTER_STEPS = (80, 40, 40)
_SUBCLUSTER_STEPS = (40, 40)
_TWO_MEANS_ITERATIONS = 8
_BLOCK_ROWS = 2048


class DeepDPMSettings(Settings):
    blur: float = Field(default=0.02, ge=1e-4, le=1)
    """Structure finer than this share of the data's variance is ignored. Lower finds more."""
    dimensions: int = Field(default=32, ge=1, le=128)
    """Wider features are reduced to this many principal components."""
    max_rows: int = Field(default=20_000, ge=1)
    """The fit uses a seeded sample of at most this many rows."""
    max_clusters: int = Field(default=1024, ge=1, le=4096)


class Partition:
    """Points (N, d), the network that clusters them, and the prior that suits those clusters.

    Attributes:
        members: (N,) each point's cluster, on the points' device.
        moments: (K, d + 1, d + 1). No cluster is empty.
    """

    def __init__(self, points: Tensor, settings: DeepDPMSettings, generator: Generator) -> None:
        self.points, self.settings, self.generator = points, settings, generator
        self.network = ClusterNet(points.shape[1], generator).to(points.device)
        self._read_clusters()

    def __len__(self) -> int:
        return len(self.moments)

    def fork(self) -> "Partition":
        """A copy whose moves leave this partition as it is."""
        other = copy.copy(self)
        other.network = copy.deepcopy(self.network)
        return other

    def log_posterior(self) -> float:
        """Up to a constant that depends only on N."""
        return float(self.prior.log_weight(self.moments).sum())

    def split(self, *, force: bool = False) -> None:
        room = self.settings.max_clusters - len(self)
        self._move(*moves.split(self._subclusters(), self.prior, room, self.generator, force=force))

    def merge(self) -> None:
        self._move(*moves.merge(self.moments, self.prior, self.generator))

    def _move(self, moments: Tensor, parents: Tensor) -> None:
        """Teach the network the clusters that a move made, then let both adjust."""
        if len(parents) == len(self):
            return
        self.moments = moments
        self.network.inherit(parents)
        for steps in _CLUSTER_STEPS:
            mixture = self.prior.mixture(self.moments, self.settings.blur).to(self.points.device)
            losses = (self.network.loss(self.points[rows], mixture) for rows in self._draw(steps))
            _minimise(losses, self.network)
            self._read_clusters()

    def _read_clusters(self) -> None:
        used, self.members = _choices(self.network, self.points).unique(return_inverse=True)
        self.network.inherit(used)
        self.moments = cluster_moments(self.points, self.members, len(used), self.settings.blur)
        self.prior = fit_prior(self.moments)

    def _subclusters(self) -> Tensor:
        """Train new sub-cluster nets, and give the moments (K, 2, d + 1, d + 1) of their sides."""
        members, clusters = self.members, len(self)
        variances, axes = torch.linalg.eigh(scatters(self.moments))
        spreads = (variances[:, -1] / sizes(self.moments)).sqrt()[:, None]
        centre, spread, axis = (
            part.float().to(members.device)[members]
            for part in (means(self.moments), spreads, axes[..., -1])
        )
        # Each net sees its own cluster at unit scale, so that one learning rate suits them all.
        points = (self.points - centre) / spread

        sides = ((points * axis).sum(dim=1) > 0).long()
        for _ in range(_TWO_MEANS_ITERATIONS):
            centres = _side_means(points, 2 * members + sides, clusters)
            sides = (points[:, None] - centres[members]).square().sum(dim=2).argmin(dim=1)

        nets = SubclusterNets(clusters, points.shape[1], self.generator).to(points.device)
        for steps in _SUBCLUSTER_STEPS:
            centres = _side_means(points, 2 * members + sides, clusters)
            losses = (nets.loss(points[rows], members[rows], centres) for rows in self._draw(steps))
            _minimise(losses, nets)
            sides = _choices(nets, points, members)
        halves = cluster_moments(self.points, 2 * members + sides, 2 * clusters, self.settings.blur)
        return halves.view(clusters, 2, *halves.shape[1:])

    def _draw(self, steps: int) -> Tensor:
        """(steps, B) rows, with B large enough for most clusters to be in every batch."""
        shape = (steps, max(256, 8 * len(self)))
        rows = torch.randint(len(self.points), shape, generator=self.generator)
        return rows.to(self.points.device)


def _minimise(losses: Iterable[Tensor], network: nn.Module) -> None:
    optimizer = torch.optim.Adam(network.parameters(), _LEARNING_RATE, fused=True)
    for loss in losses:
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


@torch.no_grad()
def _choices(network: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """(N,) the network's largest output for each row."""
    blocks = zip(*(rows.split(_BLOCK_ROWS) for rows in inputs), strict=True)
    return torch.cat([network(*block).argmax(dim=1) for block in blocks])


def _side_means(points: Tensor, subclusters: Tensor, clusters: int) -> Tensor:
    """(K, 2, d), where side j of cluster k is sub-cluster 2k + j."""
    extended = nn.functional.pad(points, (0, 1), value=1.0)
    sums = points.new_zeros(2 * clusters, extended.shape[1]).index_add_(0, subclusters, extended)
    return (sums[:, :-1] / sums[:, -1:].clamp(min=1)).view(clusters, 2, -1)
