"""SeLa-v2 (Caron et al., 2020): DeepCluster-v2 with Sinkhorn labels and learned prototypes.

A re-implementation from its author's description, since no training code was released. It has
DeepCluster-v2's recipes.
"""

import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn

from sslbench import Batch, Position, Setup
from sslbench.nn import balanced_labels, freeze, renormalize

from .deepcluster_v2 import MemoryMethod

__all__ = ["SeLaV2"]


class SeLaV2(MemoryMethod):
    class Config(MemoryMethod.Config):
        epsilon: PositiveFloat = 0.05
        """Sinkhorn-Knopp's entropy weight. A lower one gives sharper targets."""
        sinkhorn_tolerance: PositiveFloat = 0.1
        """Sinkhorn-Knopp stops once its error is below this."""
        max_sinkhorn_iterations: PositiveInt = 100
        """Otherwise it stops after this many iterations."""
        frozen_epochs: NonNegativeFloat = 1.0
        """The prototypes stay as they started for this many epochs."""

    config: Config
    caveat = "a re-implementation, since its training code was never released"
    collapse_advice = "method.epsilon=0.03, more method.frozen_epochs, or a lower optimizer.lr"

    def __init__(self, config: Config, setup: Setup) -> None:
        super().__init__(config, setup)
        shape = (config.heads, config.prototypes, config.embedding_width)
        self.prototypes = nn.Parameter(torch.randn(shape))

    def label(self, head: int, embeddings: Tensor) -> Tensor:
        return balanced_labels(
            embeddings,
            renormalize(self.prototypes[head]),
            self.config.epsilon,
            self.config.sinkhorn_tolerance,
            self.config.max_sinkhorn_iterations,
        )

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        renormalize(self.prototypes)
        return super().forward(batch)

    def before_optimizer_step(self, position: Position) -> None:
        freeze(self.prototypes, self.config.frozen_epochs, position)
