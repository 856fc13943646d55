"""`grad_from`."""

import inspect
from collections.abc import Callable
from concurrent.futures import Executor
from typing import Any, ParamSpec, Protocol, TypeVar, overload

from torch import nn

from gradswap._arguments.parameters import names_in, read_signature
from gradswap._decoration.module import GradFrom
from gradswap._decoration.stack import NO_RULE, Wrt, decoration_of, options_of, stack
from gradswap._decoration.wrapper import wrap
from gradswap._errors import GradSwapError
from gradswap._names import name_of, public
from gradswap._protocol.exact import Batching
from gradswap._protocol.rule import Rule

P = ParamSpec("P")
R = TypeVar("R")


class Decorator(Protocol):
    @overload
    def __call__(self, exact: nn.Module, /) -> GradFrom: ...
    @overload
    def __call__(self, exact: Callable[P, R], /) -> Callable[P, R]: ...


@public("gradswap")
def grad_from(
    rule: Rule | Callable[..., Any] = ...,  # type: ignore[assignment]
    *,
    wrt: Wrt = None,
    numpy: bool | None = None,
    batching: Batching = None,
    executor: Executor | None = None,
    defer: bool | None = None,
    fuse: bool | None = None,
) -> Decorator:
    """Keep a function's exact value, and take its gradient from `rule`.

    >>> import torch
    >>> @grad_from(torch.tanh)
    ... def binarize(x):
    ...     return x.sign()
    >>> x = torch.tensor([-1.0, 0.0], requires_grad=True)
    >>> binarize(x).sum().backward()
    >>> x.grad
    tensor([0.4200, 1.0000])

    Args:
        rule: A differentiable approximation, or a `Rule` such as `identity`, `vjp(fn)` or an estimator.
        wrt: The arguments whose gradient the rule supplies, by name or position. The others
            keep the gradient of the function underneath.
        numpy: Hand the function arrays. The default for NumPy's and SciPy's own callables.
        batching: What is independent in the function: "elementwise", "rows", or a dict that
            says so of some arguments.
        executor: Runs the calls that an estimator or `vmap` makes.
        defer: By default an approximation's torch calls wait for backward wherever they can. False
            makes them at the call. True saves all the memory that it can, on the promise that the
            inputs will not change.
        fuse: Compile the derived backward of large inputs with Inductor: by default once it has done
            about as much work as that costs, with True at once, and with False never.
    """
    decorations = (decoration_of(rule, wrt, defer, fuse),)
    options = options_of(numpy, batching, executor)

    def decorate(exact: Any = None, /, *args: Any, **kwargs: Any) -> Any:
        if isinstance(exact, staticmethod | classmethod):
            return type(exact)(
                wrap(stack(exact.__func__, decorations, options, isinstance(exact, classmethod)))
            )
        if args or kwargs or not callable(exact):
            raise GradSwapError(
                f"grad_from(`{name_of(rule)}`) expected the function to decorate, but got a "
                f"{type(exact).__name__}. Was @grad_from used without a rule? {NO_RULE}"
            )
        if isinstance(exact, nn.Module):
            return GradFrom(exact, rule, wrt=wrt, defer=defer, fuse=fuse, **options)
        first = names_in(read_signature(exact)[0])[:1] if inspect.isfunction(exact) else []
        return wrap(stack(exact, decorations, options, first in (["self"], ["cls"])))

    return decorate
