"""Roots, minima and integrals. The solver runs on plain numbers, and the gradient comes from the
equation that its result satisfies, since the callback may read tracked values from anywhere."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np

from .calls import LibraryCall, Lost, adopted, handles, is_number, key_of, tracked
from .tape import Array
from .tracked import Tracked, each_leaf, is_active, leaves, plain
from .ufuncs import linear


def solved(call: LibraryCall, **changes: Any) -> Any:
    """The solver's own result."""
    run = call.run

    def for_solver(leaf: Any) -> Any:
        if not callable(leaf) or isinstance(leaf, type):
            return plain(leaf)

        def callback(*args: Any, **kwargs: Any) -> Any:
            return plain(leaf(*run.constant(args), **kwargs))

        vars(callback).update(getattr(leaf, "__dict__", {}), __wrapped__=leaf)
        return callback

    with run.tape.paused():
        return call.function(
            *each_leaf(for_solver, call.args), **each_leaf(for_solver, call.kwargs | changes)
        )


def with_args(call: LibraryCall, function: Callable[..., Any]) -> Callable[..., Any]:
    args = call.arguments.get("args")
    args = () if args is None else args if isinstance(args, tuple) else (args,)
    return lambda *first: function(*first, *args, **call.arguments.get("kwargs") or {})


def variable(run: Any, value: Any) -> Tracked:
    """The value in slots of its own."""
    value = np.array(value, np.result_type(value, float))
    value = value if value.ndim else value[()]
    return Tracked(run, value, run.tape.record(value, []))


def root_of(run: Any, residual: Callable[[Any], Any], solution: Any) -> Any:
    """The implicit function theorem: the root moves by -J^-1 times the change of the residual."""
    if np.iscomplexobj(solution):
        run.refuse("a solver works on complex numbers")
    since, unknown = run.tape.mark().step, variable(run, solution)
    slots = np.array(unknown.slots)
    found = tracked(run, residual(unknown)).ravel()
    return _moving(
        run, found, run.tape.jacobian(found.slots, slots, since), np.array(solution, float)
    )


def _moving(run: Any, residual: Any, slopes: Array, solution: Array) -> Any:
    try:
        inverse = -np.linalg.inv(slopes)
    except np.linalg.LinAlgError:
        run.refuse("a solver's result is not isolated, since its equation is singular there")
    step = np.abs(inverse @ plain(residual)).max(initial=0)
    if not step <= 0.01 * np.abs(solution).max(initial=0) + 1e-4:
        run.refuse("a solver has not converged")
    return linear(
        solution if solution.ndim else solution[()],
        (residual, lambda t: inverse @ t, lambda g: inverse.T @ np.ravel(g)),
    )


def minimum_of(run: Any, objective: Callable[[Any], Any], solution: Any, bounds: Any) -> Any:
    """The root of the gradient, in the coordinates that no bound holds.

    The tape has first derivatives only, so the second in the unknowns is a central difference.
    """
    if any(map(is_active, leaves(bounds))):
        run.refuse("a solver's bounds need a gradient")
    point = np.array(solution, float).ravel()
    low, high = (
        np.broadcast_to(np.nan_to_num(np.array(each, float), nan=fill), point.shape)
        for each, fill in zip(plain(bounds), (-np.inf, np.inf), strict=True)
    )
    size = np.abs(point).max()
    steps = 1e-5 * np.fmax(np.abs(point), 0.1 * size if size > 1e-4 else 0.01)
    free = np.flatnonzero((point - low > 3 * steps) & (high - point > 3 * steps))

    def probe(at: Array) -> tuple[Any, Array]:
        since, unknown = run.tape.mark().step, variable(run, at.reshape(np.shape(solution)))
        slots = np.array(unknown.slots)
        value = tracked(run, objective(unknown)).ravel()
        return value[0], run.tape.jacobian(value.slots, slots, since)[0, free]

    gradient, hessian = [], []
    for at in free:
        (up, up_slopes), (down, down_slopes) = (
            probe(point + sign * steps * (np.arange(len(point)) == at)) for sign in (1, -1)
        )
        gradient.append((up - down) / (2 * steps[at]))
        hessian.append((up_slopes - down_slopes) / (2 * steps[at]))
    found = tracked(run, point)
    if len(free):
        found[free] = _moving(run, tracked(run, gradient), np.array(hessian), point[free])
    return found.reshape(np.shape(solution))[()]


def _with_fields(call: LibraryCall, result: Any, **fields: Any) -> Any:
    """A solver's record, with these fields tracked and its other numbers unusable."""
    for name, value in result.items():
        if name in fields:
            result[name] = adopted(call.run, value, fields[name])
        elif is_number(value) or name == "hess_inv":
            result[name] = Lost(call.run, f"`.{name}` of `{key_of(call.function)}`")
    return result


@handles(
    "bisect brenth brentq fsolve newton ridder toms748 fixed_point", "scipy.optimize", always=True
)
def _root(call: LibraryCall) -> Any:
    result, function = solved(call), with_args(call, next(iter(call.arguments.values())))
    residual = (lambda x: function(x) - x) if call.function.__name__ == "fixed_point" else function
    if not isinstance(result, tuple):
        return root_of(call.run, residual, result)
    others = [
        Lost(call.run, "a solver's record")
        if isinstance(each, dict) or hasattr(each, "root")
        else each
        for each in result[1:]
    ]
    return root_of(call.run, residual, result[0]), *others


@handles("root root_scalar", "scipy.optimize", always=True)
def _root_record(call: LibraryCall) -> Any:
    result, function = solved(call), with_args(call, next(iter(call.arguments.values())))
    gives_slope = call.arguments.get("jac") is True or call.arguments.get("fprime") is True
    name = "x" if "x" in result else "root"
    found = root_of(call.run, (lambda x: function(x)[0]) if gives_slope else function, result[name])
    return _with_fields(call, result, **{name: found, "fun": np.zeros_like(result.get("fun", 0.0))})


def _low_and_high(bounds: Any, in_pairs: bool) -> Any:
    if hasattr(bounds, "lb"):
        return bounds.lb, bounds.ub
    return (
        (None, None) if bounds is None else tuple(zip(*bounds, strict=True)) if in_pairs else bounds
    )


@handles("minimize minimize_scalar", "scipy.optimize", always=True)
def _minimize(call: LibraryCall) -> Any:
    arguments = call.arguments
    if arguments.get("constraints"):
        return NotImplemented
    result, function = solved(call), with_args(call, arguments["fun"])
    objective = (lambda x: function(x)[0]) if arguments.get("jac") is True else function
    found = minimum_of(
        call.run, objective, result.x, _low_and_high(arguments["bounds"], "x0" in arguments)
    )
    return _with_fields(call, result, x=found, fun=tracked(call.run, objective(found)).ravel()[0])


@handles("least_squares", "scipy.optimize", always=True)
def _least_squares(call: LibraryCall) -> Any:
    if call.arguments["loss"] != "linear":
        return NotImplemented
    result, function = solved(call), with_args(call, call.arguments["fun"])

    def cost(x: Any) -> Any:
        return (tracked(call.run, function(x)) ** 2).sum() / 2

    found = minimum_of(call.run, cost, result.x, _low_and_high(call.arguments["bounds"], False))
    return _with_fields(
        call, result, x=found, fun=tracked(call.run, function(found)).ravel(), cost=cost(found)
    )


@handles("curve_fit", "scipy.optimize", always=True)
def _curve_fit(call: LibraryCall) -> Any:
    arguments, run = call.arguments, call.run
    x, y = (tracked(run, arguments[name]) for name in ("xdata", "ydata"))
    sigma = tracked(run, 1.0 if arguments["sigma"] is None else arguments["sigma"])
    if sigma.ndim > 1 or arguments["kwargs"].get("loss", "linear") != "linear":
        return NotImplemented
    fitted, *others = solved(call)
    bounds = _low_and_high(arguments["bounds"], False)
    found = minimum_of(
        run, lambda p: (((arguments["f"](x, *p) - y) / sigma) ** 2).sum(), fitted, bounds
    )
    return found, *[Lost(run, "`curve_fit`'s covariance") for _ in others]


def continuous(run: Any, function: Callable[[float], Any], times: Any) -> None:
    """Refuse a callback that jumps where a tracked value decides: the jump's move has a gradient too."""

    def look(time: float) -> tuple[list[bytes], Array]:
        mark, run.decisions = run.tape.mark(), []
        value = np.array(plain(function(time)))
        decisions, run.decisions = run.decisions, None
        run.tape.rewind(mark)
        return decisions, value

    seen = [(time, *look(time)) for time in times]
    size = np.max([np.abs(value) for _, _, value in seen], 0)
    for before, after in pairwise(seen):
        for _ in range(40 * (before[1] != after[1])):
            middle = ((before[0] + after[0]) / 2, *look((before[0] + after[0]) / 2))
            before, after = (middle, after) if middle[1] == before[1] else (before, middle)
        if before[1] != after[1] and (np.abs(before[2] - after[2]) > 1e-6 * size).any():
            run.refuse("a function that a solver integrates jumps at a place that needs a gradient")


@handles("quad", "scipy.integrate", always=True)
def _quad(call: LibraryCall) -> Any:
    """The same sum on the tape: Gauss's rule, on the intervals that `quad` chose."""
    arguments, run = call.arguments, call.run
    if arguments["weight"] is not None or arguments["complex_func"] or arguments["full_output"]:
        return NotImplemented
    value, error, record, *_ = solved(call, full_output=1)
    function, start, stop = with_args(call, arguments["func"]), arguments["a"], arguments["b"]
    sign = 1 if start <= stop else -1
    low, high = (start, stop) if sign > 0 else (stop, start)
    ends = np.sort(
        np.concatenate([record[side][: record["last"]] for side in ("alist", "blist")])
    ).reshape(-1, 2)

    def integrand(u: float) -> Any:
        """Over the unit interval, onto which `quad` also maps an infinite one."""
        if np.isfinite([plain(low), plain(high)]).all():
            return function(low + u * (high - low)) * (high - low)
        away = (1 - u) / u
        places = (
            [low + away]
            if np.isfinite(plain(low))
            else [high - away]
            if np.isfinite(plain(high))
            else [away, -away]
        )
        return sum(map(function, places)) / u**2

    if len(ends) and np.isfinite([plain(low), plain(high)]).all():
        ends = (ends - plain(low)) / (plain(high) - plain(low))

    nodes, weights = np.polynomial.legendre.leggauss(32)
    for _ in range(4):
        places = (ends[:, :1] + np.diff(ends) * (nodes + 1) / 2).ravel()
        total = sign * (
            tracked(run, [integrand(u) for u in places.tolist()])
            @ (np.diff(ends) * weights / 2).ravel()
        )
        if abs(plain(total) - value) <= 1e-6 * abs(value) + 10 * error:
            continuous(run, integrand, places[::8].tolist() + places[-1:].tolist())
            return adopted(run, value, total), error
        # A change of variable that flattens the ends of each interval, where a singularity may sit.
        nodes, weights = np.sin(np.pi / 2 * nodes), weights * np.pi / 2 * np.cos(np.pi / 2 * nodes)
    run.refuse("`quad` has a singularity that its gradient cannot resolve")
