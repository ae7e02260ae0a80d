"""Which scores may be ranked together, and what a reader must be told of the rest."""

import json
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

from sslbench.reporting.table import Protocol
from sslbench.runtime.errors import UsageError
from sslbench.runtime.settings import flatten
from sslbench.schema import Result, Score

_MOST_REASONS = 3
T = TypeVar("T")


STANDARD: dict[str, Any] = {
    "mean": [0.485, 0.456, 0.406],
    "std": [0.229, 0.224, 0.225],
    "precision": "float32",
}
"""The conditions of the published protocols. Any other is standard when it is not set."""


class _Departure(NamedTuple):
    """A condition in which one score differs from the others of its protocol."""

    key: str
    own: Any
    usual: Any
    """None where it is not set, or where the others have no one value."""


def find_protocols(results: Mapping[str, Result]) -> list[Protocol]:
    """Every finished score under its protocol, with each benchmark's datasets side by side."""
    found: dict[str, dict[str, dict[Hashable, Protocol]]] = defaultdict(lambda: defaultdict(dict))
    for name, result in results.items():
        for score in result.scores:
            if score.status != "ok":
                continue
            key = (score.version, score.fingerprint, _frozen(score.settings))
            variants = found[score.benchmark][score.dataset]
            protocol = variants.setdefault(key, Protocol(score.benchmark, score.dataset))
            if protocol.scores.setdefault(name, score) is not score:
                raise UsageError(
                    f"The file of '{name}' holds {score.benchmark} on {score.dataset} twice, with "
                    "the same settings. Delete one of the two."
                )
    protocols: list[Protocol] = []
    for datasets in found.values():
        for variants in datasets.values():
            _tell_apart(list(variants.values()))
            protocols += variants.values()
    return protocols


def _frozen(value: Any) -> Hashable:
    """Hashable, and equal whatever the order of keys or the spelling of 1 and 1.0."""
    if isinstance(value, dict):
        return frozenset((key, _frozen(item)) for key, item in value.items())
    return tuple(map(_frozen, value)) if isinstance(value, list) else value


def _tell_apart(variants: list[Protocol]) -> None:
    if len(variants) == 1:
        return
    choices = [
        flatten(score.settings) | {"version": score.version, "data fingerprint": score.fingerprint}
        for score in (protocol.example for protocol in variants)
    ]
    differing = _differing_keys(choices)
    for number, (protocol, chosen) in enumerate(zip(variants, choices, strict=True), start=1):
        protocol.variant = f"({number})"
        if fingerprint := protocol.example.fingerprint:
            chosen["data fingerprint"] = short_hash(fingerprint)
        else:
            del chosen["data fingerprint"]
        facts = (
            describe({key: chosen[key]}) if key in chosen else f"no {key}" for key in differing
        )
        protocol.notes.append(
            f"{protocol.label} is ranked apart, as the protocols differ. It has {', '.join(facts)}."
        )


def _differing_keys(mappings: list[dict[str, Any]]) -> list[str]:
    keys = dict.fromkeys(key for mapping in mappings for key in mapping)
    return [key for key in keys if len({_frozen(mapping.get(key)) for mapping in mappings}) > 1]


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
                departures[name].append(_Departure(key, own, usual))
    return departures


def majority(values: list[T]) -> T | None:
    """The value that more than half have, if there is one."""
    [(commonest, count)] = Counter(map(_frozen, values)).most_common(1)
    return next(v for v in values if _frozen(v) == commonest) if 2 * count > len(values) else None


def _sentence(departures: list[_Departure]) -> str:
    own = describe({d.key: d.own for d in departures})
    usual = describe({d.key: d.usual for d in departures if d.usual is not None})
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
                models[score.status, f"{score.benchmark} on {score.dataset}", reason][name] = None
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
