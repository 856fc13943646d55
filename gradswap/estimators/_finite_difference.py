"""Finite differences, one coordinate at a time."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, replace
from functools import cache
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from gradswap._errors import GradSwapError
from gradswap._names import listing, public
from gradswap._protocol.rule import Rule

from ._base import Estimator, PerArgument
from ._calibration import MAX_CALIBRATION_CALLS, Box, Calibration
from ._prober import Prober


@public("gradswap.estimators")
@dataclass(frozen=True, eq=False)
class finite_difference(Estimator):
    """<g, f(x + h e) - f(x - h e)> / 2h for each coordinate e, for smooth deterministic functions.

    >>> import numpy as np, torch, gradswap
    >>> log = gradswap.grad_from(finite_difference())(np.log)
    >>> torch.func.grad(log)(torch.tensor(0.25))
    tensor(4.)

    The error is of order h^2 at two calls per coordinate, and of order h at one call with
    `method="forward"` or `"backward"`. With no `step`, h follows each value's scale and the
    function's real precision, which up to 12 further calls find out. No probe crosses `bounds`,
    a pair (low, high) with None for no bound. `step` and `bounds` may be dicts by argument name.
    NumPy code is probed in float64 unless `float64` is False.
    """

    step: PerArgument | None = None
    _: KW_ONLY
    method: Literal["central", "forward", "backward"] = "central"
    bounds: tuple[Any, Any] | dict[str, tuple[Any, Any]] | None = None
    float64: bool = True

    def __post_init__(self) -> None:
        if self.step is not None:
            self._require_positive("step")
        self._require(
            "method",
            self.method in ("central", "forward", "backward"),
            "'central', 'forward' or 'backward'",
        )
        pairs = (
            self.bounds.values()
            if isinstance(self.bounds, Mapping)
            else [self.bounds or (None, None)]
        )
        self._require(
            "bounds",
            all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs),
            "(low, high)",
        )

    def traits(self) -> Rule.Traits:
        return replace(super().traits(), derivative=True)

    def widens(self) -> bool:
        return self.float64

    def estimate(self, prober: Prober) -> dict[str, Tensor]:
        leaves, central = prober.wanted, self.method == "central"
        boxes = {leaf: self._box(prober, leaf) for leaf in leaves}
        given = {leaf: prober.option("step", self.step, leaf, None) for leaf in leaves}
        steps = {
            leaf: prober.spread("step", step, leaf)
            for leaf, step in given.items()
            if step is not None
        }
        open_boxes = {leaf: box for leaf, box in boxes.items() if leaf not in steps}
        count = sum(box.point.shape[-1] for box in boxes.values())
        extra = MAX_CALIBRATION_CALLS if open_boxes else not central
        prober.expect(
            count * (1 + central) + extra,
            f"the {count:,} coordinates of {listing(leaves)}",
        )

        @cache
        def base() -> list[Tensor]:
            return prober.evaluate({leaves[0]: boxes[leaves[0]].point[None]}, lambda _: "nothing")

        if open_boxes:
            calibration = Calibration(prober, open_boxes, central)
            steps |= calibration.steps()
            boxes |= calibration.boxes
            base = lambda: calibration.base  # type: ignore[assignment] # noqa: E731
        slopes = {
            leaf: self._slopes(prober, leaf, boxes[leaf], steps[leaf], base) for leaf in leaves
        }
        for leaf in open_boxes:
            if steps[leaf] is calibration.usual[leaf]:
                continue
            if (drowned := calibration.drowned(leaf, steps[leaf], slopes[leaf])).any():
                sizes = torch.empty_like(slopes[leaf])
                again = self._slopes(
                    prober, leaf, boxes[leaf], calibration.usual[leaf], base, sizes
                )
                # Take the usual step's slope where rounding explains the difference.
                drowned &= (again - slopes[leaf]).abs() * steps[leaf] < 4 * calibration.eps * sizes
                slopes[leaf] = torch.where(drowned, again, slopes[leaf])
        return slopes

    def _box(self, prober: Prober, leaf: str) -> Box:
        point = prober.points[leaf]
        low, high = prober.option("bounds", self.bounds, leaf, None) or (None, None)
        if low is None and high is None:
            return Box(point, torch.full_like(point, -torch.inf), torch.full_like(point, torch.inf))
        low = prober.spread("bounds", -torch.inf if low is None else low, leaf)
        high = prober.spread("bounds", torch.inf if high is None else high, leaf)
        # A value that was clamped to a bound may lie past it by rounding.
        dtype = prober.call.tensors[leaf].real.dtype
        if (
            (point < low.to(dtype).minimum(low))
            | (point > high.to(dtype).maximum(high))
            | (low >= high)
        ).any():
            raise GradSwapError(
                f"{prober.title}: `{leaf}` lies outside its bounds, or they leave no room. "
                "Clamp the argument, or widen the bounds."
            )
        return Box(point.clamp(low, high), low, high)

    def _slopes(
        self,
        prober: Prober,
        leaf: str,
        box: Box,
        step: Tensor,
        base: Any,
        sizes: Tensor | None = None,
    ) -> Tensor:
        """`sizes` is filled with the weighted size of the outputs that each coordinate moves."""
        point = box.point
        step = box.fitting(step)
        if self.step is not None or self.bounds is not None:
            prober.require_movable(leaf, step, "step")
        up, down = point + step < box.high, point - step > box.low
        interior = bool((up & down).all())
        if self.method == "central" and interior:
            offsets = [step, -step]
        elif self.method == "central":  # at a bound, the three-point formula on the open side
            offsets = [
                torch.where(up, step, -step),
                torch.where(up & down, -step, torch.where(up, 2 * step, -2 * step)),
            ]
        else:
            offsets = [torch.where(up if self.method == "forward" else ~down, step, -step)]
        targets = torch.stack([prober.rounded(leaf, point + offset) for offset in offsets])
        a, b = targets[0] - point, targets[-1] - point
        slopes = point.new_empty(*prober.groups, point.shape[-1])
        for block in prober.blocks(point.shape[-1]):
            part = slice(block.start, block.stop)
            points = point.expand(len(offsets), len(block), *point.shape).clone()
            points[..., part].diagonal(dim1=1, dim2=-1).copy_(targets[..., part])
            values = prober.evaluate(
                {leaf: points.flatten(0, 1)},
                lambda probe, block=block: _coordinate(prober, leaf, block[probe % len(block)]),  # type: ignore[misc]
            )
            first, last = (
                [value[side] for value in values]
                for side in (slice(len(block)), slice(-len(block), None))
            )

            def score(these: list[Tensor], those: list[Tensor]) -> Tensor:
                return prober.score([x - y for x, y in zip(these, those, strict=True)]).movedim(
                    0, -1
                )

            if sizes is not None:
                moved = [
                    x * (x != y)
                    for x, y in zip(first, last if len(offsets) > 1 else base(), strict=True)
                ]
                sizes[..., part] = prober.magnitude(moved).movedim(0, -1)
            if len(offsets) == 1:
                slopes[..., part] = score(first, base()) / a[..., part]
                continue
            slopes[..., part] = score(first, last) / (a - b)[..., part]
            if not interior and (lopsided := ~(up & down)[..., part]).any():
                fitted = (
                    score(first, base()) * (b / a)[..., part]
                    - score(last, base()) * (a / b)[..., part]
                ) / (b - a)[..., part]
                slopes[..., part] = torch.where(lopsided, fitted, slopes[..., part])
        return slopes if interior else slopes.masked_fill(point.isinf(), 0)  # no step moves those


def _coordinate(prober: Prober, leaf: str, index: int) -> str:
    tensor, path = prober.leaves[leaf], leaf
    batching = prober.batching if leaf in prober.call.batching else None
    if batching == "elementwise" or not tensor.dim():
        return f"`{path}`"
    rows = batching == "rows"
    position = np.unravel_index(index // (1 + tensor.is_complex()), tensor.shape[rows:])
    return f"`{path}[{', '.join([':'] * rows + [str(each) for each in position])}]`"
