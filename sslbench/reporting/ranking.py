"""Leaders, ties, differences, averages and mean ranks."""

from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from itertools import combinations
from math import comb, inf
from statistics import fmean

from sslbench.reporting.statistics import holm, seed_test
from sslbench.reporting.table import Cell, Column, Row, Verdict

MEAN_OF_EIGHT = "mean_of_8"
_WEAK_TIE = "Tied only for want of seeds: each run, taken alone, is significantly lower."
Pair = tuple[Cell, Cell]


def judge(column: Column, rows: list[Row], baseline: str | None) -> None:
    """Fill in each cell's standing, and its difference from the baseline or the leader."""
    cells = {row.name: row.cells[column] for row in rows if column in row.cells}
    verdicts: dict[Pair, Verdict] = {}
    if column.is_ranked and len(cells) > 1:
        # The leader is picked after the fact, so any of the pairs could have been tested.
        family = comb(len(cells), 2)
        for cell in cells.values():
            cell.standing = "untested"
        if sound := {name: cell for name, cell in cells.items() if not cell.is_collapsed}:
            column.reference = max(sound, key=lambda name: sound[name].metric.value)
            leader = cells[column.reference]
            leader.standing = "best"
            verdicts = _against(leader, list(cells.values()), family)
            for (cell, _), verdict in verdicts.items():
                cell.standing = "worse" if verdict.is_significant else "tied"
            for row in rows:
                _note_weak_tie(row, column, leader, family)
        if len({cell.metric.value for cell in cells.values()}) == 1:
            for cell in cells.values():
                cell.is_doubtful = True
    if baseline is not None:
        column.reference = baseline if baseline in cells else None
        if column.reference is not None:
            verdicts = _against(cells[baseline], list(cells.values()), family=len(cells) - 1)
    if column.reference is not None:
        reference = cells[column.reference]
        for cell in cells.values():
            cell.difference = cell.metric.value - reference.metric.value
            cell.verdict = verdicts.get((cell, reference))


def _note_weak_tie(row: Row, column: Column, leader: Cell, family: int) -> None:
    """A few seeds that vary much can tie with any score, which `=` alone would not tell."""
    runs = [run.cells[column] for run in row.runs if column in run.cells]
    if runs and row.cells[column].standing == "tied":
        verdicts = _against(leader, runs, family).values()
        if sum(v.is_significant and v.test.value < 0 for v in verdicts) == len(runs):
            row.cells[column].notes.append(_WEAK_TIE)
            row.cells[column].is_doubtful = True


def _against(reference: Cell, cells: list[Cell], family: int) -> dict[Pair, Verdict]:
    return _test([(cell, reference) for cell in cells if cell is not reference], family)


def _test(pairs: list[Pair], family: int) -> dict[Pair, Verdict]:
    pairs = [(a, b) for a, b in pairs if not (a.is_collapsed or b.is_collapsed)]
    tests = {
        (a, b): test for a, b in pairs if (test := seed_test(a.metric, b.metric, a.seeds, b.seeds))
    }
    p_values = holm([test.p_value for test in tests.values()], family)
    return {pair: Verdict(tests[pair], p) for pair, p in zip(tests, p_values, strict=True)}


def summarise(columns: list[Column], rows: list[Row]) -> list[str]:
    """Give the rows an average and a mean rank, order them by it, and say what it covers."""
    tasks: dict[tuple[str, str], list[Column]] = defaultdict(list)
    left_out: dict[tuple[str, str], None] = {}
    for column in filter(_is_counted, columns):
        task = (column.protocol.benchmark, column.protocol.dataset)
        if all(_is_whole(row, column) for row in rows):
            tasks[task].append(column)
        else:
            left_out[task] = None
    shared = [column for task in tasks.values() for column in task]
    if len(shared) < 2:
        for first in (shared or [column for column in columns if column.is_shown])[:1]:
            rows.sort(key=lambda row: -row.cells[first].metric.value if first in row.cells else inf)
        why = "No average, as fewer than two of these scores can be compared across all models."
        return [why] if left_out else []
    values = {column: sorted(row.cells[column].metric.value for row in rows) for column in shared}
    for row in rows:
        own = {column: row.cells[column].metric.value for column in shared}
        row.average = fmean(fmean(own[column] for column in task) for task in tasks.values())
        if len(rows) > 1:
            ranks = {column: _rank(own[column], values[column]) for column in shared}
            row.mean_rank = fmean(
                fmean(ranks[column] for column in task) for task in tasks.values()
            )
    rows.sort(key=lambda row: -(row.average or 0))
    note = (
        "Averages weigh each benchmark and dataset alike, use only percentages, and are not tested."
    )
    if missing := [" on ".join(task) for task in left_out if task not in tasks]:
        note += f" Left out, as not all models have the same protocol: {', '.join(missing)}."
    mixed = [task for task, own in tasks.items() if len({column.protocol for column in own}) > 1]
    if listed := ", ".join(" on ".join(task) for task in mixed):
        note += f" Counted as the mean of several settings or versions of the data: {listed}."
    return [note]


def _is_counted(column: Column) -> bool:
    return column.is_shown and column.is_ranked and column.protocol.dataset != MEAN_OF_EIGHT


def _is_whole(row: Row, column: Column) -> bool:
    return all(column in run.cells for run in row.runs or [row])


def _rank(value: float, ascending: list[float]) -> float:
    """1 for the highest. Equal values share their places."""
    return len(ascending) - (bisect_left(ascending, value) + bisect_right(ascending, value) - 1) / 2


def head_to_head(
    columns: list[Column], rows: list[Row], most: int
) -> dict[tuple[Row, Row], Counter[str]]:
    """For each ordered pair of the first ``most`` rows, its count of `win`, `tie` and `loss`."""
    counts: dict[tuple[Row, Row], Counter[str]] = defaultdict(Counter)
    for column in filter(_is_counted, columns):
        owners = {row.cells[column]: row for row in rows[:most] if column in row.cells}
        descending = sorted(owners, key=lambda cell: -cell.metric.value)
        family = comb(sum(column in row.cells for row in rows), 2)
        for (a, b), verdict in _test(list(combinations(descending, 2)), family).items():
            # Holm over every pair can find a little more; the leaderboard's ties stay ties.
            is_tie = not verdict.is_significant or {a.standing, b.standing} == {"best", "tied"}
            counts[owners[a], owners[b]]["tie" if is_tie else "win"] += 1
            counts[owners[b], owners[a]]["tie" if is_tie else "loss"] += 1
    return counts
