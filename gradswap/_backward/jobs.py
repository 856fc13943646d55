"""Work that no transform can look into, and how it runs under vmap and inside compiled graphs."""

import itertools
import math
import weakref
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from gradswap._errors import GradSwapError
from gradswap._protocol.flat_call import Gradients
from gradswap._runtime import internals

Dims = Sequence[int | None]


class Job:
    """A function from plain tensors to new tensors."""

    title: str
    lifetime: "weakref.ref[Any]"  # a compiled graph can run the job for as long as this lives
    batching: str | None = None
    batched: Sequence[bool] = ()  # the tensors that `batching` speaks of
    differentiable = False  # whether it has `vjp` and `jvp`

    def run(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        raise NotImplementedError

    def run_each(self, items: Iterable[Sequence[Tensor]], size: int) -> Iterable[list[Tensor]]:
        return map(self.run, items)

    def blanks(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Tensors like the results, for arguments that have no values."""
        raise NotImplementedError

    def on_return(self, results: list[Tensor]) -> None:
        """A look at the very tensors that a compiled graph receives."""

    def vjp(
        self, inputs: Sequence[Tensor], cotangents: Sequence[Tensor], asked: Sequence[bool]
    ) -> Gradients:
        raise NotImplementedError

    def jvp(self, inputs: Sequence[Tensor], tangents: Gradients) -> Sequence[Tensor]:
        raise _no_higher_derivative(self.title)

    def vmap(
        self, size: int, dims: Dims, tensors: Sequence[Tensor]
    ) -> tuple[Sequence[Tensor], Dims]:
        mapped = [dim is not None for dim in dims]
        moved = [
            t if dim is None else t.movedim(dim, 0) for t, dim in zip(tensors, dims, strict=True)
        ]
        results = self.map_over(size, mapped, moved)
        return results, [0] * len(results)

    def map_over(self, size: int, mapped: list[bool], tensors: list[Tensor]) -> Sequence[Tensor]:
        return perform(_Mapped(self, mapped), tensors)


def perform(job: Job, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    return _Opaque.apply(job, *tensors)


def zeros_for_none(tensors: Gradients, like: Sequence[Tensor]) -> list[Tensor]:
    return [
        torch.zeros_like(other) if each is None else each
        for each, other in zip(tensors, like, strict=True)
    ]


def staged() -> bool:
    """Whether the work must become a node of a graph instead of running now."""
    return internals.faking() or internals.recording_graph()


class _Opaque(torch.autograd.Function):
    @staticmethod
    def forward(job: Job, *tensors: Tensor) -> tuple[Tensor, ...]:
        if staged():
            handle = next(_handles)
            _jobs[handle] = job
            weakref.finalize(job.lifetime(), _jobs.pop, handle)
            results = _operator()(handle, list(tensors), job.blanks(tensors))
            internals.forbid_recomputing_everything()
            return tuple(results)
        return tuple(job.blanks(tensors) if any(t.is_meta for t in tensors) else job.run(tensors))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.job, *tensors = inputs
        if ctx.job.differentiable:
            ctx.save_for_backward(*tensors, *output)
            ctx.save_for_forward(*tensors)
            ctx.set_materialize_grads(False)
        else:
            ctx.failure = _Failure(ctx.job, tensors)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        asked = internals.requested(ctx)
        if ctx.job.differentiable:
            saved = ctx.saved_tensors
            found = ctx.job.vjp(
                saved[: len(asked)], zeros_for_none(upstream, saved[len(asked) :]), asked
            )
        else:  # a compiler traces this backward in advance, whether or not anyone will run it
            found = perform(ctx.failure, upstream)
        return None, *[each if needed else None for each, needed in zip(found, asked, strict=True)]

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> tuple[Tensor, ...]:
        if not ctx.job.differentiable:
            raise _no_higher_derivative(ctx.job.title)
        return tuple(ctx.job.jvp(ctx.saved_tensors, tangents))

    @staticmethod
    def vmap(info: Any, dims: Any, job: Job, *tensors: Tensor) -> Any:
        results, found = job.vmap(info.batch_size, dims[1:], tensors)
        return tuple(results), tuple(found)


class _Failure(Job):
    """The derivative of a job that has none. It raises only if it really runs."""

    def __init__(self, job: Job, inputs: Sequence[Tensor]) -> None:
        self.title, self.lifetime = job.title, job.lifetime
        self.likes = [(each.shape, each.dtype, each.device) for each in inputs]

    def run(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        raise _no_higher_derivative(self.title)

    def blanks(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [
            torch.empty(shape, dtype=dtype, device=device) for shape, dtype, device in self.likes
        ]


def _no_higher_derivative(title: str) -> GradSwapError:
    return GradSwapError(
        f"{title}: a derivative of its gradient was taken that this rule does not give. It gives "
        "first derivatives only, or with an `hvp` second ones too. Use an approximation "
        "written in torch for higher orders."
    )


class _Mapped(Job):
    """A job over the first axis of some tensors: one call where `batching` allows, else one per item."""

    def __init__(self, job: Job, mapped: list[bool]) -> None:
        self.job, self.mapped = job, mapped
        self.title, self.lifetime = job.title, job.lifetime
        self.differentiable = job.differentiable

    def vjp(
        self, inputs: Sequence[Tensor], cotangents: Sequence[Tensor], asked: Sequence[bool]
    ) -> Gradients:
        def item(inputs: Any, cotangents: Any) -> dict[int, Tensor]:
            found = enumerate(self.job.vjp(inputs, cotangents, asked))
            return {at: each for at, each in found if each is not None}

        found = torch.vmap(item, (self._dims(inputs), 0))(list(inputs), list(cotangents))
        return [
            (found[at] if mapped else found[at].sum(0)) if at in found else None
            for at, mapped in enumerate(self.mapped)
        ]

    def jvp(self, inputs: Sequence[Tensor], tangents: Gradients) -> Sequence[Tensor]:
        dims = self._dims(inputs), self._dims(tangents)
        return torch.vmap(self.job.jvp, dims)(list(inputs), list(tangents))

    def _dims(self, tensors: Gradients) -> list[int | None]:
        return [
            0 if mapped and each is not None else None
            for each, mapped in zip(tensors, self.mapped, strict=True)
        ]

    def map_over(self, size: int, mapped: list[bool], tensors: list[Tensor]) -> Sequence[Tensor]:
        """Fold an outer vmap into this one."""
        first = self.mapped.index(True)
        inner_size = tensors[first].shape[mapped[first]]
        folded = []
        for tensor, outer, inner in zip(tensors, mapped, self.mapped, strict=True):
            if outer or inner:
                tensor = tensor if outer else tensor.unsqueeze(0)
                tensor = tensor if inner else tensor.unsqueeze(1)
                tensor = tensor.expand(size, inner_size, *tensor.shape[2:]).flatten(0, 1)
            folded.append(tensor)
        either = [outer or inner for outer, inner in zip(mapped, self.mapped, strict=True)]
        return [
            each.unflatten(0, (size, inner_size))
            for each in self.job.map_over(size, either, folded)
        ]

    def blanks(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        size = tensors[self.mapped.index(True)].shape[0]
        item = [
            t.new_empty(t.shape[1:]) if mapped else t
            for t, mapped in zip(tensors, self.mapped, strict=True)
        ]
        return [blank.new_empty(size, *blank.shape) for blank in self.job.blanks(item)]

    def run(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        size = len(tensors[self.mapped.index(True)])
        if not size:
            return self.blanks(tensors)
        if (merged := self._run_merged(size, tensors)) is not None:
            return merged
        pairs = list(zip(tensors, self.mapped, strict=True))
        items = ([t[index] if mapped else t for t, mapped in pairs] for index in range(size))
        results = list(self.job.run_each(items, sum(t.numel() for t in tensors) // size))
        shapes = {tuple((tuple(t.shape), t.dtype) for t in result) for result in results}
        if len(shapes) > 1:
            raise GradSwapError(
                f"{self.title}: under vmap every item must give the same shapes and dtypes, but "
                f"they were {' and '.join(map(str, shapes))}. Pad the results, or use a loop."
            )
        return [torch.stack(column) for column in zip(*results, strict=True)]

    def _run_merged(self, size: int, tensors: Sequence[Tensor]) -> list[Tensor] | None:
        job = self.job
        if job.batching is None or any(
            m and not b for m, b in zip(self.mapped, job.batched, strict=True)
        ):
            return None
        full = {
            index: tensor if self.mapped[index] else tensor.expand(size, *tensor.shape)
            for index, tensor in enumerate(tensors)
            if job.batched[index]
        }
        rank = max(tensor.dim() for tensor in full.values())
        if job.batching == "elementwise":
            if any(
                tensor.dim() >= rank for index, tensor in enumerate(tensors) if index not in full
            ):
                return None
            lead: tuple[int, ...] = (size,)
            full = {
                i: t.reshape(size, *[1] * (rank - t.dim()), *t.shape[1:]) for i, t in full.items()
            }
        else:
            # A lone axis may be the rows or a row's features, and only a call per item suits both.
            lead, *others = {tuple(tensor.shape[:2]) for tensor in full.values()}
            if rank < 3 or others:
                return None
            full = {index: tensor.flatten(0, 1) for index, tensor in full.items()}
        results = job.run([full.get(index, tensor) for index, tensor in enumerate(tensors)])
        for result in results:
            if result.shape[:1] != (math.prod(lead),):
                raise GradSwapError(
                    f"{self.title}: batching={job.batching!r} promises a result for each of "
                    f"{math.prod(lead)} items, but shape {tuple(result.shape)} came. Leave it out."
                )
        return [result.unflatten(0, lead) for result in results]


_jobs: dict[int, Job] = {}
_handles = itertools.count()


@cache
def _operator() -> Any:
    """The shapes are arguments, so a cached compilation depends on nothing but its own graph."""

    @torch.library.custom_op(
        "gradswap::opaque", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
    )
    def opaque(handle: int, tensors: list[Tensor], blanks: list[Tensor]) -> list[Tensor]:
        if handle not in _jobs:
            raise GradSwapError(
                "This graph calls a decorated function that is gone. Trace it again."
            )
        job = _jobs[handle]
        with torch.no_grad():
            results = job.run(tensors)
        expected, came = ([(tuple(t.shape), t.dtype) for t in each] for each in (blanks, results))
        if came != expected:
            raise GradSwapError(
                f"{job.title}: the compiled graph expects {expected}, but {came} came. Shapes must "
                "match the approximation's, and not depend on values; or call it outside the graph."
            )
        results = [result.clone(memory_format=torch.contiguous_format) for result in results]
        job.on_return(results)
        return results

    opaque.register_fake(lambda handle, tensors, blanks: [t.new_empty(t.shape) for t in blanks])
    internals.give_effects(opaque)
    return opaque
