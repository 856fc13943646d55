"""Sums over all pairs of a row, in n log n time and linear memory.

A long row is sorted and cut into blocks. Pairs inside a block are summed as they are. Between blocks
the kernel is a sum of exponentials, each of which factors at the blocks' edges into three parts of
at most 1: from an entry to its edge, from edge to edge (a scan), and on to the other entry.

Tensors here have the shape (..., place in the block, block), which keeps every step vectorized.
"""

import math

import torch
from torch import Tensor

_SHORT = 32  # entries, up to which it is quicker to sum the pairs one by one
_BLOCK = 16

# 1 - sigmoid(d) as a sum of c exp(-k d), k from 1: Chebyshev interpolation of its slope, to 5e-4.
_SIGMOID_TAIL = (0.99973253, -0.99021191, 0.91734213, -0.68671043, 0.33373514, -0.07388167)


def soft_rank(x: Tensor) -> Tensor:
    """0.5 plus the sum of sigmoid(x[i] - x[j]) over j."""
    if x.shape[-1] <= _SHORT:
        return torch.sigmoid(x.unsqueeze(-1) - x.unsqueeze(-2)).sum(-1) + 0.5
    ordered, order = x.sort()
    blocks = _in_blocks(ordered)
    near = torch.sigmoid(blocks.unsqueeze(-2) - blocks.unsqueeze(-3)).sum(-2)
    rates = torch.arange(1, len(_SIGMOID_TAIL) + 1, dtype=x.dtype, device=x.device)[:, None, None]
    left, right = _from_other_blocks(blocks.unsqueeze(-3), rates, None, x.new_tensor(_SIGMOID_TAIL))
    before = torch.arange(blocks.shape[-1], dtype=x.dtype, device=x.device) * _BLOCK
    ranks = _in_a_row(near + before + 0.5 + (right - left).sum(-3), x)
    return torch.zeros_like(x).scatter(-1, order, ranks)


def soft_sort(x: Tensor) -> Tensor:
    """For each entry in ascending order, the mean of all, weighted by exp(-distance)."""
    ordered = x.sort().values
    if x.shape[-1] <= _SHORT:
        weights = torch.softmax(-(ordered.unsqueeze(-1) - x.unsqueeze(-2)).abs(), -1)
        return (weights @ x.unsqueeze(-1)).squeeze(-1)
    centre = ordered.detach()[..., x.shape[-1] // 2, None]
    ordered = ordered - centre
    blocks = _in_blocks(ordered)
    places = torch.arange(_BLOCK, device=x.device)
    side = (places[:, None] - places).sign().unsqueeze(-1).to(x.dtype)
    weights = ((blocks.unsqueeze(-3) - blocks.unsqueeze(-2)) * side).exp()
    values = torch.stack([torch.ones_like(blocks), blocks], -3)
    left, right = _from_other_blocks(blocks.unsqueeze(-3), 1, values, None)
    near = torch.stack([weights.sum(-2), (weights * blocks.unsqueeze(-3)).sum(-2)], -3)
    weight, total = _in_a_row(near + left + right, x).unbind(-2)
    ties = _order_of_ties(ordered)
    return (total + ties * ordered.detach()) / (weight + ties) + centre


def _order_of_ties(ordered: Tensor) -> Tensor:
    """Zeros, with the gradient that takes back the order which sorting gave to equal entries."""
    fixed, places = ordered.detach(), torch.arange(ordered.shape[-1], device=ordered.device)
    group = (fixed != fixed.roll(1, -1)).cumsum(-1)
    size = places.shape[0] + 1
    counts = group.new_zeros((*group.shape[:-1], size)).scatter_add(
        -1, group, torch.ones_like(group)
    )
    last = counts.cumsum(-1).gather(-1, group) - 1
    first = last + 1 - counts.gather(-1, group)
    moves = ordered - fixed
    sums = moves.cumsum(-1)
    earlier = sums - moves - (sums - moves).gather(-1, first)
    return moves * (2 * places - first - last) - earlier + (sums.gather(-1, last) - sums)


def _from_other_blocks(
    blocks: Tensor, rates: Tensor | int, values: Tensor | None, gains: Tensor | None
) -> list[Tensor]:
    """For each entry, the sums of value * exp(-rate * distance) over earlier and over later blocks."""
    low, high = blocks.detach()[..., :1, :], blocks.detach()[..., -1:, :]
    to_low, to_high = ((low - blocks) * rates).exp(), ((blocks - high) * rates).exp()
    sent = [
        (each if values is None else each * values).sum(-2, keepdim=True)
        for each in (to_high, to_low)
    ]
    if gains is not None:
        sent = [each * gains[:, None, None] for each in sent]
    # One scan serves both directions.
    pairs = (sent[0], sent[1]), (high, -low), (low, -high)
    sent_both, exits, entries = [torch.stack([ahead, back.flip(-1)]) for ahead, back in pairs]
    left, right = _scan(sent_both, exits, entries, rates).unbind()
    return [to_low * left, to_high * right.flip(-1)]


def _scan(sent: Tensor, exits: Tensor, entries: Tensor, rates: Tensor | int) -> Tensor:
    """What arrives at each block's entry of all that the earlier blocks sent from their exits."""
    for power in range(math.ceil(math.log2(sent.shape[-1]))):
        reach = 2**power
        decayed = sent[..., :-reach] * _decay((exits[..., reach:] - exits[..., :-reach]) * rates)
        sent = sent + torch.nn.functional.pad(decayed, (reach, 0))
    return torch.nn.functional.pad(
        sent[..., :-1] * _decay((entries[..., 1:] - exits[..., :-1]) * rates), (1, 0)
    )


def _decay(distance: Tensor) -> Tensor:
    """exp(-distance), kept clear of the tiny numbers on which a processor is slow."""
    return (-distance.clamp(max=40)).exp()


def _in_blocks(ordered: Tensor) -> Tensor:
    last = ordered.detach()[..., -1:]
    padding = (last + last.abs() + 100).expand(*ordered.shape[:-1], -ordered.shape[-1] % _BLOCK)
    return torch.cat([ordered, padding], -1).unflatten(-1, (-1, _BLOCK)).mT.contiguous()


def _in_a_row(blocks: Tensor, like: Tensor) -> Tensor:
    return blocks.mT.flatten(-2)[..., : like.shape[-1]]
