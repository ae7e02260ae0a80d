"""Linear heads on a backbone, their optimisers, and one step of training."""

from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel

from sslbench import distributed
from sslbench.training.optimizers import LARS
from sslbench.transfer.batch_norm import WholeBatchNorm
from sslbench.transfer.job import Job

_INITIAL_STD = 0.01


class Classifier(nn.Module):
    """H linear heads that start alike, on the features of one backbone."""

    def __init__(self, backbone: nn.Module, initial_weight: Tensor, heads: int) -> None:
        super().__init__()
        self.backbone = backbone
        self.weights = nn.ParameterList(initial_weight.clone() for _ in range(heads))
        self.biases = nn.ParameterList(torch.zeros(len(initial_weight)) for _ in range(heads))

    def forward(self, inputs: Tensor) -> Tensor:
        return self.logits(self.backbone(inputs))

    def logits(self, features: Tensor) -> Tensor:
        """(N, D) to (H, N, classes), in one matrix product."""
        logits = F.linear(features, torch.cat([*self.weights]), torch.cat([*self.biases]))
        return logits.view(len(features), len(self.weights), -1).transpose(0, 1)


def initial_weight(classes: int, width: int, key: tuple[int, int]) -> Tensor:
    """(classes, D), normal around zero."""
    draws = np.random.RandomState(key).standard_normal((classes, width))
    return torch.tensor(_INITIAL_STD * draws, dtype=torch.float32)


class Learner:
    """A classifier in training. Nothing in a step waits for its device.

    Args:
        backbone: what is trained below the heads; ``nn.Identity`` when the inputs are features.
        weight: (classes, D), with which every head starts.
    """

    def __init__(
        self, job: Job, backbone: nn.Module, weight: Tensor, momentum: float, device: torch.device
    ) -> None:
        self.model = model = Classifier(backbone, weight, len(job.heads)).to(device).train()
        groups: dict[str, list[dict[str, Any]]] = {"lars": [], "sgd": []}
        for head, *tensors in zip(job.heads, model.weights, model.biases, strict=True):
            group = {"params": tensors, "initial_lr": head.lr, "weight_decay": head.weight_decay}
            groups[head.optimizer].append(group)
        if tuned := [tensor for tensor in backbone.parameters() if tensor.requires_grad]:
            decay = job.heads[0].weight_decay
            groups["sgd"] += [
                {"params": tuned, "initial_lr": job.backbone_lr, "weight_decay": decay}
            ]
        kinds: dict[str, Any] = {"lars": LARS, "sgd": torch.optim.SGD}
        self._optimizers = [
            kinds[name](members, lr=1.0, momentum=momentum)
            for name, members in groups.items()
            if members
        ]
        self._is_shared = distributed.world_size() > 1
        self._parallel = DistributedDataParallel(model) if self._is_shared else model

    def scale_rates(self, factor: float) -> None:
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                group["lr"] = factor * group["initial_lr"]

    def step(self, inputs: Tensor, labels: Tensor, batch_size: int, counts: bool = True) -> Tensor:
        """Learn from this process's share of a batch of ``batch_size`` images.

        Returns:
            (H,) losses before the step. Their mean over the processes is that over the batch.
        """
        with WholeBatchNorm(counts) if self._is_shared else nullcontext():
            logits = self._parallel(inputs)
        heads = len(logits)
        losses = F.cross_entropy(logits.flatten(0, 1), labels.repeat(heads), reduction="none")
        # Gradients are averaged over the processes, whose shares may differ in size.
        losses = losses.view(heads, -1).sum(1) * (counts * distributed.world_size() / batch_size)
        losses.sum().backward()
        for optimizer in self._optimizers:
            optimizer.step()
            optimizer.zero_grad()
        return losses.detach()

    def finite_heads(self) -> Tensor:
        """(H,) on the CPU: whether a head, and the backbone below it, has not diverged."""
        below = list(self.model.backbone.state_dict().values())
        heads = zip(self.model.weights, self.model.biases, strict=True)
        return torch.stack([_are_finite([*head, *below]) for head in heads]).cpu()

    def state_dict(self) -> dict[str, Any]:
        optimizers = [optimizer.state_dict() for optimizer in self._optimizers]
        return {"model": self.model.state_dict(), "optimizers": optimizers}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.model.load_state_dict(state["model"])
        for optimizer, saved in zip(self._optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(saved)


def _are_finite(tensors: list[Tensor]) -> Tensor:
    return torch.stack([tensor.isfinite().all() for tensor in tensors]).all()
