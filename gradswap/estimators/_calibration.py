"""Chooses a finite-difference step by trying a few along one direction."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gradswap._errors import GradSwapError
from gradswap._names import listing

from ._prober import Points, Prober

MAX_CALIBRATION_CALLS = 12

# Uneven, so that a staircase cannot pass for a line. The weights cancel every parabola.
_STOPS = (0.0, 0.71, 1.37, 2.0)
_THIRD_DIFFERENCE = [1 / math.prod(t - other for other in _STOPS if other != t) for t in _STOPS]
# The roughest slope that is still returned. Among many outputs a few may sit on a kink; among
# few, noise may look smooth by chance.
_USABLE, _USABLE_FOR_FEW = 0.1, 0.02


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
        return step.fmin(0.4 * (self.high - self.point).fmax(self.point - self.low))


class _Trial(NamedTuple):
    roughness: float  # how far from a parabola the function is, as a share of its change
    local: float  # the same for each output element, so that a large one hides no other
    change: float
    steps: dict[str, Tensor]

    def badness(self) -> float:
        return self.roughness + self.local


class Calibration:
    def __init__(self, prober: Prober, boxes: dict[str, Box], central: bool) -> None:
        self.prober, self.power = prober, 1 / 3 if central else 1 / 2
        self.boxes = {leaf: box.keeping_sign() for leaf, box in boxes.items()}
        self.names = listing(boxes)
        generator = torch.Generator().manual_seed(0)  # the user's RNG stays as it is
        self.given, self.directions = boxes, {}
        for leaf, box in boxes.items():
            noise = torch.rand(box.point.shape, generator=generator, device="cpu").double() - 0.5
            self.directions[leaf] = (0.5 + noise.abs()).copysign(noise)

        twice = {leaf: box.point.expand(2, *box.point.shape) for leaf, box in boxes.items()}
        values = prober.evaluate(twice, lambda _: "nothing")
        self.base = [value[:1] for value in values]
        self.used = [np.asarray(each.numpy() != 0) for each in prober.upstream]
        self.origin, self.repeated = self._relevant(values)
        self.sizes = np.abs(self.origin)

    def steps(self) -> dict[str, Tensor]:
        if (self.repeated != self.origin).any():
            raise self._refusal("gives different results for the same arguments")
        eps = max(torch.finfo(self.prober.precision(leaf)).eps for leaf in self.boxes)
        single = torch.finfo(torch.float32).eps
        # Results that fill float32's digits and no more were computed in it.
        if eps < single and _fills_float32(self.origin):
            eps = single
        ratio, floor = eps**self.power, 0.1 if eps < single else 1.0
        coarse = single**self.power if eps < single else min(10 * ratio, 0.3)

        self.eps = eps
        trials = [default := self._trial(ratio, floor, strict=True)]
        self.usual = default.steps
        steady = min(30 * eps ** (1 - self.power), _USABLE_FOR_FEW)  # as good as rounding allows
        if default.badness() <= steady:
            return default.steps
        if default.change <= 4 * (rounding := eps * float(np.linalg.norm(self.sizes))):
            return self._where_flat(default, coarse, rounding)
        small = any(
            ((box.point != 0) & (box.point.abs() < floor)).any() for box in self.boxes.values()
        )
        large = any((box.point.abs() > 10).any() for box in self.boxes.values())
        candidates = [(ratio, 0.0, math.inf)] * small + [(ratio, floor, 1.0)] * (
            large and eps >= single
        )
        for candidate in [*candidates, (coarse, 1.0, math.inf)][:2]:
            if min(trial.badness() for trial in trials) > steady:
                trials.append(self._trial(*candidate))
        if usable := list(filter(self._is_usable, trials)):
            return min(usable, key=_Trial.badness).steps
        # Flat to first order, as a cube is at 0: the slope shrinks with the step.
        if default.change / ratio < 0.1 * trials[-1].change / coarse < math.inf:
            return default.steps
        raise self._refusal("has no steady slope at any step")

    def drowned(self, leaf: str, steps: Tensor, slopes: Tensor) -> Tensor:
        """Where a step that shrank with a small value changed the result by little more than rounding."""
        shrunk = steps < self.usual[leaf] / 10
        noise = self.eps * self.prober.magnitude(self.base)[0]
        return shrunk & (slopes.abs() * steps < 100 * noise[..., None])

    def _is_usable(self, trial: _Trial) -> bool:
        few = len(self.origin) < 4
        return trial.roughness <= (_USABLE_FOR_FEW if few else _USABLE)

    def _where_flat(self, default: _Trial, coarse: float, rounding: float) -> dict[str, Tensor]:
        """A zero slope stands, unless the function has coarse precision or moves only by jumps."""
        for distance in (2 * coarse, -2.5, 2.5):
            there = self._at(distance)
            # Far away, a change of a few float32 roundings counts, and a dying tail does not.
            least = 1000 if distance == 2 * coarse else max(4, 1e-9 / self.eps)
            if np.linalg.norm(self._subtract(there)) > least * rounding:
                break
        else:
            return default.steps
        if distance == 2 * coarse and self._is_usable(trial := self._trial(coarse, 1.0)):
            return trial.steps
        for share in (1, 0.5):  # halfway too, since a saturating function is flat at both ends
            here = there if share == 1 else self._at(share * distance)
            if not all(map(torch.equal, here, self._at(0.9999 * share * distance))):
                return default.steps
        raise self._refusal("is flat between steps")

    def _at(self, distance: float) -> list[Tensor]:
        """The outputs far along the direction, past zero if need be."""
        steps = self._steps(distance, 1)
        points = {
            leaf: (box.point + steps[leaf] * self.directions[leaf]).clamp(box.low, box.high)[None]
            for leaf, box in self.given.items()
        }
        return self._evaluate(points, strict=False)

    def _steps(self, ratio: float, floor: float, cap: float = math.inf) -> dict[str, Tensor]:
        sizes = {
            leaf: box.point.abs().nan_to_num(1, 1).clamp(floor, cap)
            for leaf, box in self.boxes.items()
        }
        return {leaf: ratio * torch.where(size > 0, size, 0.1) for leaf, size in sizes.items()}

    def _trial(
        self, ratio: float, floor: float, cap: float = math.inf, strict: bool = False
    ) -> _Trial:
        steps = self._steps(ratio, floor, cap)
        changes = self._subtract(self._evaluate(self._along(steps), strict))
        if not np.isfinite(changes).all():
            return _Trial(math.inf, math.inf, math.inf, steps)
        errors = np.abs(np.dot(_THIRD_DIFFERENCE[1:], changes))
        change, error = float(np.linalg.norm(changes, axis=1).max()), float(np.linalg.norm(errors))
        if not change:
            return _Trial(math.inf, math.inf, change, steps)
        scales = np.abs(changes).max(0) + 1e3 * self.eps * self.sizes
        shares = np.divide(errors, scales, out=np.zeros_like(errors), where=scales > 0)
        return _Trial(error / change, float(np.sqrt(np.mean(shares**2))), change, steps)

    def _along(self, steps: dict[str, Tensor]) -> Points:
        """The stops along the direction, turned around where it would leave the box."""
        points = {}
        for leaf, box in self.boxes.items():
            step = box.fitting(steps[leaf]) * self.directions[leaf]
            end = box.point + 2 * step
            step = torch.where((end > box.low) & (end < box.high), step, -step)
            points[leaf] = torch.stack([box.point + stop * step for stop in _STOPS[1:]])
        return points

    def _evaluate(self, points: Points, strict: bool) -> list[Tensor]:
        try:
            return self.prober.evaluate(points, lambda _: f"{self.names} to choose a step", strict)
        except Exception:
            if strict:
                raise
            # A step that we only tried has left the function's domain.
            count = len(next(iter(points.values())))
            return [(each * math.nan).expand(count, *each.shape[1:]) for each in self.base]

    def _subtract(self, values: list[Tensor]) -> np.ndarray:
        """For each point, the change of every output that has a gradient."""
        return self._relevant(values) - self.origin

    def _relevant(self, values: list[Tensor]) -> np.ndarray:
        # In NumPy, which is quicker than torch on arrays this small.
        parts = [value.numpy()[:, used] for value, used in zip(values, self.used, strict=True)]
        return np.ascontiguousarray(np.concatenate(parts, 1)).view(np.float64)

    def _refusal(self, reason: str) -> GradSwapError:
        return GradSwapError(
            f"{self.prober.title}: near this {self.names} the function {reason}, so differences would be "
            "noise. Use estimators.smoothed(sigma=...), or insist with finite_difference(step=...)."
        )


def _fills_float32(values: np.ndarray) -> bool:
    narrow = values.clip(-3e38, 3e38).astype(np.float32)
    return bool((narrow == values).all() and (narrow.view(np.int32) & 0xFF).any())
