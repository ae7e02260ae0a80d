"""Linear SVMs for all classes at once."""

import torch
from torch import Tensor

from sslbench.errors import RunError

_TOLERANCE = 1e-5
_MOST_STEPS = 200
_MOST_HALVINGS = 30
_FLOAT32_CONDITION = 1e5


def fit_svms(rows: Tensor, is_positive: Tensor, cost: float, positive_weight: float) -> Tensor:
    """Weights (C, D + 1), bias last, of one SVM for each column of ``is_positive`` (N, C).

    Each minimises LIBLINEAR's objective with the squared hinge and a penalised bias,
    |w|^2 / 2 + sum_i cost_i * max(0, 1 - y_i w.x_i)^2, whose minimum is unique. Newton's method
    finds it with matrix products that all classes share. Give ``rows`` (N, D) in float64.
    """
    rows = torch.nn.functional.pad(rows, (0, 1), value=1.0)
    signs = is_positive.T.contiguous().to(rows) * 2 - 1
    costs = torch.where(signs > 0, positive_weight, signs.abs()) * cost
    if len(rows) >= rows.shape[1]:
        return _newton(rows, signs, costs)
    # The weights lie in the span of the rows, so few rows make a small problem.
    basis, triangle = torch.linalg.qr(rows.T)
    return _newton(triangle.T.contiguous(), signs, costs).mm(basis.T)


def _newton(rows: Tensor, signs: Tensor, costs: Tensor) -> Tensor:
    """Weights (C, D) for ``rows`` (N, D), with ``signs`` and ``costs`` (C, N)."""
    weights = rows.new_zeros(len(signs), rows.shape[1])
    outputs = torch.zeros_like(signs)
    # A step need only be rough, so float32 finds it, unless the Hessian may be ill-conditioned.
    condition = 2 * (costs @ rows.norm(dim=1).square()).max()
    rough = rows.float() if condition < _FLOAT32_CONDITION else rows

    def objective(weights: Tensor, outputs: Tensor) -> Tensor:
        return _dot(weights, weights) / 2 + _dot(costs, (1 - signs * outputs).relu().square())

    for _ in range(_MOST_STEPS):
        curvature = 2 * costs * (signs * outputs < 1)
        gradient = weights + (curvature * (outputs - signs)) @ rows
        # The penalty makes the gradient's length a bound on the distance from the minimum.
        is_open = gradient.norm(dim=1, keepdim=True) > _TOLERANCE
        if not is_open.any():
            return weights
        step = _conjugate_gradients(rough, curvature.to(rough), (-gradient * is_open).to(rough))
        step = step.to(rows)
        change, size = step @ rows.T, torch.ones_like(weights[:, :1])
        before = objective(weights, outputs) * (1 + 1e-12)
        for _ in range(_MOST_HALVINGS):
            after = objective(weights + size * step, outputs + size * change)
            too_far = after > before + 0.01 * size * _dot(gradient, step)
            if not too_far.any():
                break
            size[too_far] /= 2
        weights += size * step
        outputs += size * change
    raise RunError(f"The SVMs did not converge in {_MOST_STEPS} steps. Lower svm.cost.")


def _conjugate_gradients(rows: Tensor, curvature: Tensor, target: Tensor) -> Tensor:
    """Roughly solve (I + X' diag(curvature) X) step = target, for each class."""
    step, residual, direction = torch.zeros_like(target), target.clone(), target.clone()
    error = _dot(residual, residual)
    enough = error * 0.05**2
    for _ in range(_MOST_STEPS):
        image = direction + (curvature * (direction @ rows.T)) @ rows
        size = (error / _dot(direction, image)).nan_to_num(0, 0)
        step += size * direction
        residual -= size * image
        before, error = error, _dot(residual, residual)
        if (error <= enough).all():
            break
        direction = residual + (error / before).nan_to_num(0, 0) * direction
    return step


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(1, keepdim=True)
