"""A hash of the code behind a class, which comments, docstrings and layout do not change."""

import ast
import hashlib
import sys
import sysconfig
from collections.abc import Iterator
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, resolve_name
from pathlib import Path

_PACKAGE = __name__.partition(".")[0]
_INSTALLED = {"site-packages", "dist-packages"}
# A class keeps its first hash, since editing its file does not change the code that runs.
_known: dict[tuple[type, bool], str | None] = {}


def code_hash(kind: type, *, with_sslbench: bool) -> str | None:
    """Covers the class's module and all that it imports, however indirectly, but for libraries.

    Args:
        with_sslbench: also cover sslbench's own modules. Without, a built-in class has no hash.
    """
    if (kind, with_sslbench) not in _known:
        _known[kind, with_sslbench] = _hash(kind, with_sslbench)
    return _known[kind, with_sslbench]


def _hash(kind: type, with_sslbench: bool) -> str | None:
    roots = [base.__module__ for base in kind.__mro__]
    packages = {kind.__module__.partition(".")[0], _PACKAGE}
    texts, seen = [], set()
    while roots:
        name = roots.pop()
        if name in seen or (name.partition(".")[0] == _PACKAGE and not with_sslbench):
            continue
        seen.add(name)
        if (spec := _own_module(name, packages)) and str(spec.origin).endswith(".py"):
            text, imports = _read(Path(str(spec.origin)).read_bytes(), spec.parent)
            texts.append(text)
            roots += imports
    return hashlib.sha256("\0".join(sorted(texts)).encode()).hexdigest() if texts else None


def _own_module(name: str, packages: set[str]) -> ModuleSpec | None:
    """Where a module is, unless it belongs to Python or to a library. Nothing is imported."""
    parent = name.rpartition(".")[0]
    if name in sys.modules:
        spec = getattr(sys.modules[name], "__spec__", None)
    elif not parent:
        spec = find_spec(name)
    elif (above := _own_module(parent, packages)) and above.submodule_search_locations:
        spec = PathFinder.find_spec(name, list(above.submodule_search_locations))
    else:
        return None
    if spec is None or name.partition(".")[0] in packages:
        return spec
    path = Path(spec.origin or "")
    is_library = _INSTALLED & set(path.parts) or path.is_relative_to(sysconfig.get_path("stdlib"))
    return None if is_library else spec


@cache
def _read(source: bytes, package: str) -> tuple[str, list[str]]:
    """The code in one spelling, and the names of what may be modules that it imports."""
    tree = ast.parse(source)
    imports: list[str] = []
    for node in _statements(tree):
        if isinstance(node, ast.Import):
            imports += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            module = resolve_name("." * node.level + (node.module or ""), package)
            imports += [module, *(f"{module}.{alias.name}" for alias in node.names)]
        elif isinstance(body := getattr(node, "body", None), list):
            body[:] = [line for line in body if not _is_docstring(line)]
    return ast.unparse(tree), imports


def _statements(node: ast.AST) -> Iterator[ast.AST]:
    yield node
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.expr):
            yield from _statements(child)


def _is_docstring(line: ast.stmt) -> bool:
    return isinstance(line, ast.Expr) and isinstance(line.value, ast.Constant)
