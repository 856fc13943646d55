"""`grad_from` and `GradFrom`."""

import inspect
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from types import MethodType
from typing import Any, ParamSpec, Protocol, TypeVar, overload

from torch import nn

from gradswap._arguments.parameters import names_in, read_signature
from gradswap._decoration.swap import Swap
from gradswap._decoration.wrapper import swap_of, wrap
from gradswap._errors import GradSwapError, name_of
from gradswap._protocol.call import Rule
from gradswap._protocol.exact import Batching
from gradswap._protocol.layer import Layer, Options

P = ParamSpec("P")
R = TypeVar("R")
Wrt = str | int | Sequence[str | int] | None

_NO_RULE = (
    "Write @grad_from(approximation), for example @grad_from(torch.tanh) or "
    "@grad_from(gradswap.identity)."
)


class Decorator(Protocol):
    @overload
    def __call__(self, exact: nn.Module, /) -> "GradFrom": ...
    @overload
    def __call__(self, exact: Callable[P, R], /) -> Callable[P, R]: ...


def grad_from(
    rule: Rule | Callable[..., Any] = ...,  # type: ignore[assignment]
    *,
    wrt: Wrt = None,
    numpy: bool | None = None,
    batching: Batching = None,
    executor: Executor | None = None,
    defer: bool | None = None,
    fuse: bool = False,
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
        rule: A differentiable approximation, `identity`, `native`, `vjp(fn)` or an estimator.
        wrt: The arguments whose gradient the rule supplies, by name or position. The others
            keep the gradient of the function underneath.
        numpy: Hand the function arrays. The default for NumPy's and SciPy's own callables.
        batching: What is independent in the function: "elementwise", "rows", or a dict that
            says so of some arguments.
        executor: Runs the calls that an estimator or `vmap` makes.
        defer: False runs the approximation at the call. True runs it in backward, on the
            promise that the state it reads will not change.
        fuse: Compile the derived backward of large inputs with Inductor.
    """
    layer = _layer(rule, wrt, defer, fuse)
    options = _options(numpy, batching, executor)

    def decorate(exact: Any = None, /, *args: Any, **kwargs: Any) -> Any:
        if isinstance(exact, staticmethod | classmethod):
            return type(exact)(
                wrap(_stack(exact.__func__, layer, options, isinstance(exact, classmethod)))
            )
        if args or kwargs or not callable(exact):
            raise GradSwapError(
                f"grad_from(`{name_of(rule)}`) expected the function to decorate, but got a "
                f"{type(exact).__name__}. Was @grad_from used without a rule? {_NO_RULE}"
            )
        if isinstance(exact, nn.Module):
            return GradFrom(exact, rule, wrt=wrt, defer=defer, fuse=fuse, **options._asdict())
        first = names_in(read_signature(exact)[0])[:1] if inspect.isfunction(exact) else []
        return wrap(_stack(exact, layer, options, first in (["self"], ["cls"])))

    return decorate


class GradFrom(nn.Module):
    """`grad_from` as a module, for `nn.Sequential`.

    >>> import torch
    >>> GradFrom(torch.sign, nn.Tanh())(torch.tensor([-0.3]))
    tensor([-1.])

    The exact function and the rule are its children `exact` and `rule`, where they are modules.
    It also loads checkpoints of the undecorated module, and passes on its attributes.
    """

    def __init__(
        self,
        exact: Callable[..., Any],
        rule: Rule | Callable[..., Any],
        *,
        wrt: Wrt = None,
        numpy: bool | None = None,
        batching: Batching = None,
        executor: Executor | None = None,
        defer: bool | None = None,
        fuse: bool = False,
    ) -> None:
        super().__init__()
        layer, options = _layer(rule, wrt, defer, fuse), _options(numpy, batching, executor)
        self.swap = swap = _stack(exact, layer, options, False)
        parts = [swap.exact.function, *[layer.rule for layer in reversed(swap.layers)]]
        for index, part in enumerate(parts):
            if isinstance(part, nn.Module):
                self.add_module(_child_name(index), part)
        self.training = getattr(exact, "training", True)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.current_swap().call(args, kwargs)

    def current_swap(self) -> Swap:
        """The swap over today's children, which a wrapper or a replica may have replaced."""
        swap = self.swap
        if not self._modules:
            return swap
        was = [swap.exact.function, *[layer.rule for layer in reversed(swap.layers)]]
        now = [self._modules.get(_child_name(index), part) for index, part in enumerate(was)]
        if any([new is not old for new, old in zip(now, was, strict=True)]):
            layers = [
                layer._replace(rule=rule)
                for layer, rule in zip(swap.layers, now[:0:-1], strict=True)
            ]
            self.swap = swap = Swap(now[0], tuple(layers), swap.options, False)
        return swap

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or "exact" not in self.__dict__.get("_modules", ()):
                raise
            return getattr(self._modules["exact"], name)

    def __setattr__(self, name: str, value: Any) -> None:
        exact = self.__dict__.get("_modules", {}).get("exact")
        if name in ("exact", "rule") and name not in self._modules and "swap" in self.__dict__:
            if not isinstance(value, nn.Module):
                raise GradSwapError(
                    f"`{name}` can only be replaced by a module. Build a new GradFrom."
                )
        elif hasattr(exact, name) and name not in ("swap", *dir(self)) and not name.startswith("_"):
            return setattr(exact, name, value)  # a schedule for `bits` must reach its reader
        super().__setattr__(name, value)

    def extra_repr(self) -> str:
        return ", ".join([self.swap.exact.name, *[rule.name for rule in self.swap.spec.rules]])

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        if (exact := self._modules.get("exact")) is not None:
            own = self.state_dict()
            if plain := [
                key for key in exact.state_dict() if key not in own and prefix + key in state_dict
            ]:
                state_dict |= {
                    f"{prefix}exact.{key}": state_dict.pop(prefix + key) for key in plain
                }
                # A checkpoint from before the swap knows nothing of the rule.
                for key, value in own.items():
                    if not key.startswith("exact."):
                        state_dict.setdefault(prefix + key, value)
        super()._load_from_state_dict(state_dict, prefix, *args)


def _child_name(index: int) -> str:
    return ("exact", "rule")[index] if index < 2 else f"rule_{index}"


def _find_swap(function: Any) -> Swap | None:
    """A subclass of GradFrom may have a forward of its own, and counts as any other module."""
    return function.current_swap() if type(function) is GradFrom else swap_of(function)


def _stack(exact: Any, layer: Layer, options: Options, method: bool) -> Swap:
    """Stacked decorators become one swap, so that the exact function runs once."""
    if isinstance(exact, MethodType) and (inner := swap_of(exact.__func__)):
        function: Any = MethodType(inner.exact.function, exact.__self__)
    elif inner := _find_swap(exact):
        function = inner.exact.function
    else:
        _check_exact(exact)
        return Swap(exact, (layer,), options, method)
    merged = [old if new is None else new for new, old in zip(options, inner.options, strict=True)]
    alike = function is inner.exact.function and method == inner.method
    return Swap(
        function, (layer, *inner.layers), Options._make(merged), method, inner if alike else None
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


def _layer(rule: Any, wrt: Wrt, defer: bool | None, fuse: bool) -> Layer:
    if rule is ...:
        raise GradSwapError(f"grad_from needs a rule. {_NO_RULE}")
    if inspect.isclass(rule) or getattr(rule, "makes_rule", False):
        fix = ".apply" if hasattr(rule, "apply") and not issubclass(rule, nn.Module) else "(...)"
        raise GradSwapError(f"`{name_of(rule)}` is not yet a rule. Pass `{name_of(rule)}{fix}`.")
    if not isinstance(rule, Rule) and not callable(rule):
        raise GradSwapError(f"A {type(rule).__name__} is not a rule. {_NO_RULE}")
    if isinstance(rule, Rule) and (fuse or defer is not None) and rule.reads != "none":
        raise GradSwapError(
            f"defer and fuse are for approximations, and `{rule.name}` always runs in backward. "
            "Leave them out."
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
    return Layer(rule, names, defer, fuse)


def _options(numpy: bool | None, batching: Batching, executor: Executor | None) -> Options:
    if executor is not None and not isinstance(executor, Executor):
        raise GradSwapError(
            f"executor must be a concurrent.futures.Executor, but is a {type(executor).__name__}. "
            "For Dask, pass client.get_executor()."
        )
    return Options(numpy, batching, executor)
