"""A rule that runs in backward, under a transform."""

import itertools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gradswap._arguments.arrays import BatchedConversion
from gradswap._arguments.plan import Share
from gradswap._backward.jobs import Dims, Job, perform, staged
from gradswap._backward.residuals import BackwardRule, variables
from gradswap._eager.function import requested
from gradswap._errors import GradSwapError
from gradswap._protocol.call import Call, Pull
from gradswap._runtime import internals
from gradswap._transforms.template import Attribute, Site


class Attachment(Site):
    """A backward rule's part in a call. As a job it copies the outputs and notes the call's state.

    A compiled graph can pass only tensors to its backward, so the note is filed under a token.
    """

    def __init__(
        self,
        rule: BackwardRule,
        call: Call,
        share: Share,
        attributes: Sequence[Attribute],
        tensors: list[Tensor],
    ) -> None:
        super().__init__(call.exact, call.plan, [*call.leaves, *call.results, *attributes], tensors)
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


def attach(
    rule: BackwardRule, call: Call, share: Share, attributes: Sequence[Attribute] = ()
) -> Sequence[Tensor]:
    """Copies of the outputs, whose gradient goes through the rule."""
    tensors: list[Tensor] = []
    site = Attachment(rule, call, share, attributes, tensors)
    owned = [site.positions[leaf] for leaf in share.owned]
    tensors = [tensor if at in owned else tensor.detach() for at, tensor in enumerate(tensors)]
    for at, source in itertools.product(
        site.outputs, owned if internals.functorch_active() else ()
    ):
        # Under vmap, even a constant output needs one gradient per item.
        tensors[at] = torch.where(
            tensors[source].new_zeros((), dtype=torch.bool), tensors[at], tensors[at]
        )
    return _Attach.apply(site, *tensors)[: len(site.outputs)]
