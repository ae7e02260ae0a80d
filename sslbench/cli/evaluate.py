"""``sslbench evaluate``."""

from typing import Any

import click

from sslbench.cli import options


@click.command("evaluate")
@click.option(
    "--weights",
    multiple=True,
    metavar="FILE|NAME",
    help="A checkpoint, a release, timm:NAME, hf:REPO, pixels or random. May be repeated.",
)
@click.option(
    "--features", multiple=True, metavar="FILE.npz", help="Score embeddings instead of weights."
)
@click.option(
    "--suite",
    multiple=True,
    default=["all"],
    metavar="all|paper|mieb|NAME,...",
    help="Benchmarks, or FILE.py:Class. See `sslbench list benchmarks`. Default: all.",
)
@click.option(
    "--data",
    multiple=True,
    metavar="NAME|PATH",
    help="May be repeated. Default: the suite's datasets that are present, else digits.",
)
@click.option("--download", is_flag=True, help="Fetch the named datasets that are absent.")
@click.option("--branch", metavar="NAME", help="Default: the one that the authors evaluate.")
@click.option("--name", multiple=True, metavar="NAME", help="What to call each model, in order.")
@options.overrides
@click.option("--out", metavar="FILE.json|DIR", help="Default: results/NAME.json.")
@click.option(
    "--save-features", metavar="FILE.npz|DIR", help="Also keep the features, for --features."
)
@click.option("--dry-run", is_flag=True, help="Print what would run, and about how long it takes.")
@options.skip_corrupt
@options.device
@options.data_root
@options.cache_dir
def command(**arguments: Any) -> None:
    """Score encoders on benchmarks, and write a result file for each."""
    from sslbench.evaluation.run import evaluate

    evaluate(**arguments, verbose=True)
