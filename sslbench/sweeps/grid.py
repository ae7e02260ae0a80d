"""A sweep file, and the runs that it stands for."""

import math
import re
from collections import Counter
from itertools import product
from pathlib import Path
from typing import Any

from sslbench.errors import UsageError
from sslbench.settings import Settings, flatten, merge, read_yaml, validate
from sslbench.training.config import with_method_group

_MOST_RUNS = 1000
_LONGEST_NAME = 150


class Evaluation(Settings):
    suite: tuple[str, ...] = ("all",)
    data: tuple[str, ...] | None = None
    """By default, the data that each run was trained on."""
    weights: tuple[str, ...] = ()
    """Further models to evaluate beside the runs, such as ``pixels``."""
    set: dict[str, Any] = {}  # noqa: RUF012 (pydantic copies defaults)


class SweepFile(Settings):
    """Each case is run at each point of the grid, with both laid over ``train``."""

    train: dict[str, Any] = {}  # noqa: RUF012
    cases: dict[str, dict[str, Any]] = {}  # noqa: RUF012
    grid: dict[str, Any] = {}  # noqa: RUF012
    evaluate: Evaluation = Evaluation()


def read_sweep(path: Path) -> SweepFile:
    values = read_yaml(path)
    try:
        return validate(SweepFile, values)
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None


def expand(sweep: SweepFile, overrides: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """The settings of each run, by its name. ``overrides`` apply to all of them."""
    if not (sweep.train or sweep.cases or sweep.grid):
        return {}
    axes = flatten(sweep.grid)
    for key, values in axes.items():
        if not (isinstance(values, list) and values):
            raise UsageError(f"The grid needs a list of values for '{key}', as in {key}: [1, 2].")
        if any(_sets(layer, key) for layer in (overrides, *sweep.cases.values())):
            raise UsageError(f"The grid varies '{key}', so a case or --set cannot also set it.")
    cases = sweep.cases or {"": {}}
    if (count := len(cases) * math.prod(map(len, axes.values()))) > _MOST_RUNS:
        raise UsageError(f"The sweep has {count:,} runs. Split it into files of {_MOST_RUNS:,}.")

    runs = []
    # Seeds vary slowest, so that a sweep that is cut short has one run of everything.
    points = [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]
    for seed in axes.get("seed", [None]):
        for case, point in product(cases, points):
            if "seed" not in point or point["seed"] == seed:
                layers = map(with_method_group, (sweep.train, cases[case], point, overrides))
                runs.append((_name(case, point), merge(*layers)))
    [(commonest, uses)] = Counter(name.lower() for name, _ in runs).most_common(1)
    if uses > 1:
        raise UsageError(
            f"Several runs would be called '{commonest}'. Remove the repeated value, or write "
            "them as cases, each with a name."
        )
    return dict(runs)


def _sets(layer: dict[str, Any], key: str) -> bool:
    return next(iter(with_method_group({key: ""}))) in flatten(with_method_group(layer))


def _name(case: str, point: dict[str, Any]) -> str:
    words = [case] if case else []
    for key, value in point.items():
        text = "+".join(map(str, value)) if isinstance(value, list) else Path(str(value)).name
        if key in ("method", "method.name"):
            words.append(text.rpartition(":")[2])
        else:
            words.append(f"seed{text}" if key == "seed" else f"{key.rpartition('.')[2]}={text}")
    name = re.sub(r"[^\w.=+-]+", "_", "-".join(words)).lstrip(".-") or "run"
    if len(name.encode()) > _LONGEST_NAME:
        raise UsageError(f"The run's name '{name}' is too long. Use cases, each with a short name.")
    return name
