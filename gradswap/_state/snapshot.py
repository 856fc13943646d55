"""The state that a function read at a call, for rules that run it in backward."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from gradswap._arguments.tree import is_immutable
from gradswap._errors import GradSwapError
from gradswap._runtime import internals, witness
from gradswap._state.code import UNBOUND
from gradswap._state.reach import Reach, Slot
from gradswap._state.restore import Restored

T = TypeVar("T")

_MAX_COMPARED = 2**14  # elements of an array; a larger one is sampled


class Snapshot(Reach):
    """Variables that were rebound can be put back. Any other change is an error."""

    def __init__(self, function: Any, arguments: Sequence[tuple[str, Any]] = ()) -> None:
        super().__init__(function, arguments)
        for path, value in arguments:  # what is inside one may change too
            self.slots.append(Slot(path, None, None, lambda value=value: value, value, None))  # type: ignore[misc]
        self._contents = [_contents(slot.value) for slot in self.slots]

    def guarded(self, run: Callable[[Any], T], written: set[str], title: str) -> T:
        """Hand `run` the function as it was.

        `written` collects the paths that the function proves to change itself, such as its counters.
        """
        restored, before = Restored(self), self._observe()
        result = run(restored.function)
        assigned = set().union(
            *[code.stored_attributes | code.stored_variables for code in self.functions.values()]
        )
        for slot, contents, now, after in zip(
            self.slots, self._contents, before, self._observe(), strict=True
        ):
            if not _same(now[0], after[0]) or now[1] != after[1]:
                written.add(slot.path)
            rebound = id(slot.owner) not in restored.covered and not _same(now[0], slot.value)
            its_own = slot.path in written or slot.path.rpartition(".")[2] in assigned
            if (rebound or now[1] != contents) and not its_own and slot.value is not UNBOUND:
                raise changed_since_call(title, f"`{slot.path}`")
        return result

    def only_tallies(self, path: str) -> bool:
        """Whether the code does nothing with a slot but count or log."""
        name = path.partition("[")[0].rpartition(".")[2]
        return not any(name in code.used for code in self.functions.values())

    def _observe(self) -> list[tuple[Any, Any]]:
        """What each slot holds now, and what is inside the value that it held at the call."""
        return [(slot.read(), _contents(slot.value)) for slot in self.slots]


def changed_since_call(title: str, what: str) -> GradSwapError:
    return GradSwapError(
        f"{title}: {what} changed between the call and backward, and this rule can only run in "
        "backward. Pass it as an argument, or change it after backward."
    )


def _contents(value: Any) -> Any:
    if hasattr(type(value), "tocoo"):  # SciPy's sparse matrices
        value = getattr(value, "data", None)
    elif hasattr(type(value), "iloc"):  # pandas' Series and DataFrame
        return repr(value.iloc[:: 1 + value.size // _MAX_COMPARED].to_numpy().tolist())
    if isinstance(value, np.ndarray):
        return value.flat[:: 1 + value.size // _MAX_COMPARED].tobytes() if value.size else None
    if not isinstance(value, Tensor):
        return None
    version = None if value.is_inference() else internals.versions([value], [0])
    if (
        not (value.is_cpu and witness.can_sample(value))
        or internals.is_wrapped(value)
        or value.is_quantized
    ):
        return version
    with internals.unobserved():
        data = (
            witness.sample(value.detach())
            .resolve_conj()
            .clone(memory_format=torch.contiguous_format)
        )
        return version, data.reshape(-1).view(torch.uint8).numpy().tobytes()


def _same(now: Any, was: Any) -> bool:
    return now is was or (is_immutable(now) and is_immutable(was) and now == was)
