"""Stand-ins that run at the call, under autograd."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.nn import Parameter

from gradswap._arguments.outputs import SINGLE, StandIns, zero_stand_ins
from gradswap._arguments.plan import PLAIN_TENSORS, RulePlan
from gradswap._arguments.tree import leaves_of
from gradswap._eager.function import Node, unchanged
from gradswap._errors import GradSwapError
from gradswap._protocol.call import BaseCall
from gradswap._protocol.flat_call import FlatCall
from gradswap._protocol.layer import Layer
from gradswap._protocol.stand_ins import isolated, lined_up
from gradswap._runtime.internals import saved_tensor_hooks, versions
from gradswap._runtime.witness import SMALL
from gradswap._state.reads import leaves_of_graph, unreached_among


def record(call: FlatCall, layer: Layer, part: RulePlan) -> Node | StandIns | None:
    leaves = call.leaves
    if not layer.spec.reads_arguments:  # it depends on nothing but the tensors that it serves
        for leaf in part.served:
            if leaves[leaf].requires_grad:
                break
        else:
            return None
        return attached(
            call, layer, part, layer.rule.stand_in(BaseCall(call, part, layer.function))
        )
    copies = layer.writes or bool(saved_tensor_hooks(True))
    copied = [at for at in part.tensors if copies or may_change(leaves[at], call, layer)]
    seen, before = isolated(call, part, copied), versions(leaves, part.tensors)
    result = layer.rule.stand_in(BaseCall(seen, part, layer.function))
    if before != versions(leaves, part.tensors):
        raise wrote_into_argument(part)
    return attached(call, layer, part, result)


def wrote_into_argument(part: RulePlan) -> GradSwapError:
    return GradSwapError(
        f"{part.title}: the approximation wrote into an argument. Let it work out of place, or on a clone."
    )


def attached(call: FlatCall, layer: Layer, part: RulePlan, result: Any) -> Node | StandIns:
    """The source of gradients that a stand-in's result is."""
    output = call.outputs[0]
    if len(part.served) > 1 and layer.spec.reads_arguments:
        served = [call.leaves[leaf] for leaf in part.served if call.leaves[leaf].requires_grad]
        roots = [each for each in leaves_of(result) if isinstance(each, Tensor)]
        if len(served) > 1 and (ignored := unreached_among(roots, served)):
            return _with_zeros(lined_up(call, layer, part, result), call, ignored)
    if (
        call.layout is SINGLE
        and type(result) in PLAIN_TENSORS
        and result.requires_grad
        and result.dtype is output.dtype
        and result.layout is output.layout
        and result.is_same_size(output)
    ):
        return (result,), (), unchanged
    return lined_up(call, layer, part, result)


def _with_zeros(stand_ins: StandIns, call: FlatCall, ignored: list[Tensor]) -> StandIns:
    """An argument that the stand-in ignores gets zeros, as it does when that is deferred."""
    zeros = zero_stand_ins(call.outputs, ignored, [])
    return [
        each if each is None or zero is None else each + zero
        for each, zero in zip(stand_ins, zeros, strict=True)
    ]


def may_change(tensor: Tensor, call: FlatCall, layer: Layer) -> bool:
    """Whether to work on a copy, which survives `v -= spike(v)` and writes that autograd misses."""
    if (size := tensor.numel()) <= SMALL:
        return True
    defer = layer.traits.defer
    if defer or type(tensor) is Parameter or (tensor.requires_grad and tensor.grad_fn is None):
        return False  # a large parameter is left to torch's check
    # A copy no larger than the output costs less than the detach trick's arithmetic.
    return defer is False or size <= call.outputs[0].numel()


def unreached(call: FlatCall, sources: Sequence[Any]) -> list[Tensor]:
    """The parameters that the exact function read, less those that a rule's graph leads to."""
    parameters = call.parameters_read()
    if not parameters:
        return []
    roots = [
        each
        for source in sources
        if source
        for each in (source[0] if type(source) is tuple else source)
    ]
    boundary = {getattr(leaf, "grad_fn", None) for leaf in call.leaves}
    reached = leaves_of_graph([getattr(each, "grad_fn", None) for each in roots], boundary)
    return [
        each
        for each in parameters
        if id(each) not in reached and not any(each is root for root in roots)
    ]
