"""Choosing and ordering. Each takes `temperature=`: the lower, the closer its gradient to the steps."""

import math
from typing import Any

import torch
from torch import Tensor

from gradswap._decoration.decorator import grad_from
from gradswap._errors import GradSwapError

from ._pair_sums import soft_rank, soft_sort


def _softmax(x: Tensor, dim: int, *, temperature: float = 1.0) -> Tensor:
    limit = torch.finfo(x.dtype).max  # a row of -inf would give NaN
    return torch.softmax((x / temperature).clamp(-limit, limit), dim)


@grad_from(_softmax)
def argmax_onehot(x: Tensor, dim: int = -1) -> Tensor:
    """1 at the first largest entry along `dim`, else 0, with softmax's gradient."""
    zeros = torch.zeros_like(x)
    return zeros.scatter(dim, x.max(dim, keepdim=True).indices, 1.0) if x.numel() else zeros


def _finite(x: Tensor, temperature: float) -> Tensor:
    """The values in at least float32, with masks (inf, finfo.min) just out of the others' reach."""
    masked = x.abs() > torch.finfo(x.dtype).max / 2
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    far = x.detach().masked_fill(masked, 0).nan_to_num(0).abs().amax() * 2 + 100 * temperature
    return torch.where(masked, x.detach().sign() * far, x)


def _soft_topk(x: Tensor, k: int, dim: int, *, temperature: float = 1.0) -> Tensor:
    if x.numel() < 2 or k in (0, x.shape[dim]):
        return torch.zeros_like(x)
    x = _finite(x, temperature)
    fixed = x.detach()
    last, following = fixed.topk(k + 1, dim).values.narrow(dim, k - 1, 2).split(1, dim)
    threshold = torch.maximum((last + following) / 2, last - 4 * temperature)
    soft = torch.sigmoid((fixed - threshold) / temperature)
    slope = soft * (1 - soft)
    # The threshold moves with the scores so that the mask keeps its sum.
    shift = (slope * (x - fixed)).sum(dim, keepdim=True) / slope.sum(dim, keepdim=True)
    return torch.sigmoid((x - threshold - shift) / temperature)


@grad_from(_soft_topk)
def topk_mask(x: Tensor, k: int, dim: int = -1) -> Tensor:
    """1 at exactly `k` largest entries along `dim`, else 0, with the gradient of a sigmoid at the cut."""
    size = x.shape[dim] if x.dim() else 1
    if not 0 <= k <= size:
        raise GradSwapError(
            f"topk_mask: k must be from 0 to {size}, the size along dim, but is {k}."
        )
    zeros = torch.zeros_like(x)
    return zeros.scatter(dim, x.topk(k, dim, sorted=False).indices, 1.0) if k else zeros


def _whole(x: Any) -> Tensor:
    """A DTensor has no rules for scans, so each rank works on all of it."""
    return x.full_tensor() if hasattr(type(x), "full_tensor") else x


def _distributed_like(x: Any, result: Tensor) -> Tensor:
    if not hasattr(type(x), "full_tensor"):
        return result
    return type(x).from_local(result, x.device_mesh).redistribute(placements=x.placements)


def _soft_sort(x: Tensor, dim: int, descending: bool, *, temperature: float = 1.0) -> Tensor:
    if x.numel() < 2:
        return x
    rows = _finite(_whole(x), temperature).movedim(dim, -1) / temperature
    ordered = soft_sort(rows) * temperature
    return _distributed_like(x, (ordered.flip(-1) if descending else ordered).movedim(-1, dim))


@grad_from(_soft_sort)
def sort(x: Tensor, dim: int = -1, descending: bool = False) -> Tensor:
    """The sorted values, with SoftSort's gradient."""
    return x.sort(dim=dim, descending=descending, stable=True).values


def _soft_rank(x: Tensor, dim: int, descending: bool, *, temperature: float = 1.0) -> Tensor:
    if x.numel() < 2:
        return torch.zeros_like(x)
    rows = _finite(_whole(x), temperature).movedim(dim, -1) / (
        -temperature if descending else temperature
    )
    return _distributed_like(x, soft_rank(rows).movedim(-1, dim))


@grad_from(_soft_rank)
def rank(x: Tensor, dim: int = -1, descending: bool = False) -> Tensor:
    """Ranks from 1, in at least float32; ties share their mean rank, and NaN has none.

    The gradient is that of a sum of pairwise sigmoids.
    """
    return _distributed_like(x, _ranks(_whole(x), dim, descending))


def _ranks(x: Tensor, dim: int, descending: bool) -> Tensor:
    keys = torch.atleast_1d(x).movedim(dim, -1)
    ordered, order = keys.sort()
    places = torch.arange(1, keys.shape[-1] + 1, device=x.device)
    differs = ordered != ordered.roll(1, -1)
    first = torch.where(differs, places, 1).cummax(-1).values
    last = (
        torch.where(differs.roll(-1, -1), places, len(places)).flip(-1).cummin(-1).values.flip(-1)
    )
    if descending:
        first, last = len(places) + 1 - last, len(places) + 1 - first
    ranks = ((first + last).to(torch.promote_types(x.dtype, torch.float32)) / 2).masked_fill(
        ordered.isnan(), math.nan
    )
    return ranks.scatter(-1, order, ranks).movedim(-1, dim).reshape(x.shape)
