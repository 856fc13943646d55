"""Calls that only move data: the same call on the slot numbers says where each element came from."""

from functools import partial
from typing import Any

import numpy as np

from .calls import LibraryCall, handles, tracked
from .tracked import Tracked, as_tracked, each_leaf, leaves, moved, plain, slots_of
from .ufuncs import scatter_add

# The keywords under which data may come; any other argument says how to move it.
_DATA = frozenset(
    """a ary arr array arrays object x y m v tup A values fill_value choicelist default
    constant_values val src r c""".split()
)
_EVERY = tuple(range(32))


def _move(data: tuple[int, ...], call: LibraryCall) -> Any:
    run, mode = (
        call.run,
        call.kwargs.get("mode", call.args[2] if call.function is np.pad and call.args[2:] else ""),
    )
    if call.function is np.pad and (
        mode not in ("", "constant", "edge", "reflect", "symmetric", "wrap")
        or "reflect_type" in call.kwargs
    ):
        return NotImplemented
    makes = call.function.__name__ in _MAKERS
    args = [
        slots_of(each) if at in data else plain(each)
        for at, each in enumerate(call.args[: max(data) + 1] if makes else call.args)
    ]
    kwargs = {
        name: slots_of(each) if name in _DATA else plain(each)
        for name, each in call.kwargs.items()
        if name not in ("dtype", "casting")
    }
    sources = leaves((call.args, call.kwargs))
    is_complex = any(isinstance(each, Tracked) and each.dtype.kind == "c" for each in sources)
    if is_complex and (
        call.function.__name__ == "toeplitz" or not any(map(np.iscomplexobj, leaves(call.value)))
    ):
        return NotImplemented  # it conjugates, or drops imaginary parts
    if call.value is None:  # it wrote into its first argument
        call.function(*args, **kwargs)
        sources[0].memory.note_write(call.is_active)
        return None
    slots = iter(leaves(call.function(*args, **kwargs)))
    return each_leaf(lambda value: moved(run, value, next(slots), sources), call.value)


_MAKERS = "array asarray asanyarray ascontiguousarray asfortranarray asarray_chkfinite full full_like".split()
for _data, _module, _names in [
    ((0,), "numpy", " ".join(_MAKERS[:-2])),
    ((1,), "numpy", "full full_like"),
    (
        (0,),
        "numpy",
        """array_split block broadcast_to column_stack concatenate copy delete diag diagflat diagonal
        dsplit dstack expand_dims flip fliplr flipud hsplit hstack matrix_transpose moveaxis pad ravel
        repeat reshape resize roll rollaxis rot90 split squeeze stack swapaxes take take_along_axis tile
        transpose tril triu unstack vsplit vstack fft.fftshift fft.ifftshift
        lib.stride_tricks.sliding_window_view""",
    ),
    (_EVERY, "numpy", "atleast_1d atleast_2d atleast_3d broadcast_arrays meshgrid"),
    ((0, 1), "numpy", "append copyto fill_diagonal"),
    ((0, 2), "numpy", "insert place put put_along_axis putmask"),
    ((1, 2), "numpy", "where select"),
    ((1,), "numpy", "choose compress extract"),
    (_EVERY, "scipy.linalg", "block_diag circulant hankel toeplitz"),
]:
    # A view of a constant may be written into later, so these see every call.
    handles(_names, _module, always=True)(partial(_move, _data))


@handles(
    "zeros_like ones_like empty_like round around fix digitize min_scalar_type finfo result_type"
)
def _constant(call: LibraryCall) -> Any:
    if call.function in (np.round, np.around, np.fix, np.digitize):
        call.run.note_decision(call.value)
    return call.run.constant(call.value)


@handles("fromiter", always=True)
def _from_iterator(call: LibraryCall) -> Any:
    items, *rest = call.args
    items = list(items)
    value = np.fromiter(plain(items), *plain(rest), **plain(call.kwargs))
    return moved(call.run, value, slots_of(items[: len(value)]), [])


@handles("float16 float32 float64 complex64 complex128")
def _cast(call: LibraryCall) -> Any:
    return as_tracked(call.args[0]).astype(call.function)[()]


@handles("sort partition")
def _sort(call: LibraryCall) -> Any:
    """Any arrangement of a row's elements, found by their values."""
    a, axis = tracked(call.run, call.arguments["a"]), call.arguments["axis"]
    a, axis = (a.flatten(), 0) if axis is None else (a, axis)
    ranks = np.argsort(np.argsort(call.value, axis, kind="stable"), axis)
    return np.take_along_axis(
        a, np.take_along_axis(np.argsort(a.value, axis, kind="stable"), ranks, axis), axis
    )


@handles("add.at subtract.at", "")
def _add_at(call: LibraryCall) -> None:
    target, key, terms = call.args
    places = np.arange(target.size).reshape(target.shape)[plain(key)]
    terms = np.broadcast_to(tracked(call.run, terms), places.shape).flatten()
    total = scatter_add(places.ravel(), terms, target.size).reshape(target.shape)
    target[...] = call.function.__self__(target, total)
