"""Working through features a block at a time, so that no (N, D) or (N, K) array is held whole."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from sslbench.clustering.engines import Rows

_ROWS = 1024


def row_blocks(features: Rows) -> Iterator[Rows]:
    return (features[row : row + _ROWS] for row in range(0, len(features), _ROWS))


@torch.no_grad()
def most_probable(probabilities: Callable[[Rows], Tensor], features: Rows) -> tuple[Tensor, Tensor]:
    """Each row's cluster (N,) and its probability (N,) on the CPU, from a map to (n, K)."""
    values, clusters = zip(
        *(probabilities(block).max(dim=1) for block in row_blocks(features)), strict=True
    )
    return torch.cat(clusters).cpu(), torch.cat(values).cpu()
