"""The opaque parts of a call under a transform: NumPy code, and rules that run in backward."""

import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from . import _torch
from ._backward_rule import BackwardRule, variables
from ._call import Call, Pull
from ._errors import GradSwapError
from ._exact import Exact
from ._function import requested
from ._numpy import BatchedConversion
from ._opaque import Dims, Job, perform, staged
from ._outputs import convert, precision
from ._plan import Plan, Share
from ._tree import Tree
from ._workers import run_all


class Array:
    """An array argument that Dynamo handed over as a tensor."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor


class Site(Job):
    """A call without its tensors. It outlives the call in compiled graphs, so it holds objects weakly."""

    def __init__(
        self, exact: Exact, plan: Plan, items: Sequence[Any], tensors: list[Tensor]
    ) -> None:
        self.owner, self.plan, self.title = weakref.ref(exact), plan, f"`{exact.name}`"
        self.positions: dict[int, int] = {}
        self.examples: dict[int, Any] = {}
        self._readers: list[Callable[..., Any]] = []
        for index, item in enumerate(items):
            tensor: Any = item
            reader: Callable[[Tensor], Any] = Tensor.detach
            if isinstance(item, torch.SymInt | torch.SymFloat):
                self.examples[len(tensors)] = _torch.example_value(item)
                dtype = torch.int64 if isinstance(item, torch.SymInt) else torch.float64
                tensor, reader = torch.ones((), dtype=dtype, device="cpu") * tensor, Tensor.item
            elif isinstance(item, Array):
                tensor, reader = item.tensor, lambda tensor: tensor.numpy().copy()
            elif not isinstance(item, Tensor):
                self._readers.append(held(item))
                continue
            self.positions[index] = len(tensors)
            self._readers.append(reader)
            tensors.append(tensor)
        rows = {self.positions[leaf] for leaf in plan.batched}
        self.batched = [position in rows for position in range(len(tensors))]
        # An array would broadcast against the axis that vmap adds.
        broadcasts = exact.batching == "elementwise" and any(
            isinstance(each, np.ndarray) for each in items
        )
        self.batching = None if broadcasts else exact.batching

    def fill(self, tensors: Sequence[Tensor]) -> list[Any]:
        return [
            reader(tensors[self.positions[index]]) if index in self.positions else reader()
            for index, reader in enumerate(self._readers)
        ]


def held(value: Any) -> Callable[[], Any]:
    """A weak reference where the value allows one, and is not remade on each access."""
    if type(value).__weakrefoffset__ and not callable(getattr(value, "__func__", None)):
        return weakref.ref(value)
    return lambda: value


class Evaluation(Site):
    """The exact function's call. `structure` is its result's tree and leaves, with `...` for tensors."""

    structure: tuple[Tree, tuple[Any, ...]] | None = None
    like: tuple[Sequence[Any], torch.dtype, torch.device] | None = None

    def run(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        leaves = self.fill(tensors)
        return self._convert(self._exact().call(self.plan, leaves), leaves)

    def run_each(self, items: Iterable[Sequence[Tensor]], size: int) -> Iterator[list[Tensor]]:
        exact = self._exact()
        given, kept = itertools.tee(map(self.fill, items))
        calls = (
            exact.bind(exact.function, self.plan, exact.hand_over(self.plan, each))
            for each in given
        )
        for result, leaves in zip(run_all(calls, exact.executor, size), kept, strict=True):
            yield self._convert(result, leaves)

    def _exact(self) -> Any:
        return self.owner()

    def _convert(self, result: Any, leaves: Sequence[Any]) -> list[Tensor]:
        results, layout = convert(result, leaves, self._exact().name)
        device = precision(leaves)[1]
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
        hints = {name: _torch.example_value(size) for name, size in symbols.items()}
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
        with _torch.without_dispatch_modes():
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


def evaluate(
    exact: Exact, plan: Plan, leaves: Sequence[Any], like: Tensor | None
) -> tuple[Any, Sequence[Tensor]]:
    """The structure and the tensors of the exact result. `like` is the approximation's, if it ran."""
    dtype, device = precision(leaves)
    # Integers from a half-precision call widen to float32, which only a trial can show.
    trust = like is not None and torch.finfo(dtype).bits >= 32
    if not trust:
        leaves = [int(leaf) if isinstance(leaf, torch.SymInt) else leaf for leaf in leaves]
    tensors: list[Tensor] = []
    job = Evaluation(exact, plan, leaves, tensors)
    if trust and like is not None:
        job.like = like.shape, dtype.to_complex() if like.is_complex() else dtype, device
    results = perform(job, [tensor.detach() for tensor in tensors])
    return job.structure, results


class Attachment(Site):
    """A backward rule's part in a call. As a job it copies the outputs and notes the call's state.

    A compiled graph can pass only tensors to its backward, so the note is filed under a token.
    """

    def __init__(self, rule: BackwardRule, call: Call, share: Share, tensors: list[Tensor]) -> None:
        super().__init__(call.exact, call.plan, [*call.leaves, *call.results], tensors)
        self.rule, self.share, self.layout, self.title = (
            weakref.ref(rule),
            share,
            call.layout,
            share.title,
        )
        self.count = len(call.leaves)
        self.arguments = len([index for index in self.positions if index < self.count])
        self.outputs = [self.positions[self.count + index] for index in call.layout.floating]
        self.needs_output, self.follows_batching = rule.needs_output, rule.follows_batching
        self.direct = not rule.is_opaque(call.exact)
        self.variables = variables(call, share)
        self.pull = None if staged() else rule.prepare(call, share, self.variables)

    def run(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        items = self.fill(tensors)
        call = Call(self.owner(), self.plan, items[: self.count])  # type: ignore[arg-type]
        call.finish(items[self.count :], self.layout)
        key = next(_keys)
        _pulls[key] = self.rule().prepare(call, self.share, self.variables)  # type: ignore[union-attr]
        return [*call.outputs, torch.tensor(key, device="cpu")]

    def seal(self, results: list[Tensor]) -> None:
        weakref.finalize(results[-1].untyped_storage(), _pulls.pop, int(results[-1]))

    def blanks(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        token = torch.empty((), dtype=torch.int64, device="cpu")
        return [*[tensors[at].new_empty(tensors[at].shape) for at in self.outputs], token]

    def vmap(
        self, size: int, dims: Dims, tensors: Sequence[Tensor]
    ) -> tuple[Sequence[Tensor], Dims]:
        return perform(self, tensors), [*[dims[at] for at in self.outputs], None]


_pulls: dict[int, Pull] = {}
_keys = itertools.count()


class _Pullback(Job):
    """Takes the saved tensors, the upstream gradients and, in a compiled graph, the token."""

    def __init__(
        self, site: Attachment, tensors: Sequence[Tensor], kept: int, wanted: list[bool]
    ) -> None:
        self.site, self.kept, self.wanted = site, kept, wanted
        self.title, self.owner = site.title, site.owner
        self.targets = [
            site.positions[leaf] for leaf in itertools.compress(site.share.owned, wanted)
        ]
        derived = kept - site.arguments + len(site.outputs)
        self.batched = [*site.batched[: site.arguments], *[True] * derived, False][: len(tensors)]
        shapes = {tensor.dim() for tensor in itertools.compress(tensors, self.batched)}
        if site.follows_batching and all(self.batched[at] for at in self.targets):
            self.batching = site.batching if site.batching == "rows" or len(shapes) == 1 else None

    def run(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        site = self.site
        pull = site.pull or _pulls[int(tensors[-1])]
        saved = [
            *[tensors[site.positions[leaf]] for leaf in site.share.tensors],
            *tensors[site.arguments : self.kept],
        ]
        gradients = pull(saved, tensors[self.kept : self.kept + len(site.outputs)], self.wanted)
        return [gradient for gradient in gradients if gradient is not None]

    def blanks(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [tensors[at].new_empty(tensors[at].shape) for at in self.targets]


class _Attach(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(site: Attachment, *tensors: Tensor) -> tuple[Tensor, ...]:
        if site.pull is None:
            return perform(site, tensors)
        return tuple(tensors[at].clone() for at in site.outputs)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: tuple[Tensor, ...]) -> None:
        ctx.site, *tensors = inputs
        site: Attachment = ctx.site
        for at, tensor in zip(site.outputs, output, strict=False):
            tensors[at] = tensor
        saved = [
            *tensors[: None if site.needs_output else site.arguments],
            *output[len(site.outputs) :],
        ]
        ctx.save_for_backward(*saved)
        ctx.save_for_forward(*saved)  # vmap's generated rule expects both alike

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        site: Attachment = ctx.site
        saved, asked = ctx.saved_tensors, requested(ctx)
        kept = len(saved) - (site.pull is None)
        tensors = [*saved[:kept], *upstream[: len(site.outputs)], *saved[kept:]]
        job = _Pullback(
            site, tensors, kept, [asked[site.positions[leaf]] for leaf in site.share.owned]
        )
        try:
            gradients = job.run(tensors) if site.direct and site.pull else perform(job, tensors)
        except BatchedConversion:
            gradients = perform(job, tensors)
        found = dict(zip(job.targets, gradients, strict=True))
        return None, *[found.get(at) for at in range(len(asked))]

    @staticmethod
    def jvp(ctx: Any, *_: Any) -> None:
        raise GradSwapError(
            f"{ctx.site.title}: forward mode needs a derivative that only an approximation can "
            "give for this argument. Use reverse mode (grad, jacrev), or an approximation."
        )


def attach(rule: BackwardRule, call: Call, share: Share) -> Sequence[Tensor]:
    """Copies of the outputs, whose gradient goes through the rule."""
    tensors: list[Tensor] = []
    site = Attachment(rule, call, share, tensors)
    owned = [site.positions[leaf] for leaf in share.owned]
    tensors = [tensor if at in owned else tensor.detach() for at, tensor in enumerate(tensors)]
    for at, source in itertools.product(site.outputs, owned if _torch.functorch_active() else ()):
        # Under vmap, even a constant output needs one gradient per item.
        tensors[at] = torch.where(
            tensors[source].new_zeros((), dtype=torch.bool), tensors[at], tensors[at]
        )
    return _Attach.apply(site, *tensors)[: len(site.outputs)]
