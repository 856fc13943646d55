"""A call as a rule sees it."""

import hashlib
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import closing
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradswap._arguments.arrays import dense, is_sparse, to_array
from gradswap._arguments.outputs import rebuild
from gradswap._arguments.parameters import Selection
from gradswap._arguments.plan import RulePlan, values_from
from gradswap._arguments.planner import select
from gradswap._arguments.tree import align, flatten, unflatten
from gradswap._errors import GradSwapError
from gradswap._names import listing, public
from gradswap._protocol.flat_call import FlatCall
from gradswap._protocol.layer import signature_of, with_self
from gradswap._protocol.rerun import Rerun, Verified
from gradswap._runtime.workers import run_all
from gradswap._state.streams import Replayed

# By a digest of the call's tensors; under None where all passes are known to have the same ones.
Caches = dict[bytes | None, dict[Any, Any]]


class BaseCall:
    """What a rule's methods get: the arguments as they were, the result, and the exact function.

    A *path* spells a tensor inside an argument or the result, such as `pair["x"]` or `output[0]`;
    that of a plain tensor argument is its name.
    """

    __slots__ = ("_flat", "_function", "_part")

    def __init__(self, flat: FlatCall, part: RulePlan, function: Any) -> None:
        self._flat, self._part, self._function = flat, part, function

    def _hand_over(self, leaves: Sequence[Any]) -> Sequence[Any]:
        return leaves

    @property
    def title(self) -> str:
        """Names the function and the rule, to open a message."""
        return self._part.title

    @property
    def names(self) -> list[str]:
        """The arguments that this rule serves, in order."""
        return [self._flat.plan.names[value] for value in self._part.served_values]

    @property
    def served(self) -> dict[str, Tensor]:
        """By path, the floating tensors in those arguments."""
        return self._by_path(self._part.served)

    @property
    def tensors(self) -> dict[str, Tensor]:
        """By path, every tensor that the rule reads. They are never arrays, and must not be changed."""
        return self._by_path(self._part.tensors)

    def _by_path(self, leaves: tuple[int, ...]) -> dict[str, Tensor]:
        flat, found = self._flat, {}  # a loop is quicker than a comprehension
        for leaf in leaves:
            found[flat.plan.paths[leaf]] = flat.leaves[leaf]
        return found

    @property
    def outputs(self) -> dict[str, Tensor]:
        """The same for the floating tensors in the result."""
        layout = self._flat.layout
        return dict(zip(layout.paths(), self._flat.outputs, strict=True))

    @property
    def arguments(self) -> dict[str, Any]:
        """By name, with the defaults."""
        plan, defaults = self._flat.plan, self._flat.exact.defaults
        given = zip(plan.names, values_from(plan, self._hand_over(self._flat.leaves)), strict=True)
        return dict(given) | {name: defaults[index] for name, index in plan.default_names}

    @property
    def output(self) -> Any:
        """The exact result."""
        tree, results = self._flat.layout.tree, self._hand_over(self._flat.results)
        return results[0] if tree is None else unflatten(tree, iter(results))

    def floating(self, result: Any) -> dict[str, Any]:
        """By path, the parts of another result that stand where this one has floating tensors."""
        layout = self._flat.layout
        found = align(layout.tree, result, "output", self.title)
        return {path: found[at] for path, at in zip(layout.paths(), layout.floating, strict=True)}

    def like_output(self, floating: Sequence[Any]) -> Any:
        """The result's structure, with these at its floating tensors and None elsewhere."""
        return rebuild(self._flat.layout, [None] * len(self._flat.results), floating)

    def apply(self, /, *leading: Any, **extras: Any) -> Any:
        """Run the traits' `function` on the arguments that it takes, with its variables as at the call."""
        part = self._part
        if part.in_order and not leading and not extras:
            return self._function(*self._hand_over(self._flat.leaves))
        after_self = self._flat.exact.spec.rules[part.rule].after_self
        return self._apply(self._function, part.selection, after_self, leading, extras)

    def apply_other(self, function: Callable[..., Any], /, *leading: Any, **extras: Any) -> Any:
        """The same for a further function, which runs as it is now."""
        exact = self._flat.exact
        function = with_self(function, exact)
        rule = exact.spec.rules[self._part.rule]._replace(
            **signature_of(function, len(leading), tuple(extras))
        )
        selection = select(exact.spec, self._flat.plan.signature, rule)
        return self._apply(function, selection, rule.after_self, leading, extras)

    def _apply(
        self, function: Any, selection: Selection, after_self: bool, leading: Any, extras: Any
    ) -> Any:
        flat = self._flat
        values = [*values_from(flat.plan, self._hand_over(flat.leaves)), *flat.exact.defaults]
        args = [values[source] for source in selection.positional]
        keywords = {name: values[source] for name, source in selection.keywords}
        keywords.update(extras)
        return function(*args[:after_self], *leading, *args[after_self:], **keywords)


@public("gradswap")
class Call(BaseCall):
    """The call for `vjp`, `jvp`, `hvp` and `observe`, which can also run the exact function."""

    variables: list[str]  # paths of the served tensors that any pass may ask for

    def __init__(
        self,
        flat: FlatCall,
        part: RulePlan,
        function: Any,
        rerun: Rerun | None,
        copies: bool,
        caches: Caches,
    ) -> None:
        super().__init__(flat, part, function)
        self._rerun, self._copies, self._caches = rerun, copies, caches

    def _hand_over(self, leaves: Sequence[Any]) -> Sequence[Any]:
        """Private copies, since the originals are shared with the rest of the graph."""
        if not self._copies:
            return leaves
        return [self.hand_over(leaf) if isinstance(leaf, Tensor) else leaf for leaf in leaves]

    def hand_over(self, tensor: Tensor) -> Any:
        """A copy in the form that the exact function takes."""
        return to_array(tensor, "a tensor", self.title) if self.numpy else tensor.clone()

    @property
    def numpy(self) -> bool:
        """Whether the exact function gets arrays."""
        return self._flat.exact.numpy

    @property
    def batching(self) -> dict[str, str]:
        """By path, what `batching` declares of each tensor that it speaks of."""
        plan, mode = self._flat.plan, self._flat.exact.batching
        return {plan.paths[leaf]: mode for leaf in plan.batched} if mode else {}

    @property
    def executor(self) -> Executor | None:
        return self._flat.exact.executor

    @cached_property
    def cache(self) -> dict[Any, Any]:
        """For what all passes over this call can share, such as the rows of a Jacobian."""
        if None in self._caches:
            return self._caches[None]
        digest = hashlib.blake2b()  # under vmap, one call stands for many
        for tensor in self.tensors.values():
            array = to_array(dense(tensor), "a tensor", self.title)
            digest.update(repr(array.shape).encode() + array.tobytes())
        return self._caches.setdefault(digest.digest(), {})

    @property
    def repeats(self) -> bool:
        """Whether the same arguments give the same result, once the call's draws are replayed."""
        return self._verified.repeats

    @cached_property
    def _verified(self) -> Verified:
        if self._rerun is None:  # still at the call
            return Verified(self._flat.exact.function, self.executor, True)
        return self._rerun.verified(
            lambda function, executor: [*self._each(function, executor, [{}], 1)][0],  # noqa: RUF015
            self._flat.outputs,
        )

    @property
    def function(self) -> Any:
        """The exact function itself, to look at. Run it through `exact`."""
        return self._flat.exact.function

    def variant(
        self, changes: Mapping[str, Any], convert: Callable[[Any], Any] = lambda each: each
    ) -> "Variant":
        """The call on values of any kind, by path. `convert` gets the other arguments and the function."""
        return Variant(self, changes, convert)

    def exact(self, /, **changed: Any) -> Any:
        """Run the exact function again, with some arguments replaced, by name or path."""
        results: list[Any] = []
        tree = flatten(self._bound(self._verified.function, changed)(), results)
        for at, like in zip(self._flat.layout.floating, self._flat.outputs, strict=True):
            if self.numpy:
                results[at] = np.asarray(results[at]) * 1.0
            elif not (isinstance(results[at], Tensor) and results[at].dtype.is_floating_point):
                dtype = getattr(results[at], "dtype", None)
                keeps = isinstance(dtype, torch.dtype) and dtype.is_complex
                results[at] = torch.as_tensor(results[at], dtype=dtype if keeps else like.dtype)
        return unflatten(tree, iter(results))

    def exact_each(
        self, changes: Iterable[Mapping[str, Any]], size: int, return_exceptions: bool = False
    ) -> Generator[Any, None, None]:
        """For each change, a list of the floating outputs as arrays. The calls run on the executor.

        `size` is about the number of elements that one call takes and returns.
        """
        return self._each(*self._verified[:2], changes, size, return_exceptions)

    def _each(
        self,
        function: Any,
        executor: Executor | None,
        changes: Iterable[Mapping[str, Any]],
        size: int,
        return_exceptions: bool = False,
    ) -> Generator[Any, None, None]:
        layout, calls = self._flat.layout, map(partial(self._bound, function), changes)
        with closing(run_all(calls, executor, size, return_exceptions)) as results:
            for result in results:
                if isinstance(result, Exception):
                    yield result
                elif layout.tree is None:
                    yield [self._as_array(result)]
                else:
                    found = align(layout.tree, result, "output", self.title)
                    yield [self._as_array(found[at]) for at in layout.floating]

    def _as_array(self, output: Any) -> np.ndarray:
        """A copy, since the function may return one buffer every time."""
        if type(output) is np.ndarray:
            return output.copy()
        if isinstance(output, Tensor):
            return to_array(dense(output), "an output", self.title)
        return output.toarray() if is_sparse(output) else np.array(output)

    @cached_property
    def _places(self) -> dict[str, int]:
        return {path: leaf for leaf, path in enumerate(self._flat.plan.paths)}

    def _bound(self, function: Any, changed: Mapping[str, Any]) -> Callable[[], Any]:
        """The exact call, on copies that it may write into."""
        flat, places = self._flat, self._places
        leaves, whole = [*flat.leaves], {}
        for key, value in changed.items():
            if key in places:
                leaves[places[key]] = value
            else:
                whole[key] = value
        for at, leaf in enumerate(leaves):
            if isinstance(leaf, np.ndarray):
                leaves[at] = leaf.copy()
            elif isinstance(leaf, Tensor):
                leaves[at] = self.hand_over(leaf)
        values = values_from(flat.plan, leaves)
        if not whole:
            return flat.exact.bind(function, flat.plan, values)
        names = flat.plan.names
        if unknown := whole.keys() - {*names, *dict(flat.plan.default_names)}:
            raise GradSwapError(
                f"{self.title}: call.exact got {listing(unknown)}, but the arguments are "
                f"{listing(names)}. Use those names."
            )
        values = [whole.pop(name, value) for name, value in zip(names, values, strict=True)]
        return partial(flat.exact.bind(function, flat.plan, values), **whole)


class Variant:
    """A call whose arguments are handed over as they are, for rules that run code on their own types."""

    def __init__(
        self, call: Call, changes: Mapping[str, Any], convert: Callable[[Any], Any]
    ) -> None:
        flat = call._flat
        leaves = [
            changes[path]
            if path in changes
            else convert(call.hand_over(leaf) if isinstance(leaf, Tensor) else leaf)
            for path, leaf in zip(flat.plan.paths, flat.leaves, strict=True)
        ]
        self._call, self._convert, self._flat = (
            call,
            convert,
            FlatCall(flat.exact, flat.plan, leaves),
        )

    def apply(self, /, *leading: Any) -> Any:
        """As `Call.apply`."""
        return BaseCall(self._flat, self._call._part, self._convert(self._call._function)).apply(
            *leading
        )

    def exact(self) -> Any:
        """The exact function's result as it returns it, from the same random state."""
        function, flat = self._call._verified.function, self._flat
        if isinstance(function, Replayed):
            function = Replayed(self._convert(function.function), function.states)
        else:
            function = self._convert(function)
        return flat.exact.bind(function, flat.plan, values_from(flat.plan, flat.leaves))()
