"""A call under torch.func, forward mode, torch.compile or export: every rule runs as a visible graph."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from gradswap._arguments.arrays import BatchedConversion, ConversionWatch, is_numeric_array
from gradswap._arguments.outputs import (
    convert,
    has_tensor,
    is_live,
    rebuild,
    require_tensor_argument,
)
from gradswap._arguments.plan import Plan, Share, Signature, describe, is_floating
from gradswap._arguments.planner import make_plan
from gradswap._arguments.tree import leaves_of
from gradswap._backward.jobs import staged
from gradswap._backward.residuals import BackwardRule, Refusal, refused
from gradswap._errors import GradSwapError
from gradswap._protocol.call import Call, Carrier, Rule
from gradswap._protocol.exact import Exact
from gradswap._rules.approximation import Approximation
from gradswap._rules.native import own_carriers, own_leaves
from gradswap._runtime import internals
from gradswap._state.snapshot import frozen_leaves
from gradswap._transforms import bridge as _bridge

_OPAQUE = NotImplemented


def trace(
    exact: Exact,
    rules: Sequence[Rule],
    values: Sequence[Any],
    keywords: tuple[str, ...],
) -> Any:
    """The call as Dynamo reads it."""
    # A graph break inside `try` sends the whole call to eager code, which is what we need:
    # constants such as the plan do not survive a break.
    try:
        leaves, signature = describe(values, keywords, exact.sealed.spec.method)
        # Dynamo cannot take a type from a constant, so the signature stays the one built here.
        plan = Plan(signature, *_plan(id(exact.sealed), signature))
        return run(Call(exact, plan, leaves), rules)
    except GradSwapError as error:
        _bridge.refuse(error.args[0])


@internals.trace_time
def _plan(sealed: int, signature: Signature) -> tuple[Any, ...]:
    try:
        return make_plan(internals.by_id(sealed).spec, signature)[1:]
    except GradSwapError as error:
        _bridge.refuse(str(error))


def on_meta(call: Call) -> bool:
    return bool(call.plan.tensors) and call.leaves[call.plan.tensors[0]].is_meta


def run(call: Call, rules: Sequence[Rule]) -> Any:
    plan, wanted = call.plan, _wants_gradient()
    shares, kept = plan.shares if wanted else (), call.leaves
    if wanted:  # the exact function, or its caller, may write into the arguments
        kept = [leaf.clone() if at in plan.watched else leaf for at, leaf in enumerate(kept)]
        if plan.freezes and not _needs_shapes(call):
            kept = frozen_leaves(kept, call.exact.sealed.spec.method)

    result, like = _evaluate(call, rules, kept, wanted)
    if result is not _OPAQUE:
        if plan.tensorless and not has_tensor(result):
            return result
        call.finish(*convert(result, call.leaves, call.exact.name))
    call.leaves = kept
    carriers: list[Carrier] = []
    if wanted and plan.own is not None:
        carriers, shares = own_carriers(call, result)
    if wanted:
        call.finish(
            [each.detach() if isinstance(each, Tensor) else each for each in call.results],
            call.layout,
        )
    for share in shares:
        rule: Any = rules[share.rule]
        if like is not None and share.rule == plan.shares[0].rule:
            carriers += rule.carry(call, share, like)
        elif isinstance(rule, BackwardRule):
            carriers += _attach(rule, call, share)
        elif not isinstance(rule, Approximation) or _may_need(rule, call, share):
            carriers += rule.carriers(call, share)
    outputs = [
        _graft(output, [tensor for at, tensor in carriers if at == index and is_live(tensor)])
        for index, output in enumerate(call.outputs)
    ]
    return rebuild(call.layout, call.results, outputs)


def _evaluate(
    call: Call, rules: Sequence[Rule], kept: Sequence[Any], wanted: bool
) -> tuple[Any, Any]:
    """The exact result (`_OPAQUE` if the call is filled in), and the first rule's if it gave the shapes."""
    exact, plan = call.exact, call.plan
    opaque = (
        exact.numpy
        if is_dynamo_compiling()
        else (exact.numpy or exact.converts) and not plan.tensorless
    )
    if not opaque:
        try:
            return _call_in_sight(
                exact, plan, own_leaves(plan, call.leaves) if wanted else call.leaves
            ), None
        except BatchedConversion:
            pass
    _refuse_export(f"`{exact.name}` is NumPy code")
    like, first = None, rules[plan.shares[0].rule] if plan.shares else None
    if (
        isinstance(first, Approximation)
        and _needs_shapes(call)
        and (wanted or _is_pure(id(first), plan.shares[0].mutable))
    ):
        like = first.evaluate(Call(exact, plan, kept), plan.shares[0])
    _bridge.evaluate(call, like if is_floating(like) else None)
    return _OPAQUE, like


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


def _needs_shapes(call: Call) -> bool:
    return is_dynamo_compiling() or staged() or on_meta(call)


@internals.trace_time
def _is_pure(approximation: int, mutable: str) -> bool:
    return not internals.by_id(approximation).why_recorded(mutable)


def _may_need(rule: Approximation, call: Call, share: Share) -> bool:
    return (
        is_dynamo_compiling()
        or any([is_live(call.leaves[leaf]) for leaf in share.owned])
        or not _is_pure(id(rule), share.mutable)
    )


def _call_in_sight(exact: Exact, plan: Plan, leaves: Sequence[Any]) -> Any:
    """Call torch code, and notice if it turns out to be NumPy code."""
    if is_dynamo_compiling():
        result = None if exact.converts else exact.call(plan, leaves)
        if exact.converts or (
            plan.tensors and any([is_numeric_array(each) for each in leaves_of(result)])
        ):
            raise GradSwapError(
                f"`{exact.name}` converts tensors to arrays itself, and torch.compile would replace "
                "NumPy with an imitation. Pass numpy=True, and let it take and return arrays."
            )
        return result
    if not (internals.functorch_active() or internals.jit_tracing()):
        return exact.call(plan, leaves)
    with ConversionWatch() as watch:
        result = exact.call(plan, leaves)
    if watch.converted:
        _refuse_export(f"`{exact.name}` takes values out of its tensors")
    return result


def _refuse_export(reason: str) -> None:
    if internals.exporting() or _jit_tracing():
        raise GradSwapError(
            f"{reason}, which torch.export and torch.jit.trace cannot put in a program. "
            "Use torch.compile, or write it in torch."
        )


def _attach(rule: BackwardRule, call: Call, share: Share) -> list[Carrier]:
    require_tensor_argument(call.plan, call.leaves, share.title)
    if not any([is_live(call.leaves[leaf]) for leaf in share.owned]):
        return []
    if isinstance(rule, Refusal) and (internals.exporting() or _jit_tracing()):
        if asked := [leaf for leaf in share.owned if call.leaves[leaf].requires_grad]:
            raise refused(call.plan, share, asked)
        return []
    _refuse_export(f"{share.title}: this rule is Python code that runs in backward")
    outputs = _bridge.attach(rule, call, share)
    # Taking the values from here keeps a compiler from moving the rule's note into backward.
    call.outputs = [output.detach() for output in outputs]
    return list(enumerate(outputs))


def _graft(output: Tensor, carriers: list[Tensor]) -> Tensor:
    """The output's bits, with the carriers' gradient."""
    if not carriers:
        return output if internals.exporting() else output.clone()
    carrier = sum(carriers[1:], carriers[0])
    if not is_dynamo_compiling() and internals.forward_mode() and internals.recording_graph():
        return _Graft.apply(output, carrier.clone())  # `linearize` would fold the write below away
    if internals.functionalizing():  # which allows neither a Function nor that write
        return output - torch.where(carrier.isfinite(), carrier.detach() - carrier, 0)
    # A write that autograd does not see. Compilers and export would lose a Function's rule.
    grafted = carrier + torch.zeros_like(output)
    grafted.detach().copy_(output)
    return grafted


class _Graft(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(output: Tensor, carrier: Tensor) -> Tensor:
        # Under vmap the result must be batched if either is.
        return torch.where(carrier.new_zeros((), dtype=torch.bool), carrier, output)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[None, Tensor]:
        return None, upstream

    @staticmethod
    def jvp(ctx: Any, _: Tensor, tangent: Tensor) -> Tensor:
        return tangent
