"""Scalar and vector quantization."""

import torch
from torch import Tensor

from gradswap._decoration.decorator import grad_from
from gradswap._errors import GradSwapError
from gradswap._rules.identity import identity


def _along(value: Tensor | float, x: Tensor, axis: int | None) -> Tensor:
    """A scale or zero point, ready to broadcast, in the precision that torch quantizes in."""
    dtype = torch.promote_types(x.dtype, torch.float32)
    tensor = value.to(dtype) if isinstance(value, Tensor) else x.new_full((), value, dtype=dtype)
    if tensor.numel() == 1:
        return tensor.reshape(())
    if axis is not None and tensor.dim() == 1:
        return tensor.reshape([-1] + [1] * (x.dim() - 1 - axis % x.dim()))
    return tensor


def _fits(tensor: Tensor, x: Tensor) -> bool:
    sizes = zip(tensor.shape, x.shape[x.dim() - tensor.dim() :], strict=True)
    return tensor.dim() <= x.dim() and all([size == 1 or size == full for size, full in sizes])


def _learned_step(
    x: Tensor,
    scale: Tensor | float,
    zero_point: Tensor | float,
    qmin: int,
    qmax: int,
    axis: int | None,
    *,
    scale_gradient: bool = False,
) -> Tensor:
    s, z = _along(scale, x, axis), _along(zero_point, x, axis)
    if scale_gradient:
        s = s.detach() + (s - s.detach()) * (s.numel() / max(x.numel() * qmax, 1)) ** 0.5
    low, high = qmin - z.detach().round(), qmax - z.detach().round()
    v = x.detach().to(s.dtype) * s.detach().reciprocal()
    clipped = v.clamp(low, high)
    inside = (clipped == v).to(s.dtype)
    steps = clipped.round() - clipped * inside
    if isinstance(zero_point, Tensor):
        steps = steps - (z - z.detach()) * (1 - inside)
    return x * inside + s * steps


@grad_from(_learned_step)
def fake_quantize(
    x: Tensor,
    scale: Tensor | float,
    zero_point: Tensor | float = 0,
    *,
    qmin: int,
    qmax: int,
    axis: int | None = None,
) -> Tensor:
    """scale * (clamp(round(x / scale) + zero_point, qmin, qmax) - zero_point), as torch computes it.

    `x`, `scale` and `zero_point` get the gradients of learned step size quantization. For one
    scale per channel, pass a vector and its `axis`, or a tensor that broadcasts to `x`.
    `scale_gradient=True` divides the scale's gradient by sqrt(elements per scale * qmax).
    """
    if qmin >= qmax or (not isinstance(scale, Tensor) and not scale > 0):
        raise GradSwapError("fake_quantize needs qmin below qmax, and a positive scale.")
    s, z = _along(scale, x, axis), _along(zero_point, x, axis).round()
    if not _fits(s, x) or not _fits(z, x):
        raise GradSwapError(
            f"fake_quantize: scale {tuple(s.shape)} and zero_point {tuple(z.shape)} must broadcast "
            f"to x {tuple(x.shape)}. For one per channel, pass axis=."
        )
    levels = (x.to(s.dtype) * s.reciprocal()).clamp(qmin - z, qmax - z).round_()
    return levels.add_(0.0).mul_(s).to(x.dtype)  # adding zero turns -0.0 into torch's 0.0


@grad_from(identity, wrt="x")
def _straight_through(x: Tensor, code: Tensor) -> Tensor:
    return code


def _rotation(x: Tensor, code: Tensor) -> Tensor:
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    lengths = [each.norm(dim=-1, keepdim=True) for each in (x.detach(), code.to(x.dtype))]
    # A zero vector has no direction, and its gradient passes straight through.
    turns = (lengths[0] > 0) & (lengths[1] > 0)
    u = x.detach() * torch.where(turns, 1 / lengths[0], 0)
    v = code * torch.where(turns, 1 / lengths[1], 0)
    w = torch.nn.functional.normalize(u + v, dim=-1)
    turned = x - 2 * (x * w).sum(-1, keepdim=True) * w + 2 * (x * u).sum(-1, keepdim=True) * v
    return turned * torch.where(turns, lengths[1] / lengths[0], 1)


@grad_from(_rotation, wrt="x")
def _rotated(x: Tensor, code: Tensor) -> Tensor:
    return code


def vector_quantize(
    x: Tensor, codebook: Tensor, *, rotation: bool = False
) -> tuple[Tensor, Tensor]:
    """The nearest row of `codebook` to each vector on the last axis of `x`, and its index.

    The gradient reaches `x` straight through, or turned and scaled as the code is from `x`
    (the rotation trick, arXiv:2410.06424). The chosen codes get their own gradient; pass
    `codebook.detach()` if they learn from a separate loss.
    """
    if codebook.dim() != 2 or not len(codebook) or x.shape[-1:] != codebook.shape[1:]:
        raise GradSwapError(
            f"vector_quantize needs x of shape (..., d) and a codebook of shape (codes, d), but got "
            f"{tuple(x.shape)} and {tuple(codebook.shape)}."
        )
    dtype = torch.promote_types(torch.promote_types(x.dtype, codebook.dtype), torch.float32)
    centre = (
        codebook.detach().to(dtype).median(0).values
    )  # far from the origin, the squares would cancel
    codes = codebook.detach().to(dtype) - centre
    with torch.autocast(x.device.type if not x.is_meta else "cpu", enabled=False):
        scores = torch.nn.functional.linear(
            x.detach().to(dtype) - centre, codes, codes.square().sum(-1) / -2
        )
    indices = scores.max(-1).indices
    chosen = torch.nn.functional.embedding(indices, codebook)
    return (_rotated if rotation else _straight_through)(x, chosen), indices
