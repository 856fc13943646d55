"""Faults that leave a gradient pointing the right way on the whole. Each test returns a problem, or ""."""

import torch
from torch import Tensor

from ._subject import Subject, Target, flat

_SAMPLED, _BISECTIONS = 8, 16


def dead_element(
    subject: Subject, target: Target, step: float, strength: Tensor, response: float
) -> str:
    """Past the last step of a sign or a clipped range, the value rightly moves on one side only."""
    dead = (strength == 0).nonzero()[:, 0]
    sampled = dead[torch.randperm(len(dead), generator=subject.generator)[:_SAMPLED]].tolist()
    lively: list[int] = []
    for count, index in enumerate(sampled):
        if count - len(lively) >= 0.4 * len(sampled):
            return ""
        up, down = subject.sides(target, 3 * step * (torch.arange(target.size) == index))
        # A shared scale lets any element move the value a little.
        if min(up.norm(), down.norm()) > 0.3 * response and up @ down > 0:
            lively.append(index)
    if len(lively) <= 0.6 * len(sampled):
        return ""
    return f"`{target.element(lively[0])}` keeps moving the exact value, but its gradient is zero"


def slope_misses_step(subject: Subject, target: Target, step: float) -> str:
    """For an elementwise function: find its steps, and compare the slope there with that on the data."""
    if not _has_its_shape(subject, target):
        return ""
    point, (noise, coin) = flat(target.tensor), subject.noise(target, 2)
    if _spills(subject, target, step, coin > 0):
        return ""
    low, high = point - 3 * step * noise.abs(), point + 3 * step * noise.abs()
    start = subject.value(target, low)
    crosses = (subject.value(target, high) - start).nan_to_num(0) != 0
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        before = subject.value(target, middle) == start
        low, high = middle.where(before, low), high.where(before, middle)

    def slopes(at: Tensor) -> Tensor:
        with subject.moved(target, at):
            return subject.gradient_or_zeros(target, torch.ones_like(point)).abs().nan_to_num(0)

    on_steps, on_data = torch.maximum(slopes(low), slopes(high))[crosses], slopes(point)
    if not crosses.any() or on_steps.max() >= 0.35 * on_data.max():
        return ""
    return (
        f"its slope is not where the step is: the exact value steps at {high[crosses].median():.3g}, "
        f"and the slope peaks near {point[on_data.argmax()]:.3g}"
    )


def wrong_axis(subject: Subject, target: Target, step: float) -> str:
    """The function mixes elements along one axis alone, and its gradient along another alone."""
    if not _has_its_shape(subject, target) or target.tensor.dim() < 2:
        return ""
    only_exact, only_gradient = [], []
    for axis, places in enumerate(
        torch.unravel_index(torch.arange(target.size), target.tensor.shape)
    ):
        half = places % 2 == 0
        gradient = subject.gradient_or_zeros(target, subject.random_upstreams(1)[0] * half)
        mixes = _spills(subject, target, step, half)
        only_exact += [axis] * (mixes and not gradient[~half].any())
        only_gradient += [axis] * bool(
            not mixes and gradient[~half].norm() > 0.05 * gradient.norm()
        )
    if not only_exact or not only_gradient:
        return ""
    return f"the function works along axis {only_exact[0]}, and its gradient along axis {only_gradient[0]}"


def _has_its_shape(subject: Subject, target: Target) -> bool:
    return [each.shape for each in subject.outputs] == [target.tensor.shape] and len(
        subject.base
    ) == target.size


def _spills(subject: Subject, target: Target, step: float, moved: Tensor) -> bool:
    """Whether moving these elements changes outputs at other places."""
    noise = subject.noise(target, max(1, min(4, 2**12 // target.size)))
    sides = (
        side for z in (*noise, 9 * noise[0]) for side in subject.sides(target, 3 * step * z * moved)
    )
    return any(side[~moved].any() for side in sides)
