"""Compares a gradient with how the exact function responds to steps large enough to move it.

A trial moves every element at once, by noise z, and sends the change of the outputs back as the
upstream gradient. Element by element, the result times z is then positive on average where the
gradient follows the function, negative where it has the wrong sign, and zero where it belongs to
another element. So a few trials speak of every part of even a large tensor.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ._faults import dead_element, slope_misses_step, wrong_axis
from ._report import Finding
from ._subject import Subject, Target, flat

_GROWTH, _RUNGS = 3.0, 16
_STEADY = 0.7  # the cosine between the responses to a step and to the next larger one
_SURE = 4.5  # standard errors
_LINE_SEARCH = (0.1, 0.3, 1.0, 3.0)


def ladder(target: Target) -> Iterator[float]:
    """Step sizes, from small against the values to well past them."""
    point = flat(target.tensor)
    point = point[point.isfinite()]
    size = float(point.abs().mean().nan_to_num(0))
    spread = float(point.std()) if len(point) > 1 else 0.0
    step = max(
        (min(spread, size) or size or 1.0) / 27, 8 * torch.finfo(target.tensor.dtype).eps * size
    )
    reach = 8 * max(float(point.abs().max()) if len(point) else 0, 1.0)
    return (step * _GROWTH**rung for rung in range(_RUNGS) if step * _GROWTH**rung <= reach)


def moves_the_value(subject: Subject, target: Target) -> bool:
    noise = subject.noise(target, max(1, min(4, 2**16 // target.size)))
    changes = (
        subject.change(target, step * z).nan_to_num(0, 0, 0)
        for step in ladder(target)
        for z in noise
    )
    return any(change.any() for change in changes)


def _choose_step(subject: Subject, target: Target, trials: int) -> tuple[float, bool] | None:
    """The smallest step at which the response has a direction, and whether there is such a step."""
    noise, point = subject.noise(target, trials), flat(target.tensor)
    # A scale, say, means something else once it has crossed zero.
    limit = float(point.abs().min()) / 2 if (point > 0).all() or (point < 0).all() else torch.inf
    first, earlier, previous = None, None, 0.0
    for step in ladder(target):
        if first is not None and step > limit and previous > first:
            break
        response = torch.cat([subject.change(target, step * z) for z in noise])
        if not response.isfinite().all():
            response = response.nan_to_num(0, 0, 0)
        if earlier is not None and torch.cosine_similarity(earlier, response, 0, 1e-150) > _STEADY:
            return previous, True
        if first is None and response.any():
            first = step
        earlier, previous = response, step
    return None if first is None else (first, False)


class _Votes(NamedTuple):
    """For each element, the sum over trials of gradient times noise, and that of its square."""

    total: Tensor
    square: Tensor
    response: float  # the root mean square change of the outputs, per element moved
    error: float  # the standard error of the total's sum


def _vote(
    subject: Subject, target: Target, step: float, trials: int, mask: Tensor | None = None
) -> _Votes:
    total, square = torch.zeros(2, target.size, dtype=torch.float64)
    energy, sums = 0.0, []
    for _ in range(trials):
        (noise,) = subject.noise(target, 1)
        change = subject.change(target, step * noise).nan_to_num(0, 0, 0)
        change = change if mask is None else change * mask
        if size := float(change.abs().max()):
            votes = subject.gradient_or_zeros(target, change / size) * size * noise
            total, square = total + votes / trials, square + (votes / trials) ** 2
            energy += float(change.square().sum())
        sums.append(float(votes.sum()) if size else 0.0)
    error = float(torch.tensor(sums).std()) / trials**0.5 if trials > 1 else torch.inf
    return _Votes(total, square, (energy / (trials * target.size)) ** 0.5, error)


def judge_agreement(
    subject: Subject, target: Target, finding: Finding, trials: int, costly: bool
) -> None:
    trials = 8 if costly else max(4, min(trials // 8, 128))
    chosen = _choose_step(subject, target, max(1, min(trials // 4, 16)))
    if chosen is None:
        finding.notes.append(
            "it does not move the exact value here, so there is nothing to compare with"
        )
        return
    step, steady = chosen
    sketch = [
        subject.gradient_or_zeros(target, each)
        for each in subject.random_upstreams(2 if costly else max(2, trials // 4))
    ]
    strength = (
        torch.stack(sketch).square().mean(0).sqrt()
    )  # the length of each column of the Jacobian
    votes = _vote(subject, target, step, trials)
    unit = votes.response * float(strength.sum()) or 1.0
    agreement, error = float(votes.total.sum()) / unit, votes.error / unit
    finding.agreement = max(-1.0, min(agreement, 1.0))
    if costly and (noise := _noise_of_estimate(subject, target)):
        finding.notes.append(
            f"two estimates differ by {noise:.0%} of their size; more samples or `batching` cut that"
        )
    finding.descent = _descent(subject, target, step, max(1, min(trials // 4, 4)))

    if agreement + 3 * error < (-0.1 if steady else -0.3) or (
        costly and steady and agreement + 4 * error < 0
    ):
        finding.problems.append(
            "its gradient has the wrong sign: a step against it raises the exact loss"
        )
    elif not steady:
        finding.notes.append("the exact function is rough in it, so the agreement is a weak guide")
    elif costly:
        return
    # A few coarse levels keep the agreement low, and a step still helps.
    elif agreement + 2 * error < (0.3 if finding.descent < 0.5 else 0.15):
        finding.problems.append(
            "its gradient does not follow the exact function: it belongs to other elements"
        )
    elif where := _part_with_wrong_sign(subject, target, step, trials, votes, strength):
        finding.problems.append(f"its gradient has the wrong sign {where}")
    elif fault := (
        dead_element(subject, target, step, strength, votes.response)
        or slope_misses_step(subject, target, step)
        or wrong_axis(subject, target, step)
    ):
        finding.problems.append(fault)


def _noise_of_estimate(subject: Subject, target: Target) -> float:
    (upstream,) = subject.random_upstreams(1)
    first, second = (subject.gradient_or_zeros(target, upstream) for _ in range(2))
    return float(((first - second).norm() / (first.norm() * second.norm()).sqrt()).nan_to_num(0, 1))


def _part_with_wrong_sign(
    subject: Subject, target: Target, step: float, trials: int, votes: _Votes, strength: Tensor
) -> str:
    typical, fine = float(strength.square().sum() / strength.sum()), None
    for name, groups in _groupings(target):
        total, square, mass, count = (
            torch.bincount(groups, each)
            for each in (votes.total, votes.square, strength, torch.ones_like(strength))
        )
        # A surrogate may dip below zero far from its step, where it is weak.
        wrong = (total < -_SURE * square.sqrt()) & (mass > 0.1 * typical * count)
        if wrong.any():
            # A large step smooths ripples away, which a gradient may rightly follow.
            fine = fine or _vote(subject, target, step / _GROWTH**2, trials)
            if (wrong := wrong & (torch.bincount(groups, fine.total) <= 0)).any():
                return name(int(wrong.nonzero()[0]))
    for output, mask in subject.small_parts(target):
        votes = _vote(subject, target, step, min(trials, 48), mask)
        if votes.total.sum() < -_SURE * votes.error:
            return f"for `{output}`"
    return ""


def _groupings(target: Target) -> Iterator[tuple[Callable[[int], str], Tensor]]:
    """Ways to sort the elements into groups: how to name a group, and the group of each element."""
    point, shape = flat(target.tensor), target.tensor.shape
    yield (
        (lambda group: f"where `{target.name}` is {('negative', 'positive')[group]}"),
        (point > 0).long(),
    )
    places = torch.arange(target.size) // (1 + target.tensor.is_complex())
    for axis, indices in enumerate(torch.unravel_index(places, shape) if len(shape) > 1 else ()):
        yield (lambda group, axis=axis: f"in `{target.name}[{':, ' * axis}{group}]`"), indices  # type: ignore[misc]
    yield (lambda group: f"at `{target.element(group)}`"), torch.arange(target.size)


def _descent(subject: Subject, target: Target, step: float, trials: int) -> float:
    """The share of the squared distance to a nearby exact value that the best step removes."""
    point, finite, drops = flat(target.tensor), subject.base.isfinite(), []
    for shift in step * subject.noise(target, trials):
        goal = subject.value(target, point + shift)
        residual = (subject.base - goal).where(finite, 0)
        if not residual.isfinite().all() or not residual.any():
            continue
        gradient = subject.gradient_or_zeros(target, residual / residual.abs().max())
        direction = (gradient * shift.norm() / gradient.norm()).nan_to_num(0)
        misses = [
            (subject.value(target, point - size * direction) - goal).where(finite, 0)
            for size in _LINE_SEARCH
        ]
        best = torch.stack([each.square().sum() for each in misses]).nan_to_num(torch.inf).min()
        drops.append(float((1 - best / residual.square().sum()).clamp(min=0)))
    return sum(drops) / max(len(drops), 1)
