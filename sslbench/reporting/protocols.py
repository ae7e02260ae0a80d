"""Which scores may be ranked together, and what a reader must be told of the rest."""

import json
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping
from typing import Any

from sslbench.errors import UsageError
from sslbench.reporting.schema import Result, Score
from sslbench.reporting.table import Protocol
from sslbench.settings import flatten

_MOST_REASONS = 3


def find_protocols(results: Mapping[str, Result]) -> list[Protocol]:
    """Every finished score under its protocol, with each benchmark's datasets side by side."""
    found: dict[str, dict[str, dict[Hashable, Protocol]]] = defaultdict(lambda: defaultdict(dict))
    for name, result in results.items():
        for score in result.scores:
            if score.status != "ok" or not score.metrics:
                continue
            key = (score.version, score.fingerprint, _frozen(score.settings))
            variants = found[score.benchmark][score.dataset]
            protocol = variants.setdefault(key, Protocol(score.benchmark, score.dataset))
            if protocol.scores.setdefault(name, score) is not score:
                raise UsageError(
                    f"The file of '{name}' holds {score.benchmark} on {score.dataset} twice, with "
                    "the same settings. Delete one of the two."
                )
    protocols = []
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
        if chosen["data fingerprint"]:
            chosen["data fingerprint"] = short_hash(chosen["data fingerprint"])
        protocol.notes.append(
            f"{protocol.benchmark} on {protocol.data_label} is ranked apart, as the protocols "
            f"differ. It has {describe({key: chosen.get(key) for key in differing})}."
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


def caveats(protocol: Protocol) -> dict[str, list[str]]:
    """For each model, the footnotes of its score."""
    conditions = {name: flatten(score.conditions) for name, score in protocol.scores.items()}
    usual = {}
    for key in _differing_keys(list(conditions.values())):
        values = [condition.get(key) for condition in conditions.values()]
        commonest = Counter(map(_frozen, values)).most_common(1)[0][0]
        usual[key] = next(value for value in values if _frozen(value) == commonest)
    notes = {}
    for name, score in protocol.scores.items():
        notes[name] = _own_caveats(score)
        if own := {k: v for k in usual if (v := conditions[name].get(k)) != usual[k]}:
            others = describe({key: usual[key] for key in own})
            notes[name].append(f"Run with {describe(own)}, where others have {others}.")
    return notes


def _own_caveats(score: Score) -> list[str]:
    notes = []
    if score.coverage == "subset":
        notes.append(f"On a subset of {score.dataset}, not the complete dataset.")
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
