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
    Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
    before = status_bytes("VmRSS")
    yield
    timing.peak_bytes = max(status_bytes("VmHWM") - before, 0)


@contextmanager
def anonymous_peak(timing: Timing) -> Iterator[None]:
    """Record all of the process's memory but mapped files. Only sampling can leave those out."""
    done = threading.Event()

    def sample() -> None:
        while not done.wait(0.005):
            timing.peak_bytes = max(timing.peak_bytes, status_bytes("RssAnon"))

    timing.peak_bytes = status_bytes("RssAnon")
    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        yield
    finally:
        done.set()
        sampler.join()


def _release_free_memory() -> None:
    """Or one side would reuse, unseen, what the other has freed."""
    gc.collect()
    with suppress(AttributeError):  # Only glibc has it.
        ctypes.CDLL(None).malloc_trim(0)
