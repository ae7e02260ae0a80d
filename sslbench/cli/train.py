"""``sslbench train``."""

from typing import Any

import click

from sslbench.cli import options
from sslbench.console import is_first_process


@click.command("train")
@click.option("--method", metavar="NAME|FILE.py:Class", help="See `sslbench list methods`.")
@click.option("--data", metavar="NAME|PATH", help="Default: ImageNet if present, else digits.")
@click.option(
    "--recipe",
    metavar="NAME",
    help="imagenet, folder, cifar, cpu or tiny. Default: by data and device.",
)
@click.option("--config", metavar="FILE", help="YAML settings to lay over the recipe.")
@options.overrides
@click.option("--epochs", type=int, help="The length of the run and of its schedules.")
@click.option("--max-steps", type=int, help="Stop at this step; --resume can go on from it.")
@click.option("--seed", type=int, help="Default: 0.")
@click.option("--out", metavar="DIR", help="The run's folder. Default: runs/METHOD-DATA.")
@click.option("--resume", is_flag=True, help="Go on with the run in that folder.")
@click.option("--init", metavar="WEIGHTS", help="Start the backbone from these weights.")
@click.option("--dry-run", is_flag=True, help="Print the config, and estimate time and memory.")
@options.skip_corrupt
@options.device
@options.data_root
@options.cache_dir
def command(**arguments: Any) -> None:
    """Train an encoder, and print the path of its checkpoint."""
    from sslbench.training.run import train

    checkpoint = train(**arguments)
    if is_first_process() and not arguments["dry_run"]:
        click.echo(checkpoint)
