"""The pairs of a multi-crop loss: every view with each global view other than itself."""

import torch
from torch import Tensor


def pair_weights(views: int, like: Tensor) -> Tensor:
    """(V, 2) weights that average over the 2 (V - 1) pairs of view and global view."""
    return (1 - torch.eye(views, 2, dtype=like.dtype, device=like.device)) / (2 * (views - 1))


def cross_entropy_over_pairs(logits: Tensor, targets: Tensor) -> Tensor:
    """The mean cross-entropy of logits (V, N, K) against the global views' targets (2, N, K)."""
    losses = -logits.log_softmax(-1).flatten(1) @ targets.flatten(1).T / logits.shape[1]
    return (losses * pair_weights(len(logits), logits)).sum()
