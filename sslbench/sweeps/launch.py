"""Running one sslbench command in processes of its own, so that a crash ends nothing else."""

import signal
import subprocess
import sys
from contextlib import suppress

from sslbench.errors import Interrupted, RunError
from sslbench.training.stopping import StopRequest

_POLL_SECONDS = 0.2


def launch(words: list[str], processes: int) -> None:
    """Wait for the command, whose messages go to stderr. A stop signal is passed on to it."""
    launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={processes}"]
    command = [sys.executable, *(launcher if processes > 1 else []), "-m", "sslbench", *words]
    with StopRequest() as request, subprocess.Popen(command, stdout=subprocess.DEVNULL) as child:
        while child.poll() is None and not request.signal_number:
            with suppress(subprocess.TimeoutExpired):
                child.wait(_POLL_SECONDS)
        if request.signal_number:
            child.send_signal(signal.SIGTERM)
    if request.signal_number:
        raise Interrupted("Stopped. Run the sweep again to go on.", request.signal_number)
    if child.returncode < 0:
        raise RunError(f"`{words[0]}` was killed by {signal.Signals(-child.returncode).name}.")
    if child.returncode:
        raise RunError(f"`{words[0]}` failed with the message above.")
