"""Stand-ins that wait until backward, so that a call saves only its inputs."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, get_default_dtype, is_grad_enabled

from gradswap._arguments.plan import RulePlan, is_floating
from gradswap._arguments.tree import leaves_of
from gradswap._backward.residuals import saved_tensors
from gradswap._derive import cache
from gradswap._eager.function import Node
from gradswap._eager.recompute import Recompute
from gradswap._errors import GradSwapError
from gradswap._protocol.call import BaseCall
from gradswap._protocol.flat_call import FlatCall, Gradients
from gradswap._protocol.layer import Layer
from gradswap._runtime import internals
from gradswap._runtime.context import PLAIN, Context, is_unusual
from gradswap._runtime.internals import backward_is_watched
from gradswap._state.capture import Capture, fingerprint
from gradswap._state.reach import Reach
from gradswap._state.reads import leaves_of_graph

_MAX_RECENT = 8


def defer(call: FlatCall, layer: Layer, part: RulePlan, capture: Capture) -> Node | None:
    """For a self-contained stand-in. Calls that are alike share one `_Deferred`."""
    leaves, inputs, live = call.leaves, [], False
    for leaf in part.served:
        inputs.append(tensor := leaves[leaf])
        live = live or tensor.requires_grad
    if not live:
        return None
    context = Context.current(variables=False) if is_unusual() else PLAIN
    deferred = layer.deferred
    if (
        deferred is None
        or deferred.capture is not capture
        or deferred.part is not part
        or deferred.exact is not call.exact
        or (deferred.layout is not call.layout and deferred.layout != call.layout)
        or deferred.context != context
        or (part.others and not deferred.has_constants(leaves))
        or (deferred.reads_output and not deferred.has_plain_results(call))
    ):
        layer.deferred = deferred = _Deferred(call, layer, part, context, capture)
    just_inputs = part.served == part.tensors and not deferred.reads_output
    return inputs, inputs if just_inputs else saved_tensors(call, layer, part), deferred.backward


class _Deferred(Recompute):
    """It recomputes until it is hot, and then runs the derived backward."""

    def __init__(
        self, call: FlatCall, layer: Layer, part: RulePlan, context: Context, capture: Capture
    ) -> None:
        super().__init__(call, layer, part, context)
        self.capture, self.fuse = capture, layer.traits.fuse
        constants = [self.constants[leaf] for leaf in part.others]
        constants += [call.exact.defaults[at] for at in part.defaults]
        constants += self.skeleton if self.reads_output else ()
        outputs = self.layout.tree and (*self.layout.paths(), self.layout.floating)
        self.key = (
            type(layer.rule),
            capture.key,
            part.key,
            fingerprint(constants),
            outputs,
            context,
            self.fuse,
        )
        self.recent: tuple[cache.Entry, ...] = ()

    def evaluate(self, call: FlatCall, aliases: list[Tensor]) -> Any:
        if self.capture.is_current():  # which saves making a copy of the function
            result = super().evaluate(call, aliases)
            if self.capture.is_current():  # another thread may have rebound a variable
                return result
        return self.rule.stand_in(BaseCall(call, self.part, self.capture.function))

    def has_plain_results(self, call: FlatCall) -> bool:
        """Whether the parts of the result that are not tensors are the same as before."""
        return all(
            was is Tensor or was is now
            for was, now in zip(self.skeleton, call.results, strict=True)
        )

    def has_constants(self, leaves: Sequence[Any]) -> bool:
        for leaf in self.part.others:  # noqa: SIM110 (a generator is slower)
            if leaves[leaf] is not self.constants[leaf]:
                return False
        return True

    def backward(
        self, saved: Sequence[Tensor], upstream: Gradients, wanted: Sequence[bool]
    ) -> Gradients:
        if is_grad_enabled() or backward_is_watched():
            return self.recompute(saved, upstream, wanted)
        if len(upstream) == 1 or all(each is not None for each in upstream):
            for entry in self.recent:
                if (
                    entry.fits(*saved, *upstream)
                    and entry.wanted == wanted
                    and entry.default is get_default_dtype()
                ):
                    return entry.program(*saved, *upstream)
        gradients, hot = cache.differentiate(
            self.recompute, self.capture.family, self.key, self.fuse, saved, upstream, wanted
        )
        if hot is not None:
            self.recent = hot, *self.recent[: _MAX_RECENT - 1]
        return gradients


def defer_on_promise(call: FlatCall, layer: Layer, part: RulePlan) -> Node | None:
    """For defer=True. None if no tensor in sight needs a gradient: only running it can tell then."""
    promised = _Promised(call, layer, part)
    parameters = promised.parameters
    inputs = [*[call.leaves[leaf] for leaf in part.served], *parameters]
    if not any(tensor.requires_grad for tensor in inputs):
        return None
    return inputs, [*saved_tensors(call, layer, part), *parameters], promised.recompute


class _Promised(Recompute):
    """The stand-in may read modules, whose parameters are its further inputs."""

    def __init__(self, call: FlatCall, layer: Layer, part: RulePlan) -> None:
        super().__init__(call, layer, part, Context.current())
        reach = Reach(
            layer.function, [(call.plan.paths[at], call.leaves[at]) for at in part.others]
        )
        modules = {
            id(each): each for _, root in reach.modules().values() for each in root.modules()
        }
        self.slots = [
            (table, name, id(parameter))
            for table in map(internals.parameter_table, modules.values())
            for name, parameter in table.items()
            if parameter is not None and parameter.requires_grad
        ]
        known = {key: table[name] for table, name, key in self.slots}
        self.keys, self.parameters = list(known), list(known.values())
        for path, tensor in reach.tensors().items():
            if tensor.requires_grad and id(tensor) not in known:
                raise self._stray(f"`{path}`")

    def evaluate(self, call: FlatCall, aliases: list[Tensor]) -> Any:
        by_key = dict(zip(self.keys, aliases[len(self.part.served) :], strict=True))
        with ExitStack() as stack:
            for table, name, key in self.slots:
                stack.callback(table.__setitem__, name, table[name])
                table[name] = by_key[key]
            result = super().evaluate(call, aliases)
        for leaf in leaves_of_graph(
            _graph_nodes(leaves_of(result)), {*_graph_nodes(aliases)}
        ).values():
            raise self._stray(f"a tensor of shape {tuple(leaf.shape)}")
        return result

    def _stray(self, what: str) -> GradSwapError:
        return GradSwapError(
            f"{self.part.title}: the approximation reads {what}, which needs a gradient and is "
            "neither an argument nor a parameter of its module. Pass it as an argument, or "
            "leave out defer=True."
        )


def _graph_nodes(leaves: Sequence[Any]) -> list[Any]:
    edge = torch.autograd.graph.get_gradient_edge
    return [edge(leaf).node for leaf in leaves if is_floating(leaf) and leaf.requires_grad]
