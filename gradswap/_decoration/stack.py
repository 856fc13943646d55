"""From a decorator's arguments to a swap."""

import inspect
from collections.abc import Sequence
from concurrent.futures import Executor
from types import MethodType
from typing import Any

from torch import nn

from gradswap._decoration.swap import Decoration, Swap
from gradswap._decoration.wrapper import swap_of
from gradswap._errors import GradSwapError
from gradswap._names import name_of
from gradswap._protocol.exact import Batching, Exact
from gradswap._protocol.rule import Rule, defines

Wrt = str | int | Sequence[str | int] | None

NO_RULE = (
    "Write @grad_from(approximation), for example @grad_from(torch.tanh) or "
    "@grad_from(gradswap.identity)."
)


def stack(
    function: Any, decorations: tuple[Decoration, ...], options: dict[str, Any], method: bool
) -> Swap:
    """Stacked decorators become one swap, so that the exact function runs once."""
    if isinstance(function, MethodType) and (inner := swap_of(function.__func__)):
        function = MethodType(inner.exact.function, function.__self__)
    elif inner := swap_of(function):
        function = inner.exact.function
    else:
        _check_exact(function)
        return Swap(Exact(function, method, **options), decorations)
    options = inner.exact.options | {
        name: each for name, each in options.items() if each is not None
    }
    alike = function is inner.exact.function and method == inner.exact.method
    return Swap(
        Exact(function, method, **options),
        decorations + inner.decorations,
        inner if alike else None,
    )


def _check_exact(exact: Any) -> None:
    name = name_of(exact)
    if inspect.isclass(exact):
        raise GradSwapError(
            f"`{name}` is a class. Decorate its `forward` method, or an instance of it."
        )
    if not callable(exact):
        raise GradSwapError(f"A {name} cannot be called. Pass the exact function, not its result.")
    if inspect.isgeneratorfunction(exact):
        raise GradSwapError(
            f"`{name}` is a generator. Decorate a function that returns its results."
        )
    if inspect.iscoroutinefunction(exact) or inspect.isasyncgenfunction(exact):
        raise GradSwapError(
            f"`{name}` is a coroutine. Decorate a plain function that waits for its result."
        )


def decoration_of(rule: Any, wrt: Wrt, defer: bool | None, fuse: bool | None) -> Decoration:
    if rule is ...:
        raise GradSwapError(f"grad_from needs a rule. {NO_RULE}")
    if inspect.isclass(rule) or getattr(rule, "makes_rule", False):
        fix = ".apply" if hasattr(rule, "apply") and not issubclass(rule, nn.Module) else "(...)"
        raise GradSwapError(f"`{name_of(rule)}` is not yet a rule. Pass `{name_of(rule)}{fix}`.")
    if not isinstance(rule, Rule) and not callable(rule):
        raise GradSwapError(f"A {type(rule).__name__} is not a rule. {NO_RULE}")
    in_backward = isinstance(rule, Rule) and defines(rule, "vjp")
    if in_backward and (fuse or defer is not None):
        raise GradSwapError(
            f"defer and fuse are for approximations, and `{rule.traits().name or name_of(rule)}` "
            "always runs in backward. Leave them out."
        )
    if fuse and defer is False:
        raise GradSwapError(
            "fuse=True compiles a deferred backward, which defer=False forbids. Leave one out."
        )
    names = None if wrt is None else tuple(wrt) if isinstance(wrt, list | tuple | set) else (wrt,)
    if names is not None and (not names or any(type(name) not in (str, int) for name in names)):
        raise GradSwapError(
            f"wrt={wrt!r} selects no argument. Pass a name, a position, or several."
        )
    return Decoration(rule, names, defer, fuse)


def options_of(numpy: bool | None, batching: Batching, executor: Executor | None) -> dict[str, Any]:
    if executor is not None and not isinstance(executor, Executor):
        raise GradSwapError(
            f"executor must be a concurrent.futures.Executor, but is a {type(executor).__name__}. "
            "For Dask, pass client.get_executor()."
        )
    return {"numpy": numpy, "batching": batching, "executor": executor}
