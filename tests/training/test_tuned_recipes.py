"""The tuned recipes are the defaults of new runs, and change no run that a file describes."""

import json
from pathlib import Path

import pytest
import torch
import yaml

import sslbench
from sslbench.methods.swav import SwAV
from sslbench.runtime import plugins
from sslbench.runtime.settings import flatten
from sslbench.training.config import recipe_values

PROJECT = Path(__file__).parents[2]
WINNERS = sorted(p for p in PROJECT.glob("results/tuning/*/*.yaml") if p.stem != "sweep")
TRIAL_IMAGES = {"digits": 1151, "cifar10": 16_000}
STEP = {"max_steps": 1, "set": {"runtime.probe_images": 0}, "out": "run", "device": "cpu"}


def config(checkpoint):
    return torch.load(checkpoint)["config"]


@pytest.mark.parametrize("file", WINNERS, ids=lambda file: f"{file.parent.name}-{file.stem}")
def test_a_tuned_recipe_is_its_searchs_winner(file):
    winner = yaml.safe_load(file.read_text())
    kind, images = (
        plugins.load("method", file.stem, sslbench.Method),
        TRIAL_IMAGES[file.parent.name],
    )
    rows = json.loads(file.with_name("trials.json").read_text())
    rows = [row for row in rows if (row["method"], row["state"]) == (file.stem, "complete")]
    first, best = rows[0]["settings"], max(rows, key=lambda row: row["score"])["settings"]
    untuned, tuned = (
        flatten(recipe_values(kind, winner["recipe"] + suffix, images)) for suffix in ("", "-v2")
    )
    changes = {key: value for key, value in best.items() if value != first[key]}
    assert winner["tuning"].pop("best") == list(best.values())
    assert tuned == untuned | changes | flatten({"tuning": winner["tuning"]})


def test_flags_alone_take_the_tuned_recipe():
    found = config(sslbench.train("swav", data="digits", **STEP))
    assert (found["recipe"], found["tuning"]["data"]) == ("tiny-v2", "digits")
    assert not found["tuning"]["overridden"]


@pytest.mark.parametrize(
    ("method", "key"), [("swav", "optimizer.lr"), ("sela-v2", "method.temperature")]
)
def test_a_run_records_the_tuned_values_that_it_lacks_also_when_resumed(method, key):
    sslbench.train(method, data="digits", **STEP | {"set": STEP["set"] | {key: 0.3}})
    found = config(sslbench.train(out="run", resume=True, max_steps=2))
    assert list(found["tuning"]["overridden"]) == [key]


def test_a_config_that_names_no_recipe_gives_the_run_that_it_gave(capsys):
    Path("old.yaml").write_text("method: swav\ndata: digits\n")
    found = config(sslbench.train(config="old.yaml", **STEP))
    assert (found["recipe"], found["tuning"]) == ("tiny", None)
    assert (found["optimizer"]["lr"], found["method"]["temperature"]) == (1, 0.2)
    assert "add 'recipe: tiny-v2'" in capsys.readouterr().err


def test_so_does_a_sweep(monkeypatch):
    launched = []
    monkeypatch.setattr(
        "sslbench.sweeps.run.launch", lambda words, *_, **__: launched.extend(words)
    )
    sslbench.sweep({"train": {"method": "swav", "data": "digits"}})
    assert {'--set=recipe="tiny"', "--set=optimizer.lr=1.0"} <= set(launched)


def test_a_run_with_the_earlier_default_resumes_by_the_same_flags():
    sslbench.train("swav", data="digits", recipe="tiny", **STEP)
    found = config(sslbench.train("swav", data="digits", resume=True, **STEP | {"max_steps": 2}))
    assert (found["recipe"], found["optimizer"]["lr"]) == ("tiny", 1)


def test_a_subclass_was_not_tuned():
    class Mine(SwAV):
        pass

    found = config(sslbench.train(Mine, data="digits", **STEP))
    assert (found["recipe"], found["tuning"]) == ("tiny", None)
