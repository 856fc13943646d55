"""Chooses a finite-difference step by trying a few along one direction."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .._errors import GradSwapError, listing
from ._prober import Prober

MAX_CALIBRATION_CALLS = 12

# Uneven, so that a staircase cannot pass for a line. The weights cancel every parabola.
_STOPS = (0.0, 0.71, 1.37, 2.0)
_THIRD_DIFFERENCE = [1 / math.prod(t - other for other in _STOPS if other != t) for t in _STOPS]
_USABLE = 0.1  # the roughest slope that is still returned


class Box(NamedTuple):
    """A point and its bounds, as coordinates."""

    point: Tensor
    low: Tensor
    high: Tensor

    def keeping_sign(self) -> "Box":
        """Many functions end or break at zero, so a chosen step does not cross it."""
        low = torch.where(self.point > 0, self.low.clamp(min=0), self.low)
        return Box(self.point, low, torch.where(self.point < 0, self.high.clamp(max=0), self.high))

    def fitting(self, step: Tensor) -> Tensor:
        """The step, cut so that two of it fit on one side."""
        return step.minimum(0.4 * (self.high - self.point).maximum(self.point - self.low))


class _Trial(NamedTuple):
    roughness: float  # how far from a parabola the function is, as a share of its change
    slope: float
    steps: dict[int, Tensor]


class Calibration:
    def __init__(
        self, prober: Prober, boxes: dict[int, Box], base: list[Tensor], central: bool
    ) -> None:
        self.prober, self.base, self.power = prober, base, 1 / 3 if central else 1 / 2
        self.boxes = {leaf: box.keeping_sign() for leaf, box in boxes.items()}
        self.names = listing(map(prober.path, boxes))
        generator = torch.Generator().manual_seed(0)  # the user's RNG stays as it is
        self.directions = {
            leaf: 2
            * torch.rand(box.point.shape, generator=generator, dtype=torch.float64, device="cpu")
            - 1
            for leaf, box in boxes.items()
        }

    def steps(self) -> dict[int, Tensor]:
        if self._changes(self._steps(0, 1), [0.0]).any():
            raise self._refusal("gives different results for the same arguments")
        eps = max(torch.finfo(self.prober.precision(leaf)).eps for leaf in self.boxes)
        single = torch.finfo(torch.float32).eps
        # Results that fill float32's digits and no more were computed in it.
        if eps < single and all(_fills_float32(value) for value in self.base):
            eps = single
        ratio, floor = eps**self.power, 0.1 if eps < single else 1.0
        coarse = single**self.power if eps < single else min(10 * ratio, 0.3)

        trials = [default := self._trial(ratio, floor, strict=True)]
        small = any(
            ((box.point != 0) & (box.point.abs() < floor)).any() for box in self.boxes.values()
        )
        for candidate in [(ratio, 0.0)] * (small and default.slope != 0) + [(coarse, 1.0)]:
            if min(trial.roughness for trial in trials) > 30 * eps ** (1 - self.power):
                trials.append(self._trial(*candidate))
        best = min(trials, key=lambda trial: trial.roughness)
        if best.roughness <= _USABLE:
            return best.steps
        if default.slope == 0 and not self._is_staircase(default.steps):
            return default.steps
        if (
            0 < default.slope < 0.1 * trials[-1].slope < math.inf
        ):  # flat to first order, as a cube at 0
            return default.steps
        raise self._refusal("has no steady slope at any step: it is rough, or made of steps")

    def _steps(self, ratio: float, floor: float) -> dict[int, Tensor]:
        sizes = {
            leaf: box.point.abs().nan_to_num(1, 1).clamp(min=floor)
            for leaf, box in self.boxes.items()
        }
        return {leaf: ratio * torch.where(size > 0, size, 0.1) for leaf, size in sizes.items()}

    def _trial(self, ratio: float, floor: float, strict: bool = False) -> _Trial:
        steps = self._steps(ratio, floor)
        changes = self._changes(steps, list(_STOPS[1:]), strict)
        change = float(changes.norm(dim=1).max())
        error = float((changes.new_tensor(_THIRD_DIFFERENCE[1:]) @ changes).norm())
        usable = change > 0 and math.isfinite(error)
        return _Trial(error / change if usable else math.inf, change / ratio, steps)

    def _is_staircase(self, fine: dict[int, Tensor]) -> bool:
        """Whether a function that is flat here is flat again where its value has changed."""
        scale = max(float((fine[leaf] / step).max()) for leaf, step in self._steps(1, 1).items())
        for distance in (0.1, 0.5, 2.0):
            there = self._changes(self._steps(1, 1), [distance], strict=False)
            if there.any():
                return torch.equal(
                    there, self._changes(self._steps(1, 1), [distance * (1 - scale) - scale], False)
                )
        return False

    def _changes(self, steps: dict[int, Tensor], stops: list[float], strict: bool = True) -> Tensor:
        """For each stop along the direction, the change of every output that has a gradient."""
        points = {}
        for leaf, box in self.boxes.items():
            direction = self.directions[leaf]
            step = box.fitting(steps[leaf]) * (0.5 + 0.5 * direction.abs())
            fits_up, fits_down = box.point + 2 * step < box.high, box.point - 2 * step > box.low
            step = torch.where(fits_up & ((direction > 0) | ~fits_down), step, -step)
            points[leaf] = torch.stack([box.point + stop * step for stop in stops])
        try:
            values = self.prober.evaluate(
                points, lambda _: f"{self.names} to choose a step", strict
            )
        except Exception:
            if strict:
                raise
            # A step that we only tried has left the function's domain.
            return torch.full((len(stops), 1), math.nan, dtype=torch.float64, device="cpu")
        changes = [
            torch.where(upstream == 0, 0, value - base)
            for value, base, upstream in zip(values, self.base, self.prober.upstream, strict=True)
        ]
        return torch.cat(
            [
                (torch.view_as_real(c) if c.is_complex() else c).reshape(len(stops), -1)
                for c in changes
            ],
            1,
        )

    def _refusal(self, reason: str) -> GradSwapError:
        return GradSwapError(
            f"{self.prober.title}: near this {self.names} the function {reason}, so differences would be "
            "noise. Use estimators.smoothed(sigma=...), or insist with finite_difference(step=...)."
        )


def _fills_float32(value: Tensor) -> bool:
    narrow = value.real.float()
    return bool((narrow == value.real).all() and (narrow.view(torch.int32) & 0xFF).any())
