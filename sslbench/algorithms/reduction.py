"""Features of any width and scale, made into the points that Euclidean clustering works on."""

from dataclasses import dataclass

import torch
from torch import Tensor

from sslbench.algorithms.rows import Rows, as_tensor, join_blocks, row_blocks, unit_rows

_WIDEST_COORDINATES = 32
_INLIER_SHARE = 0.99
_CLIP_MARGIN = 4


@dataclass(frozen=True)
class _OutlierClip:
    """A ball well beyond nearly all points. It pulls the others in, and moves none within it."""

    middle: Tensor
    radius: float

    @classmethod
    def around(cls, points: Tensor) -> "_OutlierClip | None":
        middle = points.median(dim=0).values
        reach = float((points - middle).norm(dim=1).quantile(_INLIER_SHARE, interpolation="higher"))
        return cls(middle, _CLIP_MARGIN * reach) if reach else None

    def __call__(self, points: Tensor) -> Tensor:
        offsets = points - self.middle
        excess = offsets.norm(dim=1, keepdim=True) / self.radius
        return torch.where(excess > 1, self.middle + offsets / excess, points)


@dataclass(frozen=True)
class Reduction:
    """Maps features (N, D) to centred points (N, d) on the CPU, whose mean variance is 1.

    Narrow features are coordinates, such as UMAP's. Wide ones are an encoder's, which are compared
    by direction, so they are L2-normalised first.
    """

    clip: _OutlierClip | None
    centre: Tensor
    axes: Tensor | None
    scale: float

    @classmethod
    def fit(
        cls, features: Rows, dimensions: int, seed: int, *, clips_outliers: bool = False
    ) -> "Reduction":
        """Keep at most ``dimensions`` principal components.

        ``clips_outliers`` pulls far outliers in first, so that a few cannot set the scale for all.
        """
        points = _comparable(features)
        clip = _OutlierClip.around(points) if clips_outliers else None
        points = clip(points) if clip else points
        centre = points.double().mean(dim=0).float()
        points = points - centre
        axes = None
        if points.shape[1] > dimensions:
            axes = torch.zeros(points.shape[1], 1)
            if points.any():
                from sklearn.decomposition import PCA  # Slow to import.

                pca = PCA(min(dimensions, len(points)), random_state=seed)
                # In float64, where the squares of any float32 values fit.
                axes = as_tensor(pca.fit(points.double().numpy()).components_.T)
            points = points @ axes
        return cls(clip, centre, axes, float(points.double().square().mean().sqrt()) or 1.0)

    def __call__(self, features: Rows) -> Tensor:
        return join_blocks(map(self._block, row_blocks(features)), len(features))

    def _block(self, features: Rows) -> Tensor:
        points = _comparable(features)
        points = ((self.clip(points) if self.clip else points) - self.centre) / self.scale
        return points if self.axes is None else points @ self.axes


def _comparable(features: Rows) -> Tensor:
    rows = as_tensor(features).cpu()
    return unit_rows(rows) if rows.shape[1] > _WIDEST_COORDINATES else rows
