"""A call under plain autograd: run the exact function, ask each rule for a link, and tie them together."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import _torch
from ._call import Call, Gradients, Link, Rule, changed_in_place, link_to, merge
from ._errors import GradSwapError
from ._function import generated
from ._native import own_carriers, own_leaves
from ._outputs import SINGLE, convert, has_tensor, private, rebuild
from ._plan import Share
from ._state import frozen


def run(call: Call, rules: Sequence[Rule], values: Sequence[Any]) -> Any:
    plan = call.plan
    if not torch.is_grad_enabled():
        raw = _evaluate(call, values)
        if raw is not _CONVERTED:
            return raw
        return (
            call.results[0]
            if call.layout is SINGLE
            else rebuild(call.layout, call.results, call.outputs)
        )

    leaves = call.leaves
    try:
        versions = _torch.versions(leaves, plan.watched)
    except RuntimeError:  # inference tensors can be neither watched nor saved
        call.leaves = leaves = [each.clone() if _is_inference(each) else each for each in leaves]
        versions = _torch.versions(leaves, plan.watched)
    if plan.freezes:
        leaves = [frozen(each) for each in leaves]

    links: list[Link] = []
    if plan.own is None:
        raw = _evaluate_without_gradient(call, values)
        shares = plan.shares
    else:
        raw, shares = _evaluate_with_gradient(call, links)
    if raw is not _CONVERTED:
        return raw
    if versions != _torch.versions(leaves, plan.watched):
        raise GradSwapError(
            f"`{call.exact.name}` wrote into an argument that its gradient is computed from. "
            "Let it work on a clone, or out of place."
        )

    call.leaves = leaves
    for share in shares:
        if link := rules[share.rule].link(call, share):
            links.append(link)
    outputs = call.outputs
    if links and outputs:
        link = links[0] if len(links) == 1 else merge(links)
        if link.saved and _torch.saving_is_hooked():
            link = _watching(link, call.exact.name)
        apply = generated(call.exact.name, plan.description, len(link.inputs), len(outputs))
        tied = apply((link, outputs), *link.inputs)
        outputs = (tied,) if len(outputs) == 1 else tied
        if call.saves_outputs:
            outputs = [output.clone() for output in outputs]
    return outputs[0] if call.layout is SINGLE else rebuild(call.layout, call.results, outputs)


_CONVERTED = object()


def _evaluate(call: Call, values: Sequence[Any]) -> Any:
    """Run the exact function and fill in the call. A call on arrays alone returns its raw result."""
    exact, plan = call.exact, call.plan
    if plan.tensors and (exact.numpy or exact.converts):
        result = exact.call(plan, call.leaves)
    else:
        result = exact.call_on(plan, values)
    if type(result) is Tensor and result.is_floating_point():
        result = result.detach()  # lets go of the function's own reference
        call.results = call.outputs = [private(result)]
        call.layout = SINGLE
    elif plan.tensorless and not has_tensor(result):
        return result
    else:
        results, layout = convert(result, call.leaves, exact.name)
        del result
        _finish_detached(call, results, layout)
    return _CONVERTED


def _finish_detached(call: Call, results: list[Any], layout: Any) -> None:
    results[:] = [each.detach() if isinstance(each, Tensor) else each for each in results]
    call.finish([private(each) if isinstance(each, Tensor) else each for each in results], layout)


def _evaluate_without_gradient(call: Call, values: Sequence[Any]) -> Any:
    # Autocast would cache weights cast without a graph, and hand them to whatever comes next.
    caching = _torch.any_autocast() and torch.is_autocast_cache_enabled()
    try:
        _torch.set_grad_enabled(False)
        if caching:
            torch.set_autocast_cache_enabled(False)
        return _evaluate(call, values)
    finally:
        _torch.set_grad_enabled(True)
        if caching:
            torch.set_autocast_cache_enabled(True)


def _evaluate_with_gradient(call: Call, links: list[Link]) -> tuple[Any, tuple[Share, ...]]:
    """Run the exact function under autograd, for the tensors that keep its own gradient."""
    result = call.exact.call(call.plan, own_leaves(call))
    if call.plan.tensorless and not has_tensor(result):
        return result, ()
    call.finish(*convert(result, call.leaves, call.exact.name))
    carriers, shares = own_carriers(call, result)
    del result
    if link := link_to(carriers):
        links.append(link)
    _finish_detached(call, call.results, call.layout)
    return _CONVERTED, shares


def _is_inference(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf.is_inference()


def _watching(link: Link, name: str) -> Link:
    """Restore the check for in-place changes, which saved-tensor hooks switch off."""
    witnesses = [_torch.version_witness(tensor) for tensor in link.saved]
    everything = range(len(witnesses))
    versions, inner = _torch.versions(witnesses, everything), link.pull

    def pull(saved: Sequence[Tensor], upstream: Gradients, wanted: Sequence[bool]) -> Gradients:
        if versions != _torch.versions(witnesses, everything):
            raise changed_in_place(name)
        return inner(saved, upstream, wanted)

    return link._replace(pull=pull)
