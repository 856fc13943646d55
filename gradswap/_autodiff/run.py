"""One run of NumPy code on tracked values."""

import inspect
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any, NoReturn

import numpy as np

from gradswap._arguments.arrays import is_sparse
from gradswap._errors import GradSwapError

from .calls import ALWAYS, HANDLERS, LibraryCall, Lost, is_number, key_of, tracked
from .differences import Fallback, by_differences
from .escapes import MARK, spoiling, with_views
from .replay import Translator
from .sparse import Sparse
from .standins import Built, is_elementwise
from .tape import Tape
from .tracked import Traced, Tracked, as_tracked, each_leaf, is_active, leaves, plain
from .twins import through_torch
from .ufuncs import elementwise

_WAY_OUT = (
    "Put that step in a function of its own, and decorate it with a rule such as "
    "estimators.finite_difference() or gradswap.vjp: autodiff keeps that rule."
)
_READS_TEXT = frozenset(
    "numpy.loadtxt numpy.genfromtxt numpy.fromstring numpy.fromfile numpy.load numpy.frombuffer".split()
)


class Run:
    def __init__(self, title: str, root: Any, max_calls: int) -> None:
        self.title, self.max_calls, self.tape = title, max_calls, Tape()
        self.translator = Translator(self, root)
        self.lifted = self.translator.lifted
        self.fallbacks: list[Fallback] = []
        self.has_printed = False  # whether a value with a gradient has been turned into text
        self.has_decided = False  # whether one has been compared, rounded or printed
        self.has_spoiled = False  # whether the tape has steps that no result may depend on
        self.decisions: list[bytes] | None = (
            None  # the outcomes of comparisons, while they are wanted
        )
        self._refusal: GradSwapError | None = None

    @contextmanager
    def running(self) -> Iterator[None]:
        """Any failure gets the user's line, and a refusal stands even if the code caught it."""
        try:
            with np.errstate(all="ignore"):
                yield
        except GradSwapError:
            raise
        except Exception as error:
            if self._refusal is None:
                lines = [
                    (frame, line)
                    for frame, line in traceback.walk_tb(error.__traceback__)
                    if frame.f_globals.get(MARK)
                ]
                place = f"{lines[-1][0].f_code.co_filename}:{lines[-1][1]}" if lines else ""
                self.refuse(
                    f"the code fails on tracked values ({type(error).__name__}: {error})", place
                )
        if self._refusal is not None:
            raise self._refusal

    def place(self) -> str:
        """The line of the user's code that is running."""
        for frame, line in traceback.walk_stack(sys._getframe()):
            if frame.f_globals.get(MARK):
                return f"{frame.f_code.co_filename}:{line}"
        return "the call itself"

    def refuse(self, what: str, place: str = "") -> NoReturn:
        self._refusal = GradSwapError(
            f"{self.title}: at {place or self.place()}, {what}. {_WAY_OUT}"
        )
        raise self._refusal

    def spend(self, fallback: Fallback) -> None:
        self.fallbacks.append(fallback)
        self._spent = getattr(self, "_spent", 0) + fallback.calls
        if self._spent > self.max_calls:
            self.refuse(
                f"differences of `{fallback.name}` bring the calls to {self._spent:,}, past "
                f"autodiff(max_calls={self.max_calls:,})"
            )

    def note_decision(self, outcome: Any) -> None:
        self.has_decided = True
        if self.decisions is not None:
            self.decisions.append(np.asarray(outcome).tobytes())

    def constant(self, value: Any) -> Any:
        """A library's result. Its arrays are tracked, since the code may write into them."""
        if isinstance(value, np.generic):
            return value
        return each_leaf(self._constant_leaf, value)

    def _constant_leaf(self, leaf: Any) -> Any:
        if type(leaf) is np.ndarray:
            return Tracked(self, leaf) if leaf.dtype.kind in "biufc" else leaf
        if is_sparse(leaf):
            return Sparse(self, leaf)
        is_scipys = type(leaf).__module__.startswith(
            ("scipy", "numpy.random", "numpy.poly")
        ) or isinstance(leaf, np.poly1d)
        return self.lifted(leaf) if is_scipys or isinstance(leaf, np.vectorize) else leaf

    def remote(self, call: LibraryCall, result: Any, is_part: bool = False) -> Any:
        """A result with no floating number in sight, of a call on tracked values."""
        found = leaves(result)
        if all(
            isinstance(each, int | np.integer | np.bool_ | np.dtype | type | str)
            or (type(each) is np.ndarray and each.dtype.kind in "biu")
            or (is_part and each is None)
            for each in found
        ):
            self.has_printed |= not is_part and isinstance(result, str)
            self.has_decided = True
            self.note_decision(result) if isinstance(
                result, int | np.generic | np.ndarray
            ) else None
            return self.constant(result)
        if result is None:
            self.has_printed = True  # it may have written a file
            return None
        return (
            Lost(self, f"a part of `{key_of(call.function)}`'s result")
            if is_part
            else Built(call, result)
        )

    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if type(function) is np.ufunc and not kwargs and len(args) == function.nin:
            found = elementwise(self, function, args)
            return (
                self.fall_back(
                    LibraryCall(self, function, tuple(map(as_tracked, args)), {}),
                    function.signature is None,
                )
                if found is NotImplemented
                else found
            )
        if type(function) is np.ufunc or (kwargs.get("out") is not None):
            return self._with_options(function, args, kwargs)
        call, key = LibraryCall(self, function, args, kwargs), key_of(function)
        given = leaves((args, kwargs))
        calls_back = any(callable(each) and not isinstance(each, Traced | type) for each in given)
        if not calls_back or key.startswith("numpy") or self.tape.is_paused:
            return with_views(self._dispatch(call, key), given)
        with spoiling(self, given):
            return self._dispatch(call, key)

    def _dispatch(self, call: LibraryCall, key: str) -> Any:
        args, kwargs = call.args, call.kwargs
        if key in _READS_TEXT and self.has_printed:
            self.refuse(
                "numbers are read from a file, after some that need a gradient were written out"
            )
        if key in HANDLERS and (key in ALWAYS or call.is_active):
            found = HANDLERS[key](call)
            if found is not NotImplemented:
                return found
        calls_back = any(isinstance(each, FunctionType) for each in leaves((args, kwargs)))
        if not call.is_active and not (calls_back and key.startswith("numpy")):
            return self._plain(call)
        if (found := self._through_source(call)) is not NotImplemented:
            return found
        return (
            self.fall_back(
                call,
                is_elementwise(getattr(call.function, "__self__", None), key.rpartition(".")[2]),
            )
            if call.is_active
            else self._plain(call)
        )

    def _plain(self, call: LibraryCall) -> Any:
        """A call on constants. An object may keep its arrays and see later writes, so it gets copies."""
        if key_of(call.function).startswith("numpy") and not isinstance(call.function, type):
            return self.constant(call.value)
        given = (call.args, call.kwargs)
        lent = each_leaf(lambda leaf: leaf.copy("K") if isinstance(leaf, Tracked) else leaf, given)
        result = call.function(*plain(lent[0]), **plain(lent[1]))
        for ours, theirs in zip(leaves(given), leaves(lent), strict=False):
            if isinstance(ours, Tracked) and not np.array_equal(ours.value, plain(theirs), True):
                ours[...] = theirs
        return self.constant(result)

    def _with_options(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """`out`, `where` and `dtype`."""
        kwargs, count = dict(kwargs), getattr(function, "nin", len(args))
        (out, *more) = leaves(kwargs.pop("out", args[count:] or None))
        if type(function) is not np.ufunc:
            out[...] = self.call(function, args, kwargs)
            return out
        where, dtype = plain(kwargs.pop("where", True)), kwargs.pop("dtype", None)
        if more or kwargs.keys() - {"casting", "order", "subok"}:
            return self.fall_back(LibraryCall(self, function, args, kwargs), False)
        result = self.call(function, args[:count], {})
        if out is None:
            return result if dtype is None else result.astype(plain(dtype))
        out[...] = np.where(where, result, out) if where is not True else result
        return out

    def _through_source(self, call: LibraryCall) -> Any:
        """Much of NumPy is Python on top of calls that are known. Whatever goes wrong, differences remain."""
        source = (
            inspect.unwrap(call.function)
            if hasattr(call.function, "_implementation")
            else call.function
        )
        if type(source) is not FunctionType or not key_of(call.function).startswith("numpy"):
            return NotImplemented
        mark, state = self.tape.mark(), (len(self.fallbacks), self._refusal, self.has_printed)
        args, kwargs = each_leaf(
            lambda leaf: leaf.copy() if isinstance(leaf, Tracked) else leaf,
            (call.args, call.kwargs),
        )
        try:
            twin = self.translator.function(source, False)(*args, **kwargs)
            calls_back = any(isinstance(each, FunctionType) for each in leaves((args, kwargs)))
            found = twin if calls_back else call.with_gradient_of(twin)
        except Exception:
            found = NotImplemented
        if found is NotImplemented:
            self.tape.rewind(mark)
            del self.fallbacks[state[0] :]
            _, self._refusal, self.has_printed = state
        return found

    def fall_back(self, call: LibraryCall, elementwise: bool) -> Any:
        if elementwise:  # a list must be one array, to broadcast
            call = LibraryCall(
                self, call.function, *each_leaf(lambda leaf: leaf, (call.args, call.kwargs))
            )
            result = call.value
            shapes = [each.shape for each in leaves((call.args, call.kwargs)) if is_active(each)]
            is_flat = not any(
                isinstance(each, list) for each in (*call.args, *call.kwargs.values())
            )
            elementwise = (
                is_flat
                and is_number(result)
                and np.broadcast_shapes(np.shape(result), *shapes) == np.shape(result)
            )
        return by_differences(call, elementwise)

    def decorated(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A function with a rule of its own, which it keeps."""
        if not any(map(is_active, leaves((args, kwargs)))):
            return self.constant(function(*plain(args), **plain(kwargs)))
        return through_torch(self, function, args, kwargs, False)

    def vectorized(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def apply(*args: Any, **kwargs: Any) -> Any:
            arrays = np.broadcast_arrays(*[tracked(self, each) for each in args])
            results = [
                function(*each, **kwargs)
                for each in zip(*[array.ravel() for array in arrays], strict=True)
            ]
            found = tracked(self, results)
            # NumPy takes the first result's type for all.
            return found.astype(np.result_type(plain(results[0]))).reshape(arrays[0].shape)

        return apply
