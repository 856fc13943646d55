"""The products that a rule needs, each from the one Jacobian or from one line through the point."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from . import colouring
from .colouring import Colouring
from .jacobian import Jacobian, Untrusted, require_trust, weighted
from .ladder import Entries
from .problem import Array, Problem
from .survey import Survey, random_direction, survey

# Entries of a Jacobian that are kept for further passes: at once, and after a second has come.
_KEPT, _KEPT_ON_DEMAND = 2**20, 2**25


@dataclass
class Known:
    """What the passes over one call have found out."""

    base: Array | None = None
    eps: float = 0.0
    survey: Survey | None = None
    blocks: list[Entries] | None = None
    passes: int = 0
    gradients: dict[bytes, Array] = field(default_factory=dict)


@dataclass
class Derivatives:
    problem: Problem
    colouring: Colouring
    steps: Array  # NaN where they are to be chosen
    side: int
    tests_colouring: bool
    looks_discrete: bool
    known: Known

    def __post_init__(self) -> None:
        if self.known.survey is None and np.isnan(self.steps).any():
            self.known.survey = survey(self.problem.keeping_sign())

    def _reduced(self, reduce: Any) -> Any:
        known, problem = self.known, self.problem
        jacobian = Jacobian(problem, self.colouring, known.survey, self.steps, self.side)
        limit, known.passes = _KEPT_ON_DEMAND if known.passes else _KEPT, known.passes + 1
        if known.blocks is None and self.colouring.size * len(problem.base) > limit:
            return jacobian.reduced(reduce, self.tests_colouring)
        known.blocks = known.blocks or jacobian.reduced(list, self.tests_colouring)
        return reduce(iter(known.blocks))

    def take_complex_steps(self) -> None:
        """Fill in the Jacobian from imaginary parts, and test it against one real difference."""
        problem, blocks, along = self.problem, [], np.zeros((2, len(self.problem.base)))
        steps = np.append(np.where(np.isnan(self.steps), 1e-20 * problem.scale, self.steps), np.inf)
        direction = random_direction(problem)
        for colour in range(self.colouring.size):
            members, owners = (
                self.colouring.colours == colour,
                self.colouring.owners(np.array([colour])),
            )
            slopes = (
                problem.evaluate((problem.point + 1j * members * steps[:-1])[None], None).imag
                / steps[owners]
            )
            blocks.append(
                Entries(
                    owners,
                    slopes,
                    0 * slopes,
                    problem.eps ** (1 / 3) * np.append(problem.scale, np.inf)[owners],
                )
            )
            along += (terms := slopes[0] * np.append(direction, 0)[owners[0]]), np.abs(terms)
        if self.known.survey and (line := problem.keeping_sign().along(direction)):
            real = _on_line(line, self.known.survey, 0)
            if not (
                np.abs(real - along[0])
                <= 0.01 * along[1] + 1e-6 * (np.abs(problem.base) + self.known.survey.size)
            )[np.isfinite(problem.base)].all():
                raise Untrusted(
                    int(np.argmin([np.abs(each.slopes).max() for each in blocks])), "complex"
                )
        self.known.blocks = blocks

    def _refuse_if_constant(self) -> None:
        """For outputs that look like a comparison's: a smooth function would move somewhere."""
        problem = self.problem.keeping_sign()
        if (
            problem.at(np.outer([2.5, -1], np.copysign(problem.scale, problem.point)))
            == problem.base
        ).all():
            raise Untrusted(0, "steps")

    def vjp(self, upstream: Array) -> Array:
        problem = self.problem
        slopes, errors, sizes = self._reduced(
            lambda blocks: weighted(blocks, upstream, len(problem.point))
        )
        if (
            np.isfinite(upstream).all()
            and np.isfinite(problem.base[upstream != 0]).all()
            and not np.isfinite(slopes).all()
        ):
            raise Untrusted(int(np.isfinite(slopes).argmin()), "undefined")
        if self.looks_discrete and not sizes.any():
            self._refuse_if_constant()
        require_trust(
            problem,
            slopes,
            errors,
            sizes,
            np.linalg.norm(upstream * _negligible(problem, self.known.survey)),
        )
        return slopes

    def jvp(self, tangent: Array) -> Array:
        problem = self.problem.keeping_sign()
        line = problem.along(tangent) if tangent.any() and np.isfinite(tangent).all() else None
        if (
            line
            and self.known.blocks is None
            and self.colouring.size > 1
            and self.known.survey
            and np.isnan(self.steps).all()
        ):
            return _on_line(line, self.known.survey, self.side)
        padded = np.append(tangent, 0)

        def product(blocks: Any) -> Array:
            total = np.zeros((2, len(problem.base)))
            for block in blocks:
                along = padded[block.owners]
                total += [
                    np.where(along != 0, each * along, 0).sum(0)
                    for each in (block.slopes, block.errors * np.sign(along))
                ]
            return total

        return (
            _trusted(
                line or problem, self._reduced(product), _negligible(problem, self.known.survey)
            )
            if tangent.any()
            else 0 * problem.base
        )

    def hvp(self, upstream: Array, tangent: Array) -> Array:
        """Differences along the tangent, of gradients at steps that are fixed for the point."""
        problem, count = self.problem.keeping_sign(), len(tangent)
        if not tangent.any() or not upstream.any():
            return np.zeros(count)
        self.vjp(upstream)

        def least_steps(blocks: Any) -> Array:
            least = np.full(count + 1, np.inf)
            for block in blocks:
                np.minimum.at(least, *np.broadcast_arrays(block.owners, block.steps))
            return least[:-1]

        # A second difference needs wider steps than a first.
        wider = np.fmin(self._reduced(least_steps) * problem.eps ** (-1 / 12), problem.scale)
        chosen = np.fmin(wider, np.fmax(wider * problem.eps ** (1 / 12), 0.01 * problem.scale))
        steps = np.where(np.isnan(self.steps), chosen, self.steps)

        def gradient(point: Array) -> Array:
            if (key := point.tobytes() + upstream.tobytes()) not in self.known.gradients:
                there = replace(problem, point=point, base=problem.evaluate(point[None], None)[0])
                found = Jacobian(there, self.colouring, None, steps, 0).reduced(
                    lambda blocks: weighted(blocks, upstream, count), False
                )[0]
                if not np.array_equal(point, problem.point):
                    return found
                self.known.gradients = {key: found}
            return self.known.gradients[key]

        noise = self.known.survey.noise if self.known.survey else problem.rounding
        noises = (
            self._reduced(
                lambda blocks: weighted(
                    (each._replace(errors=noise + 0 * each.errors) for each in blocks),
                    upstream,
                    count,
                )
            )[1]
            / steps
        )
        gradients = replace(
            problem,
            evaluate=lambda points, _: np.stack(
                [gradient(problem.rounded(each)) for each in points]
            ),
            base=gradient(problem.point),
            eps=problem.eps**0.75,
        )
        if (line := gradients.along(tangent)) is None:
            raise Untrusted(int(np.abs(tangent).argmax()), "undefined")
        return _on_line(
            line,
            Survey(tangent, gradients.base, np.abs(gradients.base) + 100 * noises, noises, False),
            0,
        )


def _negligible(problem: Problem, known: Survey | None) -> Array:
    """For each output, an error too small to matter: at a minimum, no slope is accurate to any share."""
    return 64 * problem.rounding + (0.01 * known.size if known else 0)


def _on_line(line: Problem, known: Survey, side: int) -> Array:
    jacobian = Jacobian(line, colouring.dense(1), known, np.full(1, np.nan), side)
    (block,) = jacobian.blocks(False)
    if not block.slopes.any():
        jacobian.refuse_steps(np.ones(1, bool))
    return _trusted(line, np.concatenate([block.slopes, block.errors]), _negligible(line, known))


def _trusted(line: Problem, found: Array, floor: Array) -> Array:
    slopes, errors = found
    finite = np.isfinite(line.base)
    if not np.isfinite(slopes[finite]).all():
        raise Untrusted(0, "undefined")
    size, error = (np.array([np.linalg.norm(each[finite])]) for each in (slopes, errors))
    require_trust(replace(line, scale=line.scale[:1]), size, error, size, np.linalg.norm(floor))
    return slopes
