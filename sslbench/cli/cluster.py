"""``sslbench cluster``."""

from typing import Any

import click

from sslbench.cli import options
from sslbench.console import is_first_process, printable


@click.command("cluster")
@click.option("--weights", metavar="FILE|NAME", help="A checkpoint or a model. Needs --data.")
@click.option("--data", metavar="NAME|PATH", help="The images. All of its splits are clustered.")
@click.option("--features", metavar="FILE.npz", help="Instead: `features`, and perhaps `labels`.")
@click.option("--k", metavar="N|auto", help="N for k-means. Default: auto, which DeepDPM finds.")
@click.option("--prototypes", is_flag=True, help="Use those of a checkpoint trained here, not --k.")
@click.option("--method", metavar="FILE.py:Class", help="For --prototypes, if it trained them.")
@click.option("--branch", metavar="NAME", help="Default: the one that the authors evaluate.")
@click.option("--seed", type=int, default=0, help="Default: 0.")
@options.overrides
@click.option("--out", metavar="DIR", help="Default: clusters/DATA-MODEL-K.")
@click.option("--download", is_flag=True, help="Fetch a named dataset that is absent.")
@options.skip_corrupt
@options.device
@options.data_root
@options.cache_dir
def command(**arguments: Any) -> None:
    """Group images, and write their clusters and a gallery."""
    from sslbench.grouping.run import ASSIGNMENTS, GALLERY, cluster
    from sslbench.grouping.summary import METRIC_TITLES
    from sslbench.reporting.schema import number

    found = cluster(**arguments)
    lines = [found.summary.sentence()]
    if metrics := found.summary.metrics:
        scores = ", ".join(
            f"{METRIC_TITLES[name]} {number(value)}" for name, value in metrics.items()
        )
        lines.append(f"Against {found.summary.classes:,} classes, in percent: {scores}")
    lines += [str(found.folder / file) for file in (ASSIGNMENTS, GALLERY)]
    if is_first_process():
        click.echo(printable("\n".join(lines)))
