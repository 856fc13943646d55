"""A call under plain autograd: run the exact function, and tie its result to each rule's link."""

from collections.abc import Sequence
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from gradswap._arguments.outputs import SINGLE, convert, has_tensor, rebuild
from gradswap._eager.function import generated
from gradswap._protocol.call import (
    Call,
    Gradients,
    Pull,
    Rule,
    changed_in_place,
    link_to,
    merge,
    wrote_into_argument,
)
from gradswap._rules.native import own_carriers, own_leaves
from gradswap._runtime import internals
from gradswap._runtime.internals import (
    any_autocast,
    is_private,
    saved_tensor_hooks,
    set_grad_enabled,
    versions,
)
from gradswap._state.snapshot import frozen_leaves

_only = itemgetter(0)


def run(call: Call, rules: Sequence[Rule], values: Sequence[Any]) -> Any:
    exact, plan, leaves = call.exact, call.plan, call.leaves
    if not is_grad_enabled():
        return tie(call, rules, [exact.call(plan, leaves, values)])
    try:
        before = versions(leaves, plan.watched)
    except RuntimeError:  # inference tensors can be neither watched nor saved
        call.leaves = leaves = [each.clone() if _is_inference(each) else each for each in leaves]
        before = versions(leaves, plan.watched)
    if plan.freezes:
        call.leaves = frozen_leaves(leaves, exact.sealed.spec.method)

    if plan.own is not None:
        box = [exact.call(plan, own_leaves(plan, leaves))]
    else:
        # Autocast would cache weights cast without a graph, and hand them to whatever comes next.
        caching = any_autocast() and torch.is_autocast_cache_enabled()
        try:
            set_grad_enabled(False)
            if caching:
                torch.set_autocast_cache_enabled(False)
            box = [exact.call(plan, leaves, values)]
        finally:
            set_grad_enabled(True)
            if caching:
                torch.set_autocast_cache_enabled(True)
    if before != versions(leaves, plan.watched):
        raise wrote_into_argument(exact.name)
    return tie(call, rules, box)


def tie(call: Call, rules: Sequence[Rule], box: list[Any]) -> Any:
    """Give the exact result its gradient. It comes in a box, so that no caller holds on to it."""
    exact, plan, leaves, result = call.exact, call.plan, call.leaves, box.pop()
    shares, link, enabled = plan.shares, None, is_grad_enabled()
    # Detaching drops the function's own reference, so that `is_private` can count the others.
    if type(result) is Tensor and plan.own is None and result.is_floating_point():
        result = result.detach()
        call.results = call.outputs = outputs = [result if is_private(result) else result.clone()]
        call.layout = SINGLE
    elif plan.tensorless and not has_tensor(result):
        return result
    else:
        call.finish(*convert(result, leaves, exact.name))
        if enabled and plan.own is not None:
            carriers, shares = own_carriers(call, result)
            link = link_to(carriers)
        result = [each.detach() if isinstance(each, Tensor) else each for each in call.results]
        call.finish(result, call.layout)
        call.finish(
            [
                each.clone() if isinstance(each, Tensor) and not is_private(each) else each
                for each in result
            ],
            call.layout,
        )
        outputs = call.outputs

    if enabled and outputs:
        if link is None and len(shares) == 1:
            link = rules[shares[0].rule].link(call, shares[0])
        else:
            link = merge([link, *[rules[share.rule].link(call, share) for share in shares]])
    if link is not None:
        inputs, saved, pull = link
        if saved and saved_tensor_hooks(True):
            pull = _watching(pull, saved, exact.name)
        job = pull, saved, tuple if len(outputs) > 1 else _only, (outputs,)
        tied = generated(exact.name, plan.description, len(inputs), len(outputs))(job, *inputs)
        outputs = tied if len(outputs) > 1 else [tied]
        if call.saves_outputs:
            outputs = [output.clone() for output in outputs]
    return outputs[0] if call.layout is SINGLE else rebuild(call.layout, call.results, outputs)


def _is_inference(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf.is_inference()


def _watching(inner: Pull, saved: Sequence[Tensor], name: str) -> Pull:
    """Restore the check for in-place changes, which saved-tensor hooks switch off."""
    witnesses = [internals.version_witness(tensor) for tensor in saved]
    everything = range(len(witnesses))
    before = versions(witnesses, everything)

    def pull(saved: Sequence[Tensor], upstream: Gradients, wanted: Sequence[bool]) -> Gradients:
        if before != versions(witnesses, everything):
            raise changed_in_place(name)
        return inner(saved, upstream, wanted)

    return pull
