"""Initial value problems. The gradient is that of the exact solution, whatever the call's tolerance.

A tight solve chooses the steps, and each is then taken again on the tape: by an explicit
Runge-Kutta rule, or for a stiff problem by Radau's implicit one.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np

from .calls import LibraryCall, adopted, handles, tracked
from .solvers import continuous, root_of, solved, variable, with_args
from .tape import Array
from .tracked import leaves, plain

_TOLERANCE, _MAX_EXPLICIT_STEPS, _MIN_STEPS = 1e-7, 3000, 20
_ROOT = 6**0.5
_RADAU_TIMES = np.array([(4 - _ROOT) / 10, (4 + _ROOT) / 10, 1])
_RADAU = (_RADAU_TIMES[:, None] ** np.arange(1, 4) / np.arange(1, 4)) @ np.linalg.inv(
    np.vander(_RADAU_TIMES, increasing=True)
)


class _Trajectory:
    def __init__(
        self,
        run: Any,
        change: Callable[[Any, Any], Any],
        span: Any,
        start: Any,
        sizes: Array,
        max_step: float,
    ) -> None:
        """`sizes` are typical of each component."""
        self.run, self.origin, self.start = (
            run,
            span[0],
            tracked(run, start).ravel() * np.float64(1),
        )
        self.change = lambda t, y: tracked(run, change(t, y)).flatten()
        self._choose_steps(plain(span), np.where(sizes > 0, sizes, sizes.max() or 1), max_step)
        if self.start.dtype.kind != "c":
            continuous(run, lambda t: self.change(t, variable(run, self.state(t))), self.steps)

    def _choose_steps(self, span: Any, sizes: Array, max_step: float) -> None:
        """The solve carries a small disturbance along, or at an equilibrium it would take huge steps."""
        from scipy.integrate import DOP853, OdeSolution, Radau

        count, length = len(sizes), abs(span[1] - span[0])

        def change(t: float, both: Array) -> Array:
            y, disturbance = both[:count], both[count:]
            share = 1e-6 / max(np.abs(disturbance / sizes).max(), 1e-6)
            with self.run.tape.paused():
                here, there = (
                    self.change(t, self.run.constant(each)).value
                    for each in (y.copy(), y + share * disturbance)
                )
            return np.concatenate([here, np.nan_to_num((there - here) / share)])

        start, tolerances = (
            np.concatenate([self.start.value, sizes]),
            np.concatenate([sizes * _TOLERANCE / 100, sizes * 1e-4]),
        )
        for method in (DOP853, Radau):
            solver = method(
                change,
                span[0],
                start,
                span[1],
                min(max_step, length / _MIN_STEPS) or np.inf,
                np.repeat([_TOLERANCE, 1e-4], count),
                tolerances,
            )
            steps, pieces = [solver.t], []
            while solver.status == "running" and (
                method is Radau or len(steps) < _MAX_EXPLICIT_STEPS
            ):
                if solver.step() is None:
                    steps.append(solver.t)
                    pieces.append(solver.dense_output())
            if solver.status == "finished":
                solution = OdeSolution(steps, pieces)
                self.steps, self.method, self.state = steps, method, lambda t: solution(t)[:count]  # noqa: B023
                return
        self.run.refuse("an ODE cannot be solved to the tolerance that its gradient needs")

    def at(self, times: Any) -> Any:
        """The states at these times, in rows."""
        times, sign = (
            list(tracked(self.run, times).ravel()),
            np.sign(self.steps[-1] - self.steps[0]) or 1,
        )
        last = max(sign * plain(each) for each in times)
        stops = [(each, None) for each in self.steps[1:] if sign * each < last] + [
            (each, at) for at, each in enumerate(times)
        ]
        stops.sort(key=lambda stop: sign * plain(stop[0]))
        step = self._explicit if hasattr(self.method, "B") else self._implicit
        state, rows = self.start, [self.start] * len(times)
        for (before, _), (after, at) in pairwise([(self.origin, None), *stops]):
            state = step(before, after - before, state)
            if at is not None:
                rows[at] = state
        return np.stack(rows)

    def crossings(self, event: Callable[[Any, Any], Any], times: Array) -> tuple[Any, Any]:
        """The times and states at which an event's function is zero."""

        def crossing(time: float, state: Any) -> tuple[Any, Any]:
            slope = self.change(time, state.copy()).value
            moving = root_of(self.run, lambda t: event(t, state + slope * (t - time)), time)
            return moving, state + slope * (moving - time)

        found, states = zip(*map(crossing, times, self.at(times)), strict=True)
        return tracked(self.run, found), np.stack(states)

    def _explicit(self, time: Any, length: Any, state: Any) -> Any:
        stages = [self.change(time, state.copy())]
        for at, (weights, share) in enumerate(
            zip(self.method.A[1:], self.method.C[1:], strict=True), 1
        ):
            stages.append(
                self.change(
                    time + share * length, state + length * (weights[:at] @ np.stack(stages))
                )
            )
        return state + length * (self.method.B @ np.stack(stages))

    def _implicit(self, time: Any, length: Any, state: Any) -> Any:
        times = [time + share * length for share in _RADAU_TIMES]

        def residual(stages: Any) -> Any:
            changes = np.stack(
                [self.change(*each) for each in zip(times, stages.copy(), strict=True)]
            )
            return state + length * (_RADAU @ changes) - stages

        return root_of(self.run, residual, np.stack([self.state(each) for each in plain(times)]))[
            -1
        ]


@handles("solve_ivp", "scipy.integrate", always=True)
def _solve_ivp(call: LibraryCall) -> Any:
    arguments, run, result = call.arguments, call.run, solved(call)
    if run.tape.is_paused:
        return run.constant(result)
    if result.status < 0 or arguments["vectorized"]:
        run.refuse("`solve_ivp` failed, or is vectorized")
    (start, stop), max_step = arguments["t_span"], arguments["options"].get("max_step", np.inf)
    if result.status == 1:  # an event stopped it
        stop = max(np.concatenate(result.t_events), key=lambda time: abs(time - plain(start)))
    sizes = np.abs(np.column_stack([result.y, plain(arguments["y0"])])).max(1)
    change = with_args(call, arguments["fun"])
    trajectory = _Trajectory(run, change, [start, stop], arguments["y0"], sizes, plain(max_step))
    for at, event in enumerate(leaves(arguments["events"]) if result.t_events else ()):
        if len(times := result.t_events[at]):
            moving, states = trajectory.crossings(with_args(call, event), times)
            if result.status == 1 and times[-1] == plain(stop):
                stop = moving[-1]
            result.t_events[at] = adopted(run, times, moving)
            result.y_events[at] = adopted(run, result.y_events[at], states)
    if len(result.t):
        asked = arguments["t_eval"]
        times = [start, *result.t[1:-1], stop] if asked is None else asked[: len(result.t)]
        result.y = adopted(run, result.y, trajectory.at(times).T)
        result.t = adopted(run, result.t, tracked(run, times))
    if (dense := result.sol) is not None:
        result.sol = lambda t: adopted(
            run, dense(plain(t)), trajectory.at(t).T.reshape(-1, *np.shape(plain(t)))
        )
    return result


@handles("odeint", "scipy.integrate", always=True)
def _odeint(call: LibraryCall) -> Any:
    arguments, run, result = call.arguments, call.run, solved(call)
    if run.tape.is_paused:
        return run.constant(result)
    function, times = with_args(call, arguments["func"]), tracked(run, arguments["t"])
    change = function if arguments["tfirst"] else lambda t, y: function(y, t)
    states = result[0] if arguments["full_output"] else result
    trajectory = _Trajectory(
        run,
        change,
        [times[0], times[-1]],
        arguments["y0"],
        np.abs(states).max(0),
        arguments["hmax"] or np.inf,
    )
    found = adopted(run, states, trajectory.at(times))
    return (found, result[1]) if arguments["full_output"] else found
