"""Exact nearest neighbours by cosine, and their weighted vote."""

import numpy as np
import torch
from torch import Tensor

from sslbench.algorithms.rows import Engine, Rows, faiss_index, pick_engine, unit_rows

# (queries, bank rows) in one product. A CPU's scores stay in its last-level cache.
_CPU_BLOCK = (1024, 4096)
_GPU_BLOCK = (4096, 32768)
_MOST_FAISS_GPU_NEIGHBOURS = 2048


def nearest_neighbours(
    bank: Rows,
    queries: Rows,
    k: int,
    *,
    device: torch.device | None = None,
    engine: Engine = "torch",
) -> tuple[Tensor, Tensor]:
    """The ``k`` rows of ``bank`` (N, D) closest to each of ``queries`` (Q, D).

    The bank is read once, a block at a time, so it may be a mapped file larger than memory.

    Returns:
        Cosines (Q, k) in falling order and their rows (Q, k), on ``device`` (by default the
        queries'). The first columns are the answer for every smaller k.
    """
    if not 0 < k <= len(bank):
        raise ValueError(f"k is {k}, but the bank has {len(bank)} rows.")
    queries = unit_rows(queries, device)
    device = queries.device
    query_rows, bank_rows = _CPU_BLOCK if device.type == "cpu" else _GPU_BLOCK
    index = None
    if pick_engine(engine, device) == "faiss":
        fits_gpu = k <= _MOST_FAISS_GPU_NEIGHBOURS
        index = faiss_index(queries.shape[1], device if fits_gpu else torch.device("cpu"))

    best = queries.new_full((len(queries), k), -torch.inf)
    rows = torch.zeros_like(best, dtype=torch.int64)
    buffer = queries.new_empty(min(query_rows, len(queries)) * min(bank_rows, len(bank)))
    for start in range(0, len(bank), bank_rows):
        block = unit_rows(bank[start : start + bank_rows], device)
        most = min(k, len(block))
        if index is not None:
            index.reset()
            index.add(block.cpu().numpy())
        for first in range(0, len(queries), query_rows):
            part = slice(first, first + query_rows)
            if index is not None:
                found = index.search(queries[part].cpu().numpy(), most)
                values, columns = (torch.from_numpy(array).to(device) for array in found)
            else:
                scores = buffer[: len(queries[part]) * len(block)].view(-1, len(block))
                torch.mm(queries[part], block.T, out=scores)
                if device.type == "cpu" and start >= k:
                    values, columns = _above(scores, best[part].amin(1))
                else:
                    values, columns = scores.topk(most, sorted=False)
            best[part], kept = torch.cat([best[part], values], 1).topk(k, sorted=False)
            rows[part] = torch.cat([rows[part], columns + start], 1).gather(1, kept)
    best, order = best.sort(descending=True)
    return best, rows.gather(1, order)


def _above(scores: Tensor, floors: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's scores above its floor, and their columns, padded with -inf to one width.

    Few scores beat the k-th best so far, and a CPU compares many times faster than it selects.
    """
    flat = np.flatnonzero(scores.numpy() > floors.numpy()[:, None])
    row, column = np.divmod(flat, scores.shape[1])
    counts = np.bincount(row, minlength=len(scores))
    slot = np.arange(len(flat)) - (counts.cumsum() - counts)[row]
    values = np.full((len(scores), counts.max()), -np.inf, np.float32)
    columns = np.zeros(values.shape, np.int64)
    values[row, slot] = scores.numpy().ravel()[flat]
    columns[row, slot] = column
    return torch.from_numpy(values), torch.from_numpy(columns)


def weighted_vote(
    similarities: Tensor, neighbour_labels: Tensor, classes: int, temperature: float
) -> Tensor:
    """Class scores (Q, classes) from neighbours (Q, k): sums of exp(similarity / temperature).

    Each row is divided by its nearest neighbour's weight, so that no temperature overflows.
    """
    weights = ((similarities - similarities.amax(1, keepdim=True)) / temperature).exp()
    return weights.new_zeros(len(weights), classes).scatter_add_(1, neighbour_labels, weights)
