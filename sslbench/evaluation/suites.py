"""Which benchmarks a ``--suite`` means, with their datasets and settings."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Any

import yaml
from pydantic.alias_generators import to_snake

from sslbench.data.dataset import Dataset
from sslbench.encoders.encoder import EncoderSettings
from sslbench.encoders.inference import ExtractionSettings
from sslbench.evaluation.benchmark import Benchmark, ImageBenchmark
from sslbench.runtime import plugins
from sslbench.runtime.code_hash import code_hash
from sslbench.runtime.errors import UsageError, unknown_name
from sslbench.runtime.log import logger
from sslbench.runtime.settings import (
    Settings,
    flatten,
    merge,
    setting_keys,
    unknown_setting,
    validate,
)

_OTHER_GROUPS: dict[str, type[Settings]] = {
    "encoder": EncoderSettings,
    "extraction": ExtractionSettings,
}


@cache
def catalogue() -> dict[str, Any]:
    """The content of ``benchmarks/suites.yaml``."""
    text = files("sslbench.benchmarks").joinpath("suites.yaml").read_text(encoding="utf-8")
    return dict(yaml.safe_load(text))


@dataclass(frozen=True)
class Entry:
    """One benchmark of a suite, with what the user set for it."""

    name: str
    kind: type[Benchmark]
    overrides: Mapping[str, Any]

    @property
    def datasets(self) -> list[str]:
        """The named datasets on which it runs without ``--data``."""
        return list(catalogue()["datasets"].get(self.name, []))

    def build(self, dataset: Dataset | None = None) -> Benchmark:
        """The benchmark with its defaults, then a named dataset's protocol, then the user's."""
        protocols = catalogue()["protocols"].get(self.name, {})
        protocol = protocols.get(dataset.name, {}) if dataset and dataset.is_named else {}
        values = merge(protocol, self.overrides)
        return self.kind(validate(self.kind.Config, values, f"{self.name}."))


def resolve_suite(suite: str | Iterable[str], overrides: Mapping[str, Any]) -> list[Entry]:
    """The benchmarks that ``suite`` names, once each, with every setting checked."""
    entries: dict[str, Entry] = {}
    for reference in _references(suite):
        kind = plugins.load("benchmark", reference, Benchmark)
        if issubclass(kind, ImageBenchmark):
            code_hash(kind, with_sslbench=True)  # Now, while the files are as they were imported.
        name = to_snake(kind.__name__) if ":" in reference else reference
        taken = {*plugins.registered("benchmark"), *_OTHER_GROUPS, *entries}
        if ":" in reference and name in taken:
            raise UsageError(f"The name '{name}' is taken. Rename the class in {reference}.")
        entries[name] = Entry(name, kind, overrides.get(name, {}))
    _check_groups(overrides, entries)
    for entry in entries.values():
        entry.build()
    return list(entries.values())


def _references(suite: str | Iterable[str]) -> list[str]:
    suites = catalogue()["suites"]
    known = [*suites, *plugins.registered("benchmark")]
    references = []
    for word in (suite if isinstance(suite, str) else ",".join(suite)).split(","):
        word = word.strip()
        if ".py" in word:
            references.append(word)
        elif word.lower() in known:
            references += suites.get(word.lower(), [word.lower()])
        elif word:
            raise unknown_name("benchmark or suite", word, known)
    if not references:
        raise UsageError("--suite names no benchmark. Try --suite all.")
    return list(dict.fromkeys(references))


def _check_groups(overrides: Mapping[str, Any], entries: Mapping[str, Entry]) -> None:
    for group, values in overrides.items():
        if isinstance(values, Mapping) and group in (*entries, *_OTHER_GROUPS):
            continue
        if isinstance(values, Mapping) and group in plugins.registered("benchmark"):
            Entry(group, plugins.load("benchmark", group, Benchmark), values).build()
            logger.warning(
                f"The settings of {group} have no effect, since --suite does not include it."
            )
            continue
        kinds = _OTHER_GROUPS | {name: entry.kind.Config for name, entry in entries.items()}
        known = [key for name, kind in kinds.items() for key in setting_keys(kind, f"{name}.")]
        raise unknown_setting(next(iter(flatten({group: values})), group), known)
