"""The state that a function read at a call, for rules that run it in backward."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from torch import Tensor

from gradswap._arguments.tree import is_immutable
from gradswap._errors import GradSwapError
from gradswap._runtime import internals
from gradswap._state.code import UNBOUND
from gradswap._state.reach import Reach
from gradswap._state.restore import Restored

T = TypeVar("T")


class Snapshot(Reach):
    """Variables that were rebound can be put back. Any other change is an error."""

    def __init__(self, function: Any, arguments: Iterable[tuple[str, Any]] = ()) -> None:
        super().__init__(function, arguments)
        self._contents = [_contents(slot.value) for slot in self.slots]

    def guarded(self, run: Callable[[Any], T], written: set[str], title: str) -> T:
        """Hand `run` the function as it was.

        `written` collects the paths that the function proves to change itself, such as its counters.
        """
        restored = Restored(self)
        before = self._observe()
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
            if (rebound or now[1] != contents) and not (
                slot.path in written
                or slot.path.rpartition(".")[2] in assigned
                or slot.value is UNBOUND
            ):
                raise GradSwapError(
                    f"{title}: `{slot.path}` changed between the call and backward, and this rule "
                    "can only run in backward. Pass it as an argument, or change it after backward."
                )
        return result

    def _observe(self) -> list[tuple[Any, Any]]:
        """What each slot holds now, and what is inside the value that it held at the call."""
        return [(slot.read(), _contents(slot.value)) for slot in self.slots]


def _contents(value: Any) -> Any:
    if isinstance(value, Tensor) and not value.is_inference():
        return internals.versions([value], [0])
    return None


def _same(now: Any, was: Any) -> bool:
    return now is was or (is_immutable(now) and is_immutable(was) and now == was)
