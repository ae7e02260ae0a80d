"""``sslbench inspect``."""

import click

from sslbench.cli import options
from sslbench.console import printable


@click.command("inspect")
@click.argument("file")
@options.overrides
@options.cache_dir
def command(file: str, set: tuple[str, ...]) -> None:
    """Show the backbones in a checkpoint.

    FILE is anything that --weights takes. No code from it is run.
    """
    from sslbench.encoders.inspection import inspect

    for title, facts in inspect(file, set=set):
        click.secho(printable(title), bold=True)
        for key, value in facts.items():
            click.echo(printable(f"  {key:<14} {value}"))
