"""The rule that takes its gradient from a differentiable function, at the call or in backward."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, Self

from gradswap._arguments.outputs import SINGLE, cast_like, is_live, line_up, zero_carriers
from gradswap._arguments.parameters import read_signature, required_in
from gradswap._arguments.plan import Share, call_rule
from gradswap._arguments.schemas import describe_builtin
from gradswap._eager.deferred import Deferred, Promised
from gradswap._errors import GradSwapError, name_of
from gradswap._protocol.call import Call, Carrier, Link, Rule, link_directly, link_to
from gradswap._runtime import context as _autocast
from gradswap._runtime.internals import any_autocast, saved_tensor_hooks, versions
from gradswap._state.capture import Pin
from gradswap._state.reach import may_write


class Approximation(Rule):
    owns = "receives"
    reads = "matched"

    def __init__(self, function: Callable[..., Any], defer: bool | None, fuse: bool) -> None:
        self.function, self.defer, self.fuse = function, defer, fuse
        self.name = name_of(function)
        self.parameters = read_signature(function)[0]
        if self.parameters is None:
            self.builtin = describe_builtin(function)
        self.writes = may_write(function)
        self._pin = Pin(function)
        self._last: Deferred | None = None

    def bound_to(self, owner: Any) -> Self:
        if required_in(self.parameters)[:1] != ["self"]:
            return self
        bound = copy.copy(self)
        Approximation.__init__(bound, partial(self.function, owner), self.defer, self.fuse)
        return bound

    def why_recorded(self, mutable: str) -> str:
        """Empty if the approximation is self-contained on this call."""
        if not self._pin.is_current():
            self._pin = Pin(self.function)
        if self.defer is False:
            return "defer=False"
        if mutable:
            return f"the approximation reads `{mutable}`"
        return self._pin.reason and f"the approximation {self._pin.reason}"

    def link(self, call: Call, share: Share) -> Link | None:
        if not self._pin.is_current():
            self._pin = Pin(self.function)
        pin, leaves = self._pin, call.leaves
        if pin.reason or share.mutable or self.defer is False:
            promised = self.defer and Promised.link(self.function, call, share)
            return promised or self._record(call, share)
        inputs, live = [], False
        for leaf in share.owned:
            inputs.append(tensor := leaves[leaf])
            live = live or tensor.requires_grad
        if not live:
            return None
        deferred = self._last
        if (
            deferred is None
            or deferred.pin is not pin
            or deferred.share is not share
            or deferred.layout is not call.layout
            or ((deferred.autocast or any_autocast()) and deferred.autocast != _autocast.current())
            or (share.others and not deferred.has_constants(leaves))
        ):
            self._last = deferred = Deferred(pin, call, share, self.fuse)
        elif call.layout is SINGLE and not deferred.autocast:
            call.repeats = deferred.pull, deferred.serves
        saved = inputs if share.owned == share.tensors else [leaves[leaf] for leaf in share.tensors]
        return inputs, saved, deferred.pull

    def _record(self, call: Call, share: Share) -> Link | None:
        copies = self.writes or bool(saved_tensor_hooks(True))
        leaves = self._own_leaves(call, share, copies)
        for leaf in () if copies else share.tensors:
            # Anything but a parameter may be changed in place before backward (`v -= spike(v)`).
            # A copy no larger than the output costs less than the detach trick's arithmetic.
            tensor = leaves[leaf]
            if (tensor.grad_fn or not tensor.requires_grad) and (
                self.defer is False
                or (tensor.grad_fn and tensor.numel() <= call.outputs[0].numel())
            ):
                leaves[leaf] = tensor.clone()
        before = versions(leaves, share.tensors)
        result = call_rule(self.function, call.plan, share, leaves, call.exact.defaults)
        if not copies and before != versions(leaves, share.tensors):
            raise GradSwapError(
                f"{share.title}: the approximation wrote into an argument. Let it work out of "
                "place, or on a clone."
            )
        return link_directly(call, result) or link_to(self.carry(call, share, result))

    def carriers(self, call: Call, share: Share) -> list[Carrier]:
        return self.carry(call, share, self.evaluate(call, share))

    def evaluate(self, call: Call, share: Share) -> Any:
        leaves = self._own_leaves(call, share, self.writes)
        return call_rule(self.function, call.plan, share, leaves, call.exact.defaults)

    def _own_leaves(self, call: Call, share: Share, copies: bool) -> list[Any]:
        """The leaves, cut off from the graph where another rule supplies the gradient."""
        leaves = list(call.leaves)
        for leaf in share.foreign:
            leaves[leaf] = leaves[leaf].detach()
        for leaf in share.tensors if copies else ():
            leaves[leaf] = leaves[leaf].clone()
        return leaves

    def carry(self, call: Call, share: Share, result: Any) -> list[Carrier]:
        """Line the approximation's result up with the outputs. A constant gives zeros."""
        outputs = call.outputs
        lined = line_up(result, call.layout, [output.shape for output in outputs], share.title)
        carriers = [
            (index, cast_like(each, outputs[index]))
            for index, each in enumerate(lined)
            if each is not None
        ]
        if any([is_live(each) for _, each in carriers]):
            return carriers
        owners = [self.function, *[call.leaves[leaf] for leaf in share.others]]
        return zero_carriers(outputs, [call.leaves[leaf] for leaf in share.owned], owners)
