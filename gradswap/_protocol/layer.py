"""One decorator of a stack, and the spec of the whole stack."""

import inspect
import re
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any

from gradswap._arguments.parameters import (
    KEYWORD_ONLY,
    STAR,
    STAR_STAR,
    names_in,
    read_signature,
    required_in,
)
from gradswap._arguments.plan import RuleSpec, Spec, shared_spec
from gradswap._arguments.schemas import Builtin, describe_builtin
from gradswap._arguments.tree import is_immutable
from gradswap._errors import GradSwapError
from gradswap._names import listing
from gradswap._protocol.exact import Exact
from gradswap._protocol.rule import Rule, defines
from gradswap._state.capture import Capture
from gradswap._state.reach import Reach, may_write

_UFUNC_OPTIONS = ("out", "output", "where", "casting", "order", "dtype", "subok", "signature")


class Layer:
    """A rule, with what follows from its traits for one exact function."""

    def __init__(self, rule: Rule, wrt: tuple[str | int, ...] | None, exact: Exact) -> None:
        self.rule, self.wrt = rule, wrt
        self.traits = traits = rule.traits()
        self.name = traits.name or type(rule).__name__
        self.has_stand_in = defines(rule, "stand_in")
        self.has_jvp, self.has_hvp = defines(rule, "jvp"), defines(rule, "hvp")
        if not (self.has_stand_in or traits.native or defines(rule, "vjp")):
            raise GradSwapError(f"The rule `{self.name}` has no gradient. Define its `vjp` method.")
        self.function: Any = None if traits.function is None else with_self(traits.function, exact)
        self.writes = self.function is None or may_write(self.function)
        self.converts = Reach(self.function).converts()
        self.spec = RuleSpec(
            name=self.name,
            wrt=wrt,
            has_function=self.function is not None,
            **signature_of(self.function, traits.leading, traits.extras),
            has_stand_in=self.has_stand_in,
            observes=defines(rule, "observe"),
            # A tangent and a rerun are checked against the output.
            reads_output=traits.reads_output or self.has_jvp or traits.reruns,
            reruns=traits.reruns and not self.has_stand_in,
            native=traits.native,
            first_only=traits.first_only,
            reads_arguments=(traits.reads_arguments or not self.has_stand_in) and not traits.native,
            reads_all=self.function is None or traits.reruns or self.has_jvp,
        )
        self._capture = Capture(self.function)
        self.deferral: Any = None  # what the eager route has learned about the stand-in
        self.written: set[str] = set()  # paths of state that the rule's runs change themselves

    def capture(self) -> Capture:
        """The rule's function as it is now."""
        if not self._capture.is_current():
            self._capture = self._capture.updated()
        return self._capture

    def is_closed(self, mutable: bool) -> bool:
        """Whether the rule's function reads no tensor but its arguments, of which some may be `mutable`."""
        return not mutable and self.function is not None and self.capture().is_closed


def with_self(function: Callable[..., Any], exact: Exact) -> Callable[..., Any]:
    """A function that asks for `self` gets the object behind a bound method or a module."""
    is_bound = not exact.method and not inspect.isfunction(exact.instance)
    asks = is_bound and required_in(read_signature(function)[0])[:1] == ["self"]
    return partial(function, exact.instance) if asks else function


def signature_of(function: Any, leading: int, extras: tuple[str, ...]) -> dict[str, Any]:
    """The fields of a `RuleSpec` that say which arguments a function takes."""
    parameters = () if function is None else read_signature(function)[0]
    if parameters is None:
        return {"parameters": None, "builtin": describe_builtin(function), "after_self": False}
    after_self = names_in(parameters)[:1] == ["self"]
    filled = [each for each in parameters[after_self:][:leading] if each[1] < STAR]
    return {
        "parameters": tuple(
            # An extra becomes optional, so that an argument of its name can still match it.
            (name, kind, optional or (kind == KEYWORD_ONLY and name in extras))
            for name, kind, optional in parameters
            if (name, kind, optional) not in filled
        ),
        "builtin": Builtin(),
        "after_self": after_self,
    }


def spec_for(exact: Exact, outer: tuple[RuleSpec, ...], inner: Spec | None) -> Spec:
    """The spec of these rules on top of an inner stack's."""
    rules = outer + (inner.rules if inner else ())
    if exact.numpy and any(map(attrgetter("native"), rules)):
        raise no_native_gradient(exact.name)
    _check_names(exact, outer)
    defaults = dict(zip(names_in(exact.parameters), exact.defaults, strict=True))
    mutable = [name for name, default in defaults.items() if not is_immutable(default)]
    words = re.findall(r"\w+", exact.function.__doc__ or "") if exact.parameters is None else []
    documented = [name for rule in outer for name in names_in(rule.parameters) if name in words]
    return shared_spec(
        name=exact.name,
        parameters=exact.parameters,
        builtin=describe_builtin(exact.function).positional if exact.parameters is None else (),
        unset=tuple(name for name, default in defaults.items() if default is None),
        documented=tuple(sorted({*documented, *(inner.documented if inner else ())})),
        hidden=(*_UFUNC_OPTIONS, *mutable) if exact.is_numpys else (),
        mutable_defaults=tuple(mutable),
        method=exact.method,
        numpy=exact.numpy,
        batched=exact.batched,
        rules=rules,
    )


def no_native_gradient(name: str) -> GradSwapError:
    return GradSwapError(
        f"`{name}` is NumPy code, so it has no gradient of its own for `native` to keep. "
        "Use an approximation, `vjp` or an estimator."
    )


def _check_names(exact: Exact, rules: tuple[RuleSpec, ...]) -> None:
    """Refuse an unknown name now, where the signature allows, and not at the first call."""
    if exact.parameters is None or names_in(exact.parameters, STAR, STAR_STAR):
        return
    known = names_in(exact.parameters)[exact.method :]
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
