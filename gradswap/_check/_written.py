"""Compares a written gradient with finite differences."""

import math

import torch

from ._report import Finding
from ._subject import Subject, flat

_ELEMENTS, _DIRECTIONS = 200, 4


def judge_written(subject: Subject, name: str, finding: Finding) -> bool:
    """False where differences say nothing: in half precision, or for a function made of steps."""
    subject = subject.in_float64()
    target = next(each for each in subject.targets if each.name == name)
    # Weighted so that a large output hides no other.
    values = [flat(each).nan_to_num(0, 0, 0).abs() for each in subject.outputs]
    weights = torch.cat(
        [torch.full_like(each, 2.0 ** -math.frexp(float(each.mean()))[1]) for each in values]
    )
    upstreams = subject.random_upstreams(16) * weights
    sketch = subject.gradients(target, upstreams)
    eps = max(torch.finfo(tensor.dtype).eps for tensor in (target.tensor, *subject.outputs))
    if eps > 1e-6 or sketch is None:
        return False
    point = flat(target.tensor)
    sizes = point.abs().nan_to_num(1, 1)
    steps = eps ** (1 / 3) * sizes.clamp(min=0.1 * float(sizes.median()) or 0.1)
    chosen = torch.randperm(target.size, generator=subject.generator)[:_ELEMENTS].tolist()
    # Too many elements to try each: a few random directions cover the rest.
    probes: list[int | None] = [*chosen, *[None] * _DIRECTIONS * (target.size > _ELEMENTS)]

    claimed, measured, doubt = [], [], []
    for index in probes:
        if index is None:
            direction = steps * torch.randn(len(point), generator=subject.generator).sign()
        else:
            direction = steps * (torch.arange(len(point)) == index)
        length = 2 * direction.norm()
        up, down = subject.sides(target, direction)
        near, far = (up + down) / length, subject.change(target, 2 * direction) / (2 * length)
        # Rounding can hide a change altogether, and then any output may have been the one.
        moved = (near != 0) | ~(near.any() | far.any())
        rounding = eps * (subject.base.nan_to_num(0, 0, 0) * weights * moved).norm() / length
        claimed.append(sketch @ direction * 2 / length)
        measured.append(upstreams @ ((4 * near - far) / 3))
        # On a kink, any slope between the two sides is right.
        kink = 1.5 * ((up - down) * weights).norm() / length
        doubt.append(2 * ((near - far) * weights).norm() + 8 * rounding + kink)
    found, truth, slack = torch.stack(claimed), torch.stack(measured), torch.stack(doubt)
    usable = truth.isfinite().all(1)
    norms = truth.nan_to_num(0).square().mean(1).sqrt()
    if not (usable & (norms > slack)).any():
        return False

    misses = (found - truth).square().mean(1).sqrt()
    scale = norms.clamp(min=float(norms[usable].max()) * eps ** (1 / 3))
    errors = (misses / scale).where(usable, 0)
    excess = ((misses - slack) / scale).where(usable, -torch.inf)
    worst = int(excess.argmax() if excess.max() > 0 else errors.where(slack < norms, 0).argmax())
    index = probes[worst]
    finding.error, finding.worst = (
        float(errors[worst]),
        "a random direction" if index is None else target.element(index),
    )
    if excess[worst] > (1e-4 if eps < 1e-10 else 5e-3):
        finding.problems.append(
            f"the written gradient is {finding.error:.2%} off at `{finding.worst}`"
        )
    return True
