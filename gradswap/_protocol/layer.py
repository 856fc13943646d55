"""A stack of decorators: as the user gave it, and as the rules and the spec that calls need."""

import inspect
import re
from concurrent.futures import Executor
from operator import attrgetter
from typing import Any, NamedTuple

from gradswap._arguments.parameters import STAR, STAR_STAR, names_in
from gradswap._arguments.plan import RuleSpec, Spec
from gradswap._arguments.schemas import describe_builtin
from gradswap._errors import GradSwapError, listing
from gradswap._protocol.call import Rule
from gradswap._protocol.exact import Batching, Exact
from gradswap._rules.approximation import Approximation
from gradswap._rules.native import native, no_native_gradient
from gradswap._state.capture import is_immutable

_UFUNC_OPTIONS = ("out", "where", "casting", "order", "dtype", "subok", "signature")


class Layer(NamedTuple):
    """One decorator's rule."""

    rule: Any
    wrt: tuple[str | int, ...] | None
    defer: bool | None
    fuse: bool


class Options(NamedTuple):
    """What the decorators of a stack declare about the exact function."""

    numpy: bool | None
    batching: Batching
    executor: Executor | None


def rule_for(layer: Layer, exact: Exact, method: bool) -> Rule:
    rule = layer.rule
    if not isinstance(rule, Rule):
        rule = Approximation(rule, layer.defer, layer.fuse)
    return rule if method or inspect.isfunction(exact.owner) else rule.bound_to(exact.owner)


def spec_for(exact: Exact, method: bool, outer: tuple[RuleSpec, ...], inner: Spec | None) -> Spec:
    """The spec of these rules on top of an inner stack's."""
    rules = outer + (inner.rules if inner else ())
    if exact.numpy and native.owns in map(attrgetter("owns"), rules):
        raise no_native_gradient(exact.name)
    _check_names(exact, method, outer)
    defaults = dict(zip(names_in(exact.parameters), exact.defaults, strict=True))
    mutable = [name for name, default in defaults.items() if not is_immutable(default)]
    words = re.findall(r"\w+", exact.function.__doc__ or "") if exact.parameters is None else []
    documented = [name for rule in outer for name in names_in(rule.parameters) if name in words]
    return Spec(
        exact.name,
        exact.parameters,
        describe_builtin(exact.function).positional if exact.parameters is None else (),
        tuple(name for name, default in defaults.items() if default is None),
        tuple(sorted({*documented, *(inner.documented if inner else ())})),
        (*_UFUNC_OPTIONS, *mutable) if exact.is_numpys else (),
        tuple(mutable),
        method,
        exact.numpy,
        exact.batched,
        rules,
    )


def _check_names(exact: Exact, method: bool, rules: tuple[RuleSpec, ...]) -> None:
    """Refuse an unknown name now, where the signature allows, and not at the first call."""
    if exact.parameters is None or names_in(exact.parameters, STAR, STAR_STAR):
        return
    known = names_in(exact.parameters)[method:]
    asked: list[tuple[str, Any, list[Any]]] = [
        ("batching", name, known) for name in exact.batched or ()
    ]
    for rule in rules:
        allowed = [*known, *names_in(rule.parameters), *range(-len(known), len(known))]
        asked += [("wrt", name, allowed) for name in rule.wrt or ()]
    for option, name, allowed in asked:
        if name not in allowed:
            raise GradSwapError(
                f"{option} names {name!r}, but `{exact.name}` has no such argument. "
                f"Use a name or position among {listing(known)}."
            )
