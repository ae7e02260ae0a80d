"""Finding methods and benchmarks, by registered name or as ``FILE.py:Class``."""

import hashlib
import importlib.util
import sys
from importlib.metadata import entry_points
from pathlib import Path
from types import ModuleType
from typing import Literal, TypeVar

from sslbench.errors import UsageError, unknown_name

Kind = Literal["method", "benchmark"]
PluginT = TypeVar("PluginT")


def registered(kind: Kind) -> list[str]:
    """The names in the entry-point group ``sslbench.methods`` or ``sslbench.benchmarks``."""
    return sorted(entry_points(group=f"sslbench.{kind}s").names)


def is_file_reference(reference: str) -> bool:
    return reference.rpartition(":")[0].endswith(".py")


def canonical_name(kind: Kind, reference: str) -> str:
    """One spelling for what has several: the longest of its registered names."""
    if is_file_reference(reference):
        return reference
    points = entry_points(group=f"sslbench.{kind}s")
    aliases = points.select(value=points[reference.lower()].value).names
    return max(sorted(aliases), key=len)


def load(kind: Kind, reference: str, base: type[PluginT]) -> type[PluginT]:
    """The subclass of ``base`` that ``reference`` names."""
    if reference.endswith(".py"):
        raise UsageError(f"Name the {kind}'s class too, as in {reference}:ClassName.")
    file, _, class_name = reference.rpartition(":")
    if is_file_reference(reference):
        members = vars(_import_file(Path(file).expanduser()))
        if class_name not in members:
            classes = [name for name, member in members.items() if isinstance(member, type)]
            raise unknown_name(f"class in {file}", class_name, classes)
        found = members[class_name]
    elif reference.lower() in registered(kind):
        found = entry_points(group=f"sslbench.{kind}s")[reference.lower()].load()
    else:
        raise unknown_name(kind, reference, registered(kind))
    if not (isinstance(found, type) and issubclass(found, base)):
        raise UsageError(f"{reference} is no {kind}. Derive it from sslbench.{base.__name__}.")
    return found


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise UsageError(f"There is no file {path}. Check the path.")
    # A name of its own, so that a user's `random.py` shadows nothing.
    name = f"sslbench_plugin_{hashlib.sha256(bytes(path.resolve())).hexdigest()[:12]}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
