"""The one wiring of a rule that runs in backward, for every route and every order."""

import weakref
from collections.abc import Sequence
from contextlib import suppress
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from gradswap._arguments.arrays import BatchedConversion, ConversionWatch
from gradswap._arguments.plan import RulePlan
from gradswap._backward.jobs import Job, perform, zeros_for_none
from gradswap._backward.residuals import Residuals, is_opaque
from gradswap._errors import GradSwapError
from gradswap._names import listing
from gradswap._protocol.call import BaseCall
from gradswap._protocol.flat_call import FlatCall, Gradients
from gradswap._protocol.layer import Layer
from gradswap._protocol.mixed import no_mixed_derivative
from gradswap._protocol.rule import Rule
from gradswap._runtime import internals

# A compiled graph can pass only tensors to its backward, so its residuals wait here under a token.
filed: dict[int, Residuals] = {}


class Wiring:
    """Asks a rule for derivatives. Its methods take the `saved_tensors`, followed by any token.

    A compiled graph outlives the call, so without `residuals` it holds no user's object.
    """

    def __init__(
        self, call: FlatCall, layer: Layer, part: RulePlan, residuals: Residuals | None
    ) -> None:
        self.part, self.residuals, self.plan = part, residuals, call.plan
        self.lifetime, self.batching = weakref.ref(call.exact), call.exact.batching
        self.has_jvp, self.has_hvp, self.batches = (
            layer.has_jvp,
            layer.has_hvp,
            layer.traits.batches,
        )
        self.in_sight = residuals is not None and not is_opaque(layer, call.exact.numpy)
        tensors = [at for at, each in enumerate(call.results) if isinstance(each, Tensor)]
        # Where the floating outputs are among the saved tensors, if they are saved.
        self.outputs = [len(part.tensors) + tensors.index(at) for at in call.layout.floating]
        self.count = len(part.tensors) + len(tensors) * layer.spec.reads_output

    def derivative(
        self,
        saved: Sequence[Tensor],
        upstream: Sequence[Tensor] = (),
        wanted: Sequence[int] = (),
        tangents: dict[int, Tensor] | None = None,
    ) -> Sequence[Tensor]:
        """See `Residuals.derivative`. The result can be differentiated, or raises when it is."""
        tangents, residuals = tangents or {}, self.residuals
        for at, leaf in enumerate(self.part.tensors if tangents else ()):
            if leaf in self.part.served and leaf not in tangents:  # a rule gets one for each
                tangents = tangents | {leaf: torch.zeros_like(saved[at])}
        if residuals and not torch.is_grad_enabled() and not internals.intercepted():
            if not any(each.is_meta for each in saved):
                return residuals.derivative(saved, upstream, wanted, tangents)
        elif residuals and self.in_sight:
            # Values that leave torch on the way would be constants to a second derivative.
            with suppress(BatchedConversion), ConversionWatch() as watch:
                found = residuals.derivative(saved, upstream, wanted, tangents)
                if not watch.converted:
                    return found
            residuals.layer.converts = True
        tensors = [*saved, *upstream, *tangents.values()]
        return perform(_Derivative(self, tensors, len(saved), wanted, list(tangents)), tensors)

    def forward_mode(
        self, saved: Sequence[Tensor], tangents: dict[int, Tensor]
    ) -> Sequence[Tensor]:
        if not self.has_jvp:
            raise GradSwapError(
                f"{self.part.title}: forward mode needs a derivative that this rule does not give. "
                "Use reverse mode (grad, jacrev), an approximation, or a rule with a `jvp`."
            )
        if internals.forward_levels() > 1:  # torch would take the result for a constant
            raise GradSwapError(
                f"{self.part.title}: forward mode over forward mode needs an approximation. "
                "Use torch.func.hessian, or jacrev for one of the two."
            )
        return self.derivative(list(map(internals.primal, saved)), tangents=tangents)


class _Derivative(Job):
    """Takes the saved tensors, the upstream gradients if any leaf is wanted, and the tangents."""

    def __init__(
        self,
        wiring: Wiring,
        tensors: Sequence[Tensor],
        saved: int,
        wanted: Sequence[int],
        moved: Sequence[int],
    ) -> None:
        self.wiring, self.wanted, self.moved = wiring, wanted, moved
        self.title, self.lifetime = wiring.part.title, wiring.lifetime
        self.places = {leaf: at for at, leaf in enumerate(wiring.part.tensors)}
        self.upstream = slice(saved, len(tensors) - len(moved))
        self.differentiable = wiring.has_jvp and wiring.has_hvp and not (wanted and moved)

        batched = set(wiring.plan.batched)
        self.batched = [True] * len(tensors)
        self.batched[: len(self.places)] = [leaf in batched for leaf in self.places]
        self.batched[wiring.count : saved] = [False] * (saved - wiring.count)
        ranks = {tensor.dim() for tensor in compress(tensors, self.batched)}
        if wiring.batches and batched >= {*wanted, *moved}:
            self.batching = (
                wiring.batching if wiring.batching == "rows" or len(ranks) == 1 else None
            )

    def _split(self, tensors: Sequence[Any]) -> tuple[Any, Any, dict[int, Any]]:
        tangents = dict(zip(self.moved, tensors[self.upstream.stop :], strict=True))
        return tensors[: self.upstream.start], tensors[self.upstream], tangents

    def run(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        saved, upstream, tangents = self._split(tensors)
        residuals = self.wiring.residuals or filed[int(saved[-1])]
        return residuals.derivative(saved, upstream, self.wanted, tangents)

    def blanks(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        places = [self.places[leaf] for leaf in self.wanted] or self.wiring.outputs
        return [tensors[at].new_empty(tensors[at].shape) for at in places]

    def vjp(
        self, inputs: Sequence[Tensor], cotangents: Sequence[Tensor], asked: Sequence[bool]
    ) -> Gradients:
        wiring, (saved, upstream, tangents) = self.wiring, self._split(inputs)
        found: list[Tensor | None] = [None] * len(inputs)
        leaves = self._served([leaf for leaf, at in self.places.items() if asked[at]])
        seeds = slice(self.upstream.start, None)
        # The job is linear in its seeds, and the Hessian is symmetric.
        if self.wanted:
            tangents = dict(zip(self.wanted, cotangents, strict=True))
            if any(asked[seeds]):
                found[seeds] = wiring.derivative(saved, tangents=tangents)
        else:
            upstream = cotangents
            if any(asked[seeds]):
                found[seeds] = wiring.derivative(saved, upstream, self.moved)
        curvature = wiring.derivative(saved, upstream, leaves, tangents) if leaves else ()
        for leaf, gradient in zip(leaves, curvature, strict=True):
            found[self.places[leaf]] = gradient
        return found

    def jvp(self, inputs: Sequence[Tensor], tangents: Gradients) -> Sequence[Tensor]:
        if not self.wanted:
            return super().jvp(inputs, tangents)
        wiring, (saved, upstream, _) = self.wiring, self._split(inputs)
        moved = {
            leaf: each for leaf, at in self.places.items() if (each := tangents[at]) is not None
        }
        terms = (
            [wiring.derivative(saved, upstream, self.wanted, moved)] if self._served(moved) else []
        )
        if any(each is not None for each in tangents[self.upstream]):
            changes = zeros_for_none(tangents[self.upstream], upstream)
            terms.append(wiring.derivative(saved, changes, self.wanted))
        return [sum(column[1:], column[0]) for column in zip(*terms, strict=True)]

    def _served(self, leaves: Any) -> Any:
        if others := set(leaves) - set(self.wiring.part.served):
            raise no_mixed_derivative(self.wiring.plan, self.wiring.part, sorted(others))
        return leaves


class Unserved(Rule):
    """Stands behind the arguments that no rule serves, and raises when a pass asks for one."""

    def traits(self) -> Rule.Traits:
        return Rule.Traits(flat=True, reads_output=False, reruns=False)

    def vjp(self, call: BaseCall, grad_output: Any, wanted: set[str]) -> dict[str, Any]:
        raise unserved(call.title, sorted(wanted))


def unserved(title: str, paths: Sequence[str]) -> GradSwapError:
    return GradSwapError(
        f"{title}: the gradient of {listing(paths)} is asked for, and no rule supplies it. Use an "
        "approximation that takes it, name it in wrt=, stack another @grad_from(..., wrt=...) for "
        "it, or detach() it."
    )
