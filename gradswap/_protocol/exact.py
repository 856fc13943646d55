"""The exact function, with what its decorators declare about it."""

import inspect
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor, nn

from gradswap._arguments.arrays import add_hint, is_numpy_callable, to_array
from gradswap._arguments.outputs import has_tensor
from gradswap._arguments.parameters import KEYWORD_ONLY, POSITIONAL, call_with, read_signature
from gradswap._arguments.plan import Plan, Spec, values_from
from gradswap._arguments.tree import is_immutable
from gradswap._errors import GradSwapError
from gradswap._names import name_of
from gradswap._runtime import internals
from gradswap._state.code import scan
from gradswap._state.reach import Reach, Slot, declares_in_place, stored_attribute

Batching = str | dict[str, str] | None


class Exact:
    spec: Spec  # it describes the rules too, so the swap sets it

    def __init__(
        self,
        function: Any,
        method: bool,
        numpy: bool | None,
        batching: Batching,
        executor: Executor | None,
    ) -> None:
        self.function, self.method = function, method
        self.options: dict[str, Any] = {"numpy": numpy, "batching": batching, "executor": executor}
        self.instance = getattr(function, "__self__", function)  # what a rule may ask for as `self`
        self.name = name_of(function)
        self.parameters, self.defaults = read_signature(function)
        # A default that holds a tensor is an argument like any other: its name, position and value.
        self.tensor_defaults = [
            (name, index if kind == POSITIONAL else None, default)
            for index, ((name, kind, _), default) in enumerate(
                zip(self.parameters or (), self.defaults, strict=True)
            )
            if kind in (POSITIONAL, KEYWORD_ONLY) and has_tensor(default)
        ]
        self.is_numpys = is_numpy_callable(function)
        self.numpy = self.is_numpys if numpy is None else numpy
        self.executor = executor

        if batching is None and isinstance(function, np.ufunc) and function.signature is None:
            batching = "elementwise"
        modes = set(batching.values()) if isinstance(batching, dict) else {str(batching)}
        if batching is not None and modes not in ({"elementwise"}, {"rows"}):
            raise GradSwapError(
                f"batching={batching!r} is not known. Use 'elementwise', 'rows', or a dict that "
                "gives one of them to some arguments, such as {'data': 'rows'}."
            )
        self.batching = None if batching is None else modes.pop()
        self.batched = tuple(batching) if isinstance(batching, dict) else None

        # Code that calls `.numpy()` can write into a tensor unseen, and Dynamo would imitate it.
        reach = Reach(function)
        self.converts = not self.numpy and reach.converts()
        # A write through `.data` leaves no trace, so such code gets copies too.
        through_data = any(
            "data" in code.stored_attributes or ("data" in code.attributes and code.writes_in_place)
            for code in reach.functions.values()
        )
        self.in_place = not self.numpy and declares_in_place(function)
        self.is_compiled = internals.is_compiled(function)
        self.copies = self.numpy or self.converts or self.in_place or through_data
        self.written: set[str] = set()  # paths of state that its runs prove to change
        self.is_random = False  # a rerun has shown noise that cannot be replayed
        self._survey(reach)
        self.default_tables = _default_tables(function)

    def has_new_defaults(self) -> bool:
        for holder, was in self.default_tables:
            now = holder if isinstance(holder, dict) else holder.__defaults__ or ()
            if len(now) != len(was):
                return True
            for key in was:
                # Dynamo may make a number symbolic, and then only its value can be compared.
                if now[key] is not was[key] and not (
                    isinstance(was[key], (int, float))
                    and isinstance(now[key], (int, float))
                    and now[key] == was[key]
                ):
                    return True
        return False

    def _survey(self, reach: Reach) -> None:
        """Note what must stay as it is for no tensor to be within the function's reach."""
        closed = all(isinstance(each, np.ndarray) for _, each in reach.objects.values())
        code = getattr(self.function, "__code__", None)
        self._own_attributes = (code and scan(code).own_attributes) if self.method else ()
        # A float may be on a schedule, so only its type is watched.
        reach.slots = [
            _by_type(slot) if type(slot.value) is float else slot for slot in reach.slots
        ]
        self._is_unchanged = reach.guard() if closed else None

    def may_read_tensors(self, plan: Plan, leaves: Sequence[Any]) -> bool:
        """False only where the code surely reaches no tensor but its arguments."""
        if self._is_unchanged is None or self._own_attributes is None or plan.has_objects:
            return True
        if not self._is_unchanged():
            self._survey(Reach(self.function))
            return self._is_unchanged is None
        for name in self._own_attributes:  # noqa: SIM110 (a generator is slower)
            if not is_immutable(stored_attribute(leaves[0], name)):
                return True
        return False

    def hand_over(self, plan: Plan, leaves: Sequence[Any]) -> Sequence[Any]:
        """The leaves as the function takes them: private copies, if it works on arrays."""
        if not self.copies:
            return leaves
        handed = list(leaves)
        for leaf in plan.tensors:
            tensor: Tensor = leaves[leaf]
            handed[leaf] = (
                to_array(tensor, plan.paths[leaf], f"`{self.name}`")
                if self.numpy
                else tensor.clone()
            )
        return handed

    def bind(self, function: Any, plan: Plan, values: Sequence[Any]) -> Callable[[], Any]:
        """A call to make later, which a worker can run without gradswap."""
        if not plan.signature[0]:
            return partial(function, *values)
        return call_with(partial, plan.selection, values, function)

    def call(self, plan: Plan, leaves: Sequence[Any], values: Sequence[Any] | None = None) -> Any:
        """`values` are the arguments that the leaves came from, to pass on untouched where possible."""
        if values is None or self.copies:
            values = values_from(plan, self.hand_over(plan, leaves))
        try:
            if plan.signature[0]:
                return call_with(self.function, plan.selection, values)
            return self.function(*values)
        except (TypeError, ValueError, AttributeError, RuntimeError) as error:
            add_hint(error, self.name, values if self.numpy else None)
            raise


def _by_type(slot: Slot) -> Slot:
    return slot._replace(read=lambda: type(slot.read()), value=float)


def _default_tables(function: Any) -> list[tuple[Any, Any]]:
    """What holds the defaults, each beside a copy: dicts, and a function for its `__defaults__`."""
    tables: list[tuple[Any, Any]] = []
    while isinstance(function, partial):
        tables.append((function.keywords, dict(function.keywords)))
        function = function.func
    function = function.forward if isinstance(function, nn.Module) else function
    function = inspect.unwrap(getattr(function, "__func__", function))
    if inspect.isfunction(function) and not str(function.__module__).startswith("torch"):
        if function.__defaults__:
            tables.append((function, dict(enumerate(function.__defaults__))))
        if function.__kwdefaults__:
            tables.append((function.__kwdefaults__, dict(function.__kwdefaults__)))
    return tables
