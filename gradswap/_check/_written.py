"""Compares a written gradient with finite differences."""

import math

import torch
from torch import Tensor

from ._report import Finding
from ._subject import Subject, Target, flat

_ELEMENTS, _DIRECTIONS = 200, 4


def judge_written(subject: Subject, target: Target, finding: Finding, trials: int) -> bool:
    """For a rule that claims the true derivative. False where differences say nothing."""
    if target.layer is None or not target.layer.traits.derivative:
        return False
    wide = subject.in_float64()
    twin = next(each for each in wide.targets if each.name == target.name)
    error, is_noisy = _at_wide_steps(wide, twin)
    if (is_noisy or target.layer.traits.costly) and error is not None:
        finding.error, finding.worst = error, "a random direction"
        if error > 0.5:
            finding.problems.append(f"its gradient is {error:.0%} off, against wide steps")
        return True
    if not target.layer.traits.costly and _at_fine_steps(
        wide, twin, finding, max(4, min(trials // 8, _ELEMENTS))
    ):
        return True
    finding.notes.append("finite differences say nothing here, so it is judged as an approximation")
    return False


def _sizes(point: Tensor) -> Tensor:
    sizes = point.abs().nan_to_num(1, 1)
    return sizes.clamp(min=0.1 * float(sizes.median()) or 0.1)


def _at_wide_steps(subject: Subject, target: Target) -> tuple[float | None, bool]:
    """The gradient's error at steps that outweigh a solver's noise, and whether there is any."""
    directions = subject.noise(target, _DIRECTIONS).sign() * _sizes(flat(target.tensor))

    def slopes(step: float) -> Tensor:
        return torch.stack(
            [subject.change(target, step * each) / (2 * step) for each in directions]
        )

    for step in (5e-3, 4e-2):
        near = slopes(step)
        if (doubt := float((near - slopes(2 * step)).norm() / near.norm())) < 0.2:
            break
    else:
        return None, False
    fine, upstreams = slopes(1e-5), subject.random_upstreams(_DIRECTIONS)
    claimed = (
        directions @ torch.stack([subject.gradient_or_zeros(target, each) for each in upstreams]).T
    )
    measured = near @ upstreams.T
    eps = max(torch.finfo(tensor.dtype).eps for tensor in (target.tensor, *subject.outputs))
    is_noisy = (
        eps < 1e-10
        and bool(fine.any())
        and (fine - near).norm() / near.norm() > max(1e-3, 5 * doubt)
    )
    return float((claimed - measured).norm() / measured.norm()), bool(is_noisy)


def _at_fine_steps(subject: Subject, target: Target, finding: Finding, elements: int) -> bool:
    # Weighted so that a large output hides no other.
    values = [flat(each).nan_to_num(0, 0, 0).abs() for each in subject.outputs]
    weights = torch.cat(
        [torch.full_like(each, 2.0 ** -math.frexp(float(each.mean()))[1]) for each in values]
    )
    upstreams = subject.random_upstreams(min(16, elements)) * weights
    sketch = torch.stack([subject.gradient_or_zeros(target, each) for each in upstreams])
    eps = max(torch.finfo(tensor.dtype).eps for tensor in (target.tensor, *subject.outputs))
    if eps > 1e-6:
        return False
    point = flat(target.tensor)
    steps = eps ** (1 / 3) * _sizes(point)
    chosen = torch.randperm(target.size, generator=subject.generator)[:elements].tolist()
    # Too many elements to try each: a few random directions cover the rest.
    probes: list[int | None] = [*chosen, *[None] * _DIRECTIONS * (target.size > elements)]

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
