"""Writing a backbone for torchvision, timm or Detectron2."""

import json
import pickle
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
from torch import Tensor

from sslbench.encoders.backbones import NARROW, TORCHVISION_RESNETS
from sslbench.encoders.checkpoints.opening import EXPORTED_ARGS, OWN_FORMAT
from sslbench.encoders.encoder import COUNTER, INPUT_KEYS, Encoder, EncoderSettings
from sslbench.encoders.loading import load_encoder
from sslbench.encoders.resnets import BLOCK_PARTS, STAGES, TORCHVISION, Naming, infer_shape
from sslbench.runtime.errors import UsageError, unknown_name
from sslbench.runtime.files import atomic_path
from sslbench.runtime.log import logger
from sslbench.runtime.settings import Overrides

_SUFFIXES = {"torchvision": ".safetensors", "timm": ".safetensors", "detectron2": ".pkl"}
_DETECTRON2 = Naming(
    "Detectron2",
    stem=("stem.conv1", "stem.conv1.norm"),
    stages=tuple(f"res{stage + 1}" for stage in STAGES),
    parts=tuple(conv + norm for conv in (*BLOCK_PARTS[:6:2], "shortcut") for norm in ("", ".norm")),
)


def export(
    weights: str | Path,
    out: str | Path | None = None,
    *,
    format: str | None = None,
    branch: str | None = None,
    set: Overrides | None = None,
) -> Path:
    """Write the backbone alone, say how to load it, and return the file's path.

    Args:
        out: the file, or a folder for it. By default it is named after the model.
        format: ``torchvision``, ``timm`` or ``detectron2``. By default Detectron2 for a ``.pkl``
            file, else the library that the architecture comes from.
    """
    if format is not None and format not in _SUFFIXES:
        raise unknown_name("format", format, _SUFFIXES)
    path = Path(out or ".").expanduser()
    if format is None and path.suffix == ".pkl":
        format = "detectron2"
    suffix = _SUFFIXES[format or "timm"]
    is_folder = path.is_dir() or not path.suffix
    if not is_folder and path.suffix != suffix:
        raise UsageError(f"The exported file's name must end in {suffix}. Change --out {out}.")
    encoder = load_encoder(weights, branch=branch, set=set)
    if is_folder:
        path /= encoder.model.name + suffix
    if path.exists() and Path(weights).expanduser().resolve() == path.resolve():
        raise UsageError(f"Exporting to {path} would overwrite the source. Choose another --out.")
    arch = str(encoder.model.arch)
    if arch.startswith("hf:") or not encoder.network.state_dict():
        raise UsageError(f"Only ResNets and timm models can be exported, not {arch}.")
    if format == "detectron2":
        _write_detectron2(encoder, path)
    else:
        _write_safetensors(encoder, path, format)
    return path


def _write_safetensors(encoder: Encoder, path: Path, library: str | None) -> None:
    arch = str(encoder.model.arch)
    name = arch.removeprefix("timm:")
    library = library or ("torchvision" if name == arch else "timm")
    if library == "torchvision" and name != arch and name not in TORCHVISION_RESNETS:
        raise UsageError(f"torchvision has no {name}. Use --format timm.")
    state = {
        key: tensor.contiguous().clone() for key, tensor in encoder.network.state_dict().items()
    }
    # With these in the header, the file loads here exactly as its source did.
    settings = {k: v for k, v in encoder.conditions.items() if k in EncoderSettings.model_fields}
    settings |= {key: getattr(encoder, key) for key in INPUT_KEYS}
    args: Any = encoder.conditions.get("args", {})
    metadata = {"format": "pt"}
    is_stock = name in TORCHVISION_RESNETS and not encoder.conditions
    if name != arch:
        is_stock = not (encoder.readout or args.keys() & {"swiglu", "norm_eps"})
    if name != arch or arch == NARROW:
        settings["arch"], metadata[EXPORTED_ARGS] = arch, json.dumps(args, sort_keys=True)
    else:
        settings["depths"] = [len(getattr(encoder.network, stage)) for stage in TORCHVISION.stages]
    metadata[OWN_FORMAT] = json.dumps(settings, sort_keys=True)
    if encoder.model.caveat:
        metadata["caveat"] = encoder.model.caveat
    with atomic_path(path) as scratch:
        scratch.write_bytes(safetensors.torch.save(state, metadata))
    if not is_stock:
        changes = ", ".join(f"{key}={value}" for key, value in encoder.conditions.items())
        logger.warning(
            f"{library} has no ready-made {name}{f' with {changes}' if changes else ''}. The file "
            f"has its layer names; sslbench.load_encoder({str(path)!r}) rebuilds the network."
        )
        return
    more = "".join(f", {key}={value!r}" for key, value in args.items() if key != "positions")
    build = {
        "timm": f"timm.create_model({name!r}, num_classes=0{more})",
        "torchvision": f"torchvision.models.{name}(); model.fc = torch.nn.Identity()",
    }
    logger.info(
        f"Load it with:\n  model = {build[library]}\n"
        f"  model.load_state_dict(safetensors.torch.load_file({str(path)!r}))\n"
        f"It takes RGB in [0, 1], normalised with mean {encoder.mean} and std {encoder.std}."
    )
    if "positions" in args:
        logger.warning(
            "At any size but its own, timm resizes the position embeddings otherwise than this "
            f"model's authors. sslbench.load_encoder({str(path)!r}) follows them."
        )


def _write_detectron2(encoder: Encoder, path: Path) -> None:
    name = str(encoder.model.arch).removeprefix("timm:")
    changes = [key for key in encoder.conditions if key != "stride_in_1x1"]
    if changes or name not in TORCHVISION_RESNETS:
        found = f"{name} with {', '.join(changes)}" if changes else name
        raise UsageError(
            f"Detectron2 takes torchvision's ResNets, not {found}. Use --format torchvision."
        )
    state = encoder.network.state_dict()
    model = {_DETECTRON2.translate(k): t for k, t in state.items() if not k.endswith(COUNTER)}
    content = {"model": model, "__author__": "sslbench", "matching_heuristics": True}
    with atomic_path(path) as scratch, scratch.open("wb") as stream:
        _ArrayPickler(stream, protocol=4).dump(content)
    shape = infer_shape(state, TORCHVISION, None)
    config = {
        "INPUT.FORMAT": "RGB",
        "MODEL.WEIGHTS": path,
        "MODEL.PIXEL_MEAN": [round(255 * value, 3) for value in encoder.mean],
        "MODEL.PIXEL_STD": [round(255 * value, 3) for value in encoder.std],
        "MODEL.RESNETS.DEPTH": shape.layers,
        "MODEL.RESNETS.STRIDE_IN_1X1": "stride_in_1x1" in encoder.conditions,
        "MODEL.RESNETS.NUM_GROUPS": shape.groups,
        "MODEL.RESNETS.WIDTH_PER_GROUP": shape.inner // shape.groups,
        "MODEL.RESNETS.RES2_OUT_CHANNELS": shape.width * (4 if shape.is_bottleneck else 1),
    }
    logger.info("Set in Detectron2's config:" + "".join(f"\n  {k}: {v}" for k, v in config.items()))


class _ArrayPickler(pickle.Pickler):
    """Writes tensors as arrays that NumPy 1, which Detectron2 often runs on, can read too."""

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return NotImplemented
        array = value.numpy()
        return np.ndarray, (array.shape, array.dtype.str, bytearray(array.tobytes()))
