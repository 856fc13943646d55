"""Quantizers that take their scale from the weights, with a straight-through gradient."""

import torch
from torch import Tensor

from gradswap._decoration.decorator import grad_from
from gradswap._errors import GradSwapError
from gradswap._rules.identity import identity


@grad_from(identity)
def quantize(
    w: Tensor, bits: int = 4, group_size: int | None = None, *, rounding: str = "nearest"
) -> Tensor:
    """The nearest of 2**bits - 1 even levels, from minus to plus the largest magnitude in a group.

    A group is `group_size` neighbours on the last axis, or all of that axis. With
    `rounding="stochastic"`, a value goes up or down at random, so that its mean is `w`.
    """
    width = w.shape[-1] if w.dim() else 1
    if not isinstance(bits, int) or not 2 <= bits <= 24:
        raise GradSwapError(
            f"quantize takes 2 to 24 bits, not {bits!r}. For one bit, use ops.sign."
        )
    if group_size is not None and (
        not isinstance(group_size, int) or group_size < 1 or width % group_size
    ):
        raise GradSwapError(
            f"quantize: group_size={group_size!r} must divide the last axis, which has {width} entries."
        )
    if rounding not in ("nearest", "stochastic"):
        raise GradSwapError(f"quantize: rounding is 'nearest' or 'stochastic', not {rounding!r}.")
    if not w.numel():
        return w
    groups, top = _wide(w).reshape(*w.shape[:-1], -1, group_size or width), 2 ** (bits - 1) - 1
    scale = _nonzero(groups.abs().amax(-1, keepdim=True) / top)
    steps = groups / scale
    if rounding == "stochastic":
        steps = (steps + torch.rand_like(steps)).floor_().clamp(-top, top)
    return steps.round_().mul_(scale).reshape(w.shape).to(w.dtype)


@grad_from(identity)
def ternary(w: Tensor) -> Tensor:
    """-1, 0 or 1 times the mean magnitude of `w`, as in BitNet b1.58 (arXiv:2402.17764)."""
    wide = _wide(w)
    scale = _nonzero(wide.abs().mean())
    return (wide / scale).clamp(-1, 1).round_().mul_(scale).to(w.dtype)


def _wide(w: Tensor) -> Tensor:
    if not w.is_floating_point():
        raise GradSwapError(f"Weights must be floating, and these are {w.dtype}. Cast them first.")
    return w.to(torch.promote_types(w.dtype, torch.float32))


def _nonzero(scale: Tensor) -> Tensor:
    """A group of zeros stays zero."""
    return scale.clamp_min(torch.finfo(scale.dtype).tiny)
