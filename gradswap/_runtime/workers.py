"""Many calls of one function, in this thread or on the user's executor."""

import multiprocessing
import sys
import uuid
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import BrokenExecutor, Executor, Future
from functools import partial
from typing import Any

from gradswap._runtime.context import PLAIN, Context

# Calls in flight: enough to fill a cluster, unless their arguments would fill the memory.
_MAX_PENDING = 1024
_MAX_PENDING_ELEMENTS = 2**24


def run_all(
    calls: Iterable[Callable[[], Any]],
    executor: Executor | None,
    size: int,
    return_exceptions: bool = False,
) -> Generator[Any, None, None]:
    """The results in order. `size` is the number of elements that one call takes and returns."""

    def outcome(get: Callable[[], Any]) -> Any:
        try:
            return get()
        except Exception as error:
            if not return_exceptions or isinstance(error, BrokenExecutor):
                raise
            return error

    if executor is None:
        yield from map(outcome, calls)
        return
    window = min(_MAX_PENDING, max(16, _MAX_PENDING_ELEMENTS // max(size, 1)))
    context = Context.current()
    pending: deque[Future[Any]] = deque()
    try:
        for call in calls:
            pending.append(executor.submit(_Parcel(call, context)))
            if len(pending) >= window or pending[0].done():
                yield outcome(pending[0].result)
                pending.popleft()
        while pending:
            yield outcome(pending[0].result)
            pending.popleft()
    finally:
        for future in pending:
            future.cancel()


def _as_at_home(call: Callable[[], Any]) -> Callable[[], Any]:
    """The call with gradients off. A local function travels whole, so a worker needs no gradswap."""

    def run() -> Any:
        if (torch := sys.modules.get("torch")) is None:
            return call()
        if type(multiprocessing.current_process()).__name__ == "ForkProcess":
            torch.set_num_threads(1)  # the pool of threads did not survive the fork, and would hang
        with torch.inference_mode(False), torch.no_grad():
            return call()

    return run


class _Parcel:
    """A call that reaches another process even if it is a lambda, or its name was taken by a decorator."""

    def __init__(self, call: Callable[[], Any], context: Context) -> None:
        self.call, self.context = call, context
        # Dask merges tasks that pickle alike, which is wrong for a random function.
        self.nonce = uuid.uuid4().bytes

    def __call__(self) -> Any:
        return self.context.run(_as_at_home(self.call))

    def __reduce__(self) -> tuple[Any, ...]:
        import cloudpickle

        # Context variables do not pickle. With no other setting, the worker needs no gradswap.
        context = self.context._replace(variables=None)
        call = self.call if context == PLAIN else partial(context.run, self.call)
        return cloudpickle.loads, (cloudpickle.dumps(_as_at_home(call)) + self.nonce,)
