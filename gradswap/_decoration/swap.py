"""An exact function with its stack of rules: it plans each call and picks the route."""

from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from gradswap._arguments.outputs import has_tensor
from gradswap._arguments.parameters import KEYWORD_ONLY, POSITIONAL
from gradswap._arguments.plan import PLAIN_TENSORS, Plan, Spec, describe, seal
from gradswap._arguments.planner import make_plan
from gradswap._arguments.tree import entries
from gradswap._backward.residuals import Refusal
from gradswap._eager import route as _eager
from gradswap._eager.shortcut import Shortcut, Surprise, shortcut_for
from gradswap._errors import GradSwapError
from gradswap._protocol.call import Call, Rule
from gradswap._protocol.exact import Exact
from gradswap._protocol.layer import Layer, Options, rule_for, spec_for
from gradswap._runtime import internals
from gradswap._runtime.internals import intercepted
from gradswap._state.portable import portable
from gradswap._transforms import route as _transformed
from gradswap._transforms.symbolic import as_one_node, proxy_among

FORMAT = 1
_MAX_PLANS = 64


class Swap:
    def __init__(
        self,
        function: Any,
        layers: tuple[Layer, ...],
        options: Options,
        method: bool,
        inner: "Swap | None" = None,
    ) -> None:
        """`inner` has the same function and the last of the layers, and lends their rules."""
        self.layers, self.options, self.method = layers, options, method
        self.exact = exact = Exact(function, *options)
        outer = layers[: len(layers) - len(inner.layers)] if inner else layers
        rules = [rule_for(layer, exact, method) for layer in outer]
        specs = tuple(rule.spec(layer.wrt) for rule, layer in zip(rules, outer, strict=True))
        # The refusal comes last, where a share's rule of -1 finds it.
        self.rules: tuple[Rule, ...] = (*rules, *(inner.rules if inner else [Refusal()]))
        self.spec: Spec = spec_for(exact, method, specs, inner.spec if inner else None)
        exact.sealed = seal(self.spec)
        self._plans: dict[tuple[Any, ...], Plan] = {}
        self._shortcuts: dict[tuple[Any, ...], Shortcut | None] = {}
        # A default that holds a tensor is an argument like any other.
        self.tensor_defaults = [
            (name, index if kind == POSITIONAL else None, default)
            for index, ((name, kind, _), default) in enumerate(
                zip(exact.parameters or (), exact.defaults, strict=True)
            )
            if kind in (POSITIONAL, KEYWORD_ONLY) and has_tensor(default)
        ]

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.tensor_defaults:
            self._add_tensor_defaults(len(args), kwargs)
        values = (*args, *kwargs.values()) if kwargs else args
        if is_dynamo_compiling():
            return _transformed.trace(self.exact, self.rules, values, tuple(kwargs))

        key: tuple[Any, ...] = tuple(kwargs) if kwargs else ()
        for value in values:
            kind = type(value)
            key += (value.dtype if kind in PLAIN_TENSORS else kind,)
        if intercepted():
            if internals.dynamo_watches():  # after a graph break
                return _outside_dynamo()(self, args, kwargs)
            return _transformed.run(self.bind(values, tuple(kwargs), key), self.rules)
        observer = _observer.get()
        shortcut = None if observer else self._shortcuts.get(key)
        if shortcut is not None:
            try:
                if (output := shortcut(values)) is not None:
                    return output
            except Surprise as surprise:
                box = [*surprise.args]
                surprise.args, self._shortcuts[key] = (), None
                return _eager.tie(self.bind(values, tuple(kwargs), key), self.rules, box)

        plan = self._plans.get(key)
        if plan is None and (proxy := proxy_among(values)) is not None:
            return self._as_one_node(proxy, args, kwargs)
        call = (
            self.bind(values, tuple(kwargs), key)
            if plan is None
            else Call(self.exact, plan, values)
        )
        if self.exact.numpy and _transformed.on_meta(call):
            return _transformed.run(call, self.rules)
        if observer:
            observer(self, call)
        output = _eager.run(call, self.rules, values)
        if plan is not None and (
            key not in self._shortcuts or (shortcut and call.repeats and len(plan.shares) == 1)
        ):
            self._shortcuts[key] = shortcut_for(call)
        return output

    def _add_tensor_defaults(self, given: int, kwargs: dict[str, Any]) -> None:
        for name, position, default in self.tensor_defaults:
            if position is None or position >= given:
                kwargs.setdefault(name, default)

    def _as_one_node(self, proxy: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        functions = [self.exact.function, *[getattr(rule, "function", None) for rule in self.rules]]
        own, flowing = args[: self.method], args[self.method :]
        return as_one_node(proxy, self.exact.name, functions, self.call, own, flowing, kwargs)

    def bind(self, values: tuple[Any, ...], keywords: tuple[str, ...], key: Any = None) -> Call:
        leaves, signature = describe(values, keywords, self.method)
        plan = make_plan(self.spec, signature)
        if key is not None and all(map(_type_tells_all, values)):
            if len(self._plans) >= _MAX_PLANS:
                self._plans.clear()
                self._shortcuts.clear()
            self._plans[key] = plan
        return Call(self.exact, plan, leaves)

    def __reduce__(self) -> tuple[Any, ...]:
        layers = [(portable(rule), *rest) for rule, *rest in self.layers]
        numpy, batching, executor = self.options
        options = numpy, batching, _Unstored(executor)
        return load, (FORMAT, portable(self.exact.function), layers, options, self.method)


def load(
    version: int, function: Any, layers: list[Any], options: tuple[Any, ...], method: bool
) -> Swap:
    """Stored files name this function."""
    if version > FORMAT:
        raise GradSwapError(
            "This file was stored by a newer gradswap. Upgrade gradswap to load it."
        )
    return Swap(function, tuple(Layer(*layer) for layer in layers), Options(*options), method)


_observer: ContextVar[Callable[[Swap, Call], None] | None] = ContextVar("observer", default=None)


@contextmanager
def observed(observer: Callable[[Swap, Call], None]) -> Iterator[None]:
    """Show the observer each plain call before it runs."""
    token = _observer.set(observer)
    try:
        yield
    finally:
        _observer.reset(token)


class _Unstored:
    """A copy shares the executor; a stored model runs without one."""

    def __init__(self, executor: Executor | None) -> None:
        self.executor = executor

    def __deepcopy__(self, memo: Any) -> Executor | None:
        return self.executor

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


def _type_tells_all(value: Any) -> bool:
    if isinstance(value, Tensor):
        return type(value) in PLAIN_TENSORS
    return entries(value) is None


@cache
def _outside_dynamo() -> Callable[..., Any]:
    return torch.compiler.disable(Swap.call)
