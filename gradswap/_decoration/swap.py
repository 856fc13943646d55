"""An exact function with its stack of rules: it plans each call and picks the route."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from gradswap._arguments.plan import PLAIN_TENSORS, Plan, describe
from gradswap._arguments.planner import make_plan
from gradswap._arguments.tree import entries
from gradswap._backward.derivative import Unserved
from gradswap._decoration import nested
from gradswap._eager import route as eager
from gradswap._errors import GradSwapError
from gradswap._protocol.exact import Exact
from gradswap._protocol.flat_call import FlatCall
from gradswap._protocol.layer import Layer, spec_for
from gradswap._protocol.rule import Rule
from gradswap._rules.approximation import Approximation
from gradswap._runtime import dynamo
from gradswap._runtime.internals import dynamo_watches, intercepted
from gradswap._tape.placeholders import Placeholder
from gradswap._transforms import route as transforms
from gradswap._transforms.bridge import refuse
from gradswap._transforms.symbolic import as_one_node, proxy_among

_MAX_PLANS = 64


class Decoration(NamedTuple):
    """What one decorator was told about its rule."""

    rule: Any
    wrt: tuple[str | int, ...] | None
    defer: bool | None
    fuse: bool | None

    def layer(self, exact: Exact) -> Layer:
        rule = self.rule
        return Layer(
            rule if isinstance(rule, Rule) else Approximation(rule, self.defer, self.fuse),
            self.wrt,
            exact,
        )


class Swap:
    def __init__(
        self, exact: Exact, decorations: tuple[Decoration, ...], inner: "Swap | None" = None
    ) -> None:
        """`inner` has the same function and the last of the decorations, and lends their layers."""
        self.exact, self.decorations = exact, decorations
        outer = [
            each.layer(exact) for each in decorations[: -len(inner.decorations) if inner else None]
        ]
        # The last layer is where the index UNSERVED leads.
        self.layers: tuple[Layer, ...] = (
            *outer,
            *(inner.layers if inner else [Layer(Unserved(), None, exact)]),
        )
        exact.spec = spec_for(
            exact, tuple(layer.spec for layer in outer), inner.exact.spec if inner else None
        )
        self._plans: dict[tuple[Any, ...], Plan] = {}

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any], copied: bool = False) -> Any:
        exact = self.exact
        if exact.default_tables and not is_dynamo_compiling() and exact.has_new_defaults():
            exact = self._read_defaults_again()
        if exact.in_place and not copied and args and isinstance(args[0], Tensor):
            # The function works on a copy, so that autograd sees the write into the original.
            return args[0].copy_(self.call((args[0].clone(), *args[1:]), kwargs, copied=True))
        for name, position, default in exact.tensor_defaults:
            if position is None or position >= len(args):
                kwargs.setdefault(name, default)
        values = (*args, *kwargs.values()) if kwargs else args
        if is_dynamo_compiling():
            return self._trace(args, kwargs, copied)

        key: tuple[Any, ...] = tuple(kwargs) if kwargs else ()
        for value in values:
            kind = type(value)
            key += (value.dtype if kind in PLAIN_TENSORS else kind,)
        if intercepted():
            if dynamo_watches():  # after a graph break
                return _outside_dynamo()(self, args, kwargs, copied)
            return transforms.run(self._bind(values, tuple(kwargs), key), self.layers)
        if (plan := self._plans.get(key)) is not None:
            call = FlatCall(exact, plan, values)
        elif (proxy := proxy_among(values)) is not None:
            return as_one_node(proxy, exact, self.layers, self.call, args, kwargs)
        else:
            call = self._bind(values, tuple(kwargs), key)
            if Placeholder in map(type, call.leaves):
                return nested.run(call, self.layers, values)
        if exact.numpy and transforms.on_meta(call):
            return transforms.run(call, self.layers)
        if (listener := _listener.get()) is not None:
            listener(self, call)
        return eager.run(call, self.layers, values)

    def _trace(self, args: tuple[Any, ...], kwargs: dict[str, Any], copied: bool) -> Any:
        # After a graph break inside `try`, Dynamo runs this whole method as plain Python. That is
        # what we need, since constants such as the plan do not survive a break.
        try:
            if is_dynamo_compiling():
                if self.exact.has_new_defaults():
                    dynamo.graph_break()
                return transforms.trace(
                    self.exact, self.layers, (*args, *kwargs.values()), tuple(kwargs)
                )
        except GradSwapError as error:
            refuse(error.args[0])
        return _outside_dynamo()(self, args, kwargs, copied)

    def _read_defaults_again(self) -> Exact:
        old = self.exact
        vars(self).update(
            vars(Swap(Exact(old.function, old.method, **old.options), self.decorations))
        )
        return self.exact

    def _bind(self, values: tuple[Any, ...], keywords: tuple[str, ...], key: Any) -> FlatCall:
        leaves, signature = describe(values, keywords, self.exact.method)
        plan = make_plan(self.exact.spec, signature)
        if all(map(_type_tells_all, values)):
            if len(self._plans) >= _MAX_PLANS:
                self._plans.clear()
            self._plans[key] = plan
        return FlatCall(self.exact, plan, leaves)


_listener: ContextVar[Callable[[Swap, FlatCall], None] | None] = ContextVar(
    "listener", default=None
)


@contextmanager
def listening(listener: Callable[[Swap, FlatCall], None]) -> Iterator[None]:
    """Show the listener each call under plain autograd, before it runs."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def _type_tells_all(value: Any) -> bool:
    if isinstance(value, Tensor):
        return type(value) in PLAIN_TENSORS
    return entries(value) is None


@cache
def _outside_dynamo() -> Callable[..., Any]:
    return torch.compiler.disable(Swap.call)
