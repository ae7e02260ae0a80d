"""DINO: self-distillation with no labels (Caron et al., 2021)."""

import math

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor
from torch.nn import functional as F

from sslbench import Batch, Method, Position, Setup
from sslbench.nn import (
    Network,
    all_mean,
    cross_entropy_over_pairs,
    dino_head,
    freeze,
    full_precision,
    student_and_teacher,
    upcast,
)

__all__ = ["DINO"]


class DINO(Method):
    class Config(Method.Config):
        prototypes: int = Field(default=60000, ge=2, le=2**22)
        temperature: PositiveFloat = 0.1
        start_teacher_temperature: PositiveFloat = 0.04
        teacher_temperature: PositiveFloat = 0.07
        temperature_warmup_epochs: NonNegativeInt = 50
        teacher_momentum: float = Field(default=0.996, ge=0, le=1)
        center_momentum: float = Field(default=0.9, ge=0, le=1)
        frozen_epochs: NonNegativeFloat = 1.0
        head_batch_norm: bool = True
        hidden_width: PositiveInt = 2048
        embedding_width: PositiveInt = 256

    config: Config
    center: Tensor
    collapse_advice = (
        "a higher method.teacher_temperature if one prototype dominates and a lower one if the "
        "loss is at chance, or a method.teacher_momentum nearer 1"
    )

    def __init__(self, config: Config, setup: Setup) -> None:
        super().__init__(config, setup)
        widths = (setup.feature_width, config.hidden_width, config.embedding_width)
        head = dino_head(*widths, config.head_batch_norm)
        self.student = Network(setup.backbone, head, config.prototypes)
        self.teacher = self.student.frozen_copy()
        self.register_buffer("center", torch.zeros(config.prototypes))

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        embeddings, targets = student_and_teacher(self.student, self.teacher, batch.views)
        student, teacher = _logits(self.student, embeddings), _logits(self.teacher, targets)
        teacher_temperature = self.teacher_temperature(batch.position.epoch)
        loss = dino_loss(
            student, teacher, self.center, self.config.temperature, teacher_temperature
        )
        self.center.copy_(moved_center(self.center, teacher, self.config.center_momentum))
        return {"loss": loss}

    def teacher_temperature(self, epoch: int) -> float:
        start, final = self.config.start_teacher_temperature, self.config.teacher_temperature
        warmup = self.config.temperature_warmup_epochs
        return start + (final - start) * epoch / max(warmup - 1, 1) if epoch < warmup else final

    def before_optimizer_step(self, position: Position) -> None:
        freeze(self.student.prototypes, self.config.frozen_epochs, position)

    def after_optimizer_step(self, position: Position) -> None:
        self.teacher.update_ema(self.student, self.config.teacher_momentum, position)

    def assign(self, features: Tensor) -> Tensor:
        logits = _logits(self.teacher, self.teacher.head(features))
        return ((logits - self.center) / self.config.teacher_temperature).softmax(-1)

    def chance_loss(self) -> float:
        return math.log(self.config.prototypes)


def _logits(network: Network, embeddings: Tensor) -> Tensor:
    return network.scores(F.normalize(upcast(embeddings), dim=-1))


@full_precision
def dino_loss(
    student: Tensor, teacher: Tensor, center: Tensor, temperature: float, teacher_temperature: float
) -> Tensor:
    """The student's logits (V, N, K) predict the teacher's (2, N, K), centred and sharpened."""
    targets = ((teacher.detach() - center) / teacher_temperature).softmax(-1)
    return cross_entropy_over_pairs(student / temperature, targets)


@full_precision
def moved_center(center: Tensor, teacher: Tensor, momentum: float) -> Tensor:
    """The running mean (K,) of the teacher's raw logits (2, N, K) on all processes."""
    return center.lerp(all_mean(teacher.detach().mean((0, 1))), 1 - momentum)
