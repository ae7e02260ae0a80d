import copy

import numpy as np
import pytest
import torch
from timm.layers import BatchNormAct2d
from torch import nn

from sslbench.benchmarks.linear import Linear
from sslbench.evaluation.probes.backbones import TrainViews
from sslbench.evaluation.probes.fitting import Learner, initial_weight
from sslbench.evaluation.probes.job import Head, Job, TrainingSettings, cosine_schedule
from sslbench.training.batch_norm import SyncBatchNorm

CPU = torch.device("cpu")


def job_of(heads, split=None, rows=None):
    return Job("test", split, rows, heads, 16, [1.0], (0, 0), backbone_lr=0.1)


@pytest.mark.golden
def test_the_default_recipe_matches_the_official_code(golden):
    case, config = golden("protocols/lars"), Linear.Config()
    recipe = Linear(config).protocol(images=1_281_167)
    head = Head(*recipe["optimizer"], float(case["lr"]), *recipe["weight_decay"])
    weight = torch.tensor(case["initial_weight"])
    learner = Learner(job_of([head]), nn.Identity(), weight, config.momentum, CPU)
    batches = [torch.tensor(case[k]).split(int(case["batch_size"])) for k in ("features", "labels")]
    losses = []
    for factor in cosine_schedule(int(case["epochs"])):
        learner.scale_rates(factor)
        losses += [learner.step(x, y.long(), len(y)).item() for x, y in zip(*batches, strict=True)]
    np.testing.assert_allclose(losses, case["losses"], atol=1e-5, rtol=0)
    np.testing.assert_allclose(learner.model.weights[0].detach(), case["weight"], atol=1e-5, rtol=0)
    np.testing.assert_allclose(learner.model.biases[0].detach(), case["bias"], atol=1e-5, rtol=0)


def test_a_head_starts_normal_with_a_deviation_of_a_hundredth():
    weight = initial_weight(100, 200, (0, 0))
    assert (weight.mean().item(), weight.std().item()) == pytest.approx((0, 0.01), abs=2e-4)
    assert not torch.equal(weight, initial_weight(100, 200, (0, 1)))


def test_a_step_never_reads_from_the_device(toy):
    """Tensors on the meta device have no values, so any attempt to read one fails."""
    meta, train, encoder = torch.device("meta"), toy.dataset().splits["train"], toy.encoder()
    job = job_of([Head("lars", 1, 1e-6), Head("sgd", 1, 1e-6)], train, np.arange(41))
    learner = Learner(job, encoder, torch.zeros(6, 8), 0.9, meta)
    losses = []
    for pieces in TrainViews(job, encoder, TrainingSettings(), meta).read(0, job.batches(0)):
        images = torch.cat(list(pieces))
        with SyncBatchNorm(counts=True):
            losses.append(learner.step(images, images.new_zeros(len(images)).long(), len(images)))
    assert [(loss.shape, loss.device) for loss in losses] == [((2,), meta)] * 3


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (BatchNormAct2d(4), (5, 4, 3, 2)),
        (nn.BatchNorm1d(4, affine=False, momentum=0.3), (5, 4)),
        (nn.BatchNorm2d(4, track_running_stats=False), (5, 4, 3, 2)),
    ],
)
def test_whole_batch_norm_is_batch_norm(layer, shape):
    random = torch.Generator().manual_seed(0)
    inputs, direction = torch.randn(2, *shape, generator=random)
    for tensor in layer.parameters():
        nn.init.normal_(tensor, generator=random)
    inputs.add_(3).requires_grad_()
    twin = copy.deepcopy(layer)
    expected = twin(inputs)
    with SyncBatchNorm(counts=True):
        found = layer(inputs)
    assert "NativeBatchNorm" not in str([found.grad_fn, found.grad_fn.next_functions])
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(layer.state_dict(), twin.state_dict())
    torch.testing.assert_close(
        torch.autograd.grad(found, [inputs, *layer.parameters()], direction),
        torch.autograd.grad(expected, [inputs, *twin.parameters()], direction),
    )
