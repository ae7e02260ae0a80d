"""``sslbench inspect``."""

import click

from sslbench.cli import options
from sslbench.console import printable
from sslbench.errors import UsageError


@click.command("inspect")
@click.argument("file")
@options.overrides
@options.cache_dir
def command(file: str, set: tuple[str, ...]) -> None:
    """Show the backbones in a checkpoint.

    FILE is anything that --weights takes. No code from it is run.
    """
    from sslbench.encoders.inspection import REFUSED, inspect

    groups = inspect(file, set=set)
    for title, facts in groups.items():
        click.secho(printable(title), bold=True)
        for key, value in facts.items():
            click.echo(printable(f"  {key:<14} {value}"))
    if not any("architecture" in facts for facts in groups.values()):
        raise UsageError(next(facts[REFUSED] for facts in groups.values() if REFUSED in facts))
