"""The CARP paper's scores, beside measurements of the same protocol on the same data."""

import csv
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

from sslbench.files import read_text
from sslbench.releases import RELEASES
from sslbench.reporting.inputs import unused_name
from sslbench.reporting.schema import Metric
from sslbench.reporting.table import Cell, Protocol, Row, Table
from sslbench.settings import flatten, read_yaml

_Key = tuple[str, str, str]
"""Benchmark, dataset and metric."""


class _Model(NamedTuple):
    """As published.csv spells it. The draft's checkpoints need not be the paper's."""

    method: str
    epochs: str
    multicrop: str
    is_draft: bool

    @property
    def name(self) -> str:
        parts = [
            self.method,
            self.epochs and f"{self.epochs}ep",
            "multi-crop" if self.multicrop == "yes" else "",
            "(draft)" if self.is_draft else "(published)",
        ]
        return " ".join(part for part in parts if part)


def attach_published(table: Table) -> None:
    """Add published rows, and to each official release its published values."""
    paper = read_yaml(Path(__file__).with_suffix(".yaml"))
    scores = _read_scores(paper["notes"])
    datasets = {(benchmark, dataset) for benchmark, dataset, _ in scores}
    accepted = []
    for protocol in dict.fromkeys(column.protocol for column in table.columns):
        if (protocol.benchmark, protocol.dataset) not in datasets:
            continue
        settings = paper["settings"][protocol.benchmark]
        if why := _objection(protocol, settings["all"] | settings.get(protocol.dataset, {})):
            table.notes.append(f"No published scores beside {protocol.label}: {why}.")
        else:
            accepted.append(protocol)
    rows: dict[_Model, Row] = {}
    taken = {row.name for row in table.rows}
    for column in table.columns:
        if column.protocol in accepted:
            key = (column.protocol.benchmark, column.protocol.dataset, column.metric)
            for model, cell in scores.get(key, {}).items():
                row = rows.setdefault(model, Row(unused_name(model.name, taken), "published"))
                row.cells[column] = cell
    table.published = sorted(rows.values(), key=lambda row: row.name.lower())
    for row in table.rows:
        table.notes += _attach_to_release(row, rows, paper["conditions"])
    table.notes.append(
        "Published scores are for ResNet-50, and are left out of tests, ranks and averages."
        if rows
        else "No published score applies. They need the paper's settings on a complete named "
        "dataset, such as cifar10."
    )


def _read_scores(remarks: list[dict[str, Any]]) -> dict[_Key, dict[_Model, Cell]]:
    """The paper repeats some scores; the first source is kept."""
    scores: dict[_Key, dict[_Model, Cell]] = defaultdict(dict)
    for line in csv.DictReader(read_text(Path(__file__).with_suffix(".csv")).splitlines()):
        model = _Model(line["method"], line["epochs"], line["multicrop"], "draft" in line["source"])
        key = (line["protocol"], line["dataset"], line["metric"])
        notes = [f"Published in {line['source']}."]
        notes += [remark["text"] for remark in remarks if remark["where"].items() <= line.items()]
        cell = Cell(Metric(value=float(line["value"])), source=line["source"], notes=notes)
        scores[key].setdefault(model, cell)
    return scores


def _objection(protocol: Protocol, paper: dict[str, object]) -> str | None:
    coverages = {score.coverage for score in protocol.scores.values()}
    if coverages != {"complete"}:
        return (
            "it is a subset"
            if "subset" in coverages
            else "it was read as your own files, not as the named dataset"
        )
    if any(score.skipped_images for score in protocol.scores.values()):
        return "images were left out"
    own = flatten(protocol.example.settings)
    if differing := [key for key, value in flatten(paper).items() if own.get(key) != value]:
        return f"the paper has other settings ({', '.join(differing)})"
    return None


def _attach_to_release(row: Row, published: dict[_Model, Row], usual: dict[str, Any]) -> list[str]:
    """Give an official release its published values, and say whose they are."""
    measured = next(iter(row.results.values())).model
    release = RELEASES.get(measured.release or "")
    if release is None or (which := release.published) is None:
        return []
    spelt = {True: "yes", False: "no"}
    paper = _Model(
        which.method, str(which.epochs), spelt[which.multicrop ^ which.misprinted], False
    )
    draft = paper._replace(multicrop=spelt[which.multicrop], is_draft=True)
    # The draft quotes the same releases as the paper, but its CARP models are other checkpoints.
    models = [paper] if which.method == "CARP" else [paper, draft]
    expected = usual | release.settings
    twins: dict[str, None] = {}
    altered: dict[str, None] = {}
    for twin in filter(None, map(published.get, models)):
        for column, cell in row.cells.items():
            if column not in twin.cells or cell.published is not None:
                continue
            own = column.protocol.scores[next(iter(row.results))].conditions
            if changes := [key for key in usual if own.get(key, expected[key]) != expected[key]]:
                altered |= dict.fromkeys(changes)
            else:
                cell.published = twin.cells[column].metric.value
                cell.source = twin.cells[column].source
                twins[twin.name] = None
    branch = f" (branch {measured.branch})" if measured.branch else ""
    notes = [f"The gap of {row.name}{branch} is to {', else '.join(twins)}."] if twins else []
    if altered:
        notes.append(f"No gap where {row.name} ran with another {', '.join(altered)}.")
    return notes
