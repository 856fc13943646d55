"""Compares a gradient with how the exact function responds to steps large enough to move it.

A column of the Jacobian says how all outputs follow one element. Random upstream gradients
sketch every claimed column at once, and the same ones sketch a few measured columns.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ._report import Finding
from ._subject import Subject, Target, flat

_COLUMNS, _SILENT_COLUMNS, _RUNGS, _GROWTH = 24, 8, 18, 3.0
_TRIALS, _LINE_SEARCH = 4, (0.03, 0.1, 0.3, 1.0, 3.0)


class Response(NamedTuple):
    element: int
    step: float  # the smallest that moves the value
    near: Tensor  # the change per unit at that step
    far: Tensor  # and at the next one


def respond(subject: Subject, target: Target, index: int) -> Response | None:
    """Widen the step on one element until the value moves."""
    point = flat(target.tensor)
    finite = point[point.isfinite()]
    if not point[index].isfinite():
        return None
    spread = float(finite.std()) if len(finite) > 1 else 0.0
    step = min([size for size in (abs(float(point[index])), spread) if size > 0], default=1.0) / 32
    step = max(step, 8 * torch.finfo(target.tensor.dtype).eps * abs(float(point[index])))
    reach = 8 * max(float(finite.abs().max()), 1.0)
    direction = torch.zeros_like(point)
    direction[index] = 1
    for _ in range(_RUNGS):
        near = subject.change(target, step * direction) / (2 * step)
        if not near.isfinite().all() or step > reach:
            break
        if near.any():
            far = (
                subject.change(target, _GROWTH * step * direction) / (2 * _GROWTH * step)
            ).nan_to_num(0, 0, 0)
            return Response(index, step, near, far)
        step *= _GROWTH
    return None


def judge_agreement(
    subject: Subject,
    target: Target,
    upstreams: Tensor,
    sketch: Tensor,
    finding: Finding,
    estimated: bool,
) -> None:
    strength = sketch.norm(dim=0)
    order = torch.randperm(target.size, generator=subject.generator)

    def responses(chosen: Tensor, count: int) -> list[Response]:
        found = [respond(subject, target, index) for index in order[chosen[order]][:count].tolist()]
        return [each for each in found if each is not None]

    silent = responses(strength == 0, _COLUMNS if finding.zero == 1 else _SILENT_COLUMNS)
    if finding.zero == 1:
        if silent:
            what = "its gradient is zero everywhere" if finding.arrives else "it gets no gradient"
            finding.problems.append(f"it moves the exact value, but {what}")
        else:
            finding.notes.append("it does not move the exact value here")
        return
    # Past the last step of a sign or a clipped range, the value moves on one side only.
    dead = int((strength == 0).sum())
    lively = [each for each in silent if _moves_both_ways(subject, target, each)]
    if dead >= target.size / 4 and len(lively) > 0.6 * min(_SILENT_COLUMNS, dead):
        element = target.element(lively[0].element)
        finding.problems.append(
            f"`{element}` keeps moving the exact value, but its gradient is zero"
        )

    moving = responses(strength > 0.01 * strength.max(), _COLUMNS)
    if not moving:
        finding.notes.append(
            "no single element moves the exact value here, so there is nothing to compare with"
        )
        return
    measured = torch.stack([upstreams @ (each.near + each.far) for each in moving])
    claimed = torch.stack([sketch[:, each.element] for each in moving])
    cosines = _cosine(measured, claimed)
    for row, each in enumerate(
        () if estimated else moving
    ):  # one more pass each takes the noise out
        column = each.near + each.far
        if (gradient := subject.gradients(target, column[None] / column.norm())) is not None:
            cosines[row] = (
                (gradient[0, each.element] / claimed[row].square().mean().sqrt())
                .nan_to_num(0)
                .clamp(-1, 1)
            )
    # Where two step sizes disagree, the exact function has no direction to hold the gradient to.
    steadiness = torch.stack([_cosine(each.near, each.far) for each in moving]).clamp(min=0)
    weights = claimed.norm(dim=1) / claimed.norm(dim=1).sum()
    finding.agreement = agreement = float(weights @ cosines)
    against, along = _descent(
        subject, target, float(torch.tensor([each.step for each in moving]).median())
    )
    finding.descent = against

    steady = float(weights @ steadiness) > 0.6
    astray = weights * ((cosines < 0.02) & (steadiness > 0.9))
    if agreement < -0.3 or (estimated and along > 2 * against):
        finding.problems.append(
            "its gradient has the wrong sign: a step against it raises the exact loss"
        )
    elif not steady:
        finding.notes.append("the exact function is rough in it, so the agreement is a weak guide")
    elif not estimated and (agreement < 0.15 or astray.sum() > 0.2):
        worst = target.element(moving[int((weights * (1 - cosines)).argmax())].element)
        finding.problems.append(
            f"its gradient does not follow the exact function, as at `{worst}`: it has the wrong sign "
            "there, or belongs to another element"
        )


def _moves_both_ways(subject: Subject, target: Target, response: Response) -> bool:
    direction = (
        _GROWTH**2 * response.step * (torch.arange(target.size) == response.element).double()
    )
    return all(side.any() for side in subject.sides(target, direction))


def _cosine(a: Tensor, b: Tensor) -> Tensor:
    return ((a * b).sum(-1) / (a.norm(dim=-1) * b.norm(dim=-1))).nan_to_num(0)


def _descent(subject: Subject, target: Target, step: float) -> tuple[float, float]:
    """The share of an exact loss that the best step removes: against the gradient, and along it."""
    point, finite = flat(target.tensor), subject.base.isfinite()
    drops: list[Tensor] = []
    for trial in range(2 * _TRIALS):
        shift = (
            step
            * _GROWTH ** (1 + trial // _TRIALS)
            * torch.randn(len(point), generator=subject.generator).double()
        )
        goal = subject.value(target, point + shift)
        residual = (subject.base - goal).where(finite, 0)
        if len(drops) == _TRIALS or not residual.isfinite().all() or not residual.any():
            continue
        gradient = subject.gradients(target, residual[None] / residual.abs().max())
        if gradient is None or not gradient.any():
            continue
        direction = gradient[0] * shift.norm() / gradient.norm()
        losses = [
            (subject.value(target, point + sign * size * direction) - goal)
            .where(finite, 0)
            .square()
            .sum()
            for sign in (-1, 1)
            for size in _LINE_SEARCH
        ]
        best = torch.stack(losses).nan_to_num(torch.inf).reshape(2, -1).amin(1)
        drops.append((1 - best / residual.square().sum()).clamp(min=0))
    against, along = torch.stack(drops).mean(0).tolist() if drops else (0.0, 0.0)
    return against, along
