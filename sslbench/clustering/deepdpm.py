"""DeepDPM: clustering that finds the number of clusters.

Ronen, Finder and Freifeld, CVPR 2022. docs/clustering.md lists where this departs from it.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from sslbench.clustering.blocks import most_probable
from sslbench.clustering.deepdpm_networks import ClusterNet
from sslbench.clustering.deepdpm_partition import DeepDPMSettings, Partition
from sslbench.clustering.engines import Rows, as_tensor
from sslbench.clustering.kmeans import sample_rows
from sslbench.clustering.reduction import Reduction
from sslbench.console import progress, warn
from sslbench.errors import UsageError

__all__ = ["DeepDPMModel", "DeepDPMSettings", "fit_deepdpm"]

_MOST_ROUNDS = 20
_LOOK_AHEAD_CLUSTERS = 32
_MOST_FORCED_ROUNDS = 6


@dataclass(frozen=True)
class DeepDPMModel:
    reduction: Reduction
    network: ClusterNet

    @property
    def clusters(self) -> int:
        return len(self.network.bias)

    @torch.no_grad()
    def probabilities(self, features: Rows) -> Tensor:
        """(N, D) to (N, K), on the device of the fit."""
        logits: Tensor = self.network(self.reduction(features).to(self.network.bias.device))
        return logits.softmax(dim=1)

    def assign(self, features: Rows) -> tuple[Tensor, Tensor]:
        """Each row's most probable cluster (N,) and its probability (N,), on the CPU."""
        return most_probable(self.probabilities, features)


def fit_deepdpm(
    features: Rows, settings: DeepDPMSettings, *, seed: int = 0, device: torch.device | None = None
) -> DeepDPMModel:
    """Cluster features (N, D), starting from one cluster."""
    sample = as_tensor(features[sample_rows(len(features), settings.max_rows, seed)]).cpu()
    if not sample.isfinite().all():
        raise UsageError("The features hold NaN or infinite values. Remove those rows.")
    # Callers that only score features have gradients off.
    with torch.inference_mode(False), torch.enable_grad(), progress() as bar:
        task = bar.add_task("DeepDPM rounds", total=None)
        reduction = Reduction.fit(sample, settings.dimensions, seed, fenced=True)
        start = Partition(
            reduction(sample).to(device), settings, torch.Generator().manual_seed(seed)
        )
        best = _search(
            start, lambda k: bar.update(task, advance=1, description=f"DeepDPM rounds, K = {k}")
        )
    if len(best) == settings.max_clusters:
        warn(f"DeepDPM stopped at {len(best):,} clusters. Raise deepdpm.max_clusters for more.")
    elif len(best) == 1:
        warn("DeepDPM found no separate groups. A lower deepdpm.blur looks for finer ones.")
    return DeepDPMModel(reduction, best.network)


def _search(best: Partition, report: Callable[[int], None]) -> Partition:
    """Settle, then look ahead for as long as that finds more clusters and a higher posterior.

    Many clusters can look like one Gaussian until they are cut finely enough, and no single split
    is then accepted. So splits are forced for a few rounds, and merges undo the needless ones.
    """
    _settle(best, report)
    while True:
        trial = best.fork()
        for _ in range(_MOST_FORCED_ROUNDS):
            before = len(trial)
            trial.split(force=True)
            report(len(trial))
            if len(trial) <= before or len(trial) >= max(_LOOK_AHEAD_CLUSTERS, 2 * len(best)):
                break
        _settle(trial, report)
        if trial.log_posterior() <= best.log_posterior():
            return best
        if len(trial) <= len(best):
            return trial
        best = trial


def _settle(partition: Partition, report: Callable[[int], None]) -> None:
    """Merge and split in turn, until a round leaves the number of clusters as it was."""
    for _ in range(_MOST_ROUNDS):
        before = len(partition)
        partition.merge()
        partition.split()
        report(len(partition))
        if len(partition) == before:
            return
