"""``sslbench compare``."""

from typing import Any

import click

from sslbench.reporting.formats import FORMATS


@click.command("compare")
@click.argument("files", nargs=-1, required=True, metavar="FILE...")
@click.option("--baseline", metavar="NAME", help="Test against this model, not each leader.")
@click.option("--published", is_flag=True, help="Add published scores of the same protocols.")
@click.option(
    "--metrics",
    metavar="all|NAME,...",
    help="Metrics or benchmarks to show, as in nmi,knn.top1_*. Default: the headline metrics.",
)
@click.option("--ungroup", is_flag=True, help="Give each seed a row, instead of their mean.")
@click.option("--budget", is_flag=True, help="Add columns for what each model's training spent.")
@click.option("--format", type=click.Choice(FORMATS), help="Default: by --out's suffix, or table.")
@click.option("--out", metavar="FILE", help="Write to this file instead of printing.")
def command(files: tuple[str, ...], **choices: Any) -> None:
    """Compare result files, and say which differences are real.

    Each FILE is a result of `sslbench evaluate`, a folder of them, or a wildcard.
    """
    from sslbench.reporting.compare import print_comparison

    print_comparison(files, **choices)
