"""Twins of NumPy calls, written on tracked arrays. One counts only if its value is the real call's."""

import math
from typing import Any

import numpy as np

from .calls import LibraryCall, composite, handles
from .tracked import Tracked, as_tracked, leaves, plain
from .ufuncs import linear, scatter_add


@handles("real imag", always=True)
def _part(call: LibraryCall) -> Any:
    x = as_tracked(call.args[0])
    if not isinstance(x, Tracked) or x.dtype.kind != "c":
        return x if call.function is np.real else call.run.constant(call.value)
    unit = 1 if call.function is np.real else 1j
    part = linear(call.value.copy(), (x, call.function, lambda g: g * unit))
    if isinstance(plain(part), np.ndarray):
        part.value.flags.writeable = False  # the real one is a view, so a write would be lost
    return part


@composite("sum")
def _sum(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
    kept, shape = np.sum(a.value, axis, keepdims=True), a.shape
    value = kept if keepdims else np.sum(a.value, axis)
    return linear(
        value,
        (a, lambda t: np.sum(t, axis), lambda g: np.broadcast_to(np.reshape(g, kept.shape), shape)),
    )


@composite("cumsum")
def _cumsum(a: Any, axis: Any = None, dtype: Any = None) -> Any:
    a, axis = (a.flatten(), 0) if axis is None else (a, axis)
    return linear(
        np.cumsum(a.value, axis),
        (a, lambda t: np.cumsum(t, axis), lambda g: np.flip(np.flip(g, axis).cumsum(axis), axis)),
    )


@composite("mean")
def _mean(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
    total = _sum(a, axis, keepdims=keepdims)
    return total * (np.size(total) / a.size)


@composite("var")
def _var(a: Any, axis: Any = None, *, ddof: float = 0, keepdims: bool = False) -> Any:
    total = _sum(abs(a - _mean(a, axis, keepdims=True)) ** 2, axis, keepdims=keepdims)
    return total / (a.size / np.size(total) - ddof)


@composite("std")
def _std(a: Any, axis: Any = None, *, ddof: float = 0, keepdims: bool = False) -> Any:
    return _var(a, axis, ddof=ddof, keepdims=keepdims) ** 0.5


def _extreme(find: Any) -> Any:
    def twin(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
        chosen = a.value == find(a.value, axis, keepdims=True)  # ties share the gradient
        return _sum(
            np.where(chosen, a, 0) / chosen.sum(axis, keepdims=True), axis, keepdims=keepdims
        )

    return twin


composite("max amax nanmax")(_extreme(np.nanmax))
composite("min amin nanmin")(_extreme(np.nanmin))


@composite("median")
def _median(a: Any, axis: Any = None) -> Any:
    ordered = np.sort(a, axis)
    count = ordered.shape[axis or 0]
    return np.take(ordered, [(count - 1) // 2, count // 2], axis or 0).mean(axis or 0)


@composite("clip")
def _clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    low, high = min if a_min is None else a_min, max if a_max is None else a_max
    a = a if low is None else np.where(a < low, low, a)
    return a if high is None else np.where(a > high, high, a)


@composite("nan_to_num")
def _nan_to_num(x: Any, **replacements: Any) -> Any:
    return np.where(np.isfinite(x), x, np.nan_to_num(x.value, **replacements))


@composite("dot")
def _dot(a: Any, b: Any) -> Any:
    return (
        a * b
        if 0 in (np.ndim(a), np.ndim(b))
        else np.matmul(a, b)
        if np.ndim(b) < 3
        else NotImplemented
    )


composite("vdot")(lambda a, b: np.ravel(a).conj() @ np.ravel(b))
composite("inner")(lambda a, b: _dot(a, np.transpose(b)))
composite("trace")(
    lambda a, offset=0, axis1=0, axis2=1: np.diagonal(a, offset, axis1, axis2).sum(-1)
)
composite("angle")(lambda z, deg=False: np.arctan2(z.imag, z.real) * (180 / np.pi if deg else 1))
composite("bincount")(
    lambda x, weights, minlength=0: scatter_add(plain(x), weights, max(minlength, np.max(x) + 1))
)


@composite("norm", "numpy.linalg")
@composite("norm", "scipy.linalg")
def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    of_matrices = isinstance(axis, tuple) or (axis is None and x.ndim > 1)
    if ord is None or ord == "fro" or (ord == 2 and not of_matrices):
        squares = _sum(abs(x) ** 2, axis, keepdims=keepdims)
        return np.where(squares == 0, 0, squares) ** 0.5  # no slope at the origin, as in torch
    if of_matrices or not 0 < ord < np.inf:
        return (
            np.max(abs(x), axis, keepdims=keepdims)
            if ord == np.inf and not of_matrices
            else NotImplemented
        )
    return _sum(abs(x) ** ord, axis, keepdims=keepdims) ** (1 / ord)


@composite("interp")
def _interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Any:
    xp, fp = (each if isinstance(each, Tracked) else np.asarray(each) for each in (xp, fp))
    at = np.clip(np.searchsorted(plain(xp), plain(x), "right") - 1, 0, len(xp) - 2)
    inside = fp[at] + (x - xp[at]) * (fp[at + 1] - fp[at]) / (xp[at + 1] - xp[at])
    inside = np.where(x > xp[-1], fp[-1] if right is None else right, inside)
    return np.where(x < xp[0], fp[0] if left is None else left, inside)


@composite("logsumexp", "scipy.special")
def _logsumexp(a: Any, axis: Any = None, b: Any = None, keepdims: bool = False) -> Any:
    top = np.max(plain(a), axis, keepdims=True)
    found = np.log(np.sum(np.exp(a - top) * (1 if b is None else b), axis, keepdims=True)) + top
    return found if keepdims else np.squeeze(found, axis)


composite("softmax", "scipy.special")(
    lambda x, axis=None: np.exp(x - _logsumexp(x, axis, keepdims=True))
)
composite("log_softmax", "scipy.special")(
    lambda x, axis=None: x - _logsumexp(x, axis, keepdims=True)
)


@composite("trapezoid trapz", "numpy")
@composite("trapezoid", "scipy.integrate")
def _trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Any:
    return np.sum(_strips(y, x, dx, axis), -1)


@composite("cumulative_trapezoid", "scipy.integrate")
def _cumulative_trapezoid(
    y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1, initial: Any = None
) -> Any:
    sums = np.cumsum(_strips(y, x, dx, axis), -1)
    return np.moveaxis(sums if initial is None else np.insert(sums, 0, 0, -1), -1, axis)


def _strips(y: Any, x: Any, dx: Any, axis: int) -> Any:
    y, x = np.moveaxis(y, axis, -1), x if np.ndim(x) < 2 else np.moveaxis(x, axis, -1)
    return (y[..., 1:] + y[..., :-1]) / 2 * (dx if x is None else np.diff(x))


@composite("cdist", "scipy.spatial.distance")
def _cdist(XA: Any, XB: Any, metric: str = "euclidean") -> Any:
    if metric not in ("euclidean", "sqeuclidean"):
        return NotImplemented
    gaps = XA[:, None] - XB[None]
    return np.linalg.norm(gaps, axis=-1) if metric == "euclidean" else np.sum(gaps**2, -1)


@composite("pdist", "scipy.spatial.distance")
def _pdist(X: Any, metric: str = "euclidean") -> Any:
    square = _cdist(X, X, metric)
    return square if square is NotImplemented else square[np.triu_indices(len(X), 1)]


for _ufunc, _twin in {
    "add": np.sum,
    "multiply": np.prod,
    "maximum": np.max,
    "minimum": np.min,
}.items():
    composite(f"{_ufunc}.reduce", "")(
        lambda a, axis=0, *, twin=_twin, keepdims=False: twin(a, axis, keepdims=keepdims)
    )
composite("add.accumulate", "")(lambda a, axis=0: np.cumsum(a, axis))


@handles("maximum.accumulate minimum.accumulate", "")
def _running(call: LibraryCall) -> Any:
    a, axis = as_tracked(call.args[0]), call.kwargs.get("axis", (*call.args, 0)[1])
    places = np.where(a.value == call.value, np.indices(a.shape)[axis], 0)
    return np.take_along_axis(a, np.maximum.accumulate(places, axis), axis)


@handles(
    " ".join(
        f"{name}.outer"
        for name in "add subtract multiply divide hypot maximum minimum power".split()
    ),
    "",
)
def _outer(call: LibraryCall) -> Any:
    a, b = map(as_tracked, call.args)
    return call.function.__self__(np.reshape(a, (*np.shape(a), *[1] * np.ndim(b))), b)


# The `math` and `cmath` modules' names for ufuncs.
_RENAMED = {
    "pow": "power",
    "phase": "angle",
    **{f"a{name}": f"arc{name}" for name in "sin cos tan tan2 sinh cosh tanh".split()},
}
_SAME = """cbrt copysign cos cosh degrees exp exp2 expm1 fabs fmod log10 log1p log2 radians sin
    sinh sqrt tan tanh"""


@handles(f"{_SAME} {' '.join(_RENAMED)}", "math")
@handles(f"{_SAME} {' '.join(_RENAMED)}", "cmath")
def _math(call: LibraryCall) -> Any:
    name, args = call.function.__name__, call.args
    return getattr(np, _RENAMED.get(name, name))(
        *[each + 0j if call.function.__module__ == "cmath" else each for each in args]
    )


composite("log", "math")(lambda x, base=math.e: np.log(x) / np.log(base))
composite("log", "cmath")(lambda x, base=math.e: np.log(x + 0j) / np.log(base))
composite("hypot", "math")(lambda *sides: np.linalg.norm(as_tracked(sides)))
composite("dist", "math")(lambda p, q: np.linalg.norm(np.subtract(p, q)))


@handles("fsum prod", "math", always=True)
def _fold(call: LibraryCall) -> Any:
    items = list(call.args[0])  # a generator hides what it yields
    if not any(isinstance(each, Tracked) for each in leaves(items)):
        return call.function(items, **call.kwargs)
    return sum(items) if call.function is math.fsum else math.prod(items, **call.kwargs)


@handles("erf erfc gamma lgamma", "math")
def _special(call: LibraryCall) -> Any:
    import scipy.special

    return getattr(scipy.special, call.function.__name__.replace("lgamma", "gammaln"))(*call.args)


@handles("Generator.normal RandomState.normal", "numpy.random")
def _normal(call: LibraryCall) -> Any:
    """The same standard draw, shifted and scaled."""
    given = dict(zip(("loc", "scale"), call.args, strict=False)) | call.kwargs
    loc, scale = (as_tracked(given.get(name, each)) for name, each in (("loc", 0), ("scale", 1)))
    return call.with_gradient_of(loc + scale * np.divide(call.value - plain(loc), plain(scale)))
