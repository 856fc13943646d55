"""The rule for a gradient that the user has written."""

from collections.abc import Callable
from typing import Any

from gradswap._errors import GradSwapError
from gradswap._names import name_of, public
from gradswap._protocol.call import Call
from gradswap._protocol.rule import Rule
from gradswap._rules.written import by_name, extras_in, load_rule, require_function, zeros_like
from gradswap._state.portable import portable


@public("gradswap")
def vjp(fn: Callable[..., Any], *, jvp: Callable[..., Any] | None = None) -> Rule:
    """A written gradient: `fn(grad_output, *args, **kwargs)`.

    >>> import numpy as np, torch, gradswap
    >>> cube = gradswap.grad_from(gradswap.vjp(lambda g, x: 3 * x**2 * g), numpy=True)(lambda x: x**3)
    >>> torch.func.grad(cube)(torch.tensor(2.0))
    tensor(12.)

    `fn` returns one gradient, a tuple with one for each floating argument, or a dict by name.
    If it declares a keyword-only `wanted`, that is the set of names that this backward pass asks
    for; `output` is the exact result. It gets arrays when the exact function does.

    `jvp(tangent, *args, **kwargs)` adds forward mode. `tangent` is that of the one floating
    argument, or a tuple with one for each, and the result is like the exact function's.
    """
    require_function(fn, "vjp", "lambda grad_output, x: ...")
    if jvp is None:
        return _Vjp(fn)
    if not callable(jvp):
        raise GradSwapError("jvp must be a function, such as jvp=lambda tangent, x: ...")
    return _VjpAndJvp(fn, jvp)


class _Vjp(Rule):
    def __init__(self, backward: Callable[..., Any], forward: Any = None) -> None:
        self.backward, self.forward = backward, forward
        self.extras = extras_in(backward, "wanted", "output")

    def traits(self) -> Rule.Traits:
        return Rule.Traits(
            name=name_of(self.backward),
            function=self.backward,
            leading=1,
            extras=self.extras,
            reads_output="output" in self.extras,
            reruns=False,
            differentiable=True,
            derivative=True,
        )

    def vjp(self, call: Call, grad_output: Any, wanted: set[str]) -> dict[str, Any]:
        extras = {name: wanted if name == "wanted" else call.output for name in self.extras}
        return by_name(call, call.apply(grad_output, **extras), "gradient")

    def __reduce__(self) -> tuple[Any, ...]:
        return load_rule, (vjp, [portable(self.backward)], {"jvp": portable(self.forward)})

    def __repr__(self) -> str:
        return f"gradswap.vjp({name_of(self.backward)})"


class _VjpAndJvp(_Vjp):
    def jvp(self, call: Call, tangents: dict[str, Any]) -> Any:
        every = [
            tangents[name] if name in tangents else zeros_like(call.arguments[name])
            for name in call.names
        ]
        extras = {name: call.output for name in extras_in(self.forward, "output")}
        return call.apply_other(
            self.forward, every[0] if len(every) == 1 else tuple(every), **extras
        )
