"""A call under plain autograd: run the exact function, and give its result each rule's gradient."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from gradswap._arguments.outputs import (
    SINGLE,
    StandIns,
    convert,
    has_tensor,
    rebuild,
    require_tensor_argument,
)
from gradswap._arguments.plan import PLAIN_TENSORS, RulePlan
from gradswap._backward.derivative import Wiring
from gradswap._backward.residuals import Residuals, observe, saved_tensors, variables_of
from gradswap._eager.deferred import defer, defer_on_promise
from gradswap._eager.function import Node, generated, merge, unchanged, watching
from gradswap._errors import GradSwapError
from gradswap._protocol.call import BaseCall
from gradswap._protocol.flat_call import FlatCall, Gradients
from gradswap._protocol.layer import Layer
from gradswap._protocol.stand_ins import isolated, lined_up, native_leaves, native_stand_ins
from gradswap._runtime import internals
from gradswap._runtime.internals import (
    any_autocast,
    is_private,
    saved_tensor_hooks,
    set_grad_enabled,
    versions,
)


def run(call: FlatCall, layers: Sequence[Layer], values: Sequence[Any]) -> Any:
    exact, plan, enabled = call.exact, call.plan, is_grad_enabled()
    result = _call_exact(call, values) if enabled else exact.call(plan, call.leaves, values)
    parts, node = plan.parts, None
    # Detaching drops our own reference to a result, so that `is_private` sees only others'.
    if type(result) is Tensor and plan.native is None and result.is_floating_point():
        result = result.data  # a quicker detach
        call.results = call.outputs = [result if is_private(result) else result.clone()]
        call.layout = SINGLE
    elif plan.tensorless and not has_tensor(result):
        return result
    else:
        call.finish(*convert(result, call.leaves, exact.name))
        if enabled and plan.native is not None:
            stand_ins, parts = native_stand_ins(call, result)
            node = _through(stand_ins)
        result = [each.detach() if isinstance(each, Tensor) else each for each in call.results]
        call.finish(result, call.layout)
        call.finish([_private(each) for each in result], call.layout)

    for part in plan.observed:
        observe(call, layers[part.rule], part)
    outputs = call.outputs
    if enabled and outputs:
        if node is None and len(parts) == 1:
            node = _node(call, layers[parts[0].rule], parts[0])
        else:
            node = merge([node, *[_node(call, layers[part.rule], part) for part in parts]])
    if node is not None:
        inputs, saved, backward = node
        if saved and saved_tensor_hooks(True):
            backward = watching(backward, saved, exact.name)
        apply = generated(exact.name, plan.key, len(inputs), len(outputs))
        tied = apply((backward, saved, outputs), *inputs)
        outputs = tied if len(outputs) > 1 else [tied]
        if saved and plan.saves_outputs:  # the caller may still change its copy in place
            outputs = [output.clone() for output in outputs]
    return outputs[0] if call.layout is SINGLE else rebuild(call.layout, call.results, outputs)


def _call_exact(call: FlatCall, values: Sequence[Any]) -> Any:
    """The exact result, with no graph unless the function keeps its own gradient."""
    exact, plan, leaves = call.exact, call.plan, call.leaves
    try:
        before = plan.watched and versions(leaves, plan.watched)
    except RuntimeError:  # inference tensors can be neither watched nor saved
        call.leaves = leaves = [each.clone() if _is_inference(each) else each for each in leaves]
        before = versions(leaves, plan.watched)
    if plan.freezes:
        call.freeze()
    if plan.native is not None:
        result = exact.call(plan, native_leaves(plan, leaves))
    else:
        # Autocast would cache weights cast without a graph, and hand them to whatever comes next.
        caching = any_autocast() and torch.is_autocast_cache_enabled()
        try:
            set_grad_enabled(False)
            if caching:
                torch.set_autocast_cache_enabled(False)
            result = exact.call(plan, leaves, values)
        finally:
            set_grad_enabled(True)
            if caching:
                torch.set_autocast_cache_enabled(True)
    if plan.watched and before != versions(leaves, plan.watched):
        raise GradSwapError(
            f"`{exact.name}` wrote into an argument that its gradient is computed from. "
            "Let it work on a clone, or out of place."
        )
    return result


def _node(call: FlatCall, layer: Layer, part: RulePlan) -> Node | None:
    """One rule's part of the graph; None if nothing needs its gradient."""
    if not layer.has_stand_in:
        return _in_backward(call, layer, part)
    promised = layer.traits.defer
    if promised is not False:
        capture = layer.capture()
        if not capture.reason and not part.mutable:
            return defer(call, layer, part, capture)
        if promised and (node := defer_on_promise(call, layer, part)):
            return node
    return _record(call, layer, part)


def _record(call: FlatCall, layer: Layer, part: RulePlan) -> Node | None:
    """Run the stand-in now, under autograd."""
    leaves, output = call.leaves, call.outputs[0]
    if not layer.spec.reads_arguments:  # it depends on nothing but the tensors that it serves
        for leaf in part.served:
            if leaves[leaf].requires_grad:
                break
        else:
            require_tensor_argument(call.plan, leaves, part.title)
            return None
        result = layer.rule.stand_in(BaseCall(call, part, layer.function))
    else:
        copies = layer.writes or bool(saved_tensor_hooks(True))
        copied = [
            leaf for leaf in part.tensors if copies or _may_be_reset(leaves[leaf], output, layer)
        ]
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
        and result.is_same_size(output)
    ):
        return (result,), (), unchanged
    return _through(lined_up(call, layer, part, result))


def _may_be_reset(tensor: Tensor, output: Tensor, layer: Layer) -> bool:
    """Whether to record on a copy, so that `v -= spike(v)` works. Parameters are never copied."""
    if layer.traits.defer is False:
        return tensor.grad_fn is not None or not tensor.requires_grad
    # A copy no larger than the output costs less than the detach trick's arithmetic.
    return tensor.grad_fn is not None and tensor.numel() <= output.numel()


def _through(stand_ins: StandIns) -> Node | None:
    """Hand each output's gradient to its stand-in."""
    live = {
        at: each for at, each in enumerate(stand_ins) if each is not None and each.requires_grad
    }
    indices = list(live)
    if not live:
        return None
    return list(live.values()), (), lambda saved, upstream, wanted: [upstream[at] for at in indices]


def _in_backward(call: FlatCall, layer: Layer, part: RulePlan) -> Node | None:
    require_tensor_argument(call.plan, call.leaves, part.title)
    inputs = [call.leaves[leaf] for leaf in part.served]
    if not any(tensor.requires_grad for tensor in inputs):
        return None
    residuals = Residuals(call, layer, part, variables_of(call, layer, part))
    wiring = Wiring(call, layer, part, residuals)
    blanks = [(output.shape, output.dtype, output.device) for output in call.outputs]

    def backward(saved: Sequence[Tensor], upstream: Gradients, wanted: Sequence[bool]) -> Gradients:
        filled = [
            torch.zeros(shape, dtype=dtype, device=device) if each is None else each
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


def _private(leaf: Any) -> Any:
    return leaf.clone() if isinstance(leaf, Tensor) and not is_private(leaf) else leaf


def _is_inference(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf.is_inference()
