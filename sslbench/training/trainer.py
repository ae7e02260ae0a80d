"""One optimiser step of any method, and the state that steps change."""

import inspect
from collections.abc import Iterable
from contextlib import nullcontext
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from sslbench.encoders.backbones import build_backbone, feature_width
from sslbench.encoders.loading import load_encoder
from sslbench.nn import warmup_cosine
from sslbench.runtime import distributed
from sslbench.runtime.devices import autocast, network_dtype, seed_generators, upcast
from sslbench.runtime.errors import UsageError
from sslbench.training.batches import Plan
from sslbench.training.config import Config
from sslbench.training.method import Batch, Method, Position, Setup
from sslbench.training.optimizers import build_optimizer, clip_each_gradient


class _Stream(IntEnum):
    """The occasions on which random numbers are drawn, each from a stream of its own."""

    BUILD = 0
    BEFORE_TRAINING = 1
    BEFORE_EPOCH = 2
    BATCH = 3


def build_method(kind: type[Method], config: Config, plan: Plan, init: str | None = None) -> Method:
    """The method on the CPU, the same on every process. ``init`` names its backbone's weights."""
    seed_generators(torch.device("cpu"), config.seed, _Stream.BUILD)
    backbone = build_backbone(config.backbone)
    if init:
        _initialise(backbone, init, config.backbone.arch)
    width = feature_width(backbone, [group.size for group in config.views.groups])
    sizes = (plan.images, plan.batch_size, plan.processes, plan.batches_per_epoch)
    method = kind(config.method, Setup(backbone, width, *sizes))
    if not method.backbones():
        raise UsageError(
            f"{kind.__name__} has no backbone to evaluate. Keep its Network as self.student, "
            "or define backbones()."
        )
    return method


def _initialise(backbone: nn.Module, weights: str, arch: str) -> None:
    encoder = load_encoder(weights)
    given, needed = encoder.network.state_dict(), backbone.state_dict()
    for name in [*needed, *given]:
        if name not in given or name not in needed or given[name].shape != needed[name].shape:
            raise UsageError(
                f"--init {weights} is a {encoder.model.arch}, and its tensor {name} does not match "
                f"this run's {arch}. Set backbone.arch and backbone.small_stem to suit it."
            )
    backbone.load_state_dict(given)


class Trainer:
    """A method with its optimiser, on a device. Nothing in a step waits for that device."""

    def __init__(self, method: Method, config: Config, plan: Plan, device: torch.device) -> None:
        if device.type == "cuda":
            torch.backends.cudnn.benchmark = True
            if distributed.world_size() > 1:
                synchronise_batch_norm(method)
        self.dtype = network_dtype(config.precision, device)
        if self.dtype == torch.float64:
            method.double()
        self.method = method.to(device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]
        if config.runtime.compile:
            for backbone in method.backbones().values():
                backbone.compile(dynamic=False)
        self.config = config
        self.plan = plan
        self.device = device
        self._weights: list[Tensor] = [w for w in method.parameters() if w.requires_grad]
        self._optimizer = build_optimizer(self._weights, config.optimizer)
        self._scaler = torch.amp.GradScaler(device.type, enabled=self.dtype == torch.float16)
        self._term_names: set[str] = set()
        self._parallel = _parallel(method) if distributed.world_size() > 1 else None

    def before_training(self, batches: Iterable[Batch]) -> None:
        self._seed(_Stream.BEFORE_TRAINING, 0)
        with torch.no_grad(), autocast(self.device, self.dtype):
            self.method.before_training(batches)

    def before_epoch(self, position: Position) -> None:
        self._seed(_Stream.BEFORE_EPOCH, position.epoch)
        with torch.no_grad():
            self.method.before_epoch(position)

    def accumulate(self, batch: Batch, is_last: bool) -> dict[str, Tensor]:
        """Add one batch's gradient, and return its terms. Processes exchange after the last."""
        self._seed(_Stream.BATCH, batch.position.batch)
        with self._parallel.no_sync() if self._parallel and not is_last else nullcontext():
            with autocast(self.device, self.dtype):
                terms = (self._parallel or self.method)(batch)
            self._check(terms)
            self._scaler.scale(terms["loss"] / self.plan.accumulation).backward()
        return {name: upcast(term.detach()) for name, term in terms.items()}

    def _check(self, terms: Any) -> None:
        start = f"{type(self.method).__name__}.forward must return"
        if not isinstance(terms, dict) or "loss" not in terms:
            raise UsageError(f"{start} a dict with an entry 'loss'.")
        for name, term in terms.items():
            if not isinstance(term, Tensor) or term.ndim:
                raise UsageError(f"{start} scalar tensors, but '{name}' is not one.")
        self._term_names = self._term_names or set(terms)
        if odd := self._term_names ^ terms.keys():
            raise UsageError(f"{start} '{min(odd)}' for every batch, or for none.")

    def update(self, position: Position) -> None:
        """Apply the accumulated gradient. ``position`` is that of the step's last batch."""
        for group in self._optimizer.param_groups:
            group["lr"] = self.learning_rate(position)
        self._optimizer.param_groups[0]["weight_decay"] = self.weight_decay(position)
        self._scaler.unscale_(self._optimizer)
        if self.config.optimizer.clip_norm:
            clip_each_gradient(self._weights, self.config.optimizer.clip_norm)
        with torch.no_grad():
            self.method.before_optimizer_step(position)
            self._scaler.step(self._optimizer)
            self._scaler.update()
            self.method.after_optimizer_step(position)
        self._optimizer.zero_grad()

    def learning_rate(self, position: Position) -> float:
        settings = self.config.optimizer
        base = settings.lr * (self.config.batch_size / 256 if settings.scale_lr else 1)
        warmup = round(settings.warmup_epochs * position.batches_per_epoch)
        return warmup_cosine(
            position.batch, position.batches, base, settings.final_lr, warmup, settings.start_lr
        )

    def weight_decay(self, position: Position) -> float:
        start, final = self.config.optimizer.weight_decay, self.config.optimizer.final_weight_decay
        if final is None:
            return start
        return warmup_cosine(position.batch, position.batches, start, final)

    def _seed(self, moment: _Stream, count: int) -> None:
        seed_generators(self.device, self.config.seed, moment, count, distributed.rank())

    def state_dict(self) -> dict[str, Any]:
        """All state, complete on the first process. Every process must call this."""
        # Queues, memories and unsynchronised BatchNorm statistics differ between processes.
        own = {
            name: buffer.cpu()
            for name, buffer in self.method.named_buffers()
            if not torch.equal(buffer, distributed.broadcast(buffer.clone()))
        }
        optimizer = self._optimizer.state_dict()
        optimizer["state"] = {index: _on_cpu(state) for index, state in optimizer["state"].items()}
        return {
            "model": _on_cpu(self.method.state_dict()),
            "process_buffers": distributed.gather_to_rank_zero(own),
            "optimizer": optimizer,
            "scaler": self._scaler.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.method.load_state_dict(state["model"])
        for name, buffer in state["process_buffers"][distributed.rank()].items():
            self.method.get_buffer(name).copy_(buffer)
        self._optimizer.load_state_dict(state["optimizer"])
        if state["scaler"]:
            self._scaler.load_state_dict(state["scaler"])


def synchronise_batch_norm(method: Method) -> None:
    """With timm's converter, since torch's drops the activation inside timm's BatchNorm layers."""
    from timm.layers.norm_act import convert_sync_batchnorm

    convert_sync_batchnorm(method)


def _on_cpu(values: dict[str, Any]) -> dict[str, Any]:
    return {name: v.cpu() if isinstance(v, Tensor) else v for name, v in values.items()}


def _parallel(method: Method) -> DistributedDataParallel:
    """By default DDP would overwrite every process's buffers with the first one's at each step."""
    has_new_name = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
    option: dict[str, Any] = {
        "forward_sync_buffers" if has_new_name else "broadcast_buffers": False
    }
    return DistributedDataParallel(method, **option)
