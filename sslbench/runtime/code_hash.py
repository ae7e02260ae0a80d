"""A hash of the code behind a class, which comments, docstrings and layout do not change."""

import ast
import dis
import hashlib
import inspect
import sys
import sysconfig
from argparse import Namespace
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from enum import Enum
from functools import cache, partial
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, resolve_name
from pathlib import Path, PurePath
from types import (
    BuiltinFunctionType,
    CellType,
    CodeType,
    FunctionType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np
from pydantic import BaseModel
from torch import Tensor, nn

_PACKAGE = __name__.partition(".")[0]
_INSTALLED = {"site-packages", "dist-packages"}
_FRAMEWORKS = ("torch.", "torchvision.", "timm.", "transformers.")


def code_hash(*objects: Any, with_sslbench: bool) -> str | None:
    """Covers each class's module and all that it imports, however indirectly, but for libraries.

    Of a script, a notebook or a function, it covers the class and the present value of what that
    refers to. Of an instance, it also covers the attributes.

    Args:
        with_sslbench: also cover sslbench's own modules. Without, a built-in class has no hash.
    """
    texts = set()
    for given in objects:
        kind = given if isinstance(given, type) else type(given)
        roots: list[str] = []
        parts = [base for base in kind.__mro__ if not is_imported(base)]
        texts |= {_describe(part, roots, {}) for part in parts}
        if given is not kind:
            texts.add(_describe(vars(given), roots, {}))
        roots += [base.__module__ for base in kind.__mro__ if base not in parts]
        texts |= _module_texts(kind, frozenset(roots), with_sslbench)
    return hashlib.sha256("\0".join(sorted(texts)).encode()).hexdigest() if texts else None


@cache  # Editing a class's file does not change the code that runs.
def _module_texts(kind: type, used: frozenset[str], with_sslbench: bool) -> set[str]:
    roots, texts = list(used), set()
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
            texts.add(text)
            roots += imports
    return texts


def is_imported(value: type | FunctionType) -> bool:
    """Whether a module's file stands for it."""
    has_file = getattr(sys.modules.get(value.__module__), "__spec__", None) is not None
    return has_file and value.__module__ != "__main__" and "<locals>" not in value.__qualname__


def _describe(value: Any, modules: list[str], seen: dict[int, tuple[int, Any]]) -> str:
    """Code and values that no file stands for, as text. Modules that they use go in ``modules``."""
    value = value.fget if isinstance(value, property) else value
    value = value.__func__ if isinstance(value, staticmethod | classmethod | MethodType) else value
    value = inspect.unwrap(value) if isinstance(value, FunctionType) else value
    if isinstance(value, int | float | str | bytes | range | np.generic | PurePath | Enum | None):
        return repr(value)
    if isinstance(value, ModuleType):
        modules.append(value.__name__)
        return value.__name__
    if isinstance(value, type | FunctionType) and is_imported(value):
        modules.append(value.__module__)
        return value.__qualname__
    if isinstance(value, Tensor | np.ndarray):
        numbers = value.detach().cpu().double().numpy() if isinstance(value, Tensor) else value
        return hashlib.sha256(numbers.tobytes()).hexdigest()
    if id(value) in seen:
        return f"#{seen[id(value)][0]}"
    seen[id(value)] = len(seen), value  # Kept alive, so that no other takes its id.
    inner = [_describe(part, modules, seen) for part in _parts(value)]
    return repr(sorted(inner) if isinstance(value, set | frozenset) else inner)


def _parts(value: Any) -> Iterable[Any]:
    if isinstance(value, type):
        own = [(k, v) for k, v in vars(value).items() if k[:2] != "__" or type(v) is FunctionType]
        return [value.__name__, *own, *value.__bases__]
    if isinstance(value, FunctionType):
        used = [*(value.__closure__ or ()), *_globals_of(value.__code__, value.__globals__)]
        return [value.__code__, value.__defaults__, value.__kwdefaults__, *used]
    if isinstance(value, CodeType):
        return [(s.opname, s.argval) for s in dis.get_instructions(value) if s.opname != "NOP"]
    if isinstance(value, CellType):
        with suppress(ValueError):  # The variable may have no value yet.
            return [value.cell_contents]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, tuple | list | set | frozenset):
        return value
    if isinstance(value, BuiltinFunctionType):
        return [value.__name__]
    # A library's object, such as a logger, may hold what differs between two runs of one script.
    is_own = not is_imported(type(value)) or _own_module(type(value).__module__, set())
    has_settings = is_own or isinstance(value, SimpleNamespace | Namespace | BaseModel | nn.Module)
    return [type(value), getattr(value, "__dict__", None) if has_settings else None]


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
