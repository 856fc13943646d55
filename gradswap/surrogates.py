"""Ready-made approximations of a step. Call one to get the approximation:

>>> import torch, gradswap
>>> spike = gradswap.grad_from(atan(alpha=2.0))(lambda v: v >= 0)
>>> torch.func.grad(spike)(torch.tensor(0.0))
tensor(1.)

A slope may be a number or a tensor. With an `nn.Parameter` the result is a module that owns it.
The slopes follow SpikingJelly and snnTorch.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from gradswap._errors import GradSwapError
from gradswap._names import listing

__all__ = ["atan", "clipped_identity", "fast_sigmoid", "sigmoid", "triangle"]

Slope = float | Tensor
Surrogate = Callable[[Tensor], Tensor]
_F = TypeVar("_F")


def _sigmoid(x: Tensor, *, alpha: Slope) -> Tensor:
    return torch.sigmoid(_scaled(x, alpha))


def _atan(x: Tensor, *, alpha: Slope) -> Tensor:
    return torch.atan(_scaled(x, alpha * (math.pi / 2))) / math.pi + 0.5


def _fast_sigmoid(x: Tensor, *, slope: Slope) -> Tensor:
    # x / (1 + slope |x|), written so that its slope has no cancellation and is 1 at 0.
    side = torch.ones_like(x).copysign(x.detach())
    return side * (1 - (1 + _scaled(x * side, slope)).reciprocal()) / slope


def _triangle(x: Tensor, *, alpha: Slope) -> Tensor:
    # The slope is zero at both ends, so it does not matter which side `clamp` gives them to.
    t = _scaled(x, alpha).clamp(-1, 1)
    return 0.5 + t - t * t.abs() / 2


def _clipped_identity(x: Tensor, *, low: Slope, high: Slope) -> Tensor:
    if isinstance(low, Tensor) or isinstance(high, Tensor):
        return torch.where(x < low, low, torch.where(x > high, high, x))
    clipped = x.detach().clamp(low, high)
    return torch.where(clipped == x, x, clipped)


def _factory(formula: Callable[..., Tensor]) -> Callable[[_F], _F]:
    def mark(factory: Any) -> Any:
        factory.makes_rule = True  # so that grad_from(atan) is refused
        # A pickle finds the formula through its public factory.
        factory.formula, formula.__qualname__ = formula, f"{factory.__name__}.formula"
        return factory

    return mark


@_factory(_sigmoid)
def sigmoid(alpha: Slope = 4.0) -> Surrogate:
    """Slope alpha s (1 - s), where s = sigmoid(alpha x)."""
    return _bind(_sigmoid, alpha=_positive(alpha))


@_factory(_atan)
def atan(alpha: Slope = 2.0) -> Surrogate:
    """Slope (alpha / 2) / (1 + (pi alpha x / 2)^2)."""
    return _bind(_atan, alpha=_positive(alpha))


@_factory(_fast_sigmoid)
def fast_sigmoid(slope: Slope = 25.0) -> Surrogate:
    """Slope 1 / (1 + slope |x|)^2."""
    return _bind(_fast_sigmoid, slope=_positive(slope))


@_factory(_triangle)
def triangle(alpha: Slope = 1.0) -> Surrogate:
    """Slope max(0, alpha - alpha^2 |x|)."""
    return _bind(_triangle, alpha=_positive(alpha))


@_factory(_clipped_identity)
def clipped_identity(low: Slope = -1.0, high: Slope = 1.0) -> Surrogate:
    """Slope 1 in the closed range from `low` to `high`, and 0 outside."""
    if not isinstance(low, Tensor) and not isinstance(high, Tensor) and not low < high:
        raise GradSwapError(f"low must be below high, but they are {low} and {high}.")
    return _bind(_clipped_identity, low=low, high=high)


def _scaled(x: Tensor, slope: Slope) -> Tensor:
    if isinstance(slope, Tensor):  # an infinite x would make the slope's gradient 0 * inf
        x = x.nan_to_num(math.nan)
    return x * slope


class Fixed(partial[Tensor]):
    """A surrogate whose settings are attributes: `surrogate.alpha = 10` holds from the next call."""

    def __getattr__(self, name: str) -> Slope:
        if name not in self.keywords:
            raise AttributeError(name)
        return self.keywords[name]

    def __setattr__(self, name: str, value: Slope) -> None:
        if name not in self.keywords:
            raise GradSwapError(f"This surrogate has no `{name}`. Set {listing(self.keywords)}.")
        self.keywords[name] = value if name in ("low", "high") else _positive(value)


class Learnable(nn.Module):
    """A surrogate that owns its parameters."""

    def __init__(self, function: Callable[..., Tensor], settings: dict[str, Slope]) -> None:
        super().__init__()
        self.function, self.names = function, tuple(settings)
        for name, value in settings.items():
            setattr(self, name, value)

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x, **{name: getattr(self, name) for name in self.names})


def _bind(function: Callable[..., Tensor], **settings: Slope) -> Surrogate:
    if any(isinstance(value, nn.Parameter) for value in settings.values()):
        return Learnable(function, settings)
    return Fixed(function, **settings)


def _positive(slope: Slope) -> Slope:
    if not isinstance(slope, Tensor) and not 0 < slope < math.inf:
        raise GradSwapError(f"A surrogate's slope must be positive and finite, but is {slope}.")
    return slope
