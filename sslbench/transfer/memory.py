"""Refusing at once what cannot fit in memory, rather than being killed for it later."""

import os

import torch

from sslbench.distributed import local_processes
from sslbench.errors import UsageError


def require_memory(needed: int, device: torch.device, what: str, advice: str) -> None:
    """``needed`` is a lower bound, in bytes, for each process."""
    if device.type == "cuda":
        total = torch.cuda.get_device_properties(device).total_memory
    elif hasattr(os, "sysconf"):
        total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // local_processes()
    else:
        return
    if needed > total:
        raise UsageError(
            f"{what} needs at least {needed / 1e9:,.1f} GB, and a process has "
            f"{total / 1e9:,.1f} GB on {device}. {advice}"
        )
