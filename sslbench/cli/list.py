"""``sslbench list``."""

import click

from sslbench.inventory import TOPICS, print_topic


@click.command("list")
@click.argument("topic", type=click.Choice(list(TOPICS)), required=False)
def command(topic: str | None) -> None:
    """List the methods, benchmarks, weights or datasets."""
    for name in [topic] if topic else TOPICS:
        print_topic(name)
