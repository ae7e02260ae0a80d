"""Imports run one way."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

PROJECT = Path(__file__).parents[1]


def imports():
    """(importer, imported) for the core's modules, each as the parts of its name."""
    for path in (PROJECT / "sslbench").rglob("*.py"):
        importer = path.relative_to(PROJECT / "sslbench").with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("sslbench"):
                for alias in node.names:
                    yield importer, (*node.module.split(".")[1:], alias.name)


@pytest.mark.parametrize("depth", [1, 2], ids=["folders", "modules"])
def test_no_import_leads_back(depth):
    graph = TopologicalSorter()
    for importer, imported in imports():
        if importer[:depth] != imported[:depth]:
            graph.add(importer[:depth], imported[:depth])
    order = list(graph.static_order())
    assert order.index(("training", "run")[:depth]) < order.index(("cli", "main")[:depth])


def test_the_core_imports_no_method_and_no_benchmark():
    folders = {imported[0] for _, imported in imports()}
    assert "training" in folders
    assert not folders & {"methods", "benchmarks"}
