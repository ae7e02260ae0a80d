"""transformers' image models as backbones. The library is the optional extra ``hf``."""

import inspect
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from sslbench.runtime.errors import UsageError
from sslbench.runtime.log import stderr

# A checkpoint brings its config, and these keys would have code or weights fetched.
_FETCHES = re.compile(r'"(\w*_implementation\w*|auto_map|backbone\w*|use_\w+_backbone)": [^nf]')
_NOT_THE_NETWORK = (
    "model_type", "architectures", "id2label", "label2id", "dtype", "torch_dtype", "auto_map",
)  # fmt: skip


class Pooled(nn.Module):
    """A transformers model as a map from images (N, 3, H, W) to features (N, D)."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        names = [name for name, _ in model.named_parameters()]
        self.has_class_token = any(n.endswith(("cls_token", "class_embedding")) for n in names)
        parameters = inspect.signature(model.forward).parameters
        self.arguments = dict.fromkeys(parameters.keys() & {"interpolate_pos_encoding"}, True)

    def poolings(self, images: Tensor) -> dict[str, Tensor]:
        """Each way to pool that the model has, by name. The last is the one in use."""
        output = self.model(pixel_values=images, **self.arguments)
        hidden = output.last_hidden_state
        found = {"average": hidden.mean((2, 3) if hidden.ndim == 4 else 1)}
        if self.has_class_token and hidden.ndim == 3:
            found["cls"] = hidden[:, 0]
        if getattr(output, "pooler_output", None) is not None:
            found["model's own"] = output.pooler_output.flatten(1)
        return found

    def forward(self, images: Tensor) -> Tensor:
        return self.poolings(images).popitem()[1]

    def set_grad_checkpointing(self) -> None:
        renamed = getattr(self.model, "activation_checkpointing_enable", None)
        (renamed or self.model.gradient_checkpointing_enable)({"use_reentrant": False})

    @property
    def definition(self) -> str:
        """The config, which holds choices that no tensor shows, such as the number of heads."""
        incidental = ("_name_or_path", "transformers_version")
        values = {k: v for k, v in self.model.config.to_diff_dict().items() if k not in incidental}
        return json.dumps(values, sort_keys=True, default=str)

    @property
    def args(self) -> dict[str, Any]:
        """What ``huggingface_backbone`` needs to build this network again."""
        return {k: v for k, v in json.loads(self.definition).items() if k not in _NOT_THE_NETWORK}


def huggingface_backbone(model_type: str, args: Mapping[str, Any]) -> Pooled:
    """An untrained model, from the values of its config."""
    if fetches := _FETCHES.search(json.dumps(args)):
        raise UsageError(f"backbone.args.{fetches[1]} could load code or weights. Remove it.")
    with quiet_transformers() as transformers:
        known = model_type in transformers.CONFIG_MAPPING
        config = transformers.AutoConfig.for_model(model_type, **args) if known else None
        if not is_image_encoder(config):
            raise UsageError(
                f"'{model_type}' is no type of image model in transformers, as 'dinov2' is. To "
                f"start from a repository's weights, give --init hf:{model_type}."
            )
        model = image_model(transformers.AutoModel.from_config(config, trust_remote_code=False))
    for name, weight in model.named_parameters():
        # It would get no gradient, and DistributedDataParallel would wait for one.
        weight.requires_grad &= not name.endswith("mask_token")
    return Pooled(model)


def is_image_encoder(config: Any) -> bool:
    takes_images = hasattr(getattr(config, "vision_config", config), "num_channels")
    return takes_images and not getattr(config, "is_encoder_decoder", False)


def image_model(whole: Any) -> Any:
    """The image tower, without the dense 'pooler' that most ViT releases never trained."""
    model = getattr(whole, "vision_model", whole)
    if hasattr(getattr(model, "pooler", None), "dense"):
        model.pooler = None
    return model


@contextmanager
def quiet_transformers() -> Iterator[Any]:
    """The library, without its report of the heads that it drops."""
    try:
        import transformers
    except ImportError:
        raise UsageError("hf: models need transformers. Run `pip install transformers`.") from None
    logging = transformers.utils.logging
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    hides_bars = logging.is_progress_bar_enabled() and not stderr.is_terminal
    if hides_bars:
        logging.disable_progress_bar()
    try:
        yield transformers
    finally:
        logging.set_verbosity(verbosity)
        if hides_bars:
            logging.enable_progress_bar()
