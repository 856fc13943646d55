"""A repeat of a plain call with one output, at the cost of a hand-written Function.

On small tensors the eager route's bookkeeping costs as much as the work. Once a call has shown
what its link is, the next ones skip to running the exact function inside the generated Function.
Whatever is out of the ordinary goes back to the eager route.
"""

from collections.abc import Callable, Sequence
from operator import itemgetter
from sys import getrefcount
from typing import Any

from torch import Tensor, is_grad_enabled

from gradswap._arguments.parameters import call_with
from gradswap._eager.function import generated
from gradswap._protocol.call import Call, wrote_into_argument
from gradswap._runtime.internals import any_autocast, is_private, saved_tensor_hooks, versions

# Takes a call's values. None means that nothing has run, and the eager route must.
Shortcut = Callable[[Sequence[Any]], Tensor | None]


class Surprise(Exception):
    """Carries a result of the exact function that only the eager route can deal with."""


def _count_of_a_local() -> int:
    local = object()
    return getrefcount(local)


_UNSHARED = _count_of_a_local()


def shortcut_for(call: Call) -> Shortcut | None:
    exact, plan = call.exact, call.plan
    if exact.numpy or exact.converts or plan.tensorless:
        return None
    function, name, description, watched = (
        exact.function,
        exact.name,
        plan.description,
        plan.watched,
    )
    selection = plan.selection if plan.signature[0] else None
    pull, still_holds = (
        call.repeats
        if len(plan.shares) == 1 and plan.own is None and call.repeats
        else (None, None)
    )
    pick_inputs, pick_saved = _picker(plan.shares[0].owned if pull else ()), _picker(watched)

    def evaluate(values: Sequence[Any], like: Tensor | None, holds: Any = None) -> Tensor:
        result = call_with(function, selection, values) if selection else function(*values)
        if type(result) is not Tensor or not (
            result.dtype is like.dtype and result.is_same_size(like)
            if like is not None
            else result.is_floating_point()
        ):
            raise Surprise(result)
        if holds is not None and not holds(values):  # the function rebound a variable
            raise Surprise(result)
        if getrefcount(result) == _UNSHARED and is_private(result):
            return result
        result = result.detach()
        return result if is_private(result) else result.clone()

    def shortcut(values: Sequence[Any]) -> Tensor | None:
        if not is_grad_enabled():
            return evaluate(values, None)
        if pull is None or any_autocast():
            return None
        inputs = pick_inputs(values)
        if not inputs[0].requires_grad and not any(each.requires_grad for each in inputs):
            return None
        if still_holds is None:  # the gradient passes unchanged
            return generated(name, description, 1, 1)(
                (pull, (), evaluate, (values, inputs[0])), *inputs
            )
        if not still_holds(values) or saved_tensor_hooks(True):
            return None
        try:
            before = versions(values, watched)
        except RuntimeError:  # an inference tensor
            return None
        job = pull, pick_saved(values), evaluate, (values, None, still_holds)
        output = generated(name, description, len(inputs), 1)(job, *inputs)
        if before != versions(values, watched):
            raise wrote_into_argument(name)
        return output

    return shortcut


def _picker(indices: tuple[int, ...]) -> Callable[[Sequence[Any]], Sequence[Tensor]]:
    """Like `itemgetter`, but it always gives a sequence."""
    if len(indices) > 1:
        return itemgetter(*indices)
    return itemgetter(slice(indices[0], indices[0] + 1) if indices else slice(0))
