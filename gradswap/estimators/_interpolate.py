"""The gradient of the multilinear interpolant."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from gradswap._names import listing, public

from ._base import Estimator, PerArgument
from ._prober import Prober


@public("gradswap.estimators")
@dataclass(frozen=True, eq=False)
class interpolate(Estimator):
    """The gradient of the function's multilinear interpolant, on the grid cell that holds the point.

    >>> import torch, gradswap
    >>> square = gradswap.grad_from(interpolate(step=1.0))(lambda x: x.floor() ** 2)
    >>> torch.func.grad(square)(torch.tensor(2.5))  # (9 - 4) / 1
    tensor(5.)

    The grid has spacing `step` and passes through 0. The coordinates are those of the arguments
    that require a gradient, or of those in `wrt`; d of them cost 2^d calls. With `batching`,
    d counts one row or element.
    """

    step: PerArgument = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_positive("step")

    def estimate(self, prober: Prober) -> dict[str, Tensor]:
        leaves = prober.variables
        names = listing(leaves)
        points = {leaf: prober.points[leaf] for leaf in leaves}
        widths = [point.shape[-1] for point in points.values()]
        count = sum(widths)
        prober.expect(2.0**count if count < 1000 else math.inf, f"the 2^{count} corners of {names}")

        steps = {
            leaf: prober.spread("step", prober.option("step", self.step, leaf), leaf)
            for leaf in leaves
        }
        for leaf in leaves:
            prober.require_movable(leaf, steps[leaf] / 4, "step")  # or rounding would bend the grid
        cells = {leaf: _cell(prober, leaf, points[leaf], steps[leaf]) for leaf in leaves}
        fractions = [(points[leaf] / steps[leaf] - cells[leaf]).clamp(0, 1) for leaf in leaves]
        fraction = torch.cat([each.expand(*prober.groups, -1) for each in fractions], -1)

        # A corner counts for nothing where two of its weights vanish, as they do on grid lines.
        on_grid = (fraction == 0).reshape(-1, count).all(0)
        total, first = torch.zeros_like(fraction), None
        for block in prober.blocks(2**count):
            corners = (
                torch.tensor(block, device="cpu")[:, None] >> torch.arange(count, device="cpu")
            ) & 1
            corners = corners[(corners * on_grid).sum(1) < 2].double()
            if not len(corners):
                continue
            corners = corners.reshape(len(corners), *[1] * len(prober.groups), count)
            sides = dict(zip(leaves, corners.split(widths, -1), strict=True))
            values = prober.evaluate(
                {leaf: (cells[leaf] + sides[leaf]) * steps[leaf] for leaf in leaves},
                lambda _: f"{names} to a corner",
            )
            first = first or [value[:1] for value in values]  # subtracted to keep the sums small
            scores = prober.score(
                [value - origin for value, origin in zip(values, first, strict=True)]
            )
            weights = torch.where(corners == 1, fraction, 1 - fraction)
            total += (scores[..., None] * (2 * corners - 1) * _product_of_others(weights)).sum(0)
        slopes = dict(zip(leaves, total.split(widths, -1), strict=True))
        return {leaf: slopes[leaf] / steps[leaf] for leaf in prober.wanted}


def _cell(prober: Prober, leaf: str, point: Tensor, step: Tensor) -> Tensor:
    """The cell's lower corner, in steps. A point that rounding put just below a grid line is on it."""
    nearest = (point / step).round()
    return torch.where(
        prober.rounded(leaf, nearest * step) == point, nearest, (point / step).floor()
    )


def _product_of_others(weights: Tensor) -> Tensor:
    def before(each: Tensor) -> Tensor:
        return torch.cat([torch.ones_like(each[..., :1]), each[..., :-1]], -1).cumprod(-1)

    return before(weights) * before(weights.flip(-1)).flip(-1)
