"""iBOT's and MSN's outputs on this process's share of the golden inputs, by their stored names."""

import torch

from sslbench.methods import dino, ibot, msn
from sslbench.runtime import distributed


def share(tensor, axis=1):
    return tensor.chunk(distributed.world_size(), axis)[distributed.rank()].detach().clone()


def ibot_outputs(case):
    student = share(case["student_logits"]).requires_grad_()
    patches = share(case["student_patch_logits"]).requires_grad_()
    teacher, targets = share(case["teacher_logits"]), share(case["teacher_patch_logits"])
    temperatures = case["student_temperature"], case["teacher_temperature"]
    cls = case["cls_weight"] * dino.dino_loss(
        student, teacher, case["center_before"], *temperatures
    )
    rows, weights = ibot.hidden_rows(share(case["masks"]).flatten(0, 1))
    center, temperature = case["patch_center_before"], case["teacher_patch_temperature"]
    codes = dino.centered_targets(targets.flatten(0, 2)[rows], center, temperature)
    patch = ibot.patch_loss(patches.flatten(0, 2)[rows], codes, weights, temperatures[0])
    loss = cls + case["patch_weight"] * patch
    loss.backward()
    return {
        "loss": loss.detach(),
        "cls_loss": cls.detach(),
        "patch_loss": case["patch_weight"] * patch.detach(),
        "grad_student_logits": student.grad,
        "grad_student_patch_logits": patches.grad,
        "center_after": dino.moved_center(case["center_before"], teacher, case["center_momentum"]),
        "patch_center_after": dino.moved_center(
            center, targets.flatten(1, 2), case["patch_center_momentum"]
        ),
    }


def msn_outputs(case, iterations):
    anchors = share(case["anchor_embeddings"]).requires_grad_()
    prototypes, temperature = case["prototypes"].clone().requires_grad_(), case["temperature"]
    embeddings = share(case["target_embeddings"], 0)
    targets = msn.msn_targets(embeddings, prototypes, temperature * case["sharpen"], iterations)
    weights = case["memax_weight"], case["entropy_weight"]
    terms = msn.msn_loss(anchors, prototypes, targets, temperature, *weights)
    gradients = torch.autograd.grad(terms["loss"], [anchors, prototypes])
    found = {name: term.detach() for name, term in terms.items()} | {"targets": targets}
    return found | dict(zip(["grad_anchor_embeddings", "grad_prototypes"], gradients, strict=True))
