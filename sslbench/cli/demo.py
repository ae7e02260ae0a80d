"""The demo: every built-in method on the embedded digits, beside the baselines."""

from pathlib import Path

from sslbench.evaluation.run import evaluate
from sslbench.reporting.compare import print_comparison
from sslbench.runtime.log import logger
from sslbench.training.run import train

METHODS = ("carp", "carl", "swav", "deepcluster-v2", "sela-v2", "dino", "simclr")


def demo(out: Path, device: str) -> None:
    """Print the comparison, and keep the runs, results and report in ``out``."""
    results = out / "results"
    for number, method in enumerate(METHODS, 1):
        logger.info(f"[{number}/{len(METHODS)}] {method}")
        folder = out / method
        # A demo that was stopped goes on, and a finished one only prints.
        checkpoint = train(method, data="digits", out=folder, resume=folder.exists(), device=device)
        evaluate(checkpoint, suite="all", data="digits", name=method, out=results, device=device)
    evaluate(["random", "pixels"], suite="all", data="digits", out=results, device=device)
    print_comparison(results, out=out / "report.html")
    print_comparison(results)
