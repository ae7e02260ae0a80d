"""What each model's training spent, and a footnote where that makes a comparison unequal."""

from collections import defaultdict
from statistics import fmean

from sslbench.reporting.protocols import majority
from sslbench.reporting.table import Row
from sslbench.schema import Budget, Model

# Batches of different sizes leave different numbers of images out of an epoch.
_EQUAL_WITHIN = 1.05


def add_budgets(rows: list[Row]) -> None:
    for row in rows:
        for member in (row, *row.runs):
            member.budget = _mean([_of(result.model) for result in member.results.values()])
    trained = {row: row.budget for row in rows if row.budget}
    by_images = all(budget.images for budget in trained.values())
    amounts = {row: (b.images if by_images else b.epochs) or 0 for row, b in trained.items()}
    knows_views = all(budget.views for budget in trained.values())

    levels: dict[Row, tuple[float, str | None]] = {}
    floor = 0.0
    for row in sorted(amounts, key=amounts.__getitem__):
        floor = amounts[row] if amounts[row] > floor * _EQUAL_WITHIN else floor
        levels[row] = floor, trained[row].views if knows_views else None
    if len(set(levels.values())) < 2:
        return
    alike: dict[object, list[Row]] = defaultdict(list)
    for row, level in levels.items():
        alike[level].append(row)
    usual = alike.get(majority(list(levels.values())), [])
    others = f", where most have {_in_words(trained[usual[0]])}" if usual else ""
    for row, budget in trained.items():
        if row not in usual:
            row.notes.append(f"Training budgets are unequal: this had {_in_words(budget)}{others}.")


def _of(model: Model) -> Budget | None:
    """A file without a budget may still tell the epochs."""
    epochs = (model.history or [{}])[-1].get("epoch")
    return model.budget or (Budget(epochs=epochs) if epochs else None)


def _mean(budgets: list[Budget | None]) -> Budget | None:
    """The seeds of a group differ only in time and device."""
    known = [budget for budget in budgets if budget]
    if not known:
        return None
    seconds = [budget.seconds for budget in known if budget.seconds is not None]
    devices = ", ".join(sorted({budget.device for budget in known if budget.device}))
    changes = {"seconds": fmean(seconds) if seconds else None, "device": devices or None}
    return max(known, key=lambda budget: budget.images or 0).model_copy(update=changes)


def _in_words(budget: Budget) -> str:
    epochs = f"{budget.epochs or 0:.4g} epoch{'' if budget.epochs == 1 else 's'}"
    details = [f"{budget.images:,} images"] if budget.images else []
    details += [f"views {budget.views}"] if budget.views else []
    return epochs + (f" ({', '.join(details)})" if details else "")
