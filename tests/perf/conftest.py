import json
import os
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

sys.path.append(str(Path(__file__).parents[2]))  # perf/ is not installed.


@pytest.fixture
def measure(monkeypatch):
    """`measure(main, "knn")` gives the command's result, with the `records` that it saved."""
    monkeypatch.setattr(os, "environ", os.environ.copy())  # The commands set variables.

    def run(command, *words):
        out = Path("figures.jsonl")
        done = CliRunner().invoke(command, [*words, "--threads", "1", "--out", out])
        done.records = list(map(json.loads, out.read_text().splitlines())) if out.exists() else []
        return done

    return run if sys.platform == "linux" else pytest.skip("needs Linux's /proc")
