"""NumPy code under a transform: one opaque job, and the shapes of its result."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from gradswap._arguments.outputs import convert, precision
from gradswap._arguments.plan import values_from
from gradswap._arguments.tree import Tree
from gradswap._backward.jobs import perform, staged
from gradswap._errors import GradSwapError
from gradswap._protocol.flat_call import FlatCall
from gradswap._runtime import internals
from gradswap._runtime.workers import run_all
from gradswap._state.reach import Reach
from gradswap._state.streams import Streams
from gradswap._transforms.template import Template


class _ExactJob(Template):
    """The exact function's call. `structure` is its result's tree and leaves, with `...` for tensors."""

    structure: tuple[Tree, tuple[Any, ...]] | None = None
    like: tuple[Sequence[Any], torch.dtype, torch.device] | None = None
    original: FlatCall | None = None  # learns what the run drew and read, if it happens now

    def run(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        call = self.fill(tensors)
        if self.original is None:
            return self._convert(call.exact.call(self.plan, call.leaves), call)
        result = call.run_exact(call.leaves, None)
        self.original.draws, self.original.watch = call.draws, call.watch
        return self._convert(result, call)

    def run_each(self, items: Iterable[Sequence[Tensor]], size: int) -> Iterator[list[Tensor]]:
        exact: Any = self.lifetime()
        remaining = iter(items)
        first = next(remaining)
        streams = Streams(Reach(exact.function, self.fill(first).objects()))
        yield self.run(first)
        # Workers would each start from the same state of a generator.
        executor = None if streams.moved() else exact.executor
        given, kept = itertools.tee(map(self.fill, remaining))
        values = (values_from(self.plan, exact.hand_over(self.plan, call.leaves)) for call in given)
        calls = (exact.bind(exact.function, self.plan, each) for each in values)
        for result, call in zip(run_all(calls, executor, size), kept, strict=True):
            yield self._convert(result, call)

    def _convert(self, result: Any, call: FlatCall) -> list[Tensor]:
        results, layout = convert(result, call.leaves, call.exact.name)
        device = precision(call.leaves)[1]
        results = [
            torch.tensor(each, device=device) if isinstance(each, int) else each for each in results
        ]
        structure = (
            layout.tree,
            tuple(... if isinstance(each, Tensor) else each for each in results),
        )
        if self.structure not in (None, structure):
            raise GradSwapError(
                f"{self.title}: under vmap or torch.compile the result must keep one structure, "
                "that of the approximation, and only its numbers may vary. Return just those."
            )
        self.structure = structure
        return [each.detach().clone() for each in results if isinstance(each, Tensor)]

    def blanks(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        if self.like is not None:
            self.structure = None, (...,)
            shape, dtype, device = self.like
            return [torch.empty(shape, dtype=dtype, device=device)]
        # With no approximation to ask, call the function on made-up data of several sizes, and
        # see which sizes of the result follow which of the arguments.
        symbols = {str(n): n for tensor in tensors for n in tensor.shape if not isinstance(n, int)}
        hints = {name: internals.example_value(size) for name, size in symbols.items()}
        first = self._try(tensors, hints)
        ranks = {name: sorted(set(hints.values())).index(hint) for name, hint in hints.items()}
        trials = [(hints, first)]
        for sizes in ({n: 2 * hints[n] + 13 for n in ranks}, {n: 2 + ranks[n] for n in ranks}):
            with suppress(Exception):  # a size that the function does not take
                trials += [(sizes, self._try(tensors, sizes))] if symbols else []
        follows = {
            tuple(sizes[name] for sizes, _ in trials): size for name, size in symbols.items()
        }
        # For each result and axis, its size in every trial.
        seen = [
            list(zip(*[each[at].shape for _, each in trials], strict=False))
            for at in range(len(first))
        ]
        if len(trials) > 1 and all(
            len(set(axis)) == 1 or axis in follows for axes in seen for axis in axes
        ):
            shapes = [[follows.get(axis, axis[0]) for axis in axes] for axes in seen]
            for name, size in symbols.items():  # a guard: sizes that were always equal must stay so
                bool(size == follows[tuple(sizes[name] for sizes, _ in trials)])
        else:
            shapes = [list(each.shape) for each in first]
            list(map(int, symbols.values()))  # a guard: compile for these sizes alone
        device = precision(tensors)[1]
        return [
            torch.empty(s, dtype=each.dtype, device=device)
            for s, each in zip(shapes, first, strict=True)
        ]

    def _try(self, tensors: Sequence[Tensor], sizes: dict[str, int]) -> list[Tensor]:
        shapes = [[sizes.get(str(n), n) for n in tensor.shape] for tensor in tensors]
        with internals.without_dispatch_modes():
            made_up = [
                torch.tensor(self.examples[at], dtype=tensor.dtype)
                if at in self.examples
                else _made_up(shape, tensor)
                for at, (tensor, shape) in enumerate(zip(tensors, shapes, strict=True))
            ]
            try:
                return self.run(made_up)
            except Exception as error:
                error.add_note(
                    f"{self.title} was called on made-up data, to learn the shapes of its result."
                )
                raise


def _made_up(shape: list[Any], like: Tensor) -> Tensor:
    """Data that most functions accept: ascending inside (0, 1), and positive definite if square."""
    data = 0.25 + 0.5 * torch.rand(shape, generator=torch.Generator().manual_seed(0), device="cpu")
    data = data.sort().values
    if len(shape) > 1 and shape[-1] == shape[-2]:
        data = (data + data.mT) / (4 * shape[-1]) + torch.eye(shape[-1], device="cpu") / 2
    return data.to("cpu" if like.is_meta else like.device, like.dtype)


def evaluate(call: FlatCall, like: Tensor | None) -> tuple[Any, Sequence[Tensor]]:
    """The structure and the tensors of the exact result. `like` is the approximation's, if it ran."""
    dtype, device = precision(leaves := call.leaves)
    # Integers from a half-precision call widen to float32, which only a trial can show.
    trust = like is not None and torch.finfo(dtype).bits >= 32
    if not trust:
        leaves = [int(leaf) if isinstance(leaf, torch.SymInt) else leaf for leaf in leaves]
    tensors: list[Tensor] = []
    job = _ExactJob(FlatCall(call.exact, call.plan, leaves), tensors)
    job.original = None if staged() else call
    if trust and like is not None:
        job.like = like.shape, dtype.to_complex() if like.is_complex() else dtype, device
    results = perform(job, [tensor.detach() for tensor in tensors])
    return job.structure, results
