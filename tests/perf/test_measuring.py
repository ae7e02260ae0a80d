import os
import sys
import time
from types import SimpleNamespace

import click
import numpy as np
import pytest

from perf import race, runner
from perf.figures import Figure

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's /proc")


def test_sides_alternate_and_shares_are_scaled_up(monkeypatch):
    calls, costs = [], iter([9, 9, 1, 2, 2, 2, 1, 3])
    monkeypatch.setattr(
        race, "time", SimpleNamespace(perf_counter=lambda: sum(c for _, c in calls))
    )
    sides = {n: lambda n=n: calls.append((n, next(costs))) for n in (race.OURS, "plain")}
    figure = race.race("work", sides, 3, shares={"plain": 0.5}).speedup("plain", ("at least", 5))
    assert [name for name, _ in calls] == [race.OURS, "plain"] * 4
    assert (figure.measured, figure.verdict) == ("4x (2 to 6, n = 3)", "at least 5x: missed")


def test_each_side_gets_its_own_peak_memory():
    sides = {"large": lambda: np.ones(10**7).sum(), "small": lambda: np.ones(10**6).sum()}
    found = race.race("work", sides, 1).sides
    assert [side.peak_bytes for side in found.values()] == pytest.approx([8e7, 8e6], abs=4e6)


def test_a_failing_row_leaves_the_others_alone(measure):
    def disagrees(_):
        race.race("work", {"one": int}, 1, lambda answers: race.require(answers["one"], "Wrong."))

    rows = {
        "disagrees": disagrees,
        "dies": lambda _: os._exit(9),
        "errs": lambda _: [Figure("work", "error", [2], "", ("under", 1), is_check=True)],
        "slow": lambda _: [Figure("work", "speed", [1], "x", ("over", 1))],
    }
    done = measure(_command(rows))
    assert done.exit_code == 1
    assert "These rows failed: disagrees, dies, errs." in done.output
    assert "Disagreement: Wrong." in done.records[0]["error"]
    assert (done.records[-1]["row"], done.records[-1]["met"]) == ("slow", False)


def test_a_row_is_ended_at_the_time_limit(measure):
    done = measure(_command({"endless": lambda _: time.sleep(600)}, limit_seconds=0.1))
    assert "time ran out" in done.records[0]["error"]


def _command(rows, **limits):
    @click.command()
    @runner.threads_option
    @runner.out_option
    def command(threads, out):
        runner.run_rows(rows, runner.Options(True, threads), out, False, **limits)

    return command
