"""The error for a parameter that the exact function reads, and that a pass leaves with no gradient.

Only the end of the pass can tell, since any other part of the model may give it one.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradswap._errors import GradSwapError
from gradswap._protocol.flat_call import FlatCall
from gradswap._runtime import internals
from gradswap._state.reach import Reach

Complaint = Callable[[Tensor], GradSwapError]


def complaint_for(call: FlatCall) -> Complaint:
    return partial(_complain, call.exact.name, call.exact.function, call.objects())


def _complain(
    name: str, function: Any, objects: list[tuple[str, Any]], parameter: Tensor
) -> GradSwapError:
    paths = [path for path, each in Reach(function, objects).tensors().items() if each is parameter]
    return no_gradient(name, f"`{paths[0]}`" if paths else describe(parameter))


def describe(parameter: Tensor) -> str:
    return f"a parameter of shape {tuple(parameter.shape)}"


def no_gradient(name: str, what: str) -> GradSwapError:
    return GradSwapError(
        f"`{name}` reads {what}, and this pass would leave it with no gradient: a rule serves only "
        "arguments, and what an approximation reads. Read it in the approximation, pass it as an "
        "argument, add wrt= so that it keeps the function's own gradient, or freeze it with "
        "requires_grad_(False)."
    )


def insist(parameter: Tensor, complaint: Complaint) -> None:
    """Raise if the next pass that reaches the parameter brings it nothing."""

    def complain() -> None:
        if parameter.grad is None or not parameter.grad.any():  # nor has any earlier pass
            raise complaint(parameter)

    def check(gradient: Tensor | None) -> None:
        handle.remove()
        if gradient is None:
            internals.at_end_of_pass(complain)

    if parameter.requires_grad:  # it may have been frozen since the call
        handle = parameter.register_hook(check)


def insisting(parameters: Sequence[Tensor], complaint: Complaint | None) -> Tensor:
    """A zero that makes each pass through it visit the parameters, and gives them no gradient."""
    return _Insist.apply(_Demand(parameters, complaint), *parameters)


class _Demand:
    """Keeps the tensors out of the sight of torch.func, which would unwrap them."""

    def __init__(self, parameters: Sequence[Tensor], complaint: Complaint | None) -> None:
        self.parameters, self.complaint = parameters, complaint


class _Insist(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(demand: _Demand, *parameters: Tensor) -> Tensor:
        return torch.zeros(())

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.demand = inputs[0]

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[None, ...]:
        demand: _Demand = ctx.demand
        for parameter, asked in zip(demand.parameters, internals.requested(ctx), strict=True):
            if asked and demand.complaint:
                insist(parameter, demand.complaint)
        return (None,) * (1 + len(demand.parameters))

    @staticmethod
    def jvp(ctx: Any, *_: Any) -> Tensor:
        return torch.zeros(())
