"""Categorical draws."""

from collections.abc import Callable

import torch
from torch import Tensor

from gradswap._arguments.outputs import require
from gradswap._decoration.decorator import grad_from
from gradswap._errors import GradSwapError

from ._order import _softmax, argmax_onehot


def _drawn(logits: Tensor, draw: Tensor, dim: int) -> Tensor:
    return draw


def _reinmax(logits: Tensor, draw: Tensor, dim: int, *, temperature: float) -> Tensor:
    midpoint = (draw + _softmax(logits.detach(), dim, temperature=temperature)) / 2
    logits = logits.clamp_min(torch.finfo(logits.dtype).min)
    # A softmax whose value is the midpoint, and whose slope is therefore the one there.
    shifted = (midpoint.log() + (logits - logits.detach())).softmax(dim)
    return 2 * shifted - logits.softmax(dim) / 2


def _straight_through(logits: Tensor, dim: int, *, temperature: float) -> Tensor:
    return _softmax(logits, dim, temperature=temperature)


_ESTIMATORS: dict[str, Callable[..., Tensor]] = {
    "reinmax": grad_from(_reinmax)(_drawn),
    "straight_through": grad_from(_straight_through)(_drawn),
}


def sample_onehot(
    logits: Tensor,
    estimator: str = "reinmax",
    *,
    dim: int = -1,
    temperature: float = 1.0,
    generator: torch.Generator | None = None,
) -> Tensor:
    """A one-hot draw from softmax(logits) along `dim`. The temperature changes only the gradient.

    That is ReinMax's (arXiv:2304.08612), which is accurate to second order; with "gumbel", that of
    `F.gumbel_softmax(hard=True)`; with "straight_through", softmax's.
    """
    if estimator not in (*_ESTIMATORS, "gumbel") or not temperature > 0:
        raise GradSwapError(
            "sample_onehot needs a positive temperature, and the estimator 'reinmax', 'gumbel' or "
            "'straight_through'."
        )
    if logits.numel():
        require(
            logits.detach().amax(dim) > -torch.inf,
            "sample_onehot: a row of logits has a NaN, or nothing but -inf. Leave one choice open.",
        )
    wide = torch.promote_types(logits.dtype, torch.float32)
    noise = torch.empty_like(logits, dtype=wide, memory_format=torch.contiguous_format)
    if estimator == "gumbel":
        noisy = logits - noise.exponential_(generator=generator).log_()
        return argmax_onehot(noisy, dim, temperature=temperature).to(logits.dtype)  # type: ignore[call-arg]
    # The same distribution, in half the time of `exponential_`.
    noisy = (
        logits.detach()
        - noise.uniform_(torch.finfo(wide).tiny, 1, generator=generator).log_().neg_().log_()
    )
    draw = torch.zeros_like(logits)
    draw = draw.scatter(dim, noisy.max(dim, keepdim=True).indices, 1.0) if draw.numel() else draw
    return _ESTIMATORS[estimator](logits, draw, dim, temperature=temperature)
