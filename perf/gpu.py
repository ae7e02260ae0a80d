"""``python perf/gpu.py``: check the CUDA path against the CPU, then measure it. No network."""

import sys
from pathlib import Path

import click

if not __package__:  # Run as a file, it would see its siblings and not their package.
    sys.path[0] = str(Path(__file__).resolve().parents[1])

from perf import runner

_LIMIT_SECONDS = 450  # Leaves half a minute of the eight for imports and for tidying up.


def _rows() -> dict[str, runner.Row]:
    """Compiling is last, as the one row whose time is hard to foresee."""
    from perf import device_checks, device_scoring, device_training

    return {
        "losses": device_checks.losses,
        "steps": device_checks.steps,
        "benchmarks": device_checks.benchmarks,
        "training": device_training.eager,
        "features": device_scoring.extraction,
        "knn": device_scoring.knn,
        "kmeans": device_scoring.kmeans,
        "decoding": device_training.decoding,
        "compiled": device_training.compiled,
    }


@click.command()
@click.argument("names", nargs=-1, metavar="[ROW]...")
@click.option("--device", default="cuda", help="cuda, cuda:N, or cpu for a trial at small sizes.")
@runner.threads_option
@runner.out_option
@runner.markdown_option
def main(
    names: tuple[str, ...], device: str, threads: int, out: Path | None, as_markdown: bool
) -> None:
    """Check and measure sslbench on one GPU, within 8 minutes."""
    runner.set_environment(threads)
    rows = runner.choose(_rows(), names)
    runner.require_device(device)
    options = runner.Options(small=device == "cpu", threads=threads, device=device)
    runner.run_rows(rows, options, out, as_markdown, _LIMIT_SECONDS)


if __name__ == "__main__":
    main()
