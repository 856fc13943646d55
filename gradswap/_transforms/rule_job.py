"""A rule's Python methods, under a transform."""

import itertools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gradswap._arguments.plan import UNSERVED, RulePlan
from gradswap._backward import residuals
from gradswap._backward.derivative import Wiring, filed
from gradswap._backward.jobs import Dims, perform, staged
from gradswap._backward.residuals import Residuals, variables_of
from gradswap._protocol.flat_call import FlatCall
from gradswap._protocol.layer import Layer
from gradswap._runtime import internals
from gradswap._transforms.graft import batched_like
from gradswap._transforms.template import Template

_tokens = itertools.count()


class _RuleJob(Template):
    def __init__(self, call: FlatCall, layer: Layer, part: RulePlan, tensors: list[Tensor]) -> None:
        super().__init__(call, tensors)
        self.layer: Any = weakref.ref(layer)
        self.part, self.title = part, part.title


class _Observe(_RuleJob):
    def run(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        residuals.observe(self.fill(tensors), self.layer(), self.part)
        return self.blanks(tensors)

    def blanks(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [torch.zeros((), device="cpu")]  # a job has at least one result


def observe(call: FlatCall, layer: Layer, part: RulePlan) -> Sequence[Tensor]:
    tensors: list[Tensor] = []
    job = _Observe(call, layer, part, tensors)
    job.batching = None
    return perform(job, [tensor.detach() for tensor in tensors])


class _KeepResiduals(_RuleJob):
    """In a compiled graph: it files the call's residuals, and returns the outputs and their token."""

    def __init__(self, call: FlatCall, layer: Layer, part: RulePlan, tensors: list[Tensor]) -> None:
        super().__init__(call, layer, part, tensors)
        count = len(call.leaves)
        self.outputs = [self.positions[count + at] for at in call.layout.floating]
        self.served = [self.positions[leaf] for leaf in part.served]
        results = [count + at for at, each in enumerate(call.results) if isinstance(each, Tensor)]
        self.saved = [
            self.positions[at] for at in (*part.tensors, *results * layer.spec.reads_output)
        ]
        self.variables = variables_of(call, layer, part)
        kept = None if staged() else Residuals(call, layer, part, self.variables)
        self.wiring = Wiring(call, layer, part, kept)

    def run(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        call, token = self.fill(tensors), next(_tokens)
        filed[token] = Residuals(call, self.layer(), self.part, self.variables)
        return [*call.outputs, torch.tensor(token, device="cpu")]

    def on_return(self, results: list[Tensor]) -> None:
        weakref.finalize(results[-1].untyped_storage(), filed.pop, int(results[-1]))

    def blanks(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        token = torch.empty((), dtype=torch.int64, device="cpu")
        return [*[tensors[at].new_empty(tensors[at].shape) for at in self.outputs], token]

    def vmap(
        self, size: int, dims: Dims, tensors: Sequence[Tensor]
    ) -> tuple[Sequence[Tensor], Dims]:
        return perform(self, tensors), [*[dims[at] for at in self.outputs], None]


class _Attach(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(job: _KeepResiduals, *tensors: Tensor) -> tuple[Tensor, ...]:
        if job.wiring.residuals is None:
            return perform(job, tensors)
        return tuple(tensors[at].clone() for at in job.outputs)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: tuple[Tensor, ...]) -> None:
        ctx.job, *tensors = inputs
        for at, tensor in zip(ctx.job.outputs, output, strict=False):
            tensors[at] = tensor
        saved = [*[tensors[at] for at in ctx.job.saved], *output[len(ctx.job.outputs) :]]
        ctx.save_for_backward(*saved)
        ctx.save_for_forward(*saved)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        job: _KeepResiduals = ctx.job
        asked = internals.requested(ctx)
        wanted = {
            at: leaf for at, leaf in zip(job.served, job.part.served, strict=True) if asked[at]
        }
        upstream = upstream[: len(job.outputs)]
        gradients = (
            job.wiring.derivative(ctx.saved_tensors, upstream, [*wanted.values()]) if wanted else ()
        )
        found = dict(zip(wanted, gradients, strict=True))
        return None, *[found.get(at) for at in range(len(asked))]

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor) -> tuple[Tensor | None, ...]:
        job: _KeepResiduals = ctx.job
        moved = {leaf: tangents[at] for at, leaf in zip(job.served, job.part.served, strict=True)}
        token = [None] * (job.wiring.residuals is None)
        return *job.wiring.forward_mode(ctx.saved_tensors, moved), *token


def attach(call: FlatCall, layer: Layer, part: RulePlan) -> Sequence[Tensor]:
    """Copies of the outputs, whose derivatives come from the rule."""
    if part.rule == UNSERVED:  # a compiler needs the shapes even of gradients that are refused
        part = part._replace(tensors=part.served)
    tensors: list[Tensor] = []
    job = _KeepResiduals(call, layer, part, tensors)
    tensors = [tensor if at in job.served else tensor.detach() for at, tensor in enumerate(tensors)]
    for at, source in itertools.product(
        job.outputs, job.served if internals.functorch_active() else ()
    ):
        tensors[at] = batched_like(tensors[source], tensors[at])  # a gradient for each item
    return _Attach.apply(job, *tensors)[: len(job.outputs)]
