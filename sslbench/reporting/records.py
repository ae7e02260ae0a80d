"""The table for programs and spreadsheets: records, JSON and CSV."""

import json
from typing import Any

from sslbench.reporting.escaping import csv_table, one_line
from sslbench.reporting.table import Cell, Column, Row, Table
from sslbench.schema import Budget

_CSV_DETAILS = (
    "low", "high", "spread", "standing", "difference", "difference_low", "difference_high",
    "significant", "gap",
)  # fmt: skip


def to_records(table: Table) -> list[dict[str, Any]]:
    """One record per row and metric, shown or not. A group's runs follow it."""
    return [
        _record(member, column, member.cells[column]) | {"group": row.name if row.runs else None}
        for row in table.rows + table.published
        for member in [row, *row.runs]
        for column in table.columns
        if column in member.cells
    ]


def _record(row: Row, column: Column, cell: Cell) -> dict[str, Any]:
    verdict = cell.verdict
    is_reference = row.name == column.reference
    return {
        "model": row.name,
        "benchmark": column.protocol.benchmark,
        "dataset": column.protocol.dataset,
        "metric": column.metric,
        "value": cell.metric.value,
        "low": cell.metric.low,
        "high": cell.metric.high,
        "difference": cell.difference,
        "significant": verdict.is_significant if verdict else False if is_reference else None,
        "reference": None if cell.difference is None else column.reference,
        "difference_low": verdict and verdict.test.low,
        "difference_high": verdict and verdict.test.high,
        "p_value": verdict and verdict.p_value,
        "standing": cell.standing,
        "unit": column.unit,
        "variant": column.protocol.variant.strip("()") or None,
        "kind": row.kind,
        "seeds": len(cell.seeds) or None,
        "spread": cell.spread,
        "gap": cell.gap,
        "source": cell.source,
        **_budget(row),
        "notes": row.caveats + column.protocol.notes + cell.notes,
    }


def _budget(row: Row) -> dict[str, Any]:
    return {f"budget_{key}": getattr(row.budget, key, None) for key in Budget.model_fields}


def to_json(table: Table) -> str:
    return json.dumps(to_records(table), indent=2) + "\n"


def to_csv(table: Table) -> str:
    """A line per model: the values and averages, then the details that any value has."""
    rows, shown = table.rows + table.published, table.shown
    records = [{c: _record(row, c, row.cells[c]) for c in shown if c in row.cells} for row in rows]

    def field(column: Column, key: str) -> list[Any]:
        return [record[column][key] if column in record else None for record in records]

    budget_keys = list(_budget(rows[0])) if table.shows_budget else []
    columns = [("model", [row.name for row in rows])]
    columns += [(column.label, field(column, "value")) for column in shown]
    optional: list[tuple[str, list[Any]]] = [
        ("average", [row.average for row in rows]),
        ("mean rank", [row.mean_rank for row in rows]),
        ("seeds", [len(row.runs) or None for row in rows]),
        *((key, [_budget(row)[key] for row in rows]) for key in budget_keys),
        *((f"{c.label} {key}", field(c, key)) for c in shown for key in _CSV_DETAILS),
        ("notes", [_notes(row, shown) or None for row in rows]),
    ]
    columns += [(name, values) for name, values in optional if set(values) != {None}]
    lines = zip(*([name, *values] for name, values in columns), strict=True)
    return csv_table(map(_for_spreadsheet, line) for line in lines)


def _notes(row: Row, columns: list[Column]) -> str:
    places: dict[str, dict[str, None]] = {}
    for column in columns:
        protocol = column.protocol
        if column in row.cells:
            notes = protocol.notes + row.cells[column].notes
        else:
            score = row.unfinished(protocol)
            notes = [f"{score.status.capitalize()}: {score.reason}"] if score else []
        for note in notes:
            places.setdefault(note, {})[f"{protocol.benchmark} {protocol.data_label}"] = None
    placed = [f"[{', '.join(where)}] {note}" for note, where in places.items()]
    return " ".join(row.caveats + placed)


def _for_spreadsheet(value: Any) -> Any:
    if isinstance(value, float):
        return round(value, 4) if abs(value) >= 0.1 else float(f"{value:.4g}")
    return one_line(value) if isinstance(value, str) else value
