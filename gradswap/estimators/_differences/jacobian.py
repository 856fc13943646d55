"""The Jacobian by differences, block by block, with the tests that speak of all of it."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from .colouring import Colouring, per_owner
from .ladder import Entries, Ladder, probe
from .problem import Array, Problem
from .survey import Survey, is_widespread, random_direction


class Untrusted(Exception):
    """Carries a coordinate, and the cause: "steps", "noise", "undefined" or "declaration"."""


class Jacobian:
    """`steps` are the user's, which are taken as they are; NaN where a step is to be chosen."""

    def __init__(
        self, problem: Problem, colouring: Colouring, survey: Survey | None, steps: Array, side: int
    ) -> None:
        self.problem, self.colouring, self.survey = problem, colouring, survey
        self.steps, self.side = steps, side

    def reduced(self, reduce: Callable[[Iterator[Entries]], Any], tests_colouring: bool) -> Any:
        """What `reduce` makes of the blocks, each of which it sees once."""
        problem, survey = self.problem, self.survey
        if survey is None and not tests_colouring:
            return reduce(self.blocks(False))
        direction = (
            survey.direction if survey else self.steps * random_direction(problem) / problem.scale
        )
        slope = (
            survey.slope
            if survey
            else np.subtract(*problem.at(np.stack([direction, -direction]))) / 2
        )
        for thorough in (False, True):
            sums, moves = np.zeros((2, len(problem.base))), np.zeros(len(problem.point) + 1, bool)
            result = reduce(
                self._summing(self.blocks(thorough), np.append(direction, 0), sums, moves)
            )
            # One step can miss what is odd about the point, and a second kind of probe shows it.
            allowed = sums[1] + 8 * (
                survey.noise if survey else problem.rounding
            ) / problem.eps ** (1 / 3)
            excess = np.nan_to_num(np.abs(sums[0] - slope) / allowed)
            if tests_colouring and not thorough:
                self._test_colouring(excess)
            if not survey or survey.is_noisy or not is_widespread(excess > 1, survey.size > 0):
                break
        if survey:
            self.refuse_steps(~moves[:-1] & np.isnan(self.steps) & np.isfinite(problem.point))
        return result

    def blocks(self, thorough: bool) -> Iterator[Entries]:
        problem, colouring = self.problem, self.colouring
        length = max(1, problem.block // (len(problem.point) + len(problem.base)))
        is_chosen = np.bincount(colouring.colours, np.isnan(self.steps)) > 0
        ladder = self.survey and Ladder(problem.keeping_sign(), colouring, self.survey, self.side)
        for start in range(0, colouring.size, length):
            colours = np.arange(start, min(start + length, colouring.size))
            if ladder and is_chosen[colours].any():
                yield ladder.climb(colours[is_chosen[colours]], thorough)
            if len(colours := colours[~is_chosen[colours]]):
                moves = problem.offsets(self.steps, self.side)[: 1 if self.side else 2]
                rung = probe(
                    problem, colouring, colours, owners := colouring.owners(colours), moves
                )
                yield Entries(owners, rung.slopes, 0 * rung.slopes, rung.steps)

    def _summing(
        self, blocks: Iterator[Entries], direction: Array, sums: Array, moves: Array
    ) -> Iterator[Entries]:
        """On their way, add up the slope along the direction and its leeway, and note what moves anything."""
        for block in blocks:
            along = direction[block.owners]
            leeway = (1e-4 * np.abs(block.slopes) + 4 * block.errors) * np.abs(along)
            sums += (block.slopes * along).sum(0), leeway.sum(0)
            moves[:-1] |= per_owner(block.owners, block.slopes != 0, len(moves) - 1)[1:] > 0
            yield block

    def _test_colouring(self, excess: Array) -> None:
        """Move all but what a suspect output is said to depend on. It must then stay as it is."""
        problem, colours = self.problem.keeping_sign(), np.arange(self.colouring.size)
        for output in [each for each in np.argsort(-excess)[:3] if excess[each] > 1]:
            moves = np.append(3e-3 * random_direction(problem), 0)
            for part in np.array_split(
                colours, 1 + len(colours) * len(problem.base) // problem.block
            ):
                moves[
                    np.broadcast_to(self.colouring.owners(part), (len(part), len(excess)))[
                        :, output
                    ]
                ] = 0
            change = abs(problem.at(moves[None, :-1])[0, output] - problem.base[output])
            noise = self.survey.noise[output] if self.survey else 0
            if change > max(10 * noise, 100 * problem.rounding.max()):
                raise Untrusted(self._culprit(moves[:-1], output), "declaration")

    def refuse_steps(self, flat: Array) -> None:
        """A slope of zero stands, unless the function moves by jumps in that coordinate."""
        problem = self.problem.keeping_sign()
        outwards = np.where(flat, np.copysign(np.fmax(problem.scale, 1), problem.point), 0)
        ways = np.stack([2.5 * outwards, -outwards]) if flat.any() else np.empty((0, len(flat)))
        ways = np.clip(
            ways, 0.9 * (problem.low - problem.point), 0.9 * (problem.high - problem.point)
        )
        for way, values in zip(ways, problem.at(ways) if flat.any() else (), strict=True):
            changes = np.nan_to_num(
                np.abs(values - problem.base) - 1000 * problem.rounding, posinf=0
            )
            if changes[output := int(changes.argmax())] > 0 and _starts_with_jump(
                problem, way, output, changes[output]
            ):
                raise Untrusted(self._culprit(np.nan_to_num(way), output), "steps")

    def _culprit(self, moves: Array, output: int) -> int:
        """One coordinate by which these moves change the output."""
        problem, suspects = self.problem.keeping_sign(), np.flatnonzero(moves)
        while len(suspects) > 1:
            halves, parts = np.array_split(suspects, 2), np.zeros((2, len(moves)))
            for part, half in zip(parts, halves, strict=True):
                part[half] = moves[half]
            suspects = halves[np.abs(problem.at(parts)[:, output] - problem.base[output]).argmax()]
        return int(suspects[0])


def _starts_with_jump(problem: Problem, way: Array, output: int, total: float) -> bool:
    """Close in on where a flat output first moves. A continuous one does so by less and less."""
    near, far = 0.0, 1.0
    for _ in range(20):
        middle = (near + far) / 2
        change = abs(problem.at(middle * way[None])[0, output] - problem.base[output])
        near, far = (middle, far) if change == 0 else (near, middle)
        if change != 0 and not change > max(total / 200, 100 * problem.rounding[output]):
            return False
    return True


def weighted(blocks: Iterator[Entries], weights: Array, count: int) -> Array:
    """For each coordinate: the weighted sum of its slopes, its error, and its size if nothing cancelled."""
    totals = np.zeros((3, count + 1))
    for block in blocks:
        terms, errors = (each * weights for each in (block.slopes, block.errors))
        if not weights.all():  # an output that is not used may be NaN
            terms, errors = (np.where(weights != 0, each, 0) for each in (terms, errors))
        totals += [per_owner(block.owners, each, count) for each in (terms, errors**2, terms**2)]
    return np.stack([totals[0], *np.sqrt(totals[1:])])[:, 1:]


def require_trust(problem: Problem, slopes: Array, errors: Array, sizes: Array, floor: Any) -> None:
    """Refuse an error that is large against both the coordinate's own effect and the whole result."""
    errors, largest = errors * problem.scale, np.nanmax(np.abs(slopes) * problem.scale, initial=0)
    bad = (errors > 0.02 * sizes * problem.scale) & (errors > 0.15 * largest) & (errors > floor)
    if bad.any():
        raise Untrusted(int(np.where(bad, errors, 0).argmax()), "noise")
