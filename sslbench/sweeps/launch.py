"""Running sslbench commands in processes of their own, so that a crash ends nothing else."""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress

from sslbench.console import notice
from sslbench.errors import Interrupted, RunError
from sslbench.stopping import StopRequest
from sslbench.sweeps.shares import Share

_POLL_SECONDS = 0.2


def launch(words: list[str], share: Share, request: StopRequest, label: str | None = None) -> None:
    """Wait for the command, and pass a stop signal on to it.

    Its messages go to stderr, each line after ``label`` if there is one.
    """
    launcher = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        f"--nproc-per-node={share.processes}",
    ]
    command = [sys.executable, *(launcher if share.processes > 1 else []), "-m", "sslbench", *words]
    with subprocess.Popen(
        command,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE if label else None,
        env=os.environ | share.variables,
        errors="replace",
    ) as child:
        if share.cores:
            with suppress(ProcessLookupError):
                os.sched_setaffinity(child.pid, share.cores)
        relay = threading.Thread(target=_relay, args=(child.stderr or (), label))
        relay.start()
        _wait(child, unless=lambda: bool(request.signal_number))
        child.terminate()
        _wait(child, unless=lambda: request.is_urgent)
        child.kill()
        relay.join()
    raise_if_stopped(request)
    if child.returncode < 0:
        raise RunError(f"`{words[0]}` was killed by {signal.Signals(-child.returncode).name}.")
    if child.returncode:
        raise RunError(f"`{words[0]}` failed with the message above.")


def raise_if_stopped(request: StopRequest) -> None:
    if request.signal_number:
        raise Interrupted("Stopped. Run the sweep again to go on.", request.signal_number)


def _wait(child: "subprocess.Popen[str]", unless: Callable[[], bool]) -> None:
    while child.poll() is None and not unless():
        with suppress(subprocess.TimeoutExpired):
            child.wait(_POLL_SECONDS)


def _relay(lines: Iterable[str], label: str | None) -> None:
    for line in lines:
        notice(f"{label}: {line.rstrip()}")
