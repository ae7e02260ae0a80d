"""Typed settings, and how YAML files and ``--set KEY=VALUE`` become them."""

import re
from collections.abc import Hashable, Iterable, Iterator, Mapping
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, TypeVar, Union, get_args, get_origin

import yaml
from pydantic import BaseModel, ConfigDict, Field, ValidationError, ValidationInfo, field_validator

from sslbench.runtime.errors import UsageError, unknown_name
from sslbench.runtime.files import read_text

Overrides = Mapping[str, Any] | Iterable[str]
"""``{"optimizer.lr": 0.3}``, or ``["optimizer.lr=0.3"]`` as on the command line."""
Probability = Annotated[float, Field(ge=0, le=1)]


class Settings(BaseModel):
    """Base of every group of settings: typed, frozen, and strict about unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @field_validator("*", mode="before")
    @classmethod
    def _read_as_typed(cls, value: Any, info: ValidationInfo) -> Any:
        """Take ``10,20`` and ``20`` for a list, and never ``yes`` for the number 1."""
        kinds = _kinds(cls.model_fields[info.field_name or ""].annotation)
        if isinstance(value, bool) and kinds & {int, float} and bool not in kinds:
            raise ValueError("expected a number")
        if tuple in kinds and kinds <= {tuple, type(None)} and isinstance(value, str | int | float):
            return [part.strip() for part in str(value).split(",")]
        return value


def _kinds(annotation: Any) -> set[Any]:
    """The outermost types that an annotation admits."""
    origin = get_origin(annotation)
    if origin is Annotated:
        return _kinds(get_args(annotation)[0])
    if origin in (Union, UnionType):
        return set().union(*map(_kinds, get_args(annotation)))
    return {origin or annotation}


SettingsT = TypeVar("SettingsT", bound=Settings)


def validate(kind: type[SettingsT], values: Mapping[str, Any], prefix: str = "") -> SettingsT:
    """Build settings, or name the key at fault as the user would type it after ``prefix``."""
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        problems = error.errors()
    # A misspelt key also shows as a missing one; the misspelling is the cause.
    problem = next((p for p in problems if p["type"] == "extra_forbidden"), problems[0])
    key = prefix + ".".join(part for part in problem["loc"] if isinstance(part, str))
    if problem["type"] == "extra_forbidden":
        if isinstance(problem["input"], Mapping) and problem["input"]:
            key += "." + next(iter(flatten(problem["input"])))
        raise unknown_setting(key, list(setting_keys(kind, prefix)))
    reason = problem["msg"].removeprefix("Value error, ")
    if problem["type"] == "missing":
        raise UsageError(f"The setting '{key}' has no value. Give it one.")
    if isinstance(problem["input"], Mapping):
        group = f" in '{key.rstrip('.')}'" if key else ""
        raise UsageError(f"Bad settings{group}: {reason}.")
    raise UsageError(f"Bad value {problem['input']!r} for '{key}': {reason}.")


def unknown_setting(key: str, known: list[str]) -> UsageError:
    """Suggest the same name in another group (``lr``: ``optimizer.lr``) before a similar one."""
    leaf = key.rpartition(".")[2].lower()
    namesakes = [f"'{name}'" for name in known if name.rpartition(".")[2] == leaf]
    if namesakes:
        return UsageError(f"Unknown setting '{key}'. Did you mean {' or '.join(namesakes)}?")
    return unknown_name("setting", key, known)


def setting_keys(kind: type[Settings], prefix: str = "") -> Iterator[str]:
    """Every dotted key that ``kind`` accepts."""
    for name, field in kind.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, Settings):
            yield from setting_keys(field.annotation, f"{prefix}{name}.")
        else:
            yield prefix + name


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings as one mapping from dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def merge(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Nested settings from layers whose keys are nested, dotted or both. Later layers win."""
    merged: dict[str, Any] = {}
    for layer in layers:
        for key, value in flatten(layer).items():
            *groups, leaf = key.split(".")
            node = merged
            for group in groups:
                if not isinstance(node.get(group), dict):
                    node[group] = {}
                node = node[group]
            node[leaf] = value
    return merged


def parse_overrides(overrides: Overrides | None) -> dict[str, Any]:
    """Nested settings from what was given to ``--set``."""
    if isinstance(overrides, Mapping):
        return merge(overrides)
    layers = []
    for assignment in [overrides] if isinstance(overrides, str) else overrides or ():
        key, equals, text = assignment.partition("=")
        if not (key.strip() and equals and text.strip()):
            raise UsageError(f"--set takes KEY=VALUE, but got '{assignment}'.")
        layers.append({key.strip(): _parse_yaml(text, f"--set {assignment}")})
    return merge(*layers)


def read_yaml(path: Path) -> dict[str, Any]:
    """The mapping in a YAML file."""
    values = _parse_yaml(read_text(path), str(path))
    if not isinstance(values, dict):
        raise UsageError(f"{path} holds no settings. Write them as 'key: value' lines.")
    return values


class _Loader(yaml.SafeLoader):
    """Reads ``1e-3`` as a number, and refuses a repeated key instead of dropping one."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                problem = f"the key '{key.value}' is given twice"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), list("-+0123456789")
)


def _parse_yaml(text: str, origin: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = " Replace its tabs and no-break spaces." if re.search("[\t\xa0]", text) else ""
        raise UsageError(f"{origin}{line}: not valid YAML: {error.problem}.{hint}") from error
    except yaml.YAMLError as error:
        raise UsageError(f"{origin}: not valid YAML: {error}") from error
