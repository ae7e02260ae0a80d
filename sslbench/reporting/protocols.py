"""Which scores may be ranked together, and what a reader must be told of the rest."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from sslbench.reporting.table import BETTER, Protocol, task_of
from sslbench.runtime.errors import UsageError
from sslbench.runtime.settings import flatten
from sslbench.schema import Result, Score

_IDENTITY = ("version", "fingerprint", "settings")
_MOST_REASONS = 3
T = TypeVar("T")

STANDARD: dict[str, Any] = {
    "mean": [0.485, 0.456, 0.406],
    "std": [0.229, 0.224, 0.225],
    "precision": "float32",
}
"""The conditions of the published protocols. Any other is standard when it is not set."""

_Departure = tuple[str, Any, Any]
"""A condition, a score's value of it, and the others' value: None if they have no one value."""


def find_protocols(results: Mapping[str, Result]) -> list[Protocol]:
    """Every finished score under its protocol, with each benchmark's datasets side by side."""
    found: dict[str, dict[str, list[Protocol]]] = defaultdict(lambda: defaultdict(list))
    for name, result in results.items():
        for score in result.scores:
            if score.status == "ok":
                _add(name, score, found[score.benchmark][score.dataset])
    tasks = [variants for datasets in found.values() for variants in datasets.values()]
    for variants in tasks:
        if len(variants) > 1:
            _tell_apart(variants)
    return [protocol for variants in tasks for protocol in variants]


def _add(name: str, score: Score, variants: list[Protocol]) -> None:
    scales = {key: (metric.unit, metric.direction) for key, metric in score.metrics.items()}
    for protocol in variants:
        other = protocol.example
        agrees = all(protocol.scales.get(key, scale) == scale for key, scale in scales.items())
        if agrees and all(getattr(score, key) == getattr(other, key) for key in _IDENTITY):
            break
    else:
        variants.append(protocol := Protocol(score.benchmark, score.dataset))
    if name in protocol.scores:
        raise UsageError(
            f"The file of '{name}' holds {protocol.task} twice, with the same settings. "
            "Delete one of the two."
        )
    protocol.scores[name] = score
    protocol.scales |= scales


def _tell_apart(variants: list[Protocol]) -> None:
    choices = [
        flatten(score.settings) | {"version": score.version, "data fingerprint": score.fingerprint}
        for score in (protocol.example for protocol in variants)
    ]
    differing = _differing_keys(choices)
    for number, (protocol, chosen) in enumerate(zip(variants, choices, strict=True), start=1):
        protocol.variant = f"({number})"
        if fingerprint := chosen.pop("data fingerprint"):
            chosen["data fingerprint"] = short_hash(str(fingerprint))
        facts = [describe({k: chosen[k]}) if k in chosen else f"no {k}" for k in differing]
        for metric, (unit, direction) in protocol.scales.items():
            if len({other.scales[metric] for other in variants if metric in other.scales}) > 1:
                way = f"{BETTER[direction]} is better" if direction else "not ranked"
                facts.append(f"{metric} in {unit or 'no unit'} ({way})")
        protocol.notes.append(
            f"{protocol.label} is ranked apart, as the protocols differ. It has {', '.join(facts)}."
        )


def _differing_keys(mappings: list[dict[str, Any]]) -> list[str]:
    keys = dict.fromkeys(key for mapping in mappings for key in mapping)
    return [key for key in keys if any(own.get(key) != mappings[0].get(key) for own in mappings)]


def short_hash(digest: str) -> str:
    return digest if len(digest) <= 24 else digest[:12]


def describe(values: Mapping[str, Any]) -> str:
    return ", ".join(
        f"{key}={value if isinstance(value, str) else json.dumps(value, separators=(',', ':'))}"
        for key, value in flatten(values).items()
    )


def caveats(protocols: Iterable[Protocol]) -> dict[tuple[Protocol, str], list[str]]:
    """The footnotes of each model's score in each protocol.

    What sets a model apart on every benchmark is a note of its own, so a table says it once.
    """
    by_model: dict[str, dict[Protocol, list[_Departure]]] = defaultdict(dict)
    for protocol in protocols:
        for name, departures in _departures(protocol).items():
            by_model[name][protocol] = departures
    notes = {}
    for name, by_protocol in by_model.items():
        everywhere = in_all(by_protocol.values())
        for protocol, departures in by_protocol.items():
            only_here = [departure for departure in departures if departure not in everywhere]
            sentences = [_sentence(part) for part in (everywhere, only_here) if part]
            notes[protocol, name] = _own_caveats(protocol.scores[name]) + sentences
    return notes


def in_all(lists: Iterable[list[T]]) -> list[T]:
    """The items that every list has, in the order of the first."""
    first, *others = list(lists) or [[]]
    return [item for item in first if all(item in other for other in others)]


def _departures(protocol: Protocol) -> dict[str, list[_Departure]]:
    """A score departs from the standard if any has that, and else from what most have."""
    conditions = {
        name: STANDARD | flatten(score.conditions)
        for name, score in protocol.scores.items()
        if score.conditions
    }
    departures: dict[str, list[_Departure]] = {name: [] for name in protocol.scores}
    for key in _differing_keys(list(conditions.values())):
        values = {name: own.get(key) for name, own in conditions.items()}
        usual = STANDARD.get(key)
        if usual not in values.values():
            usual = majority(list(values.values()))
        for name, own in values.items():
            if own != usual and own is not None:
                departures[name].append((key, own, usual))
    return departures


def majority(values: list[T]) -> T | None:
    """The value that more than half have, if there is one."""
    return next((value for value in values if 2 * values.count(value) > len(values)), None)


def _sentence(departures: list[_Departure]) -> str:
    own = describe({key: own for key, own, _ in departures})
    usual = describe({key: usual for key, _, usual in departures if usual is not None})
    return f"Run with {own}, " + (f"where others have {usual}." if usual else "unlike others.")


def _own_caveats(score: Score) -> list[str]:
    notes = score.warnings
    if score.coverage == "subset":
        sizes = ", ".join(
            f"{split} has {size:,} images for the official {official:,}"
            for split, (size, official) in score.partial_splits.items()
        )
        subset = f"On a subset of {score.dataset}"
        notes.append(f"{subset}: {sizes}." if sizes else f"{subset}, not the complete dataset.")
    if score.skipped_images:
        notes.append(f"Unreadable images left out: {score.skipped_images}.")
    if score.fingerprint is None:
        notes.append("No fingerprint shows that the data is the same, so nothing is tested.")
    return notes + score.notes


def unfinished_notes(results: Mapping[str, Result]) -> list[str]:
    """What failed or was skipped, for whom, and why."""
    models: dict[tuple[str, str, str], dict[str, None]] = defaultdict(dict)
    for name, result in results.items():
        for score in result.scores:
            if score.status != "ok":
                reason = (score.reason or "no reason is recorded").rstrip(".")
                models[score.status, task_of(score), reason][name] = None
    reasons: dict[tuple[str, str], dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for (status, what, reason), names in models.items():
        whom = "all models" if len(names) == len(results) > 1 else ", ".join(names)
        reasons[status, whom][reason].append(what)
    notes = []
    for (status, whom), by_reason in reasons.items():
        start = f"{status.capitalize()} for {whom}"
        if status == "skipped" and len(by_reason) > _MOST_REASONS:
            listed = ", ".join(what for whats in by_reason.values() for what in whats)
            notes.append(f"{start}: {listed}. The result files give the reasons.")
        else:
            notes += [f"{start}: {', '.join(whats)}. {why}." for why, whats in by_reason.items()]
    return notes
