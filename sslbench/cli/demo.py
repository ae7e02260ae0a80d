"""The demo: built-in methods on the embedded digits, beside the baselines."""

from importlib.resources import files
from pathlib import Path

import yaml

from sslbench.evaluation.run import evaluate
from sslbench.reporting.compare import print_comparison
from sslbench.runtime import plugins
from sslbench.runtime.log import logger
from sslbench.training.run import train

METHODS = yaml.safe_load((files("sslbench.methods") / "demo.yaml").read_bytes())["methods"]


def demo(out: Path, device: str, every_method: bool = False) -> None:
    """Print the comparison, and keep the runs, results and report in ``out``."""
    results = out / "results"
    others = plugins.registered("method") if every_method else []
    methods = dict.fromkeys(plugins.canonical_name("method", name) for name in METHODS + others)
    for number, method in enumerate(methods, 1):
        logger.info(f"[{number}/{len(methods)}] {method}")
        folder = out / method
        # A demo that was stopped goes on, and a finished one only prints.
        checkpoint = train(method, data="digits", out=folder, resume=folder.exists(), device=device)
        evaluate(checkpoint, suite="all", data="digits", name=method, out=results, device=device)
    evaluate(["random", "pixels"], suite="all", data="digits", out=results, device=device)
    print_comparison(results, out=out / "report.html")
    print_comparison(results)
