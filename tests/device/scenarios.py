"""What the tests run in a process that has the emulated device."""

import multiprocessing
import os
import pickle
from pathlib import Path

import emulated
import torch

import sslbench
from sslbench.runtime import distributed
from sslbench.training.loop import Loop

multiprocessing.set_start_method("fork", force=True)  # Spawned workers would import torch again.
steps = []
_take_step = Loop._take_step


def _counted_step(*arguments):
    waits, collectives = len(emulated.waits), len(emulated.collectives)
    _take_step(*arguments)
    steps.append((emulated.waits[waits:], len(emulated.collectives) - collectives))


Loop._take_step = _counted_step


def call(folder, environment, verb, arguments, free_bytes):
    """The verb's value, and for each step that it took, its host waits and its collectives."""
    os.chdir(folder)
    os.environ.update(environment)
    emulated.module.free_bytes = free_bytes
    steps.clear()
    return getattr(sslbench, verb)(**arguments | {"device": emulated.NAME}), steps.copy()


def attempt(source):
    """The host waits of a line of code, in which `x` is on the device."""
    x, before = torch.arange(4.0, device=emulated.DEVICE), len(emulated.waits)
    exec(source, {"x": x, "torch": torch})
    return len(emulated.waits) - before


if __name__ == "__main__":
    runs = pickle.loads(Path("runs.pickle").read_bytes())
    found = [call(".", {}, "train", arguments, 2**36)[1] for arguments in runs]
    Path(f"{distributed.rank()}.pickle").write_bytes(pickle.dumps(found))
