"""Slopes with error estimates, at steps that shrink under curvature and grow under noise.

Arrays here have a row for each colour, and a column for each output.
"""

from typing import NamedTuple

import numpy as np

from .colouring import Colouring, per_owner
from .problem import Array, Problem
from .survey import Survey

_MAX_RUNGS = 16
_TINY = np.finfo(float).tiny
_HIDDEN = 1e-6  # a slope that rounding may hide, without a wider step being tried


class Entries(NamedTuple):
    """A block of the Jacobian, compressed by colour."""

    owners: Array
    slopes: Array
    errors: Array
    steps: Array


class Rung(NamedTuple):
    """The parabola through the point and two probes."""

    slopes: Array
    bends: Array  # how far the slopes to either side are from that
    steps: Array

    def take(self, rows: Array) -> "Rung":
        return Rung(*[each[rows] for each in self])


def probe(
    problem: Problem, colouring: Colouring, colours: Array, owners: Array, moves: tuple[Array, ...]
) -> Rung:
    """Move each colour's coordinates by each of one or two offsets."""
    members = colouring.colours == colours[:, None]
    points = np.concatenate(
        [np.where(members, problem.point + each, problem.point) for each in moves]
    )
    values = problem.evaluate(points, np.tile(members.argmax(1), len(moves))) - problem.base
    first, last = (np.append(each, np.nan)[owners] for each in (moves[0], moves[-1]))
    near, far = values[: len(colours)] / first, values[-len(colours) :] / last
    bends = (near - far) * (first / (first - last)) if len(moves) > 1 else 0 * near
    slopes, bends, still = near - bends, np.abs(bends), ~np.isfinite(first)
    if still.any():  # nothing moves an infinite coordinate, or an output that has no owner
        slopes, bends = (
            np.where(still & np.isfinite(problem.base), 0, each) for each in (slopes, bends)
        )
    return Rung(slopes, bends, np.where(still, np.inf, np.abs(first)))


class Ladder:
    def __init__(self, problem: Problem, colouring: Colouring, survey: Survey, side: int) -> None:
        """`side` is 1 for forward differences, -1 for backward ones, and 0 for central ones."""
        self.problem, self.colouring, self.side, self.noise = problem, colouring, side, survey.noise
        # Each output counts by its own size, so that a large one hides no other.
        self.weights = (
            1 / np.where(survey.size > 0, survey.size, np.inf) if survey.size.any() else 1.0
        )
        level = problem.eps
        if survey.is_noisy:
            level = max(level, float(np.median((survey.noise / survey.size)[survey.size > 0])))
        self.first = min(level ** (1 / 3) / (4 if survey.is_noisy else 1), 0.04)
        self.tolerance = float(np.clip(10 * level ** (2 / 3), 1e-5, 0.01))
        self.growth = 16.0 if level < 1e-12 else 4.0 if level < 1e-4 else 2.0
        self.is_cheap = side != 0 and not survey.is_noisy  # one probe each, and no estimate

    def climb(self, colours: Array, thorough: bool) -> Entries:
        """With `thorough`, no slope is trusted on the evidence of one step."""
        problem, owners = self.problem, self.colouring.owners(colours)
        if self.is_cheap and not thorough:
            moves = problem.offsets(problem.eps**0.5 * problem.scale, self.side)[:1]
            rung = probe(problem, self.colouring, colours, owners, moves)
            return Entries(owners, rung.slopes, self.noise / rung.steps, rung.steps)
        start = self._rung(colours, owners, 0)
        # If the slope changes by a share r over the step, it is typically off by r squared.
        guess = start.bends**2 / (np.abs(start.slopes) + start.bends + _TINY)
        noise = self.noise / start.steps
        best = Entries(owners, start.slopes, guess + noise, start.steps)
        doubted = self._doubted(best) | (start.slopes != 0) if thorough else self._doubted(best)
        if doubted.any():
            best = best._replace(
                slopes=start.slopes.copy(), steps=start.steps + np.zeros_like(noise)
            )
            curved = doubted & (~(guess <= noise) | thorough)
            self._walk(colours, best, start, curved, -1)
            self._walk(
                colours,
                best,
                start,
                doubted & self._doubted(best) & (best.steps >= start.steps / self.growth),
                1,
            )
        return best._replace(errors=np.where(best.slopes == 0, 0, best.errors))  # flat, at any step

    def _rung(self, colours: Array, owners: Array, height: int) -> Rung:
        problem = self.problem
        scale, size = problem.scale, np.abs(problem.point)
        if height < 0:  # a value far below its argument's usual size may have a scale of its own
            scale = np.where((size > 0) & (size < self.first * scale), size, scale)
        step = self.first * self.growth**height * scale
        step = np.clip(step, 4 * problem.eps * size, np.fmax(problem.scale, 1))
        return probe(problem, self.colouring, colours, owners, problem.offsets(step, self.side))

    def _doubted(self, best: Entries) -> Array:
        """The entries of each coordinate whose error is too large, over all its outputs."""
        owners, known = best.owners, np.isfinite(self.problem.base)

        def total(values: Array) -> Array:
            return per_owner(owners, values if known.all() else np.where(known, values, 0))

        rough, squares = np.False_, [best.errors**2, best.slopes**2]
        for scaled in (squares, [each * self.weights**2 for each in squares]):
            error, size = map(total, scaled)
            rough = rough | ~(error <= self.tolerance**2 * size) | np.isinf(size)
        hidden = total(best.errors > _HIDDEN) > 0
        doubted = np.where(total(best.slopes != 0) > 0, rough, hidden)
        return (doubted[owners + 1] & (owners >= 0)) & known

    def _walk(self, colours: Array, best: Entries, start: Rung, active: Array, way: int) -> None:
        """Improve the active entries of `best`, rung by rung, down (-1) or up (1)."""
        rows, previous = np.arange(len(colours)), start
        shares = np.full(best.slopes.shape, np.inf)  # relative errors, as two rungs have shown them
        for height in range(way, way * _MAX_RUNGS, way):
            busy = np.flatnonzero(active[rows].any(1))
            if not len(busy):
                return
            rows, previous = rows[busy], previous.take(busy)
            rung = self._rung(colours[rows], best.owners[rows], height)
            fine, coarse = (rung, previous) if way < 0 else (previous, rung)
            # A bend that grows as the step shrinks is a feature that neither step resolves.
            gap = np.abs(fine.slopes - coarse.slopes) + np.fmax(fine.bends - coarse.bends, 0)
            noise, moved = self.noise / fine.steps, rung.steps != previous.steps
            size = np.abs(fine.slopes) + fine.bends
            # The finer step is much the better, once the two nearly agree.
            error = gap * np.fmin(1 / self.growth + gap / size, 1) + noise
            slopes, steps = fine.slopes, fine.steps
            if way < 0:
                # Bends in proportion to the steps show a series, whose next term can be taken off.
                ratio = coarse.steps / fine.steps
                in_series = np.abs(coarse.bends - ratio * fine.bends) < 0.1 * coarse.bends
                slopes = slopes + np.where(
                    in_series & (gap > 4 * noise), (slopes - coarse.slopes) / (ratio**2 - 1), 0
                )
                # Slopes that agree, under a bend that grows, show noise that the survey missed.
                drowns = (fine.bends > 2 * coarse.bends) & (
                    gap < np.fmin(0.3 * size, 4 * fine.bends)
                )
                slopes, steps = (
                    np.where(drowns, coarse.slopes, slopes),
                    np.where(drowns, coarse.steps, steps),
                )
                share = np.nan_to_num(error / size, nan=np.inf, posinf=np.inf)
                lost = (shares[rows] > 0.1) & ~(noise > size)  # no step so far was small enough
                better = (share < shares[rows]) | lost
                goes_on = better & ~drowns & (share > self.tolerance) & ~(2 * noise > error)
                # Where the slope vanishes with the step, as a cube's does at 0, it is zero.
                error = (
                    np.where(size < 1e-9 * np.abs(start.slopes[rows]), np.fmin(error, noise), error)
                    if height < -6
                    else error
                )
                shares[rows] = np.where(better & moved, share, shares[rows])
            else:
                agrees = np.abs(fine.slopes - best.slopes[rows]) <= 4 * best.errors[rows]
                better = agrees & (error < best.errors[rows])
                goes_on = (
                    agrees
                    & (error > self.tolerance * size)
                    & (8 * noise > gap)
                    & (error > _HIDDEN * (size == 0))
                )
            taken = active[rows] & better & moved
            for kept, new in zip(best[1:], (slopes, error, steps), strict=True):
                kept[rows] = np.where(taken, new, kept[rows])
            active[rows] &= goes_on & moved & self._doubted(best)[rows]
            previous = rung
