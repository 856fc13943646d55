"""One tensor's bits with other tensors' gradient, in a form that each transform keeps."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from gradswap._arguments.outputs import StandIns, is_live, require
from gradswap._runtime import internals

_NOT_FINITE = (
    "Under torch.func.functionalize a swapped gradient needs a finite approximation, and this one "
    "is not. Clamp it, or leave out functionalize."
)


def graft(output: Tensor, stand_ins: StandIns) -> Tensor:
    live = [each for each in stand_ins if each is not None and is_live(each)]
    if not live:
        return output if internals.exporting() else output.clone()
    total = sum(live[1:], live[0])
    if not is_dynamo_compiling() and internals.forward_mode() and internals.recording_graph():
        return Graft.apply(output, total.clone())  # `linearize` would fold the write below away
    if not is_dynamo_compiling() and internals.erases_detach():
        return _Untrainable.apply(output, total)
    if internals.functionalizing():  # which allows neither a Function nor that write
        require(total.isfinite(), _NOT_FINITE)
        return output - (total.detach() - total)
    # A write that autograd does not see. Compilers and export would lose a Function's rule.
    grafted = total + torch.zeros_like(output)
    grafted.detach().copy_(output)
    return grafted


class Graft(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(output: Tensor, stand_in: Tensor) -> Tensor:
        return batched_like(stand_in, output)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[None, Tensor]:
        return None, upstream

    @staticmethod
    def jvp(ctx: Any, _: Tensor, tangent: Tensor) -> Tensor:
        return tangent


class _Untrainable(Graft):
    """For a graph that could not keep the gradient: its own backward raises, in `heaviside`."""

    @staticmethod
    def forward(output: Tensor, stand_in: Tensor) -> Tensor:
        return torch.heaviside(stand_in.masked_fill(torch.tensor(True), 0), output)


def batched_like(other: Tensor, tensor: Tensor) -> Tensor:
    """A copy of the tensor that vmap takes to be batched if either is."""
    return torch.where(other.new_zeros((), dtype=torch.bool), tensor, tensor)
