"""The names that code bases give a ResNet's layers, and the search for them under any prefix."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

STAGES = (1, 2, 3, 4)
STEM_PARTS = ("conv1", "bn1")
BLOCK_PARTS = ("conv1", "bn1", "conv2", "bn2", "conv3", "bn3", "downsample.0", "downsample.1")


@dataclass(frozen=True)
class Naming:
    """One code base's names for the layers of torchvision's ResNet.

    Attributes:
        stem, parts: its names for ``STEM_PARTS`` and ``BLOCK_PARTS``.
        stages: its names for ``layer1`` to ``layer4``; a block's number follows them.
        settings: the ``EncoderSettings`` that these names give away.
    """

    label: str
    stem: tuple[str, ...] = STEM_PARTS
    stages: tuple[str, ...] = tuple(f"layer{stage}" for stage in STAGES)
    parts: tuple[str, ...] = BLOCK_PARTS
    settings: Mapping[str, Any] = field(default_factory=dict)

    def translate(self, name: str) -> str:
        """This code base's name for a torchvision tensor such as ``layer1.0.bn1.bias``."""
        layer, _, leaf = name.rpartition(".")
        if layer in STEM_PARTS:
            return f"{self.stem[STEM_PARTS.index(layer)]}.{leaf}"
        stage, block, part = layer.removeprefix("layer").split(".", 2)
        return f"{self.stages[int(stage) - 1]}.{block}.{self.parts[BLOCK_PARTS.index(part)]}.{leaf}"


TORCHVISION = Naming("torchvision")
_NUMBERED = Naming("numbered", stem=("0", "1"), stages=("4", "5", "6", "7"))
NAMINGS = (
    TORCHVISION,
    Naming("torchvision with 'shortcut'", parts=(*BLOCK_PARTS[:6], "shortcut.0", "shortcut.1")),
    _NUMBERED,
    replace(
        _NUMBERED,
        label="numbered, without the max-pool",
        stages=("3", "4", "5", "6"),
        settings={"max_pool": False},
    ),
    Naming("OBoW", stem=("0.Conv", "0.bn"), stages=("1", "2", "3", "4")),
    Naming(
        "transformers",
        stem=("embedder.embedder.convolution", "embedder.embedder.normalization"),
        stages=tuple(f"encoder.stages.{stage - 1}.layers" for stage in STAGES),
        parts=tuple(
            f"{unit}.{kind}"
            for unit in ("layer.0", "layer.1", "layer.2", "shortcut")
            for kind in ("convolution", "normalization")
        ),
    ),
    Naming(
        "SimCLR v2",
        stem=("net.0.0", "net.0.1.0"),
        stages=tuple(f"net.{stage}.blocks" for stage in STAGES),
        parts=(
            *("net.0", "net.1.0", "net.2", "net.3.0", "net.4", "net.5.0"),
            *("projection.shortcut", "projection.bn.0"),
        ),
        settings={"mean": (0, 0, 0), "std": (1, 1, 1)},
    ),
)

OTHER_NETWORKS = {
    r"(main|mixing)_conv\.": "SimCLR v2 with selective kernels (sk1)",
    r"^attnpool\.": "CLIP's modified ResNet",
    r"^(conv1\.\d|stem\.|conv2\.weight)": "a ResNet with a deep stem",
    r"^layer\d\.\d+\.se\.": "a ResNet with squeeze-and-excitation",
    r"^layer5\.": "a ResNet with five stages",
}
"""Names, after the prefix, that mark a relative of the ResNet which computes something else."""


def any_of(names: Iterable[str]) -> str:
    """A pattern that matches any of these names literally."""
    return "|".join(map(re.escape, names))


def find_resnets(names: Collection[str]) -> dict[str, Naming]:
    """Each prefix under which residual stages lie, and the naming that explains most of them."""
    best: dict[str, tuple[int, Naming]] = {}
    for naming in NAMINGS:
        pattern = re.compile(
            rf"(?<![a-zA-Z0-9])({any_of(naming.stages)})\.\d+\.(?:{any_of(naming.parts)})\.\w+$"
        )
        found = defaultdict(list)
        for match in filter(None, map(pattern.search, names)):
            found[match.string[: match.start()]].append(match[1])
        for prefix, stages in found.items():
            is_backbone = len(set(stages)) > 1 or f"{prefix}{naming.stem[0]}.weight" in names
            if is_backbone and len(stages) > best.get(prefix, (0,))[0]:
                best[prefix] = len(stages), naming
    return {prefix: naming for prefix, (_, naming) in best.items()}
