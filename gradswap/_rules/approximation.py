"""The rule behind a differentiable function that is passed to `grad_from`."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from gradswap._arguments.tree import map_leaves
from gradswap._names import name_of
from gradswap._protocol.call import BaseCall
from gradswap._protocol.rule import Rule
from gradswap._rules.written import extras_in


class Approximation(Rule):
    def __init__(self, function: Callable[..., Any], defer: bool | None, fuse: bool | None) -> None:
        self.function, self.defer, self.fuse = function, defer, fuse
        self.asks_for_output = bool(extras_in(function, "output"))

    def traits(self) -> Rule.Traits:
        return Rule.Traits(
            name=name_of(self.function),
            function=self.function,
            extras=("output",),
            reads_output=self.asks_for_output,
            reruns=False,
            defer=self.defer,
            fuse=self.fuse,
        )

    def stand_in(self, call: BaseCall) -> Any:
        if not self.asks_for_output or "output" in call.arguments:
            return call.apply()
        # Copies, since the caller gets the very same tensors.
        output = map_leaves(
            lambda each: each.clone() if isinstance(each, Tensor) else each, call.output
        )
        return call.apply(output=output)
