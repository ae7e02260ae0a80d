"""A measured figure with its target, as text and as a Markdown table."""

import operator
from collections.abc import Iterable
from dataclasses import dataclass, field
from statistics import median
from typing import Literal

_RELATIONS = {
    "at least": operator.ge,
    "over": operator.gt,
    "at most": operator.le,
    "under": operator.lt,
}
Target = tuple[Literal["at least", "over", "at most", "under"], float]


@dataclass
class Timing:
    """One side's seconds in each round, and the most memory that it added."""

    seconds: list[float] = field(default_factory=list)
    peak_bytes: int = 0


@dataclass
class Figure:
    """``values`` has one entry for each round. Their median is held to the target."""

    work: str
    quantity: str
    values: list[float]
    unit: str
    target: Target | None
    sides: dict[str, Timing] = field(default_factory=dict)
    note: str = ""
    is_check: bool = False
    """A miss is then a wrong answer, and fails the command."""

    @property
    def is_met(self) -> bool | None:
        if self.target is None:
            return None
        return bool(_RELATIONS[self.target[0]](median(self.values), self.target[1]))

    @property
    def measured(self) -> str:
        text = _number(median(self.values)) + self.unit
        if len(self.values) == 1:
            return text
        low, high = _number(min(self.values)), _number(max(self.values))
        return f"{text} ({low} to {high}, n = {len(self.values)})"

    @property
    def verdict(self) -> str:
        if self.target is None:
            return "no target"
        relation, bound = self.target
        return f"{relation} {_number(bound)}{self.unit}: {'met' if self.is_met else 'missed'}"

    @property
    def costs(self) -> str:
        return "; ".join(
            f"{name} {_number(median(side.seconds))} s, {side.peak_bytes / 1e6:,.0f} MB"
            for name, side in self.sides.items()
        )

    def __str__(self) -> str:
        head = f"{self.work}: {self.quantity} {self.measured} [{self.verdict}]"
        return "\n    ".join(filter(None, [head, self.costs, self.note]))


def markdown(figures: Iterable[Figure]) -> str:
    lines = ["| Work | Figure | Measured | Target | Time and peak memory |", "|---" * 5 + "|"]
    previous, notes = None, []
    for figure in figures:
        work, previous = "" if figure.work == previous else figure.work, figure.work
        cells = (work, figure.quantity, figure.measured, figure.verdict, figure.costs)
        lines.append(f"| {' | '.join(cells)} |")
        if figure.note:
            notes.append(f"- {figure.work}: {figure.note}")
    return "\n".join([*lines, "", *notes]).rstrip()


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
