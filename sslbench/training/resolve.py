"""From what a user asked for to a complete, checked description of a run."""

import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from sslbench.data.dataset import Dataset, Split
from sslbench.data.sources import is_present
from sslbench.runtime import plugins
from sslbench.runtime.code_hash import code_hash
from sslbench.runtime.errors import UsageError
from sslbench.runtime.files import data_root, plain_name
from sslbench.runtime.log import logger
from sslbench.runtime.settings import flatten, merge, validate
from sslbench.training.batches import Plan
from sslbench.training.config import Config, config_type, default_recipe, recipe_values
from sslbench.training.method import Method
from sslbench.training.run_folder import RunFolder


@dataclass(frozen=True)
class Run:
    """All that is known before the first step.

    Attributes:
        data_id: tells whether a resumed run has the same images.
        group: a label that runs share if they differ only in seed.
        code: a hash of the method's code, unless it is built in.
        saved: the checkpoint to go on from.
    """

    method: type[Method]
    config: Config
    plan: Plan
    dataset: Dataset
    data_id: str
    group: str
    code: str | None
    folder: RunFolder
    saved: dict[str, Any] | None

    @property
    def split(self) -> Split:
        return self.dataset.splits["train"]

    @property
    def recorded_code(self) -> str | None:
        """All the versions of the method's code that have trained this run, joined by ``+``."""
        if not self.saved:
            return self.code
        before = self.saved.get("code")
        is_same = not before or before.rpartition("+")[2] == self.code
        return before if is_same else f"{before}+{self.code}"

    @property
    def has_other_code(self) -> bool:
        """Whether the method has been edited since the saved steps were taken."""
        return bool(self.saved and self.saved.get("code") != self.recorded_code)


def resolve(
    asked: dict[str, Any],
    out: Path | None,
    resume: bool,
    open_data: Callable[[str], Dataset],
    device: torch.device,
    processes: int,
) -> Run:
    """Lay the settings in ``asked`` over their recipe or, to resume, over the saved ones."""
    folder = RunFolder(out or _default_folder(asked))
    saved = folder.saved_state() if resume else None
    before = saved["config"] if saved else {}
    given = merge(before, asked)
    reference = _method_reference(asked, before)
    method = plugins.load("method", reference, Method)

    source = str(given.get("data") or _default_data(announce=True))
    dataset = open_data(source)
    if "train" not in dataset.splits:
        raise UsageError(f"{dataset.name} has no training images. Give other --data.")
    split = dataset.splits["train"]
    recipe = str(given.get("recipe") or default_recipe(dataset, device))
    defaults = recipe_values(method, recipe, len(split))
    data = source if dataset.is_named else str(Path(source).expanduser().resolve())
    identity = {
        "method.name": plugins.canonical_name("method", reference),
        "data": data,
        "recipe": recipe,
    }
    if saved:
        _refuse_changes(folder, _portable(before), _portable(merge(before, identity)))
    config = validate(config_type(method), merge(defaults, given, identity))

    data_id = split.sampled_digest
    if saved and "model" not in saved:  # It ended before its first save, so nothing is at stake.
        saved = None
    if saved:
        # The precision may change, to get a run past an overflow.
        earlier = _experiment(validate(type(config), before)) | {"precision": config.precision}
        _refuse_changes(folder, earlier, _experiment(config))
        _refuse_other_conditions(folder, saved, data_id, data, processes)
    plan = Plan.of(config, len(split), device, processes)
    changed = _changes_to_recipe(config, defaults)
    config = config.model_copy(update={"accumulation": plan.accumulation})
    group = saved["group"] if saved else _group(config, changed, data_id, processes)
    code = code_hash(method, with_sslbench=False)
    return Run(method, config, plan, dataset, data_id, group, code, folder, saved)


def _method_reference(asked: dict[str, Any], before: dict[str, Any]) -> str:
    if name := asked.get("method", {}).get("name"):
        return str(name)
    name = before.get("method", {}).get("name")
    if not name:
        raise UsageError(f"Name a --method: {', '.join(plugins.registered('method'))}.")
    if plugins.is_file_reference(name):
        raise UsageError(f"Give --method {name} again: a checkpoint never decides what code runs.")
    return str(name)


def _default_data(announce: bool = False) -> str:
    if is_present("imagenet"):
        return "imagenet"
    if announce:
        logger.info(
            f"No --data was given and ImageNet is not under {data_root()}, so this run uses the "
            "built-in digits. `sslbench data` tells how to get the real datasets."
        )
    return "digits"


def _default_folder(asked: dict[str, Any]) -> Path:
    """``runs/METHOD-DATA``, and ``-seedN`` for any seed but 0."""
    method = _method_reference(asked, {}).rpartition(":")[2].lower()
    data = Path(str(asked.get("data") or _default_data())).expanduser().resolve().stem
    seed = f"-seed{asked['seed']}" if asked.get("seed") else ""
    return Path("runs", plain_name(f"{method}-{data}{seed}"))


def _portable(values: Mapping[str, Any]) -> dict[str, Any]:
    """The method and the recipe, which decide what the other settings mean."""
    name = Path(str(flatten(values).get("method.name"))).name
    return {"method.name": name, "recipe": values.get("recipe")}


def _experiment(config: Config) -> dict[str, Any]:
    return config.experiment() | _portable(config.model_dump())


def _refuse_changes(folder: RunFolder, before: dict[str, Any], now: dict[str, Any]) -> None:
    differing = [key for key in now | before if before.get(key) != now.get(key)]
    changes = [f"{key} was {before.get(key)}, and is now {now.get(key)}" for key in differing]
    if changes:
        raise UsageError(
            f"Cannot resume {folder.path} with other settings: {'; '.join(changes)}. Drop the "
            f"change, or {_starting_anew(folder)}."
        )


def _starting_anew(folder: RunFolder) -> str:
    weights = f" and --init {folder.checkpoint}" if folder.checkpoint.exists() else ""
    return f"start a new run with another --out{weights}"


def _refuse_other_conditions(
    folder: RunFolder, saved: dict[str, Any], data_id: str, data: str, processes: int
) -> None:
    if saved["data_id"] != data_id:
        raise UsageError(
            f"Cannot resume {folder.path}: the data in {data} is not what it was trained on "
            f"({saved['setup']['images']:,} images from {saved['config']['data']}). Restore that, "
            f"with --skip-corrupt if it had that, or {_starting_anew(folder)}."
        )
    if (before := saved["setup"]["processes"]) != processes:
        raise UsageError(
            f"Cannot resume {folder.path} on {processes} process(es): it was trained on "
            f"{before}, and each has state of its own. Launch {before}, or "
            f"{_starting_anew(folder)}."
        )


def _changes_to_recipe(config: Config, defaults: dict[str, Any]) -> dict[str, Any]:
    identity = {"method.name": config.method.name, "data": "", "recipe": config.recipe}
    try:
        plain = type(config).model_validate(merge(defaults, identity)).experiment()
    except ValueError:  # A method may have settings that the user must give.
        return {}
    # A saved config spells out the accumulation that a recipe leaves open.
    unnamed = ("seed", "accumulation")
    return {k: v for k, v in config.experiment().items() if v != plain.get(k) and k not in unnamed}


def _group(config: Config, changed: dict[str, Any], data_id: str, processes: int) -> str:
    """Readable where it can be, and made unique by a hash of everything but the seed."""
    words = [config.method.name.rpartition(":")[2]]
    words += [f"{key.rpartition('.')[2]}={Path(str(v)).name}" for key, v in changed.items()][:3]
    facts = json.dumps([_experiment(config) | {"seed": None}, data_id, processes], sort_keys=True)
    unique = hashlib.sha256(facts.encode()).hexdigest()
    return f"{' '.join(words)} #{unique[:6]}"
