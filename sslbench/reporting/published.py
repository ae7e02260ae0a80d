"""The CARP paper's scores, beside measurements of the same protocol on the same data."""

import csv
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from sslbench.encoders.releases import RELEASES
from sslbench.files import read_text
from sslbench.reporting.inputs import unused_name
from sslbench.reporting.schema import Metric
from sslbench.reporting.table import Cell, Column, Protocol, Row, Table
from sslbench.settings import flatten, read_yaml

_CAVEATS = {
    "fewshot_linear": "The official code draws a subset on each GPU, so these scores probably had "
    "more than n images per class.",
}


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
    scores = _read_scores()
    datasets = {(benchmark, dataset) for benchmark, dataset, _ in scores}
    paper = read_yaml(Path(__file__).with_suffix(".yaml"))
    accepted = []
    for protocol in table.protocols:
        if (protocol.benchmark, protocol.dataset) not in datasets:
            continue
        settings = paper[protocol.benchmark]["all"] | paper[protocol.benchmark].get(
            protocol.dataset, {}
        )
        if why := _objection(protocol, settings):
            table.notes.append(
                f"No published scores beside {protocol.benchmark} on {protocol.data_label}: {why}."
            )
        else:
            accepted.append(protocol)
    rows: dict[_Model, Row] = {}
    for column in table.columns:
        if column.protocol in accepted:
            key = (column.protocol.benchmark, column.protocol.dataset, column.metric)
            for model, (value, source) in scores.get(key, {}).items():
                name = unused_name(model.name, [row.name for row in table.rows])
                row = rows.setdefault(model, Row(name, "published"))
                row.cells[column] = _cell(column, value, source)
    table.published = sorted(rows.values(), key=lambda row: row.name.lower())
    for row in table.rows:
        _attach_to_release(row, rows)
    table.notes.append(
        "Published scores are for ResNet-50, and are left out of tests, ranks and averages."
        if rows
        else "No published score applies. They need the paper's settings on a complete named "
        "dataset, such as cifar10."
    )


def _read_scores() -> dict[tuple[str, str, str], dict[_Model, tuple[float, str]]]:
    """By benchmark, dataset and metric. The paper repeats some; the first source is kept."""
    scores: dict[tuple[str, str, str], dict[_Model, tuple[float, str]]] = defaultdict(dict)
    for line in csv.DictReader(read_text(Path(__file__).with_suffix(".csv")).splitlines()):
        model = _Model(line["method"], line["epochs"], line["multicrop"], "draft" in line["source"])
        key = (line["protocol"], line["dataset"], line["metric"])
        scores[key].setdefault(model, (float(line["value"]), line["source"]))
    return scores


def _objection(protocol: Protocol, paper: dict[str, object]) -> str | None:
    coverages = {score.coverage for score in protocol.scores.values()}
    if coverages != {"complete"}:
        return "it is a subset" if "subset" in coverages else "it is not the named dataset"
    if any(score.skipped_images for score in protocol.scores.values()):
        return "images were left out"
    own = flatten(protocol.example.settings)
    if differing := [key for key, value in flatten(paper).items() if own.get(key) != value]:
        return f"the paper has other settings ({', '.join(differing)})"
    return None


def _cell(column: Column, value: float, source: str) -> Cell:
    notes = [f"Published in {source}."]
    if caveat := _CAVEATS.get(column.protocol.benchmark):
        notes.append(caveat)
    return Cell(Metric(value=value), source=source, notes=notes)


def _attach_to_release(row: Row, published: dict[_Model, Row]) -> None:
    release = RELEASES.get(next(iter(row.results.values())).model.release or "")
    if release is None or (which := release.published) is None:
        return
    model = _Model(which.method, str(which.epochs), "yes" if which.multicrop else "no", False)
    # The draft quotes the same releases as the paper, but its CARP models are other checkpoints.
    models = [model] if which.method == "CARP" else [model._replace(is_draft=True), model]
    for twin in filter(None, map(published.get, models)):
        for column in twin.cells.keys() & row.cells.keys():
            row.cells[column].published = twin.cells[column].metric.value
            row.cells[column].source = twin.cells[column].source
