"""``sslbench data``."""

import click

from sslbench.cli import options


@click.command("data")
@click.argument("sources", metavar="[NAME|PATH]...", nargs=-1)
@click.option("--download", is_flag=True, help="Fetch the datasets that you name, if absent.")
@options.skip_corrupt
@options.data_root
@options.cache_dir
def command(sources: tuple[str, ...], download: bool, skip_corrupt: bool) -> None:
    """Show which datasets are present, and fetch others.

    Alone, it checks every named dataset against its official counts. With a path, it shows how
    your own folder, CSV file or array files are read. --skip-corrupt also tries every image.
    """
    from rich.console import Console
    from rich.table import Column, Table

    from sslbench.console import notice, printable
    from sslbench.data.catalogue import catalogue
    from sslbench.data.overview import examine
    from sslbench.data.sources import dataset_name, dataset_names
    from sslbench.errors import UsageError
    from sslbench.locations import DATA_VARIABLE, data_root

    if download and not sources:
        raise UsageError(
            "Name the datasets to fetch, as in 'sslbench data cifar10 pets --download'. "
            "Together they are well over 100 GB."
        )
    if not sources or any(map(dataset_name, sources)):
        notice(f"Data root: {data_root()} (change it with --data-root or {DATA_VARIABLE})")
    findings = [
        examine(source, download=download, skip_corrupt=skip_corrupt)
        for source in sources or dataset_names()
    ]
    if not sources:
        table = Table("Dataset", "Status", Column("Details", overflow="fold"), box=None)
        for found in findings:
            is_absent = found.status == "absent"
            detail = catalogue()[found.name].in_brief() if is_absent else printable(found.detail)
            table.add_row(found.name, found.status, detail)
        Console(markup=False, highlight=False, emoji=False).print(table)
        notice("'sslbench data NAME' tells how to get one, and --download fetches it.")
        return

    for found in findings:
        click.echo(printable(f"{found.name} ({found.status}): {found.detail}"))
    statuses = {found.status for found in findings}
    if "failed" in statuses:
        click.get_current_context().exit(1)
    if "broken" in statuses or (download and "absent" in statuses):
        click.get_current_context().exit(2)
