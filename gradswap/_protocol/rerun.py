"""The exact function as it was at a call. One rerun of that call shows whether it still is."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gradswap._arguments.arrays import dense, to_array
from gradswap._errors import GradSwapError
from gradswap._protocol.flat_call import FlatCall
from gradswap._state.snapshot import Snapshot, changed_since_call
from gradswap._state.streams import OutOfReach, Replayed, Streams

# (a function, an executor) -> the floating outputs of that function on the call's own arguments
Run = Callable[[Any, Executor | None], list[np.ndarray]]

_DOUBTS = 16  # reruns that must all agree before a different result counts as changed state


class Verified(NamedTuple):
    function: Any
    executor: Executor | None
    repeats: bool  # it gives the same result for the same arguments


class Rerun:
    def __init__(self, call: FlatCall, title: str) -> None:
        self.exact, self.title, self.draws = call.exact, title, call.draws
        self.snapshot = Snapshot(call.exact.function, call.objects())

    def verified(self, run: Run, outputs: Sequence[Tensor]) -> Verified:
        exact, snapshot = self.exact, self.snapshot
        if not snapshot.functions and not snapshot.objects and not self.draws:  # a library's own
            return Verified(exact.function, exact.executor, True)

        def first_run(function: Any) -> tuple[Any, list[np.ndarray]]:
            function = Replayed(function, self.draws) if self.draws else function
            return function, run(function, None)

        streams = Streams(snapshot)
        function, first = snapshot.guarded(first_run, exact.written, self.title)
        if _match(first, outputs):
            at_home = (
                exact.executor is None
                or streams.moved()
                or not self._travels(run, function, outputs)
            )
            return Verified(function, None if at_home else exact.executor, True)
        if streams.moved():  # workers would all start from one state
            return self._random(function, None)
        if exact.is_random or any(_differ(run(function, None), first) for _ in range(_DOUBTS)):
            return self._random(function, exact.executor)
        raise changed_since_call(
            self.title,
            "the same arguments now give another result, so something that the function reads",
        )

    def _travels(self, run: Run, function: Any, outputs: Sequence[Tensor]) -> bool:
        """Whether a worker, which may see other state, gives the call's result too."""
        function = Replayed(function.function, self.draws, tests=True) if self.draws else function
        try:
            return _match(run(function, self.exact.executor), outputs)
        except OutOfReach:
            return False

    def _random(self, function: Any, executor: Executor | None) -> Verified:
        """A draw that cannot be replayed is noise, unless the function's own state makes it."""
        if state := sorted(
            path for path in self.exact.written if not self.snapshot.only_tallies(path)
        ):
            raise GradSwapError(
                f"{self.title}: the function changes `{state[0]}` on each run, so a rerun is not "
                "the same call. Pass that state in and return the new one, or reset it on each call."
            )
        self.exact.is_random = True
        return Verified(function, executor, False)


def _match(found: list[np.ndarray], outputs: Sequence[Tensor]) -> bool:
    """Up to the rounding by which threads and batched kernels may differ."""
    for array, output in zip(found, outputs, strict=True):
        expected = to_array(dense(output), "an output", "")
        size = np.abs(expected[np.isfinite(expected)]).max(initial=0)
        tolerance = float(np.clip(64 * torch.finfo(output.dtype).eps, 1e-10, 1e-2)) * float(size)
        with np.errstate(all="ignore"):
            if array.shape != expected.shape or not np.allclose(
                array.astype(expected.dtype), expected, 0, tolerance, True
            ):
                return False
    return True


def _differ(these: list[np.ndarray], those: list[np.ndarray]) -> bool:
    return any(this.tobytes() != that.tobytes() for this, that in zip(these, those, strict=True))
