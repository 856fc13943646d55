"""Runs a tape's new calls once on copies, to see whether each can wait for backward."""

from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from gradswap._arguments.plan import PLAIN_TENSORS
from gradswap._runtime import internals
from gradswap._runtime.context import Context
from gradswap._tape.steps import Player, Spelled, Step, Verdict

T = TypeVar("T")

# Beside the pointwise operators: those that no number gives another shape,
_LIKE_POINTWISE = frozenset(
    "_to_copy full_like lift_fresh masked_fill new_full scalar_tensor".split()
)
# and those that are the same at any size.
_ELASTIC = _LIKE_POINTWISE | frozenset(
    """_log_softmax _softmax _unsafe_view addmm amax amin bmm clone detach expand linalg_vector_norm mean
    mm ones_like permute promote_types std sum t transpose unsqueeze var view zeros_like""".split()
)
# These set a flag, follow a setting or read values, and no operator shows it.
_UNSEEN = frozenset(
    """__set__ backward detach_ grad multi_head_attention_forward requires_grad_ retain_grad
    scaled_dot_product_attention tensor_split""".split()
)


class _Doubt(Exception):
    pass


class Trial:
    """It follows a run in progress, whose lists of inputs and numbers grow."""

    def __init__(
        self, inputs: list[Tensor], count: int, numbers: list[Any], context: Context
    ) -> None:
        self._originals, self._count, self._context, self._depth = inputs, count, context, 0
        self._copies: list[Tensor] = []
        self._player = self._hidden(lambda: Player(_copied(inputs, self._copies), count, numbers))
        self.values = self._player.values

    def _hidden(self, run: Callable[[], T]) -> T:
        """A checkpoint's second run makes no trial, so no hook or mode may see this one."""
        discard = torch.autograd.graph.saved_tensors_hooks(_nothing, _nothing)
        with internals.without_function_modes(), internals.without_dispatch_modes(), discard:
            return self._context.run(run)

    def catch_up(self, last: Step) -> None:
        if self._depth < last.depth:
            for step in last.path()[self._depth :]:
                self._hidden(lambda: self._player.play(step.call) is None)  # noqa: B023
            self._depth = last.depth

    def judge(self, call: Spelled) -> Verdict:
        """For the next call. It raises what that call raises."""
        function, watch = call[0], _Watch()
        name = getattr(function, "__name__", "")
        name = function.__self__.__name__ if name == "__get__" else name
        home = getattr(function, "__module__", None) or "torch"
        is_foreign = home.partition(".")[0] not in ("torch", "gradswap")
        if name in _UNSEEN or is_foreign or type(function).__name__.startswith("Script"):
            return Verdict(f"uses `{name}`")

        def play() -> Any:
            with watch:
                return self._player.play(call)

        try:
            result = self._hidden(play)
        except _Doubt as doubt:
            return Verdict(f"{doubt} in `{name}`")
        self._depth += 1
        if watch.writes and self._hidden(self._wrote_into_input):
            return Verdict(f"writes into a tensor from outside in `{name}`", by_layout=True)
        several = isinstance(result, tuple | list)
        results = [] if name == "__setitem__" else list(result) if several else [result]
        if not all(map(is_ordinary, results)):
            return Verdict(f"uses `{name}`")
        is_pointwise = watch.names and watch.names <= _LIKE_POINTWISE | {"pointwise"}
        return Verdict(
            results=len(results),
            pack=type(result) if several else None if results else _nothing,
            scalar=reduce(torch.promote_types, watch.dtypes, torch.float32)
            if is_pointwise and watch.dtypes
            else None,
            by_layout=several or watch.writes or not all([each.numel() for each in results]),
            shares=self._hidden(
                lambda: (
                    not {*map(_memory, results)}.isdisjoint(
                        map(_memory, self._copies[self._count :])
                    )
                )
            ),
            elastic=watch.names <= _ELASTIC | {"pointwise"} and not _has_bounds(call[3:]),
        )

    def _wrote_into_input(self) -> bool:
        # Batch norm leaves no trace but the values.
        return any(
            internals.versions([copy], [0])
            or not (copy.requires_grad or torch.allclose(copy, original, 0, 0, True))
            for copy, original in zip(self._copies, self._originals, strict=False)
        )

    def reached(self, outputs: Sequence[int]) -> list[int]:
        """The inputs to which the outputs' graph leads."""
        pending, seen = [self.values[slot].grad_fn for slot in outputs], set()
        found = {id(self.values[slot]) for slot in outputs}
        while pending:
            if (node := pending.pop()) is not None and node not in seen:
                seen.add(node)
                found.add(id(getattr(node, "variable", None)))
                pending += [each for each, _ in node.next_functions]
        return [at for at, copy in enumerate(self._copies) if id(copy) in found]


def _memory(tensor: Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())


def _has_bounds(items: Sequence[Any]) -> bool:
    """torch skips a slice that covers its axis, as it may at this size and not at another."""
    return any(
        any(part[:2] != (None, None) for part in item[1:] if type(part) is tuple)
        if item[0] is slice
        else _has_bounds(item[1:])
        for item in items
        if type(item) is tuple and item[0] in (slice, tuple, list)
    )


def _copied(tensors: list[Tensor], copies: list[Tensor]) -> Iterator[Tensor]:
    for tensor in tensors:
        copies.append(tensor.detach().clone().requires_grad_(tensor.requires_grad))
        yield copies[-1]


class _Watch(internals.DispatchMode):
    """Stops an operator whose result depends on when it runs, and notes what the others are."""

    def __init__(self) -> None:
        super().__init__()
        self.names, self.dtypes, self.writes = set[str](), set[torch.dtype](), False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, tags, schema = func.overloadpacket.__name__, func.tags, internals.schema_of(func)
        if torch.Tag.nondeterministic_seeded in tags:
            raise _Doubt("draws random numbers")
        if func.namespace not in ("aten", "prim"):
            raise _Doubt("calls a custom operator")
        on_values = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)
        if not schema.returns or (
            any(tag in tags for tag in on_values) and not _is_lookup(func, args)
        ):
            raise _Doubt("looks at values")
        self.names.add("pointwise" if torch.Tag.pointwise in tags and name != "clone" else name)
        self.dtypes.update(_floating_dtypes(args))
        self.writes = self.writes or schema.is_mutable or "batch_norm" in name
        return func(*args, **(kwargs or {}))


def _is_lookup(func: Any, args: Any) -> bool:
    """Indexing by integers, where only masks make the shape depend on values."""
    is_index = func is torch.ops.aten.index.Tensor
    return is_index and all(each is None or each.dtype.itemsize > 1 for each in args[1])


def _floating_dtypes(args: Any) -> Iterator[torch.dtype]:
    return (each.dtype for each in args if isinstance(each, Tensor) and each.is_floating_point())


def is_ordinary(tensor: Any) -> bool:
    return (
        type(tensor) in PLAIN_TENSORS
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized)
    )


def _nothing(_: Any) -> Any:
    return None
