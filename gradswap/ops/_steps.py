"""Elementwise steps."""

import torch
from torch import Tensor

from gradswap import surrogates
from gradswap._decoration.decorator import grad_from
from gradswap._rules.identity import identity


@grad_from(identity, batching="elementwise")
def round(x: Tensor) -> Tensor:
    """The nearest integer, ties to even. The gradient passes straight through."""
    return torch.round(x)


@grad_from(identity, batching="elementwise")
def floor(x: Tensor) -> Tensor:
    """The gradient passes straight through."""
    return torch.floor(x)


@grad_from(identity, batching="elementwise")
def ceil(x: Tensor) -> Tensor:
    """The gradient passes straight through."""
    return torch.ceil(x)


@grad_from(surrogates.clipped_identity(), batching="elementwise")
def sign(x: Tensor) -> Tensor:
    """-1, 0 or 1. The gradient passes through from -1 to 1, and is zero outside."""
    return torch.sign(x)


@grad_from(surrogates.atan(), batching="elementwise")
def heaviside(x: Tensor) -> Tensor:
    """1 where x >= 0, else 0, with the gradient of `surrogates.atan`. It takes that one's `alpha=`."""
    return x.clamp(-1, 0).floor_().add_(1).nan_to_num_(0)  # twice as fast as going through bool
