"""torch's global switches for float32 and cuDNN, set for a while and then put back."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

# Each comes after those that it inherits from.
_SWITCHES = [("generic", "all")] + [
    (backend, operation)
    for backend in ("cuda", "mkldnn")
    for operation in ("all", "matmul", "conv", "rnn")
]


@contextmanager
def float32_mode(tf32: bool) -> Iterator[None]:
    """Float32 that is exact, or rounded to TF32 on CUDA, whatever the caller has chosen.

    torch has old switches and new ones, and raises when it reads an old one that the new ones
    contradict, as ``torch.backends.cudnn.flags()`` does. So both kinds are set, and both put back.
    """
    # The public attributes cannot set ("mkldnn", "all").
    read, write = torch._C._get_fp32_precision_getter, torch._C._set_fp32_precision_setter
    before = {}
    for switch in _SWITCHES:
        before[switch] = read(*switch)  # Its own value, since those above it are now clear.
        write(*switch, "none")
    products = torch.get_float32_matmul_precision()
    try:
        convolutions = torch.backends.cudnn.allow_tf32
    except RuntimeError:  # It contradicts the cleared switches, so it is on.
        convolutions = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = tf32
    try:
        yield
    finally:
        torch.backends.cudnn.allow_tf32 = convolutions
        torch.set_float32_matmul_precision(products)
        for switch, value in before.items():
            write(*switch, value)


@contextmanager
def autotuning(pays: bool) -> Iterator[None]:
    """Let cuDNN time its algorithms on each new shape, unless the caller wants exact repeats."""
    cudnn = torch.backends.cudnn
    must_repeat = cudnn.deterministic or torch.are_deterministic_algorithms_enabled()
    before, cudnn.benchmark = cudnn.benchmark, pays and not must_repeat
    try:
        yield
    finally:
        cudnn.benchmark = before
