"""A call under plain autograd: run the exact function, and give its result each rule's gradient."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch
from numpy import ndarray
from torch import Tensor, is_grad_enabled

from gradswap._arguments.arrays import dense, to_tensor
from gradswap._arguments.outputs import SINGLE, StandIns, convert, has_tensor, precision, rebuild
from gradswap._arguments.plan import RulePlan
from gradswap._backward.derivative import Wiring
from gradswap._backward.parameters import complaint_for, insisting
from gradswap._backward.residuals import Residuals, observe, saved_tensors, variables_of
from gradswap._eager.deferred import defer
from gradswap._eager.function import Copies, Node, generated, merge, unchanged
from gradswap._eager.recorded import record, unreached
from gradswap._errors import GradSwapError
from gradswap._protocol.flat_call import FlatCall, Gradients
from gradswap._protocol.layer import Layer
from gradswap._protocol.stand_ins import native_leaves, native_stand_ins
from gradswap._runtime import internals
from gradswap._runtime.internals import any_autocast, is_private, set_grad_enabled, versions

# A rule's part of the graph: a node for all outputs, or a stand-in for each.
Source = Node | StandIns | None


def run(call: FlatCall, layers: Sequence[Layer], values: Sequence[Any], done: bool = False) -> Any:
    """With `done`, the exact function has run, and its result is the one of `call.results`."""
    exact, plan, enabled = call.exact, call.plan, is_grad_enabled()
    result = call.results.pop() if done else call_exact(call, values, enabled)
    parts, native = plan.parts, None
    if (
        type(result) is ndarray
        and not plan.tensorless
        and plan.native is None
        and result.dtype.kind == "f"
    ):
        call.finish([to_tensor(result, *precision(call.leaves))], SINGLE)
    elif (
        type(result) is Tensor
        and result.is_floating_point()
        and (
            plan.native is None
            or not (plan.native or plan.zeros_if_constant or result.requires_grad)
        )
    ):
        # A quick detach. It drops our own reference, so that `is_private` sees only others'.
        result = result.data
        call.results = call.outputs = [result if is_private(result) else result.clone()]
        call.layout = SINGLE
    elif plan.tensorless and not has_tensor(result):
        return result
    else:
        call.finish(*convert(result, call.leaves, exact.name))
        if enabled and plan.native is not None:
            native, parts = native_stand_ins(call, result)
        result = [each.detach() if isinstance(each, Tensor) else each for each in call.results]
        call.finish(result, call.layout)
        call.finish([_private(each) for each in result], call.layout)

    for part in plan.observed:
        observe(call, layers[part.rule], part)
    outputs = call.outputs
    if enabled and outputs:
        if native is None and len(parts) == 1:
            sources = [_source(call, layers[parts[0].rule], parts[0])]
        else:
            sources = [native, *[_source(call, layers[part.rule], part) for part in parts]]
        if call.watch is not None and (missed := unreached(call, sources)):
            sources.append(_insisting(call, missed))
        if len(sources) == 1 and type(sources[0]) is tuple:
            outputs = _tie(call, sources[0], outputs)
        elif len(outputs) == 1 and list not in map(type, sources) and any(sources):
            outputs = _tie(call, merge([*filter(None, sources)]), outputs)  # type: ignore[list-item]
        else:
            outputs = _tie_each(call, sources)
    return outputs[0] if call.layout is SINGLE else rebuild(call.layout, call.results, outputs)


def call_exact(call: FlatCall, values: Sequence[Any], enabled: bool) -> Any:
    """The exact result, with no graph unless the function keeps its own gradient."""
    plan, leaves = call.plan, call.leaves
    if not enabled:
        return call.exact.call(plan, leaves, values)
    try:
        before = plan.watched and versions(leaves, plan.watched)
    except RuntimeError:  # inference tensors can be neither watched nor saved
        call.leaves = leaves = [each.clone() if _is_inference(each) else each for each in leaves]
        before = versions(leaves, plan.watched)
    if plan.freezes:
        call.freeze()
    if plan.native is not None:
        result = call.run_exact(native_leaves(plan, leaves), None)
    else:
        # Autocast would cache weights cast without a graph, and hand them to whatever comes next.
        caching = any_autocast() and torch.is_autocast_cache_enabled()
        try:
            set_grad_enabled(False)
            if caching:
                torch.set_autocast_cache_enabled(False)
            result = call.run_exact(leaves, values)
        finally:
            set_grad_enabled(True)
            if caching:
                torch.set_autocast_cache_enabled(True)
    if plan.watched and before != versions(leaves, plan.watched):
        raise GradSwapError(
            f"`{call.exact.name}` wrote into an argument that its gradient is computed from. "
            "Let it work on a clone, or out of place."
        )
    return result


def _source(call: FlatCall, layer: Layer, part: RulePlan) -> Source:
    """None if nothing needs this rule's gradient."""
    if not layer.has_stand_in:
        return _in_backward(call, layer, part)
    if layer.traits.defer is False or not layer.spec.reads_arguments:
        return record(call, layer, part)
    return defer(call, layer, part)


def _in_backward(call: FlatCall, layer: Layer, part: RulePlan) -> Node | None:
    inputs = [call.leaves[leaf] for leaf in part.served]
    if not any(tensor.requires_grad for tensor in inputs):
        return None
    residuals = Residuals(call, layer, part, variables_of(call, layer, part))
    residuals.caches[None] = {}
    wiring = Wiring(call, layer, part, residuals)
    blanks = [(output.shape, output.dtype, output.device) for output in call.outputs]

    def backward(saved: Sequence[Tensor], upstream: Gradients, wanted: Sequence[bool]) -> Gradients:
        filled = [
            torch.zeros(shape, dtype=dtype, device=device) if each is None else dense(each)
            for each, (shape, dtype, device) in zip(upstream, blanks, strict=True)
        ]
        if not wiring.in_sight and any(map(internals.is_batched, filled)):
            raise GradSwapError(
                f"{part.title}: this rule cannot serve batched gradients in autograd.grad "
                "(is_grads_batched, vectorize=True). Use torch.func.jacrev, or a loop."
            )
        found = iter(wiring.derivative(saved, filled, list(compress(part.served, wanted))))
        return [next(found) if asked else None for asked in wanted]

    return inputs, saved_tensors(call, layer, part), backward


def _insisting(call: FlatCall, parameters: list[Tensor]) -> Node:
    return (insisting(parameters, complaint_for(call)),), (), lambda saved, upstream, wanted: [None]


def _tie(call: FlatCall, node: Node, outputs: list[Tensor]) -> list[Tensor]:
    inputs, saved, backward = node
    apply = generated(call.exact.name, call.plan.key, len(inputs), len(outputs))
    tied = apply((backward, saved, outputs), *inputs)
    tied = tied if len(outputs) > 1 else [tied]
    # The caller may change its result in place, so it gets a copy of one that is saved.
    return (
        [each.clone() for each in tied]
        if call.plan.saves_outputs and saved and not isinstance(saved, Copies)
        else tied
    )


def _tie_each(call: FlatCall, sources: list[Source]) -> list[Tensor]:
    """Each stand-in gets a node of its own, so that an output that is not used costs nothing."""
    nodes = [each for each in sources if isinstance(each, tuple)]
    recorded = [each for each in sources if isinstance(each, list)]
    outputs = call.outputs
    if nodes and len(outputs) > 1:
        recorded.append(list(_tie(call, merge(nodes), outputs)))
        nodes, outputs = [], [output.detach() for output in recorded[-1]]  # type: ignore[union-attr]
    tied = []
    for at, output in enumerate(outputs):
        live = [
            each
            for stand_ins in recorded
            if (each := stand_ins[at]) is not None and each.requires_grad
        ]
        own = [*nodes, *[((each,), (), unchanged) for each in live]]
        tied += _tie(call, merge(own), [output]) if own else [output]
    return tied


def _private(leaf: Any) -> Any:
    return leaf.clone() if isinstance(leaf, Tensor) and not is_private(leaf) else leaf


def _is_inference(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf.is_inference()
