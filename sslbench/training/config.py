"""Every setting of a training run."""

from typing import Any, Generic, TypeVar

import yaml
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from sslbench.data.views import ViewSettings
from sslbench.devices import Precision
from sslbench.encoders.backbones import BackboneSettings
from sslbench.settings import Settings, flatten
from sslbench.training.method import Method
from sslbench.training.optimizers import OptimizerSettings

_LARGEST_OWN_SIZE = 128
# Unless they are set, these stay out of a run's identity, which earlier runs then still share.
_LATER_SETTINGS = ("optimizer.final_weight_decay",)
MethodConfigT = TypeVar("MethodConfigT", bound=Method.Config)


class RuntimeSettings(Settings):
    """How a run is carried out and watched. These may change when it resumes."""

    workers: int | None = Field(default=None, ge=0, le=256)
    compile: bool = False
    checkpoint_minutes: PositiveFloat = 15.0
    tensorboard: bool = False
    probe_images: NonNegativeInt = 10000
    """How many training images each epoch's k-NN, rank and prototype figures use; 0 for none."""


class TrainConfig(Settings, Generic[MethodConfigT]):
    method: MethodConfigT
    data: str
    recipe: str
    init: str | None = None
    seed: int = Field(default=0, ge=0, lt=2**63)
    epochs: PositiveInt
    batch_size: int = Field(ge=2)
    """Images per optimiser step, over all processes and accumulated batches."""
    accumulation: PositiveInt | None = None
    """Batches per optimiser step. None is the fewest that suit a device's memory."""
    precision: Precision = "auto"
    backbone: BackboneSettings = BackboneSettings()
    views: ViewSettings = ViewSettings()
    optimizer: OptimizerSettings = OptimizerSettings()
    runtime: RuntimeSettings = RuntimeSettings()

    @property
    def input_size(self) -> int | None:
        """The side at which the encoder is evaluated, if it is too small for the protocols' own."""
        return self.views.size if self.views.size <= _LARGEST_OWN_SIZE else None

    def experiment(self) -> dict[str, Any]:
        """The settings that decide the weights, by dotted key. The data counts by content."""
        values = flatten(self.model_dump(mode="json", exclude={"runtime", "data"}))
        return {k: v for k, v in values.items() if v is not None or k not in _LATER_SETTINGS}

    def to_yaml(self) -> str:
        values = self.model_dump(mode="json")
        return yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


class _Dumper(yaml.SafeDumper):
    """Writes each list on one line."""


_Dumper.add_representer(
    list, lambda dumper, items: dumper.represent_sequence("tag:yaml.org,2002:seq", items, True)
)

Config = TrainConfig[Method.Config]


def with_method_group(values: dict[str, Any]) -> dict[str, Any]:
    """``method: carp`` is short for ``method.name: carp``."""
    is_name = not isinstance(values.get("method", {}), dict)
    return {"method.name" if k == "method" and is_name else k: v for k, v in values.items()}


def config_type(method: type[Method]) -> type[Config]:
    """The config whose ``method`` group holds this method's settings."""
    return TrainConfig[method.Config]  # type: ignore[name-defined]
