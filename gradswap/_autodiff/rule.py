"""The `autodiff` rule."""

import inspect
from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gradswap._arguments.arrays import dense, to_array
from gradswap._errors import GradSwapError
from gradswap._protocol.call import Call
from gradswap._protocol.rule import Rule
from gradswap._rules.written import load_rule

from .calls import tracked
from .escapes import places_written
from .run import Run
from .sparse import Sparse
from .tape import Array
from .tracked import Tracked, plain


class Trace(NamedTuple):
    """A finished run, with the slots of its inputs and outputs by path."""

    run: Run
    inputs: dict[str, Array]
    outputs: dict[str, Array]

    def pull(self, upstream: dict[str, Array]) -> dict[str, Array]:
        with self.run.running():
            gradients = self.run.tape.pull(
                [(self.outputs[path], each) for path, each in upstream.items()]
            )
        return {path: gradients[slots] for path, slots in self.inputs.items()}

    def push(self, tangents: dict[str, Array]) -> dict[str, Array]:
        with self.run.running():
            found = self.run.tape.push(
                [(self.inputs[path], each) for path, each in tangents.items()]
            )
        return {path: found[slots] for path, slots in self.outputs.items()}


def inputs_of(run: Run, arrays: dict[str, Array]) -> tuple[dict[str, Tracked], dict[str, Array]]:
    """The arrays, tracked, and their slots before the code can overwrite them."""
    slots = {path: run.tape.record(array, []) for path, array in arrays.items()}
    return {path: Tracked(run, array, slots[path].copy()) for path, array in arrays.items()}, slots


@dataclass(frozen=True, eq=False, repr=False)
class Autodiff(Rule):
    """The true gradient of NumPy and SciPy code, unedited.

    >>> import numpy as np, torch, gradswap
    >>> @gradswap.grad_from(gradswap.autodiff, numpy=True)
    ... def decay(rate):
    ...     amounts = np.ones(4)
    ...     for step in range(1, 4):
    ...         amounts[step] = amounts[step - 1] * (1 - rate)
    ...     return amounts[-1]
    >>> torch.func.grad(decay)(torch.tensor(0.5))
    tensor(-0.7500)

    The value comes from one plain call. For the gradient the code runs once more, on tracked arrays.
    A library call with no known derivative gets finite differences of that call alone, and
    `autodiff(max_calls=...)` bounds their number. A decorated function inside keeps its own rule.
    """

    __module__ = "gradswap"
    max_calls: int = 100_000

    def __call__(self, *, max_calls: int) -> "Autodiff":
        return Autodiff(max_calls)

    def traits(self) -> Rule.Traits:
        return Rule.Traits(name="autodiff", flat=True, derivative=True)

    def vjp(self, call: Call, grad_output: dict[str, Tensor], wanted: set[str]) -> dict[str, Any]:
        return self._trace(call, wanted).pull(
            {path: call.hand_over(each) for path, each in grad_output.items()}
        )

    def jvp(self, call: Call, tangents: dict[str, Tensor]) -> dict[str, Any]:
        moved = {path: call.hand_over(each) for path, each in tangents.items() if each.any()}
        return self._trace(call, set(moved)).push(moved)

    def explain(self, call: Call) -> str:
        try:
            fallbacks = self._trace(
                call, {path for path, each in call.served.items() if each.requires_grad}
            ).run.fallbacks
        except GradSwapError:  # the gradient's own finding gives it
            return ""
        costs: Counter[str] = Counter()
        for name, place, calls in fallbacks:
            costs[f"`{name}` at {place}"] += calls
        return (
            "; ".join(
                f"differences of {what}, about {calls:,} calls"
                for what, calls in costs.most_common()
            )
            or "no call needs differences"
        )

    def _trace(self, call: Call, paths: set[str]) -> Trace:
        if not call.numpy:
            raise GradSwapError(f"{call.title}: autodiff is for NumPy code. Pass numpy=True.")
        if (key := frozenset(paths)) not in call.cache:
            point = {path: call.hand_over(dense(call.tensors[path])) for path in sorted(paths)}
            nearby = {path: _nudged(each) for path, each in point.items()}
            trace, values = self._replay(call, point)
            for path, output in call.outputs.items():
                _require_same(values[path], output, call.title)
            if trace.run.has_spoiled:  # a pass over the tape raises if the result depends on those
                rng = np.random.default_rng(0)
                trace.pull({path: rng.normal(size=each.shape) for path, each in values.items()})
            if trace.run.has_decided:
                self._require_no_cache(call, trace.run, nearby)
            call.cache[key] = trace
        return call.cache[key]

    def _replay(self, call: Call, point: dict[str, Array]) -> tuple[Trace, dict[str, Array]]:
        run = Run(call.title, call.function, self.max_calls)
        changes, slots = inputs_of(run, point)
        with run.running():
            outputs = {
                path: tracked(run, each.toarray() if isinstance(each, Sparse) else each)
                for path, each in call.floating(call.variant(changes, run.lifted).exact()).items()
            }
        trace = Trace(run, slots, {path: each.slots.copy() for path, each in outputs.items()})
        return trace, plain(outputs)

    def _require_no_cache(self, call: Call, run: Run, nearby: dict[str, Array]) -> None:
        """A cache answers with constants. It gives itself away by being filled for another input."""
        try:
            other = self._replay(call, nearby)[0].run
        except GradSwapError:  # outside the function's domain
            return
        if places_written(other) > places_written(run):
            code = getattr(inspect.unwrap(call.function), "__code__", None)
            run.refuse(
                "the code keeps a cache, whose results have no gradient. Turn it off",
                f"{code.co_filename}:{code.co_firstlineno}" if code else "",
            )

    def __reduce__(self) -> Any:
        return (
            "autodiff"
            if self is autodiff
            else (load_rule, (autodiff, [], {"max_calls": self.max_calls}))
        )

    def __repr__(self) -> str:
        return "gradswap.autodiff"


autodiff = Autodiff()


def _nudged(array: Array) -> Array:
    """Further than `allclose`, or a key's rounding, forgives."""
    return np.array(array * 1.002 + 0.002 * (array == 0), array.dtype)


def _require_same(replayed: Array, output: Tensor, title: str) -> None:
    """Up to rounding, which the replay's Python floats and direct solves do differently."""
    expected = to_array(dense(output), "an output", title)
    size = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    tolerance = max(torch.finfo(output.dtype).eps ** 0.5, 1e-6) * size + 1e-12 * (size < 1e-12)
    if replayed.shape != expected.shape or not np.allclose(
        replayed, expected, 0, tolerance, equal_nan=True
    ):
        raise GradSwapError(
            f"{title}: running the code again gave another result, so it is random, changes state "
            "that it reads, or writes into a library's object. "
            "Let it draw from a Generator that it takes as an argument, and pass the state in."
        )
