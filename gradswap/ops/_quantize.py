"""Scalar and vector quantization."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradswap._decoration.decorator import grad_from
from gradswap._errors import GradSwapError
from gradswap._names import public
from gradswap._rules.identity import identity

_WIDE = (torch.float32, torch.float64)


def _along(value: Any, x: Tensor, axis: int | None) -> Any:
    """A scale or zero point, ready to broadcast. A number is float32 for any `x`, as in torch."""
    if not isinstance(value, Tensor):
        return _as_float32(value)
    tensor = value.to(torch.promote_types(value.dtype, torch.float32))
    if tensor.numel() == 1:
        return tensor.reshape(())
    if axis is not None and tensor.dim() == 1:
        return tensor.reshape([-1] + [1] * (x.dim() - 1 - axis % x.dim()))
    return tensor


def _as_float32(number: float) -> float:
    """Veltkamp's splitting, which is plain arithmetic to a compiler."""
    spread = float(number) * (2**29 + 1)
    return spread - (spread - float(number))


def _fixed(value: Any) -> Any:
    return value.detach() if isinstance(value, Tensor) else value


def _steps(x: Tensor, scale: Any) -> Tensor:
    """x / scale, as torch rounds it. A scale of 0, which a group of zeros has, gives 0."""
    if not isinstance(scale, Tensor):
        return (x if x.dtype in _WIDE else x.float()) * _as_float32(1 / scale)
    inverse = scale.reciprocal().nan_to_num(math.nan, 0, 0)
    return x.to(torch.promote_types(x.dtype, scale.dtype)) * inverse


def _whole_zero(zero: Any, given: Tensor | float, qmin: int, qmax: int) -> Any:
    if isinstance(given, Tensor):
        return zero.round().clamp(qmin, qmax) if given.is_floating_point() else zero
    return min(max(round(zero), qmin), qmax) if isinstance(given, float) else zero


def _shape(value: Any) -> tuple[int, ...]:
    return tuple(value.shape) if isinstance(value, Tensor) else ()


def _fits(value: Any, x: Tensor) -> bool:
    if not _shape(value):
        return True
    sizes = zip(value.shape[::-1], x.shape[::-1], strict=False)
    return value.dim() <= x.dim() and all([size == 1 or size == full for size, full in sizes])


def _learned_step(
    x: Tensor,
    scale: Tensor | float,
    zero_point: Tensor | float,
    qmin: int,
    qmax: int,
    axis: int | None,
    *,
    round_zero_point: bool = True,
    scale_gradient: bool = False,
) -> Tensor:
    s, z = _along(scale, x, axis), _along(zero_point, x, axis)
    if scale_gradient:
        factor = ((s.numel() if isinstance(s, Tensor) else 1) / max(x.numel() * qmax, 1)) ** 0.5
        s, z = [_fixed(each) + (each - _fixed(each)) * factor for each in (s, z)]
    steps = _steps(x.detach(), _fixed(s))
    if round_zero_point:
        zero, free = _whole_zero(_fixed(z), zero_point, qmin, qmax), steps.round()
    else:
        zero, free = _fixed(z), (steps + _fixed(z)).round() - _fixed(z)
    clipped = free.clamp(qmin - zero, qmax - zero)
    inside = (clipped == free).to(steps.dtype)
    error = clipped - steps.nan_to_num(math.nan) * inside
    if isinstance(zero_point, Tensor):
        error = error - (z - z.detach()) * (1 - inside)
    return x * inside + s * error


@grad_from(_learned_step)
def fake_quantize(
    x: Tensor,
    scale: Tensor | float,
    zero_point: Tensor | float = 0,
    *,
    qmin: int,
    qmax: int,
    axis: int | None = None,
    round_zero_point: bool = True,
) -> Tensor:
    """scale * (clamp(round(x / scale + zero_point), qmin, qmax) - zero_point), as torch computes it.

    `x`, `scale` and `zero_point` get the gradients of learned step size quantization. For one
    scale per channel, pass a vector and its `axis`, or a tensor that broadcasts to `x`.
    `scale_gradient=True` divides the last two by sqrt(elements per scale * qmax).

    A floating zero point is rounded into the range, as by torch's learnable operators. With
    `round_zero_point=False` it is kept, as by `torch.fake_quantize_per_channel_affine`.
    """
    if qmin >= qmax or (not isinstance(scale, Tensor) and not scale > 0):
        raise GradSwapError("fake_quantize needs qmin below qmax, and a positive scale.")
    s, z = _along(scale, x, axis), _along(zero_point, x, axis)
    if not _fits(s, x) or not _fits(z, x):
        raise GradSwapError(
            f"fake_quantize: scale {_shape(s)} and zero_point {_shape(z)} must broadcast "
            f"to x {tuple(x.shape)}. For one per channel, pass axis=."
        )
    if round_zero_point:
        z = _whole_zero(z, zero_point, qmin, qmax)
        levels = _steps(x, s).clamp(qmin - z, qmax - z).round_()
    else:
        levels = (_steps(x, s) + z).round().clamp(qmin, qmax) - z
    # torch multiplies by a lone scale in that scale's precision. Adding zero turns -0.0 into 0.0.
    if not _shape(s):
        levels = levels.to(s.dtype) if isinstance(s, Tensor) else levels.float()
    return levels.add_(0.0).mul_(s).to(x.dtype)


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


class _Pair(NamedTuple):
    quantized: Tensor
    indices: Tensor


@public("gradswap.ops")
class Quantized(_Pair):
    """The pair (quantized, indices), with what a VQ-VAE's losses need."""

    codes: Tensor  # the same values as `quantized`, with a gradient to the codebook alone
    vectors: Tensor  # the input

    def loss(self, commitment: float = 0.25) -> Tensor:
        """Pulls the codes to the vectors, and `commitment` times as hard the vectors to the codes."""
        to_vectors = (self.codes - self.vectors.detach()).square().mean()
        return to_vectors + commitment * (self.vectors - self.codes.detach()).square().mean()


def vector_quantize(
    x: Tensor, codebook: Tensor, *, rotation: bool = False, train_codes: bool = True
) -> Quantized:
    """The nearest row of `codebook` to each vector on the last axis of `x`, and its index.

    The gradient of `quantized` reaches `x` straight through, or turned and scaled as the code is
    from `x` (the rotation trick, arXiv:2410.06424). It also reaches the chosen codes, unless
    `train_codes` is False. Write auxiliary losses on the result's `codes`, or use its `loss()`:
    on `quantized`, the two losses of a VQ-VAE would work against each other.
    """
    if codebook.dim() != 2 or not len(codebook) or x.shape[-1:] != codebook.shape[1:]:
        raise GradSwapError(
            f"vector_quantize needs x of shape (..., d) and a codebook of shape (codes, d), but got "
            f"{tuple(x.shape)} and {tuple(codebook.shape)}."
        )
    dtype = torch.promote_types(torch.promote_types(x.dtype, codebook.dtype), torch.float32)
    # Far from the origin, the squares would cancel. `median` has no deterministic CUDA kernel.
    sample = codebook.detach()[:: 1 + len(codebook) // 8].to(dtype)
    centre = sample.sort(0).values[(len(sample) - 1) // 2]
    codes = codebook.detach().to(dtype) - centre
    with torch.autocast(x.device.type if not x.is_meta else "cpu", enabled=False):
        scores = torch.nn.functional.linear(
            x.detach().to(dtype) - centre, codes, codes.square().sum(-1) / -2
        )
    indices = scores.max(-1).indices
    chosen = torch.nn.functional.embedding(indices, codebook)
    passed = chosen if train_codes else chosen.detach()
    result = Quantized((_rotated if rotation else _straight_through)(x, passed), indices)
    result.codes, result.vectors = chosen, x
    return result
