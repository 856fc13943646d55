"""Elementwise functions, sums and matrix products: the steps that loops spend their time in."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .tape import Array, Linear, Scaled
from .tracked import Tracked, as_tracked, is_active, plain

Slope = Callable[..., Any]  # (the result, *the arguments) -> the slope in one argument


def _special(name: str) -> Any:
    import scipy.special

    return getattr(scipy.special, name)


def _either(first: Slope) -> tuple[Slope, Slope]:
    return first, lambda y, a, b: first(y, b, a)


def _kept(value: Any) -> Any:
    return value.copy() if isinstance(value, Array) else value  # the code may overwrite it later


_CHOSEN = _either(lambda y, a, b: np.where(a == b, 0.5, a == y))
_POWER = (
    lambda y, a, b: (
        2 * a if np.ndim(b) == 0 and b == 2 else np.where(b == 0, 0, b * np.power(a, b - 1.0))
    ),
    lambda y, a, b: np.where(a == 0, 0, y * np.log(a + 0 * y)),
)
_BELL = 2 / np.pi**0.5
SLOPES: dict[str, Any] = {
    "add": (lambda y, a, b: 1, lambda y, a, b: 1),
    "subtract": (lambda y, a, b: 1, lambda y, a, b: -1),
    "multiply": _either(lambda y, a, b: _kept(b)),
    "divide": (lambda y, a, b: np.divide(1, b), lambda y, a, b: -y / b),
    "power": _POWER,
    "float_power": _POWER,
    "remainder": (lambda y, a, b: 1, lambda y, a, b: -np.floor_divide(a, b)),
    "fmod": (lambda y, a, b: 1, lambda y, a, b: -np.trunc(a / b)),
    "maximum": _CHOSEN,
    "minimum": _CHOSEN,
    "fmax": _CHOSEN,
    "fmin": _CHOSEN,
    "hypot": _either(lambda y, a, b: np.where(y == 0, 0, a / y)),
    "logaddexp": _either(lambda y, a, b: np.exp(a - y)),
    "arctan2": (lambda y, a, b: b / (a * a + b * b), lambda y, a, b: -a / (a * a + b * b)),
    "copysign": (lambda y, a, b: np.sign(y * a), lambda y, a, b: 0),
    "heaviside": (lambda y, a, b: 0, lambda y, a, b: a == 0),
    "negative": lambda y, x: -1,
    "positive": lambda y, x: 1,
    "fabs": lambda y, x: np.sign(x),
    "square": lambda y, x: 2 * x,
    "sqrt": lambda y, x: 0.5 / y,
    "cbrt": lambda y, x: 1 / (3 * y * y),
    "reciprocal": lambda y, x: -y * y,
    "exp": lambda y, x: _kept(y),
    "exp2": lambda y, x: y * np.log(2),
    "expm1": lambda y, x: np.exp(x),
    "log": lambda y, x: 1 / x,
    "log2": lambda y, x: 1 / (x * np.log(2)),
    "log10": lambda y, x: 1 / (x * np.log(10)),
    "log1p": lambda y, x: 1 / (1 + x),
    "sin": lambda y, x: np.cos(x),
    "cos": lambda y, x: -np.sin(x),
    "tan": lambda y, x: 1 + y * y,
    "arcsin": lambda y, x: 1 / np.cos(y),
    "arccos": lambda y, x: -1 / np.sin(y),
    "arctan": lambda y, x: 1 / (1 + x * x),
    "sinh": lambda y, x: np.cosh(x),
    "cosh": lambda y, x: np.sinh(x),
    "tanh": lambda y, x: np.cosh(x) ** -2,
    "arcsinh": lambda y, x: 1 / np.cosh(y),
    "arccosh": lambda y, x: 1 / np.sinh(y),
    "arctanh": lambda y, x: 1 / (1 - x * x),
    **dict.fromkeys(["deg2rad", "radians"], lambda y, x: np.pi / 180),
    **dict.fromkeys(["rad2deg", "degrees"], lambda y, x: 180 / np.pi),
    "erf": lambda y, x: _BELL * np.exp(-x * x),
    "erfc": lambda y, x: -_BELL * np.exp(-x * x),
    "ndtr": lambda y, x: np.exp(-x * x / 2) / (2 * np.pi) ** 0.5,
    "expit": lambda y, x: y * _special("expit")(-x),
    "gamma": lambda y, x: y * _special("psi")(x),
    "gammaln": lambda y, x: _special("psi")(x),
}
STEPS = frozenset("ceil floor floor_divide rint spacing trunc".split())  # flat almost everywhere


def elementwise(run: Any, ufunc: Any, args: tuple[Any, ...]) -> Any:
    """The result of a ufunc; NotImplemented if its slope is not known."""
    args = tuple([each if type(each) is Tracked else as_tracked(each) for each in args])
    values = [
        each.value
        if type(each) is Tracked
        else np.asarray(each)
        if type(each) in (list, tuple)
        else plain(each)
        for each in args
    ]
    active, name = [at for at, each in enumerate(args) if is_active(each)], ufunc.__name__
    slopes = SLOPES.get(name)
    if active and slopes is None and (name in _NOT_ANALYTIC or name == "matmul"):
        return _NOT_ANALYTIC.get(name, _matmul)(run, *args)
    result = ufunc(*values)
    if not active or (slopes is None and (name in STEPS or not _is_inexact(result))):
        if active:
            run.note_decision(result)
        return run.constant(result)
    if slopes is None:
        return NotImplemented
    slopes = slopes if type(slopes) is tuple else (slopes,)
    terms = [Scaled(_sources(args[at], result), slopes[at](result, *values)) for at in active]
    found = Tracked(run, result, slots := run.tape.record(result, terms))
    if isinstance(result, Array) and result.size:
        found.memory.consecutive = slots
    return found


def _sources(argument: Any, result: Any) -> Any:
    """Most arguments are temporaries, whose slots need no copy and no scatter."""
    slots = argument.slots
    if slots is argument.memory.consecutive and slots.shape == result.shape:
        return slice(slots.flat[0], slots.flat[0] + slots.size)
    return _kept(slots)


def _is_inexact(result: Any) -> bool:
    return type(result) is tuple or np.result_type(result).kind in "fc"


def linear(value: Any, *terms: tuple[Any, Callable[[Array], Any], Callable[[Array], Any]]) -> Any:
    """A value that is linear in each of some arguments, given as (argument, push, pull)."""
    live = [(each, push, pull) for each, push, pull in terms if is_active(each)]
    run = next(each.run for each, _, _ in terms if isinstance(each, Tracked))
    if not live:
        return run.constant(value)
    maps = [
        Linear(_kept(each.slots), push, pull, each.dtype.kind != "c") for each, push, pull in live
    ]
    return Tracked(run, value, run.tape.record(value, maps))


def _absolute(run: Any, x: Tracked) -> Any:
    value = np.absolute(x.value)
    unit = np.where(value == 0, 0, x.value / value)
    return linear(value, (x, lambda t: (t * unit.conj()).real, lambda g: g * unit))


def _conjugate(run: Any, x: Tracked) -> Any:
    return linear(np.conjugate(x.value), (x, np.conjugate, np.conjugate))


def _sign(run: Any, x: Tracked) -> Any:
    if x.dtype.kind == "c":
        return x / abs(x)
    run.note_decision(value := np.sign(x.value))
    return run.constant(value)


_NOT_ANALYTIC = {"absolute": _absolute, "conjugate": _conjugate, "sign": _sign}


def _matmul(run: Any, first: Any, second: Any) -> Any:
    a, b = np.array(plain(first)), np.array(plain(second))
    # With vectors as matrices of one row or column.
    wide_a, wide_b = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
    value = a @ b
    shape = (
        *np.broadcast_shapes(wide_a.shape[:-2], wide_b.shape[:-2]),
        wide_a.shape[-2],
        wide_b.shape[-1],
    )

    def pull_first(g: Array) -> Array:
        found = g.reshape(shape) @ wide_b.conj().swapaxes(-1, -2)
        return found[..., 0, :] if a.ndim == 1 else found

    def pull_second(g: Array) -> Array:
        found = wide_a.conj().swapaxes(-1, -2) @ g.reshape(shape)
        return found[..., 0] if b.ndim == 1 else found

    return linear(
        value, (first, lambda t: t @ b, pull_first), (second, lambda t: a @ t, pull_second)
    )


def scatter_add(places: Array, terms: Any, size: int) -> Any:
    """A vector of this size, with the sum of the terms at each place."""

    def add(values: Array) -> Array:
        np.add.at(total := np.zeros(size, values.dtype), places, values)
        return total

    return (
        linear(add(terms.value), (terms, add, lambda g: g[places]))
        if isinstance(terms, Tracked)
        else add(terms)
    )
