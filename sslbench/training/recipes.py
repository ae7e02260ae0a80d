"""Recipes: complete starting points for a run, laid together from YAML files."""

import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from sslbench.data.dataset import Dataset, Images
from sslbench.data.loader import LARGEST_SMALL_SIDE
from sslbench.encoders.backbones import BackboneSettings
from sslbench.errors import UsageError, unknown_name
from sslbench.settings import merge, read_yaml, validate
from sslbench.training.config import config_type
from sslbench.training.method import Method

_SHARED = Path(__file__).with_name("recipes.yaml")


def default_recipe(dataset: Dataset, device: torch.device) -> str:
    if dataset.is_named and dataset.name in ("digits", "imagenet"):
        return "tiny" if dataset.name == "digits" else "imagenet"
    if device.type == "cpu":
        return "cpu"
    return "cifar" if _are_small(next(iter(dataset.splits.values())).images) else "folder"


def _are_small(images: Images) -> bool:
    sample = range(0, len(images), max(len(images) // 16, 1))
    return all(min(images.load(index).size) <= LARGEST_SMALL_SIDE for index in sample)


def default_encoder_shape(
    dataset: Dataset, device: torch.device
) -> tuple[BackboneSettings, int | None]:
    """The backbone and input size that training on this data would use."""
    recipe = default_recipe(dataset, device)
    run = {"method": {"name": ""}, "data": dataset.name, "recipe": recipe}
    config = validate(config_type(Method), merge(recipe_values(Method, recipe, images=1), run))
    return config.backbone, config.input_size


def recipe_names(method: type[Method]) -> list[str]:
    return list(dict.fromkeys(name for book in _books(method) for name in book))


def recipe_values(method: type[Method], name: str, images: int) -> dict[str, Any]:
    """Nested settings of a recipe, for a training set of this many images."""
    if name not in recipe_names(method):
        raise unknown_name("recipe", name, recipe_names(method))
    books = _books(method)
    lineage = [name]
    while parents := [parent for book in books if (parent := _parent(book, lineage[0]))]:
        if parents[-1] in lineage or parents[-1] not in recipe_names(method):
            raise UsageError(f"The recipe '{lineage[0]}' cannot extend '{parents[-1]}'.")
        lineage.insert(0, parents[-1])
    layers = [book.get(recipe, {}) for recipe in lineage for book in books]
    values = merge(*(_scaled(layer, images) for layer in layers))
    values.pop("extends", None)
    return values


def _parent(book: dict[str, Any], name: str) -> str | None:
    parent: str | None = book.get(name, {}).get("extends")
    return parent


def _books(method: type[Method]) -> list[dict[str, Any]]:
    """The shared recipes, then those beside each base class's file, then the method's own."""
    kinds = reversed(method.__mro__[: method.__mro__.index(Method)])
    paths = dict.fromkeys(Path(inspect.getfile(kind)).with_suffix(".yaml") for kind in kinds)
    return [book for path in (_SHARED, *paths) if path.is_file() for book in _read_book(path)]


def _read_book(path: Path) -> list[dict[str, Any]]:
    book = read_yaml(path)
    included = _read_book(path.parent / book.pop("include")) if "include" in book else []
    if not all(isinstance(recipe, dict) for recipe in book.values()):
        raise UsageError(f"{path} must hold recipes: each a name, with its settings below it.")
    return [*included, book]


def _scaled(value: Any, images: int) -> Any:
    """Work out the values that follow the training set's size."""
    if not isinstance(value, Mapping):
        return value
    if "per_image" in value:
        wanted = 2 ** (max(int(value["per_image"] * images), 1).bit_length() - 1)
    elif "images_seen" in value:
        wanted = round(value["images_seen"] / images)
    else:
        return {key: _scaled(inner, images) for key, inner in value.items()}
    return min(max(wanted, value.get("least", 1)), value.get("most", wanted))
