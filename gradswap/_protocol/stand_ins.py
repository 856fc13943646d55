"""Gradients that are graphs of torch operations: a rule's stand-in, or the exact function's own."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from gradswap._arguments.arrays import is_numeric_array
from gradswap._arguments.outputs import StandIns, cast_like, is_live, line_up, zero_stand_ins
from gradswap._arguments.plan import UNSERVED, Plan, RulePlan, is_floating
from gradswap._arguments.tree import leaves_of
from gradswap._protocol.call import BaseCall
from gradswap._protocol.flat_call import FlatCall
from gradswap._protocol.layer import Layer, no_native_gradient
from gradswap._protocol.mixed import guarded, no_mixed_derivative
from gradswap._runtime import internals


def isolated(call: FlatCall, part: RulePlan, copied: Sequence[int]) -> FlatCall:
    """The call, cut off from the graph where another rule serves it, and with some leaves copied."""
    if not part.unserved and not copied:
        return call
    leaves = list(call.leaves)
    for leaf in part.unserved:
        leaves[leaf] = leaves[leaf].detach()
    if live := [leaf for leaf in part.unserved if is_live(call.leaves[leaf])]:
        _guard_mixed(call, part, leaves, live)
    for leaf in copied:
        leaves[leaf] = leaves[leaf].clone()
    twin = FlatCall(call.exact, call.plan, leaves)
    return twin.finish(call.results, call.layout) if hasattr(call, "results") else twin


def _guard_mixed(call: FlatCall, part: RulePlan, leaves: list[Any], others: list[int]) -> None:
    if (
        is_dynamo_compiling()
        or internals.exporting()
        or internals.jit_tracing()
        or internals.functionalizing()
    ):
        if internals.derivative_levels() > 1:  # these keep no Function, so refuse at once
            raise no_mixed_derivative(call.plan, part, others)
        return
    message = str(no_mixed_derivative(call.plan, part, others))
    # Empty sums keep the graph, without the memory or the check for later writes.
    anchors = [call.leaves[leaf].unsqueeze(0)[:0].sum() for leaf in others]
    for leaf in part.served:
        if is_live(leaves[leaf]):
            leaves[leaf] = guarded(leaves[leaf], anchors, message)


def evaluate(call: FlatCall, layer: Layer, part: RulePlan) -> Any:
    """The rule's stand-in, as it returns it."""
    call = isolated(call, part, part.tensors if layer.writes else ())
    return layer.rule.stand_in(BaseCall(call, part, layer.function))


def lined_up(call: FlatCall, layer: Layer, part: RulePlan, result: Any) -> StandIns:
    """A stand-in's result, output by output. A constant gives zeros."""
    outputs = call.outputs
    lined = line_up(result, call.layout, [output.shape for output in outputs], part.title)
    stand_ins = [
        None if each is None else cast_like(each, output)
        for each, output in zip(lined, outputs, strict=True)
    ]
    if any([each is not None and is_live(each) for each in stand_ins]):
        return stand_ins
    readers = [layer.function, *[call.leaves[leaf] for leaf in part.others]]
    return zero_stand_ins(outputs, [call.leaves[leaf] for leaf in part.served], readers)


def native_leaves(plan: Plan, leaves: Sequence[Any]) -> list[Any]:
    """The leaves, cut off from the graph where a rule supplies the gradient."""
    native = set(plan.native or ())
    return [
        leaf.detach() if is_floating(leaf) and index not in native else leaf
        for index, leaf in enumerate(leaves)
    ]


def native_stand_ins(call: FlatCall, result: Any) -> tuple[StandIns, tuple[RulePlan, ...]]:
    """The outputs with their own graph, and the parts of the call that are still to serve."""
    plan, name = call.plan, call.exact.name
    if any([is_live(output) for output in call.outputs]):
        call.watch = None  # what it read has the function's own gradient
        return list(call.outputs), plan.parts
    if not plan.zeros_if_constant:
        unserved = (RulePlan(UNSERVED, f"`{name}`", plan.native),) if plan.native else ()
        return [None] * len(call.outputs), (*plan.parts, *unserved)
    if call.exact.converts or any([is_numeric_array(leaf) for leaf in leaves_of(result)]):
        raise no_native_gradient(name)
    tensors: list[Tensor] = [call.leaves[leaf] for leaf in plan.native or ()]
    return zero_stand_ins(call.outputs, tensors, [call.exact.function, *call.leaves]), plan.parts
