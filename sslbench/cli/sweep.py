"""``sslbench sweep``."""

from typing import Any

import click

from sslbench.cli import options


@click.command("sweep")
@click.argument("file", metavar="FILE.yaml")
@click.option("--data", metavar="NAME|PATH", help="Train and evaluate on this instead.")
@options.overrides
@click.option("--out", metavar="DIR", help="For the result files. Default: results/FILE.")
@click.option("--runs", metavar="DIR", help="For the runs' folders. Default: runs/FILE.")
@click.option("--jobs", default=1, help="How many runs go side by side. Default: 1.")
@click.option("--processes", default=1, help="How many share each run, one per GPU. Default: 1.")
@click.option("--dry-run", is_flag=True, help="Check every run, and print what is left to do.")
@options.device
@options.data_root
@options.cache_dir
def command(**arguments: Any) -> None:
    """Train and evaluate a grid of runs, and print the folder of results."""
    from sslbench.sweeps.run import sweep

    results = sweep(**arguments)
    if not arguments["dry_run"]:
        click.echo(results)
