"""A hash of the code behind a class, which comments, docstrings and layout do not change."""

import ast
import dis
import hashlib
import inspect
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, resolve_name
from pathlib import Path
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

_PACKAGE = __name__.partition(".")[0]
_INSTALLED = {"site-packages", "dist-packages"}
_FRAMEWORKS = ("torch.", "torchvision.", "timm.", "transformers.")
# A class keeps its first hash, since editing its file does not change the code that runs.
_known: dict[tuple[type, bool], list[str]] = {}


def code_hash(*kinds: type, with_sslbench: bool) -> str | None:
    """Covers each class's module and all that it imports, however indirectly, but for libraries.

    Of a script, a notebook or a function, it covers the class and what the class refers to.

    Args:
        with_sslbench: also cover sslbench's own modules. Without, a built-in class has no hash.
    """
    for kind in kinds:
        if (kind, with_sslbench) not in _known:
            _known[kind, with_sslbench] = _texts(kind, with_sslbench)
    texts = sorted({text for kind in kinds for text in _known[kind, with_sslbench]})
    return hashlib.sha256("\0".join(texts).encode()).hexdigest() if texts else None


def _texts(kind: type, with_sslbench: bool) -> list[str]:
    roots: list[str] = []
    texts = [text for base in kind.__mro__ if (text := _describe(base, roots, set()))]
    packages, seen = {_PACKAGE}, set()
    if not kind.__module__.startswith(_FRAMEWORKS):
        packages.add(kind.__module__.partition(".")[0])
    while roots:
        name = roots.pop()
        if name in seen or (name.partition(".")[0] == _PACKAGE and not with_sslbench):
            continue
        seen.add(name)
        if (spec := _own_module(name, packages)) and str(spec.origin).endswith(".py"):
            text, imports = _read(Path(str(spec.origin)).read_bytes(), spec.parent)
            texts.append(text)
            roots += imports
    return texts


def _describe(value: Any, modules: list[str], seen: set[int]) -> str:
    """Code that no module's file stands for, as text. Modules that it uses go in ``modules``."""
    value = value.fget if isinstance(value, property) else value
    value = value.__func__ if isinstance(value, staticmethod | classmethod) else value
    value = inspect.unwrap(value) if isinstance(value, FunctionType) else value
    if isinstance(value, ModuleType):
        modules.append(value.__name__)
    if isinstance(value, type | FunctionType) and id(value) not in seen:
        seen.add(id(value))
        is_imported = getattr(sys.modules.get(value.__module__), "__spec__", None)
        if is_imported and value.__module__ != "__main__" and "<locals>" not in value.__qualname__:
            modules.append(value.__module__)
            return ""
        if isinstance(value, type):
            parts = [v for k, v in vars(value).items() if k[:2] != "__" or type(v) is FunctionType]
        else:
            used = [*(value.__closure__ or ()), *_globals_of(value.__code__, value.__globals__)]
            parts = [value.__code__, value.__defaults__, *used]
        return repr([value.__name__, *(_describe(part, modules, seen) for part in parts)])
    if isinstance(value, CodeType):
        steps = (step for step in dis.get_instructions(value) if step.opname != "NOP")
        return repr([(step.opname, _describe(step.argval, modules, seen)) for step in steps])
    if isinstance(value, CellType):
        with suppress(ValueError):  # The variable may have no value yet.
            return _describe(value.cell_contents, modules, seen)
    if isinstance(value, tuple):
        return repr([_describe(part, modules, seen) for part in value])
    return repr(value) if isinstance(value, int | float | str | None) else ""


def _globals_of(code: CodeType, scope: dict[str, Any]) -> Iterator[Any]:
    for step in dis.get_instructions(code):
        if step.opname == "LOAD_GLOBAL":
            yield scope.get(step.argval)
        elif isinstance(step.argval, CodeType):
            yield from _globals_of(step.argval, scope)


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
