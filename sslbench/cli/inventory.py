"""What ``list`` and ``data`` print: the names that the commands take, and the datasets at hand."""

import sys
from collections.abc import Callable, Iterator, Sequence

from rich.console import Console
from rich.table import Column, Table

from sslbench.runtime import plugins
from sslbench.runtime.errors import RunError, UsageError
from sslbench.runtime.files import DATA_VARIABLE, data_root
from sslbench.runtime.log import logger, printable

_Rows = Iterator[tuple[str, str]]


def _methods() -> _Rows:
    from sslbench.training.config import recipe_names
    from sslbench.training.method import Method

    for name in plugins.registered("method"):
        if name == plugins.canonical_name("method", name):
            kind = plugins.load("method", name, Method)
            caveat = f" It is {kind.caveat}." if kind.caveat else ""
            yield name, f"{_summary(kind)}{caveat} Recipes: {', '.join(recipe_names(kind))}."


def _benchmarks() -> _Rows:
    from sslbench.evaluation.benchmark import Benchmark
    from sslbench.evaluation.suites import named_suites
    from sslbench.runtime.settings import setting_keys

    for name in plugins.registered("benchmark"):
        kind = plugins.load("benchmark", name, Benchmark)
        keys = ", ".join(setting_keys(kind.Config))
        yield name, _summary(kind) + (f" Settings: {keys}." if keys else "")
    for name, members in named_suites().items():
        yield name, f"The suite of {', '.join(members)}."


def _weights() -> _Rows:
    from sslbench.releases import RELEASES

    yield "pixels", "Raw pixels, as a baseline."
    yield "random[:ARCH]", "An untrained network, as a baseline."
    yield "timm:NAME", "A pretrained model of timm."
    yield "hf:REPO", "A transformers model on the Hugging Face hub."
    for name, release in RELEASES.items():
        browser = " (needs a browser)" if release.browser else ""
        yield (
            name,
            f"The same as {release.same_as}" if release.same_as else release.description + browser,
        )


def _datasets() -> _Rows:
    from sslbench.data.sources import dataset_names, is_present

    for name in dataset_names():
        yield name, "present" if is_present(name) else f"absent; see `sslbench data {name}`"


def _summary(kind: type) -> str:
    """The first line of a plugin's docstring, or else of its file's."""
    return (kind.__doc__ or sys.modules[kind.__module__].__doc__ or "").partition("\n")[0]


TOPICS: dict[str, Callable[[], _Rows]] = {
    "methods": _methods,
    "benchmarks": _benchmarks,
    "weights": _weights,
    "datasets": _datasets,
}


def print_topic(topic: str) -> None:
    table = Table(Column(topic.capitalize(), no_wrap=True), "", box=None, pad_edge=False)
    for row in TOPICS[topic]():
        table.add_row(*row)
    Console(markup=False, highlight=False, emoji=False).print(table)


def print_datasets(sources: Sequence[str], download: bool, skip_corrupt: bool) -> int:
    """Check these datasets, or else all the named ones, and return the exit status."""
    from sslbench.data.catalogue import catalogue
    from sslbench.data.sources import dataset_name, dataset_names

    if download and not sources:
        raise UsageError(
            "Name the datasets to fetch, as in 'sslbench data cifar10 pets --download'. "
            "Together they are well over 100 GB."
        )
    if not sources or any(map(dataset_name, sources)):
        logger.info(f"Data root: {data_root()} (change it with --data-root or {DATA_VARIABLE})")
    findings = [_examine(source, download, skip_corrupt) for source in sources or dataset_names()]
    if not sources:
        table = Table("Dataset", "Status", Column("Details", overflow="fold"), box=None)
        for name, status, detail in findings:
            shown = catalogue()[name].in_brief() if status == "absent" else printable(detail)
            table.add_row(name, status, shown)
        Console(markup=False, highlight=False, emoji=False).print(table)
        logger.info("'sslbench data NAME' tells how to get one, and --download fetches it.")
        return 0
    for name, status, detail in findings:
        print(printable(f"{name} ({status}): {detail}"))
    statuses = {status for _, status, _ in findings}
    if "failed" in statuses:
        return 1
    return 2 if "broken" in statuses or (download and "absent" in statuses) else 0


def _examine(source: str, download: bool, skip_corrupt: bool) -> tuple[str, str, str]:
    """A dataset's name, status and counts. Only a fault in the user's own files is raised."""
    from sslbench.data.sources import DatasetAbsent, dataset_name, open_dataset

    try:
        dataset = open_dataset(source, download=download, skip_corrupt=skip_corrupt)
    except (UsageError, RunError) as error:
        if (name := dataset_name(source)) is None:
            raise
        status = "broken" if isinstance(error, UsageError) else "failed"
        return name, "absent" if isinstance(error, DatasetAbsent) else status, str(error)
    short = {key: f" of {official:,}" for key, (_, official) in dataset.partial_splits.items()}
    facts = [f"{key} {len(split):,}{short.get(key, '')}" for key, split in dataset.splits.items()]
    if "train" in dataset.splits:
        facts.append(f"{len(dataset.classes):,} classes" if dataset.classes else "no labels")
    if dataset.skipped_images:
        facts.append(f"{dataset.skipped_images:,} unreadable left out")
    facts += [f"no {key} ({hint})" for key, hint in dataset.hints.items()]
    return dataset.name, "subset" if dataset.is_subset else "ready", ", ".join(facts)
