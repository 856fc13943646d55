"""Ways for a value to pass from one place to another without its slots, and the guard for each."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from types import CellType, FunctionType, MethodType, SimpleNamespace
from typing import Any

import numpy as np

from .tape import Array, Linear
from .tracked import Tracked, each_leaf, is_active, leaves

MARK = "__replayed__"  # in the globals of each copied function: whether it is the user's code


def places(run: Any, roots: Any) -> Iterator[tuple[Any, Any, Any]]:
    """(holder, key, value) for all state that replayed code can reach from these."""
    pending, seen = [roots], {}
    while pending:
        if id(holder := pending.pop()) in seen:
            continue
        seen[id(holder)] = holder
        items: Any = ()
        if isinstance(holder, dict):
            items = [each for each in holder.items() if each[0] != "__builtins__"]
        elif isinstance(holder, list | tuple):
            items = enumerate(holder)
        elif type(holder) is CellType:
            items = [(None, holder.cell_contents)] if holder != CellType() else ()
        elif type(holder) is FunctionType and MARK in holder.__globals__:
            pending += [holder.__globals__, holder.__closure__, holder.__defaults__, vars(holder)]
        elif type(holder) is MethodType:
            pending += [holder.__func__, holder.__self__]
        elif type(holder) is partial:
            pending += [holder.func, holder.args, holder.keywords]
        elif type(holder) is SimpleNamespace or type(holder) in run.translator.classes:
            pending += [vars(holder), type(holder)]
        elif isinstance(holder, type) and holder in run.translator.classes:
            items = vars(holder).items()
        for key, value in items:
            yield holder, key, value
            pending.append(value)


def places_written(run: Any) -> int:
    """How many places outside the call hold a value with a gradient. A list counts once."""
    roots = [run.translator.spaces, [copy for _, copy in run.translator.copies.values()]]
    return len(
        {
            (id(holder), None if isinstance(holder, list | tuple) else key)
            for holder, key, value in places(run, roots)
            if is_active(value)
        }
    )


@contextmanager
def spoiling(run: Any, callbacks: Any) -> Iterator[None]:
    """What a solver's callback leaves behind depends on the solver's path, so its use is refused."""

    def version(value: Any) -> int:
        return value.memory.writes if isinstance(value, Tracked) else 0

    def spoiled(value: Any) -> Any:
        if not isinstance(value, Tracked | float) or np.result_type(value).kind not in "fc":
            return value
        real = value.value if isinstance(value, Tracked) else np.float64(value)
        run.has_spoiled = True
        return Tracked(run, real, run.tape.record(real, [Linear(np.int64(0), refuse, refuse)]))

    what = (
        "a solver's callback saves a value that is used later. Compute it from the solver's result"
    )
    refuse = partial(lambda place, _: run.refuse(what, place), run.place())
    before = {(id(at), key): (value, version(value)) for at, key, value in places(run, callbacks)}
    yield
    for holder, key, value in list(places(run, callbacks)):
        old, writes = before.get((id(holder), key), (None, 0))
        if old is value and writes != version(value):
            value[...] = spoiled(value)
        elif old is not value and (new := each_leaf(spoiled, value)) is not value:
            if type(holder) is CellType:
                holder.cell_contents = new
            elif isinstance(holder, type):
                setattr(holder, key, new)
            elif not isinstance(holder, tuple) and not isinstance(value, list | dict):
                holder[key] = new


def with_views(result: Any, arguments: Any) -> Any:
    """A library's result. Where it shares an argument's memory, it shares its slots too."""
    arrays = [each for each in leaves(arguments) if _is_array(each)]

    def shared(leaf: Any) -> Any:
        for source in arrays if _is_array(leaf) else ():
            if leaf.memory is not source.memory and np.may_share_memory(leaf.value, source.value):
                return _view(leaf, source)
        return leaf

    return each_leaf(shared, result)


def _is_array(value: Any) -> bool:
    return isinstance(value, Tracked) and isinstance(value.value, Array)


def _view(leaf: Tracked, source: Tracked) -> Tracked:
    size, slots = source.value.itemsize, source.slots
    pairs = zip(source.shape, source.value.strides, slots.strides, strict=True)
    if leaf.dtype != source.dtype or any(n > 1 and 8 * a != size * b for n, a, b in pairs):
        # As a copy, so that a write which should reach the other one shows in the result.
        return Tracked(leaf.run, leaf.value.copy(), leaf.slots)
    base = (slots if slots.base is None else slots.base).ravel("K")
    offset = (leaf.value.ctypes.data - source.value.ctypes.data) // size * 8
    offset += slots.ctypes.data - base.ctypes.data
    view = np.ndarray(leaf.shape, np.int64, base, offset, [s // size * 8 for s in leaf.strides])
    if leaf.is_active and not np.array_equal(view, leaf.slots):  # the call worked in place
        view[...] = leaf.slots
        source.memory.note_write(True)
    return Tracked(leaf.run, leaf.value, view, source.memory)
