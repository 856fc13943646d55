"""The error for a second derivative across two rules of a stack.

A recorded stand-in sees the other rules' arguments as constants, which would make that derivative zero.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradswap._arguments.plan import Plan, RulePlan
from gradswap._errors import GradSwapError
from gradswap._names import listing
from gradswap._runtime import internals


def no_mixed_derivative(plan: Plan, part: RulePlan, leaves: Sequence[int]) -> GradSwapError:
    return GradSwapError(
        f"{part.title}: a second derivative was taken across this rule and that of "
        f"{listing([plan.paths[leaf] for leaf in leaves])}. Let one rule serve all these arguments."
    )


def guarded(tensor: Tensor, others: Sequence[Tensor], message: str) -> Tensor:
    """The tensor, with derivatives that raise when they are differentiated by the others."""
    return _Guard.apply(message, False, tensor, *others)


class _Guard(torch.autograd.Function):
    """The identity. Each derivative that passes it gets an armed one."""

    generate_vmap_rule = True

    @staticmethod
    def forward(message: str, armed: bool, tensor: Tensor, *others: Tensor) -> Tensor:
        return tensor.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.message, ctx.armed, _, *others = inputs
        ctx.save_for_backward(*others)
        ctx.save_for_forward(*others)
        ctx.set_materialize_grads(False)
        ctx.blank = partial(torch.zeros, output.shape, dtype=output.dtype, device=output.device)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        others, (asked, *others_asked) = ctx.saved_tensors, internals.requested(ctx)
        if upstream is not None and ctx.armed and any(others_asked):
            raise GradSwapError(ctx.message)
        upstream = upstream if asked else None
        if upstream is not None and (torch.is_grad_enabled() or internals.forward_mode()):
            upstream = _Guard.apply(ctx.message, True, upstream, *others)
        return None, None, upstream, *[None] * len(others)

    @staticmethod
    def jvp(ctx: Any, _: None, __: None, tangent: Tensor | None, *others: Tensor | None) -> Any:
        moved = any(each is not None for each in others)
        if moved and (ctx.armed or internals.forward_levels() > 1):
            raise GradSwapError(ctx.message)
        return (
            ctx.blank()
            if tangent is None
            else _Guard.apply(ctx.message, True, tangent, *ctx.saved_tensors)
        )
