"""The memory that a piece of work adds to this process, as Linux counts it."""

import ctypes
import gc
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from perf.figures import Timing


def status_bytes(name: str, process: int | str = "self") -> int:
    """A line of ``/proc/PID/status``. A process that has ended has none, and gives 0."""
    with suppress(ProcessLookupError):
        if line := re.search(rf"{name}:\s+(\d+) kB", Path(f"/proc/{process}/status").read_text()):
            return 1024 * int(line[1])
    return 0


@contextmanager
def resident_peak(timing: Timing) -> Iterator[None]:
    """Record the highest resident size, less that at the start."""
    _release_free_memory()
    before = status_bytes("VmRSS")
    if _reset_high_water_mark():
        yield
        timing.peak_bytes = status_bytes("VmHWM")
    else:
        with sampled_peak(timing, "VmRSS"):
            yield
    timing.peak_bytes = max(timing.peak_bytes - before, 0)


@contextmanager
def sampled_peak(timing: Timing, name: str) -> Iterator[None]:
    """Record the highest value that a line of the process's status shows, every 5 ms."""
    done = threading.Event()

    def sample() -> None:
        while not done.wait(0.005):
            timing.peak_bytes = max(timing.peak_bytes, status_bytes(name))

    timing.peak_bytes = status_bytes(name)
    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        yield
    finally:
        done.set()
        sampler.join()


def _reset_high_water_mark() -> bool:
    """Some containers do not offer this."""
    try:
        Path("/proc/self/clear_refs").write_text("5")
    except OSError:
        return False
    return True


def _release_free_memory() -> None:
    """Or one side would reuse, unseen, what the other has freed."""
    gc.collect()
    with suppress(AttributeError):  # Only glibc has it.
        ctypes.CDLL(None).malloc_trim(0)
