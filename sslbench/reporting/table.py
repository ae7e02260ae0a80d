"""A comparison, before it is given a format: models in rows, metrics in columns."""

from dataclasses import dataclass, field
from typing import Literal

from sslbench.reporting.statistics import ALPHA, Difference
from sslbench.schema import COLLAPSED_SHARE, Budget, Metric, Result, Score

Standing = Literal["best", "tied", "worse", "untested"]


@dataclass(eq=False)
class Protocol:
    """The scores, by model, that share a benchmark, version, data and settings.

    Attributes:
        variant: a number in brackets when that benchmark and dataset have several protocols.
    """

    benchmark: str
    dataset: str
    scores: dict[str, Score] = field(default_factory=dict)
    variant: str = ""
    notes: list[str] = field(default_factory=list)

    @property
    def example(self) -> Score:
        return next(iter(self.scores.values()))

    @property
    def data_label(self) -> str:
        return f"{self.dataset} {self.variant}".rstrip()

    @property
    def label(self) -> str:
        return f"{self.benchmark} on {self.data_label}"


@dataclass(eq=False)
class Column:
    """One metric of a protocol.

    Attributes:
        reference: the row that differences are taken from: the baseline, else the leader.
    """

    protocol: Protocol
    metric: str
    unit: str
    is_shown: bool
    reference: str | None = None

    @property
    def is_ranked(self) -> bool:
        """Only percentages are better when higher; an effective rank or a count is not."""
        return self.unit == "%"

    @property
    def label(self) -> str:
        return f"{self.protocol.benchmark} {self.protocol.data_label} {self.metric}"


@dataclass(frozen=True)
class Verdict:
    """A tested difference, with its p-value after Holm's correction."""

    test: Difference
    p_value: float

    @property
    def is_significant(self) -> bool:
        return self.p_value < ALPHA


@dataclass(eq=False)
class Cell:
    """One row's value in one column.

    Attributes:
        seeds: the runs' values when ``metric`` is their mean, and ``spread`` their deviation.
        is_collapsed: its features had collapsed, so it is neither tested nor ranked.
        is_doubtful: leading, or tying with the leader, says nothing in its favour.
        difference, verdict: against the column's reference.
        published, source: the published value of the same release, and where it was printed.
    """

    metric: Metric
    seeds: list[float] = field(default_factory=list)
    spread: float | None = None
    is_collapsed: bool = False
    is_doubtful: bool = False
    standing: Standing | None = None
    difference: float | None = None
    verdict: Verdict | None = None
    published: float | None = None
    source: str | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def is_top(self) -> bool:
        """Whether it is set in bold."""
        return self.standing in ("best", "tied") and not self.is_doubtful

    @property
    def gap(self) -> float | None:
        return None if self.published is None else self.metric.value - self.published


@dataclass(eq=False)
class Row:
    """A model, a group of seeds, one run of such a group, or a published model."""

    name: str
    kind: Literal["model", "group", "run", "published"]
    results: dict[str, Result] = field(default_factory=dict)
    cells: dict[Column, Cell] = field(default_factory=dict)
    runs: list["Row"] = field(default_factory=list)
    average: float | None = None
    mean_rank: float | None = None
    budget: Budget | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def caveats(self) -> list[str]:
        """The footnotes of the model itself, whatever the benchmark."""
        models = [result.model for result in self.results.values()]
        caveats = [f"Caveat: {model.caveat.rstrip('.')}." for model in models if model.caveat]
        caveats += [f"Its training started from the weights {m.init}." for m in models if m.init]
        if count := sum(model.has_collapsed for model in models):
            seeds = f" in {count} of {len(models)} seeds" if count < len(models) else ""
            share = f"over {COLLAPSED_SHARE:.0%} of the images"
            caveats.append(f"Training collapsed{seeds}: one prototype takes {share}.")
        return [*dict.fromkeys(caveats), *self.notes]

    def unfinished(self, protocol: Protocol) -> Score | None:
        """The skipped or failed score, if any, that explains an empty cell."""
        for result in self.results.values():
            for score in result.scores:
                pair = (score.benchmark, score.dataset)
                if score.status != "ok" and pair == (protocol.benchmark, protocol.dataset):
                    return score
        return None


@dataclass
class Table:
    """``rows`` are measured, and ordered best first. ``columns`` include those not shown."""

    protocols: list[Protocol]
    columns: list[Column]
    rows: list[Row]
    published: list[Row]
    baseline: str | None
    notes: list[str]
    shows_budget: bool = False

    @property
    def shown(self) -> list[Column]:
        return [column for column in self.columns if column.is_shown]
