"""Write the searches' winners to methods/tuned.yaml: ``python -m study.recipes``.

A released recipe never changes, so the winners of a later search need a new ``_VERSION``.
"""

import json
from pathlib import Path
from typing import Any

import yaml

from sslbench import Method
from sslbench.runtime import plugins
from sslbench.runtime.settings import flatten, read_yaml
from sslbench.training.config import recipe_layers

PROJECT = Path(__file__).parents[1]
_VERSION = "v2"
_HEAD = "# `python -m study.recipes` writes this file from the searches in results/tuning.\n"


def tuned_recipes(tuning: Path) -> str:
    """For each method and recipe, the settings in which the winner differs from the first trial."""
    methods: dict[str, dict[str, Any]] = {}
    for file in sorted(tuning.glob("*/trials.json")):
        for trial in json.loads(file.read_bytes()):
            if trial["number"] == 1:
                method = trial["method"]
                winner = read_yaml(file.with_name(f"{method}.yaml"))
                base, values = winner["recipe"], flatten(winner)
                changes = {
                    key: _following_the_data(method, base, key, usual, values[key])
                    for key, usual in trial["settings"].items()
                    if values[key] != usual
                }
                # A count may follow the data here, so the recipe itself says what was best.
                record = {key: own for key, own in winner["tuning"].items() if key != "best"}
                recipe = {"extends": base, **changes, "tuning": record}
                methods.setdefault(method, {})[f"{base}-{_VERSION}"] = recipe
    return _HEAD + yaml.safe_dump(methods, sort_keys=False, default_flow_style=None, width=100)


def _following_the_data(method: str, recipe: str, key: str, usual: Any, best: Any) -> Any:
    """A count that shrinks with a small training set still does."""
    rule = {}
    for layer in map(flatten, recipe_layers(plugins.load("method", method, Method), recipe)):
        if key in layer or f"{key}.per_image" in layer:
            rule = {k.removeprefix(f"{key}."): v for k, v in layer.items() if f"{key}." in k}
    if not rule:
        return best
    share = rule["per_image"] * max(best / usual, 1)
    return {"per_image": share, "least": min(rule["least"], best), "most": best}


if __name__ == "__main__":
    (PROJECT / "methods/tuned.yaml").write_text(tuned_recipes(PROJECT / "results/tuning"), "utf-8")
