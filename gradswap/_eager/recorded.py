"""Stand-ins that run at the call, under autograd."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from gradswap._arguments.outputs import SINGLE, StandIns
from gradswap._arguments.plan import PLAIN_TENSORS, RulePlan
from gradswap._eager.function import Node, unchanged
from gradswap._errors import GradSwapError
from gradswap._protocol.call import BaseCall
from gradswap._protocol.flat_call import FlatCall
from gradswap._protocol.layer import Layer
from gradswap._protocol.stand_ins import isolated, lined_up
from gradswap._runtime.internals import saved_tensor_hooks, versions
from gradswap._runtime.witness import SMALL
from gradswap._state.reads import leaves_of_graph


def record(call: FlatCall, layer: Layer, part: RulePlan) -> Node | StandIns | None:
    leaves, output = call.leaves, call.outputs[0]
    if not layer.spec.reads_arguments:  # it depends on nothing but the tensors that it serves
        for leaf in part.served:
            if leaves[leaf].requires_grad:
                break
        else:
            return None
        result = layer.rule.stand_in(BaseCall(call, part, layer.function))
    else:
        copies = layer.writes or bool(saved_tensor_hooks(True))
        copied = [at for at in part.tensors if copies or _may_change(leaves[at], output, layer)]
        seen = isolated(call, part, copied)
        before = versions(seen.leaves, part.tensors)
        result = layer.rule.stand_in(BaseCall(seen, part, layer.function))
        if not copies and before != versions(seen.leaves, part.tensors):
            raise GradSwapError(
                f"{part.title}: the approximation wrote into an argument. Let it work out of "
                "place, or on a clone."
            )
    if (
        call.layout is SINGLE
        and type(result) in PLAIN_TENSORS
        and result.requires_grad
        and result.dtype is output.dtype
        and result.layout is output.layout
        and result.is_same_size(output)
    ):
        return (result,), (), unchanged
    stand_ins = lined_up(call, layer, part, result)
    if len(stand_ins) > 1 and layer.serves_every_output is not False:
        layer.serves_every_output = all(each is not None for each in stand_ins)
    return stand_ins


def _may_change(tensor: Tensor, output: Tensor, layer: Layer) -> bool:
    """Whether to record on a copy, which survives `v -= spike(v)` and writes that autograd misses."""
    if tensor.numel() <= SMALL:
        return True
    if tensor.grad_fn is None and tensor.requires_grad:  # a large parameter, as torch treats it
        return False
    # A copy no larger than the output costs less than the detach trick's arithmetic.
    return layer.traits.defer is False or tensor.numel() <= output.numel()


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
