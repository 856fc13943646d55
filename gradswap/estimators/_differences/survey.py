"""A look at the function along one random direction, to learn how noisy each output is.

An adaptive solver's result is smooth at a very small scale, with slopes that have little to do
with the true ones. So the survey takes local slopes at five points about 1% apart, and
sees whether they account for the changes between those points. If they do not, the function has
either sharp features or noise, and only noise has jumps.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .problem import Array, Problem

_STOPS = np.array(
    [-2.0, -1.1, 0.0, 0.93, 2.0]
)  # uneven, so that a staircase cannot pass for a line
_POWERS = np.vander(_STOPS, increasing=True)
# From the slopes at the stops to the changes between them, exactly for a polynomial.
_INTEGRATE = np.diff(_POWERS * _STOPS[:, None] / np.arange(1, 6), axis=0) @ np.linalg.inv(_POWERS)
_BETWEEN = np.array([-1.57, -0.52, 0.44, 1.49])
_THIRDS = np.array([0, 0.31, 0.68, 1])
_SPAN = 8e-3


class Survey(NamedTuple):
    direction: Array
    slope: Array  # of each output along it, at a fine step
    size: Array  # a typical slope of each output, over the whole span
    noise: Array  # of each output; its rounding, at least
    is_noisy: bool


def random_direction(problem: Problem) -> Array:
    shares = np.random.default_rng(0).uniform(-0.5, 0.5, len(problem.point))  # the user's RNG stays
    return problem.scale * (shares + np.copysign(0.5, shares)) * np.isfinite(problem.point)


def survey(problem: Problem) -> Survey:
    fine = 0.7 * problem.eps ** (1 / 3)
    span = max(_SPAN, min(10 * fine, 0.1))
    # A coordinate near a bound moves less, so that the line stays straight.
    room = np.fmin(problem.point - problem.low, problem.high - problem.point) / (3 * span + fine)
    direction = np.nan_to_num(np.clip(random_direction(problem), -room, room))
    stops = span * _STOPS
    found = problem.at(
        np.concatenate([stops[:2], stops[3:], stops + fine, [-fine]])[:, None] * direction
    )
    values = np.insert(found[:4], 2, problem.base, 0)
    slopes = (found[4:9] - values) / fine
    changes = np.diff(values, axis=0)
    trapezoids = np.diff(stops)[:, None] * (slopes[1:] + slopes[:-1]) / 2
    misses = np.fmin(np.abs(changes - trapezoids), np.abs(changes - span * _INTEGRATE @ slopes))
    # Slopes from one side are off by half a step's curvature.
    allowed = np.abs(np.diff(slopes, axis=0)) * fine + 8 * problem.rounding * span / fine
    size = np.nan_to_num(np.abs(changes).max(0), posinf=0)
    # One kink or jump spoils at most two of the four intervals.
    roughness = np.nan_to_num(np.sort(misses - allowed, 0)[1] / size, posinf=0)
    rough = roughness > 1e-4

    slope = (found[6] - found[9]) / (2 * fine)
    if is_widespread(rough, size > 0):
        ranked = np.flatnonzero(rough)[np.argsort(roughness[rough])]
        output = ranked[len(ranked) * 3 // 4]
        if _jumps_about(
            problem,
            direction,
            output,
            stops,
            values[:, output],
            slopes[:, output],
            misses[:, output],
        ):
            more = problem.at(span * _BETWEEN[:, None] * direction)
            noise = _scatter(
                np.append(_STOPS, _BETWEEN), np.concatenate([values, more]) - problem.base
            )
            return Survey(direction, slope, size / span, np.fmax(noise, problem.rounding), True)
    return Survey(direction, slope, size / span, problem.rounding, False)


def _jumps_about(
    problem: Problem,
    direction: Array,
    output: int,
    stops: Array,
    values: Array,
    slopes: Array,
    misses: Array,
) -> bool:
    """Whether there are jumps, other than a threshold or a bifurcation on just one side."""
    trend = np.polyfit(stops, np.nan_to_num(values - values[2]), 2)

    def residual(at: Array) -> Array:
        return problem.at(at[:, None] * direction)[:, output] - np.polyval(trend, at)

    known, rounding = values - np.polyval(trend, stops), problem.rounding[output]
    chain = np.insert(
        slopes, [1, 2, 3, 4], np.diff(values) / np.diff(stops)
    )  # local and mean slopes in turn
    is_large = misses.max() > 0.01 * np.ptp(values)

    def on_side(intervals: list[int], end: float) -> bool:
        intervals.sort(key=lambda at: -misses[at])
        if any(
            _has_jump(residual, stops[at : at + 2], known[at : at + 2], rounding)
            for at in intervals
        ):
            return True
        beyond = np.array([end, 3 * end])
        return bool(is_large) and _has_jump(residual, beyond, residual(beyond), rounding)

    sides = (
        ([0, 1], stops[0], np.sign(np.diff(chain[:5]))),
        ([2, 3], stops[-1], np.sign(np.diff(chain[4:]))),
    )
    # A side whose slope only rises or only falls, even between the stops, shows no noise.
    steady = [abs(turns.sum()) == 4 for _, _, turns in sides]
    if any(
        is_steady and not on_side(*side[:2]) for is_steady, side in zip(steady, sides, strict=True)
    ):
        return False
    return any(steady) or any(on_side(*side[:2]) for side in sides)


def _scatter(stops: Array, values: Array) -> Array:
    """The standard deviation of each output about a cubic."""
    powers = np.vander(stops, 4)
    residuals = values - powers @ (np.linalg.pinv(powers) @ values)
    return np.nan_to_num(np.linalg.norm(residuals, axis=0), posinf=0) / (len(stops) - 4) ** 0.5


def is_widespread(marked: Array, among: Array) -> bool:
    """Among many outputs, a few always lie on a kink."""
    return bool(marked.any() and marked.sum() >= 0.1 * among.sum())


def _has_jump(
    function: Callable[[Array], Array], ends: Array, values: Array, rounding: float
) -> bool:
    """Zoom in on the third that changes least like the others. Only a jump keeps its size."""
    oddities: list[float] = []
    while abs(ends[1] - ends[0]) > 3e-7:
        places = ends[0] + _THIRDS * (ends[1] - ends[0])
        found = np.insert(values, 1, function(places[1:3]))
        changes, lengths = np.diff(found), np.diff(_THIRDS)
        odd = np.nan_to_num(np.abs(changes - np.median(changes / lengths) * lengths))
        at = int(odd.argmax())
        ends, values = places[at : at + 2], found[at : at + 2]
        oddities.append(odd[at])
        if max(oddities[-2:]) <= max(max(oddities) / 40, 16 * rounding):
            return False
    return True
