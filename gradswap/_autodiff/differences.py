"""The last resort: finite differences of one library call, with the estimator's care about steps."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from gradswap._arguments.tree import leaves_of, map_leaves
from gradswap.estimators._differences import colouring
from gradswap.estimators._differences.derivatives import Derivatives, Known
from gradswap.estimators._differences.jacobian import Untrusted
from gradswap.estimators._differences.problem import Problem, scale_of

from .calls import LibraryCall, is_number, key_of
from .tape import Array, Linear
from .tracked import Tracked, each_leaf, is_active, leaves, moved, plain

_SURVEY_CALLS = 12


class Fallback(NamedTuple):
    name: str
    place: str
    calls: int


def by_differences(call: LibraryCall, elementwise: bool = False) -> Any:
    """With `elementwise`, each output element depends on one element of each broadcast argument."""
    run, given = call.run, leaves((call.args, call.kwargs))
    if odd := [each for each in given if is_active(each) and not isinstance(each, Tracked)]:
        run.refuse(
            f"`{key_of(call.function)}` gets a {type(odd[0].value).__name__} that needs a gradient"
        )
    kept = each_leaf(
        lambda leaf: leaf.copy() if isinstance(leaf, Tracked) else leaf, (call.args, call.kwargs)
    )
    active = [each for each in leaves(kept) if is_active(each)]
    place, whole = run.place(), _real_vector(plain(active))

    def evaluate(inputs: list[Any]) -> tuple[Any, list[Any]]:
        """The result, and the arguments after the call, which may have written into them."""
        remaining = iter(inputs)
        args, kwargs = each_leaf(
            lambda leaf: _private(next(remaining) if is_active(leaf) else plain(leaf)), kept
        )
        return call.function(*args, **kwargs), leaves((args, kwargs))

    result, after = evaluate([each.value for each in active])
    written = [
        at
        for at, each in enumerate(given)
        if isinstance(each, Tracked) and not np.array_equal(each.value, after[at], True)
    ]

    def numbers(outcome: tuple[Any, list[Any]]) -> list[Any]:
        return [
            each
            for each in leaves_of((outcome[0], [outcome[1][at] for at in written]))
            if is_number(each)
        ]

    outputs = numbers((result, after))
    if any(map(is_active, leaves_of(result))):
        run.refuse(
            f"a function that `{key_of(call.function)}` calls back reads a value that needs a gradient"
        )
    if not outputs:
        return run.remote(call, result)
    count = len(_real_vector(outputs))
    is_real = not any(map(np.iscomplexobj, [*outputs, *plain(active)]))
    elementwise = elementwise and is_real and len(outputs) == 1
    keys = np.arange(2, len(whole) + 2) if elementwise else _keys(active)
    # Constants stay, and the copies of one number move together, so a symmetric matrix remains so.
    distinct, first, where = np.unique(keys, return_index=True, return_inverse=True)
    constants = np.count_nonzero(distinct < 2)
    first, where, moves = first[constants:], where[keys > 1] - constants, keys > 1
    if not len(point := whole[first]):
        return run.constant(call.value)

    def inputs_at(free: Array) -> list[Any]:
        vector = whole.copy()
        vector[moves] = vector[moves] - point[where] + free[where]
        return _like(vector, plain(active))

    def probe(points: Array, _: Any) -> Array:
        found = np.full((len(points), count), np.nan)
        for row, each in zip(found, points, strict=True):
            with (
                suppress(ArithmeticError, ValueError, RuntimeError),
                warnings.catch_warnings(action="ignore"),
            ):  # outside its domain
                row[:] = _real_vector(numbers(evaluate(inputs_at(each))))
        return found

    colours = _elementwise(active, outputs) if elementwise else colouring.dense(len(point))
    run.spend(Fallback(key_of(call.function), place, 2 * colours.size + _SURVEY_CALLS))

    @cache
    def derivatives() -> Derivatives:
        everywhere, base = np.full(len(point), np.inf), probe(point[None], None)[0]
        scale = np.concatenate([scale_of(_real_vector([each.value]), 0.1) for each in active])
        problem = Problem(
            evaluate=probe,
            rounded=lambda each: each,
            name=str,
            point=point,
            low=-everywhere,
            high=everywhere,
            scale=scale[first],
            base=base,
            eps=np.finfo(float).eps,
            block=2**17,
        )
        return Derivatives(problem, colours, everywhere * np.nan, 0, False, False, Known())

    def product(kind: str, seed_like: list[Any], found_like: list[Any]) -> Callable[[Array], Array]:
        def apply(seed: Array) -> Array:
            parts = np.split(seed, np.cumsum([np.size(each) for each in seed_like])[:-1])
            vector = _real_vector(
                [
                    part + 0j if np.iscomplexobj(like) else part.real
                    for part, like in zip(parts, seed_like, strict=True)
                ]
            )
            try:
                if kind == "jvp":
                    return _joined(_like(derivatives().jvp(vector[first]), found_like))
                (found := np.zeros(len(whole)))[first] = derivatives().vjp(vector)
                return _joined(_like(found, found_like))
            except Untrusted as untrusted:
                run.refuse(
                    f"`{key_of(call.function)}` has no reliable slope ({untrusted.args[1]})",
                    place,
                )
                raise

        return apply

    inputs = plain(active)
    step = Linear(
        _joined([each.slots for each in active]),
        product("jvp", inputs, outputs),
        product("vjp", outputs, inputs),
        False,
    )
    slots, start = run.tape.record(_joined(outputs), [step]), 0

    def tracked(leaf: Any) -> Any:
        nonlocal start
        if not is_number(leaf):
            return run.remote(call, leaf, is_part=True)
        start += np.size(leaf)
        return moved(
            run,
            np.array(leaf)[()] if np.ndim(leaf) == 0 else leaf,
            slots[start - np.size(leaf) : start].reshape(np.shape(leaf)),
            [],
        )

    result, changed = map_leaves(tracked, (result, [after[at] for at in written]))
    for at, new in zip(written, changed, strict=True):
        given[at][...] = new
    return result


def _keys(active: list[Tracked]) -> Array:
    """For each entry of `_real_vector`: twice its slot, plus one for an imaginary part."""
    return _joined(
        [
            np.add.outer(2 * each.slots, np.arange(1 + np.iscomplexobj(each.value)))
            for each in active
        ]
    )


def _private(value: Any) -> Any:
    return value.copy() if isinstance(value, Array) else value


def _elementwise(active: list[Tracked], outputs: list[Any]) -> colouring.Colouring:
    shape = np.shape(outputs[0]) or (1,)
    every = np.arange(np.prod(shape))
    return colouring.joined(
        [
            colouring.grouped((*[1] * (len(shape) - each.ndim), *each.shape, 1), shape, every)
            for each in active
        ]
    )


def _joined(arrays: list[Any]) -> Array:
    return np.concatenate([np.ravel(each) for each in arrays])


def _real_vector(arrays: list[Any]) -> Array:
    return _joined(
        [
            np.array(np.ravel(each), complex if np.iscomplexobj(each) else float).view(float)
            for each in arrays
        ]
    )


def _like(vector: Array, arrays: list[Any]) -> list[Any]:
    """The inverse of `_real_vector`, in float64."""
    parts = np.split(
        vector, np.cumsum([np.size(each) * (1 + np.iscomplexobj(each)) for each in arrays])[:-1]
    )
    shaped = [
        (part.copy().view(complex) if np.iscomplexobj(like) else part).reshape(np.shape(like))
        for part, like in zip(parts, arrays, strict=True)
    ]
    return [
        each if isinstance(like, Array) else each[()]
        for each, like in zip(shaped, arrays, strict=True)
    ]
