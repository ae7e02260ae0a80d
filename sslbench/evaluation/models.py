"""The models of one evaluation: their encoders, their names and their result files."""

import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from sslbench.encoders.architectures import PIXELS, RANDOM
from sslbench.encoders.encoder import Encoder
from sslbench.encoders.loading import is_file_source, load_encoder
from sslbench.runtime.errors import UsageError
from sslbench.runtime.files import make_folder
from sslbench.runtime.log import logger
from sslbench.schema import Model, check_same_model

Weights = str | Path | nn.Module
_LONGEST_NAME = 200


def load_encoders(
    sources: Sequence[Weights], branch: str | None, settings: Mapping[str, Any]
) -> list[Encoder | None]:
    """An encoder for each source but ``random``, which waits for the others and the data."""
    in_file = [not isinstance(source, nn.Module) and is_file_source(source) for source in sources]
    if branch is not None and not any(in_file):
        raise UsageError("--branch chooses within a checkpoint, and none was given. Drop it.")
    if settings and all(source == PIXELS for source in sources):
        logger.warning(f"The settings of encoder have no effect on {PIXELS}.")
    return [
        None
        if source == RANDOM
        else load_encoder(source, branch=branch if is_file else None, set=settings)
        for source, is_file in zip(sources, in_file, strict=True)
    ]


def with_random(loaded: Sequence[Encoder | None], alone: Callable[[], Encoder]) -> list[Encoder]:
    """Fill in ``random``: the first network beside it, untrained, or else ``alone()``."""
    networks = [e for e in loaded if e is not None and next(e.parameters(), None) is not None]

    def random() -> Encoder:
        encoder = networks[0].untrained() if networks else alone()
        encoder.model.name = encoder.model.source = RANDOM
        logger.info(f"{RANDOM}: an untrained {encoder.model.arch}")
        return encoder

    return [random() if encoder is None else encoder for encoder in loaded]


def recorded_model(encoder: Encoder) -> Model:
    """A user's module has no hash to cache by, but its tensors still tell whose file this is."""
    model = encoder.model
    return model if model.sha256 else model.model_copy(update={"sha256": encoder.digest()})


def check_names(names: Sequence[str], models: int) -> None:
    if names and len(names) != models:
        raise UsageError(
            f"There are {models} models and {len(names)} names. Give --name once for each model, "
            "in the same order, or not at all."
        )
    for name in names:
        if not name.strip() or len(name.encode(errors="replace")) > _LONGEST_NAME:
            raise UsageError(f"--name takes 1 to {_LONGEST_NAME} bytes of text, not '{name}'.")


def file_stem(name: str) -> str:
    """A name without what a file system refuses, hides or takes for a folder."""
    return re.sub(r'^\.|[\x00-\x1f<>:"/\\|?*]', "_", name)


def result_paths(models: Sequence[Model], out: str | Path | None, dry_run: bool) -> list[Path]:
    """Each model's result file, checked to be writable and not to belong to other weights."""
    place = Path(out or "results").expanduser()
    if place.suffix.lower() != ".json" or place.is_dir():
        paths = [place / f"{file_stem(model.name)}.json" for model in models]
    elif len(models) == 1:
        paths = [place]
    else:
        raise UsageError(f"{out} can hold one model, and there are {len(models)}. Give a folder.")
    for model, path in zip(models, paths, strict=True):
        if [str(other).casefold() for other in paths].count(str(path).casefold()) > 1:
            raise UsageError(
                f"Several models are named '{model.name}'. Give --name once for each model."
            )
        if not dry_run:
            make_folder(path.parent)
        if path.is_dir():
            raise UsageError(f"{path} is a folder. Choose another --name or --out.")
        check_same_model(path, model)
    return paths
