"""A call under torch.func, forward mode, torch.compile or export: every rule is a visible graph."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from gradswap._arguments.arrays import BatchedConversion, ConversionWatch, is_numeric_array
from gradswap._arguments.outputs import (
    StandIns,
    convert,
    has_tensor,
    is_live,
    rebuild,
)
from gradswap._arguments.plan import UNSERVED, Plan, RulePlan, Signature, describe, is_floating
from gradswap._arguments.planner import make_plan
from gradswap._arguments.tree import leaves_of
from gradswap._backward.derivative import unserved
from gradswap._backward.jobs import staged
from gradswap._errors import GradSwapError
from gradswap._protocol import stand_ins
from gradswap._protocol.exact import Exact
from gradswap._protocol.flat_call import FlatCall
from gradswap._protocol.layer import Layer
from gradswap._runtime import internals
from gradswap._transforms import bridge
from gradswap._transforms.graft import graft
from gradswap._transforms.parameters import guard_parameters

_OPAQUE = NotImplemented  # in place of the result of code that no transform can look into


def trace(
    exact: Exact, layers: Sequence[Layer], values: Sequence[Any], keywords: tuple[str, ...]
) -> Any:
    """The call as Dynamo reads it."""
    leaves, signature = describe(values, keywords, exact.method)
    # Dynamo cannot take a type from a constant, so the signature stays the one built here.
    plan = Plan(signature, *_plan(id(exact.spec), signature))
    return run(FlatCall(exact, plan, leaves), layers)


@internals.trace_time
def _plan(spec: int, signature: Signature) -> tuple[Any, ...]:
    try:
        return make_plan(internals.by_id(spec), signature)[1:]
    except GradSwapError as error:
        bridge.refuse(str(error))


def on_meta(call: FlatCall) -> bool:
    return bool(call.plan.tensors) and call.leaves[call.plan.tensors[0]].is_meta


def run(call: FlatCall, layers: Sequence[Layer]) -> Any:
    plan, wanted = call.plan, _wants_gradient()
    parts, kept = plan.parts if wanted else (), FlatCall(call.exact, plan, call.leaves)
    if (
        wanted
    ):  # the exact function, or its caller, may write into the arguments that the rules need
        kept.leaves = [
            leaf.clone() if at in plan.watched else leaf for at, leaf in enumerate(call.leaves)
        ]
        if plan.freezes and not _needs_shapes(call):
            kept.freeze()
        call.leaves = stand_ins.native_leaves(plan, call.leaves)

    mark = bridge.mark() if is_dynamo_compiling() else ""
    result, first = _call_in_sight(call, mark), None
    if result is _OPAQUE:
        first = _call_opaque(call, kept, layers, wanted)
    elif plan.tensorless and not has_tensor(result):
        return result
    else:
        call.finish(*convert(result, call.leaves, call.exact.name))
    found: list[StandIns] = []
    keeps_own = plan.native is not None and any([is_live(each) for each in call.outputs])
    if wanted and not keeps_own and not _makes_program():
        found += guard_parameters(call, layers, None if result is _OPAQUE else mark)
    call.leaves = kept.leaves
    if not is_dynamo_compiling() and any(
        [internals.is_batched(call.leaves[at]) for at in plan.tensors]
    ):
        call.draws = None  # each item drew from another state
    if wanted and plan.native is not None:
        native, parts = stand_ins.native_stand_ins(call, result)
        found.append(native)
    if wanted:
        call.finish(
            [each.detach() if isinstance(each, Tensor) else each for each in call.results],
            call.layout,
        )

    for part in () if _makes_program() else plan.observed:
        bridge.observe(call, layers[part.rule], part)
    for part in parts:
        layer = layers[part.rule]
        if not layer.has_stand_in:
            found += _attach(call, layer, part)
        elif first is not None and part.rule == plan.parts[0].rule:
            found.append(stand_ins.lined_up(call, layer, part, first))
        elif _may_need(call, layer, part):
            found.append(
                stand_ins.lined_up(call, layer, part, stand_ins.evaluate(call, layer, part))
            )
    outputs = [
        graft(output, [each[at] for each in found]) for at, output in enumerate(call.outputs)
    ]
    return rebuild(call.layout, call.results, outputs)


def _call_in_sight(call: FlatCall, mark: str) -> Any:
    """The result of torch code; `_OPAQUE` if it is, or turns out to be, NumPy code."""
    exact, plan = call.exact, call.plan
    if is_dynamo_compiling():
        if exact.numpy:
            return _OPAQUE
        result = None if exact.converts else exact.call(plan, call.leaves)
        arrays = any(
            [is_numeric_array(each) for each in leaves_of(result)]
        ) or bridge.imitated_numpy(mark)
        if exact.converts or (plan.tensors and arrays):
            raise GradSwapError(
                f"`{exact.name}` converts tensors to arrays itself, and torch.compile would replace "
                "NumPy with an imitation. Pass numpy=True, and let it take and return arrays."
            )
        return result
    if (exact.numpy or exact.converts) and not plan.tensorless:
        return _OPAQUE
    if not (internals.functorch_active() or internals.jit_tracing()):
        return call.run_exact(call.leaves, None)
    try:
        with ConversionWatch() as watch:
            result = call.run_exact(call.leaves, None)
    except BatchedConversion:
        return _OPAQUE
    if watch.converted:
        _refuse_export(f"`{exact.name}` takes values out of its tensors")
    return result


def _call_opaque(call: FlatCall, kept: FlatCall, layers: Sequence[Layer], wanted: bool) -> Any:
    """Fill in the call's result. Returns the first rule's stand-in, if that had to give the shapes."""
    _refuse_export(f"`{call.exact.name}` is NumPy code")
    first = None
    if call.plan.parts and _needs_shapes(call):
        part, layer = call.plan.parts[0], layers[call.plan.parts[0].rule]
        gives_shapes = (
            layer.has_stand_in and layer.spec.has_function and not layer.spec.reads_output
        )
        if gives_shapes and (wanted or _is_closed(id(layer), part.mutable)):
            first = stand_ins.evaluate(kept, layer, part)
    bridge.evaluate(call, first if is_floating(first) else None)
    return first


def _wants_gradient() -> bool:
    if _for_onnx():
        return False
    # jit.trace checks itself under no_grad, and expects the same graph.
    return torch.is_grad_enabled() or internals.forward_mode() or _jit_tracing()


@internals.trace_time
def _for_onnx() -> bool:
    return (
        internals.exporting() or bool(internals.jit_tracing())
    ) and torch.onnx.is_in_onnx_export()


def _jit_tracing() -> bool:
    return not is_dynamo_compiling() and bool(internals.jit_tracing())


def _makes_program() -> bool:
    """Whether the graph will run without Python."""
    return internals.exporting() or _jit_tracing()


def _needs_shapes(call: FlatCall) -> bool:
    return is_dynamo_compiling() or staged() or on_meta(call)


@internals.trace_time
def _is_closed(layer: int, mutable: bool) -> bool:
    return internals.by_id(layer).is_closed(mutable)


def _may_need(call: FlatCall, layer: Layer, part: RulePlan) -> bool:
    """Whether a gradient may be asked of the stand-in: for an argument, or for what it reads."""
    if any([is_live(call.leaves[leaf]) for leaf in part.served]):
        return True
    return layer.spec.reads_arguments and (
        is_dynamo_compiling() or not _is_closed(id(layer), part.mutable)
    )


def _refuse_export(reason: str) -> None:
    if _makes_program():
        raise GradSwapError(
            f"{reason}, which torch.export and torch.jit.trace cannot put in a program. "
            "Use torch.compile, or write it in torch."
        )


def _attach(call: FlatCall, layer: Layer, part: RulePlan) -> list[StandIns]:
    """The stand-ins of a rule that runs in backward, if a gradient may be asked of it."""
    if not any([is_live(call.leaves[leaf]) for leaf in part.served]):
        return []
    if part.rule == UNSERVED and _makes_program():
        if asked := [leaf for leaf in part.served if call.leaves[leaf].requires_grad]:
            raise unserved(part.title, [call.plan.paths[leaf] for leaf in asked])
        return []
    _refuse_export(f"{part.title}: this rule is Python code that runs in backward")
    outputs = bridge.attach(call, layer, part)
    # Taking the values from here keeps a compiler from making the residuals only in backward.
    call.outputs = [output.detach() for output in outputs]
    return [list(outputs)]
