"""What each process of test_processes.py runs. It saves what it found as RANK.pt."""

from contextlib import nullcontext

import torch

import sslbench
from sslbench.algorithms.batch_norm import SyncBatchNorm
from sslbench.algorithms.kmeans import distributed_kmeans
from sslbench.algorithms.sinkhorn import balanced_labels
from sslbench.methods.carp import carp_loss
from sslbench.methods.dino import dino_loss, moved_center
from sslbench.methods.simclr import simclr_loss
from sslbench.methods.swav import swav_codes, swav_loss
from sslbench.runtime import distributed


def share(tensor):
    """This process's images, of a tensor (V, N, ...)."""
    return tensor.chunk(distributed.world_size(), dim=1)[distributed.rank()].detach().clone()


def losses(carp, swav, dino):
    """Each method's outputs on this process's share of the golden inputs."""
    found = {}

    def keep(name, loss, inputs, **others):
        found[name] = {"loss": loss.detach(), "gradient": torch.autograd.grad(loss, inputs)[0]}
        found[name] |= others

    logits = share(carp["student_logits"]).requires_grad_()
    identity = torch.eye(logits.shape[-1], dtype=logits.dtype)
    terms = carp_loss(logits, identity, share(carp["teacher_logits"]), identity, carp["partition"])
    keep("carp", terms["loss"], logits, kl=terms["kl"])

    embeddings, prototypes = share(swav["embeddings"]), swav["prototypes"]
    codes = swav_codes(embeddings, prototypes, None, swav["epsilon"], swav["sinkhorn_iterations"])
    logits = share(swav["logits"]).requires_grad_()
    keep("swav", swav_loss(logits, codes, swav["temperature"]), logits, codes=codes)

    logits, teacher = share(dino["student_logits"]).requires_grad_(), share(dino["teacher_logits"])
    temperatures = dino["student_temperature"], dino["teacher_temperature"]
    center = moved_center(dino["center_before"], teacher, dino["center_momentum"])
    keep("dino", dino_loss(logits, teacher, dino["center_before"], *temperatures), logits, c=center)

    found["kmeans"] = distributed_kmeans(embeddings[0], prototypes[:3], 3)
    found["sela"] = balanced_labels(embeddings[0], prototypes[:3], 0.1, 1e-9, 300)
    keep("simclr", simclr_loss(embeddings.requires_grad_(), 0.1), embeddings)
    found["batch_norm"] = normalised(share(swav["embeddings"])[0])
    return found


def normalised(rows):
    """BatchNorm's output, and the gradient that a loss over all processes' outputs sends back."""
    with SyncBatchNorm() if distributed.world_size() > 1 else nullcontext():
        outputs = torch.nn.BatchNorm1d(rows.shape[1]).double()(rows.requires_grad_())
    return outputs.detach(), torch.autograd.grad(outputs.exp().sum(), rows)[0]


if __name__ == "__main__":
    distributed.start("cpu")
    job = torch.load("job.pt", weights_only=False)
    torch.save(losses(**job["golden"]), f"{distributed.rank()}.pt")
    for arguments in job["runs"]:
        sslbench.train(**arguments)
