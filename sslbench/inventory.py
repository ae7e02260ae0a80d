"""The names that the commands take, each with a description."""

import sys
from collections.abc import Callable, Iterator

from sslbench import plugins

_Rows = Iterator[tuple[str, str]]


def _methods() -> _Rows:
    from sslbench.training.method import Method
    from sslbench.training.recipes import recipe_names

    for name in plugins.registered("method"):
        if name == plugins.canonical_name("method", name):
            kind = plugins.load("method", name, Method)
            caveat = f" It is {kind.caveat}." if kind.caveat else ""
            yield name, f"{_summary(kind)}{caveat} Recipes: {', '.join(recipe_names(kind))}."


def _benchmarks() -> _Rows:
    from sslbench.evaluation.benchmark import Benchmark
    from sslbench.evaluation.suites import catalogue
    from sslbench.settings import setting_keys

    for name in plugins.registered("benchmark"):
        kind = plugins.load("benchmark", name, Benchmark)
        keys = ", ".join(setting_keys(kind.Config))
        yield name, _summary(kind) + (f" Settings: {keys}." if keys else "")
    for name, members in catalogue()["suites"].items():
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
    from rich.console import Console
    from rich.table import Column, Table

    table = Table(Column(topic.capitalize(), no_wrap=True), "", box=None, pad_edge=False)
    for row in TOPICS[topic]():
        table.add_row(*row)
    Console(markup=False, highlight=False, emoji=False).print(table)
