"""``sslbench export``."""

import click

from sslbench.cli import options
from sslbench.console import printable


@click.command("export")
@click.option("--weights", required=True, metavar="FILE|NAME", help="A checkpoint or a model.")
@click.option(
    "--format",
    metavar="torchvision|timm|detectron2",
    help="Default: detectron2 for a .pkl file, else the architecture's own library.",
)
@click.option("--branch", metavar="NAME", help="Default: the one that the authors evaluate.")
@click.option(
    "--out", metavar="FILE|DIR", help="Default: MODEL.safetensors, or MODEL.pkl for Detectron2."
)
@options.overrides
@options.cache_dir
def command(
    weights: str, format: str | None, branch: str | None, out: str | None, set: tuple[str, ...]
) -> None:
    """Write a backbone for torchvision, timm or Detectron2."""
    from sslbench.encoders.export import export

    click.echo(printable(str(export(weights, out, format=format, branch=branch, set=set))))
