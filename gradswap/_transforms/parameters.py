"""Under a transform: the error for a parameter that only the exact function reads."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from gradswap._arguments.outputs import StandIns, module_parameters
from gradswap._backward.parameters import complaint_for, describe, insist, insisting, no_gradient
from gradswap._protocol.flat_call import FlatCall
from gradswap._protocol.layer import Layer
from gradswap._runtime import dynamo, internals
from gradswap._state.reach import Reach


def guard_parameters(call: FlatCall, layers: Sequence[Layer], mark: str | None) -> list[StandIns]:
    """Stand-ins that lead to those parameters. `mark` is where Dynamo began to trace the function."""
    if is_dynamo_compiling():
        parameters = [
            each
            for each in module_parameters([call.exact.instance, *call.leaves])
            if each.requires_grad
        ]
        if mark is None:
            owners = [id(each) for each in call.leaves if isinstance(each, torch.nn.Module)]
            read = _insist_on_named(id(call.exact), *owners)
        else:
            read = _insist_on_traced(call.exact.name, mark)
        zero = (
            _leading_to(*parameters)
            if read and parameters and not internals.under_functorch()
            else None
        )
    else:
        _refuse_lost_tangent(call, layers)
        parameters = [] if internals.functionalizing() else call.parameters_read()
        zero = insisting(parameters, complaint_for(call)) if parameters else None
    return [] if zero is None else [[zero.to(each).expand(each.shape) for each in call.outputs]]


def _refuse_lost_tangent(call: FlatCall, layers: Sequence[Layer]) -> None:
    """The arguments were cut off, so a tangent on the result came through something else."""
    if not internals.forward_mode() or call.watch is None:
        return
    if any(
        forward_ad.unpack_dual(internals.unbatched(each)).tangent is not None
        for each in call.outputs
    ):
        ruled = [(layers[part.rule], part) for part in call.plan.parts]
        if not any(
            each.has_stand_in and each.spec.reads_arguments and not each.is_closed(part.mutable)
            for each, part in ruled
        ):
            raise no_gradient(call.exact.name, "a tensor that has a tangent")


def _leading_to(*parameters: Tensor) -> Tensor:
    return insisting(parameters, None)


@internals.trace_time
def _insist_on_traced(name: str, mark: str) -> bool:
    return _insist_on(name, dynamo.real_inputs(dynamo.nodes_since(mark)))


@internals.trace_time
def _insist_on_named(exact_id: int, *owners: int) -> bool:
    """NumPy code is not traced, so take what it names."""
    exact = internals.by_id(exact_id)
    reach = Reach(exact.function, [("self", internals.by_id(each)) for each in owners])
    return _insist_on(exact.name, [each for _, each in reach.objects.values()])


def _insist_on(name: str, read: Sequence[object]) -> bool:
    """A compiled backward runs none of our code, so the first pass after compiling does the check."""
    parameters = [
        each for each in read if isinstance(each, Tensor) and each.requires_grad and each.is_leaf
    ]
    for parameter in parameters:
        insist(parameter, lambda each: no_gradient(name, describe(each)))
    torch.compiler.allow_in_graph(_leading_to)  # not at import, which would load Dynamo
    return bool(parameters)
