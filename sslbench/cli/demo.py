"""``sslbench demo``."""

from pathlib import Path

import click

from sslbench.cli import options


@click.command("demo")
@click.option("--out", metavar="DIR", default="runs/demo", help="Default: runs/demo.")
@options.device
@options.cache_dir
def command(out: str, device: str) -> None:
    """Train, evaluate and compare every method on built-in digits."""
    from sslbench.demo import demo

    demo(Path(out).expanduser(), device)
