"""What a file's tensors do not reveal about its network."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt

from sslbench.data.preprocessing import IMAGENET_MEAN, IMAGENET_STD
from sslbench.encoders.encoder import Encoder
from sslbench.errors import UsageError
from sslbench.settings import Probability, Settings, validate

INPUT_KEYS = frozenset({"mean", "std", "input_size"})
"""The settings that apply to every encoder. The others describe a network found in a file."""

_Depth = Annotated[int, Field(ge=1, le=200)]


class EncoderSettings(Settings):
    """``--set encoder.KEY=VALUE``. A key that is set overrides the release's or the file's own."""

    mean: tuple[Probability, Probability, Probability] = IMAGENET_MEAN
    """Subtracted from RGB in [0, 1]."""
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = IMAGENET_STD
    input_size: PositiveInt | None = None
    """Run every benchmark at this side. None follows each protocol."""
    padding: Literal["symmetric", "same"] = "symmetric"
    """``same`` is TensorFlow's, which pads strided layers more after than before."""
    stem_padding: Annotated[int, Field(ge=0, le=7)] | None = None
    """Padding of the first convolution. None is half its kernel."""
    max_pool: bool | None = None
    """Whether a max-pool follows the stem. None: after a 7x7 stem, and not after a 3x3 one."""
    stride_in_1x1: bool = False
    """Caffe's style: a bottleneck strides in its first 1x1 convolution, not in its 3x3."""
    depths: tuple[_Depth, _Depth, _Depth, _Depth] | None = None
    """Blocks in each stage. None counts them."""
    arch: str | None = None
    """The architecture, as ``timm:NAME``, of a file that holds no plain ResNet."""


def apply_input_settings(encoder: Encoder, values: Mapping[str, Any]) -> None:
    """Set how an encoder is fed. Its network is already decided, so other keys are refused."""
    if others := sorted(values.keys() - INPUT_KEYS):
        raise UsageError(
            f"encoder.{others[0]} does not apply to {encoder.model.arch}, whose layers are "
            "already known. Drop it, or evaluate this model separately."
        )
    settings = validate(EncoderSettings, values, "encoder.")
    for key in values:
        setattr(encoder, key, getattr(settings, key))
