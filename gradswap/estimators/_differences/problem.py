"""A function of one flat vector, with the point at which it is to be differentiated."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

Array = np.ndarray


@dataclass(frozen=True, kw_only=True)
class Problem:
    # (points, for each the coordinate that it moves) -> outputs, with NaN where a call failed
    evaluate: Callable[[Array, Array | None], Array]
    rounded: Callable[[Array], Array]  # what the function really gets
    name: Callable[[int], str]  # of a coordinate
    point: Array
    low: Array
    high: Array
    scale: Array  # the size against which a coordinate's step is measured
    base: Array  # the outputs at the point
    eps: float
    block: int  # how many elements of points and outputs to hold at once

    @property
    def rounding(self) -> Array:
        return self.eps * np.abs(np.nan_to_num(self.base, posinf=0, neginf=0))

    def keeping_sign(self) -> Self:
        """Many functions end or break at zero, so a chosen step does not cross it."""
        low = np.where(self.point > 0, np.maximum(self.low, 0), self.low)
        return replace(
            self, low=low, high=np.where(self.point < 0, np.minimum(self.high, 0), self.high)
        )

    def offsets(self, step: Array, side: int = 0) -> tuple[Array, Array]:
        """Two moves of each coordinate: one to either side where there is room, else both to one."""
        above, below = self.high - self.point, self.point - self.low
        step = np.fmin(step, 0.4 * np.fmax(above, below))
        up, down = step < above, step < below
        sign = np.where(2 * step < above if side >= 0 else 2 * step >= below, 1, -1)
        central = up & down & (side == 0)
        moves = np.where(central, step, sign * step), np.where(central, -step, 2 * sign * step)
        first, second = (self.rounded(self.point + each) - self.point for each in moves)
        return first, second

    def at(self, moves: Array) -> Array:
        """The outputs after each of these moves, which stop short of the bounds."""
        room = 0.9 * (self.low - self.point), 0.9 * (self.high - self.point)
        return self.evaluate(self.point + np.nan_to_num(np.clip(moves, *room)), None)

    def along(self, direction: Array) -> "Problem | None":
        """The function of the distance along a direction; None if the bounds leave no room."""
        moves = direction != 0
        slope = direction[moves]
        ends = np.sort(
            np.stack([self.low - self.point, self.high - self.point])[:, moves] / slope, 0
        )
        low, high, scale = ends[0].max(), ends[1].min(), (self.scale[moves] / np.abs(slope)).min()
        if not high - low > scale * self.eps**0.25:
            return None
        leading = int(np.abs(direction / self.scale).argmax())
        return replace(
            self,
            evaluate=lambda points, _: self.evaluate(self.point + points * direction, None),
            rounded=lambda points: points,
            name=lambda _: self.name(leading),
            point=np.zeros(1),
            low=np.array([low]),
            high=np.array([high]),
            scale=np.array([scale]),
        )


def scale_of(argument: Array, most: float) -> Array:
    """A value near zero says little about its scale, unless its whole argument is small."""
    sizes = np.abs(np.nan_to_num(argument, posinf=0, neginf=0))
    return np.fmax(sizes, min(float(np.median(sizes[sizes > 0])) if sizes.any() else 1.0, most))
