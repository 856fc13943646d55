"""Rules that can only run in backward: written gradients, estimators, and the refusal."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gradswap._arguments.outputs import Layout, require_tensor_argument
from gradswap._arguments.plan import Plan, Share
from gradswap._errors import GradSwapError, listing
from gradswap._protocol.call import Call, Gradients, Link, Pull, Rule
from gradswap._protocol.exact import Exact
from gradswap._runtime import context as _autocast
from gradswap._runtime import internals
from gradswap._state.snapshot import Snapshot


@dataclass
class Request:
    """What one backward pass asks of a rule, with everything as it was at the call."""

    exact: Exact
    plan: Plan
    share: Share
    layout: Layout
    function: Callable[..., Any]  # what the rule remembered
    leaves: list[Any]
    results: list[Any]  # the leaves of the result, if the rule needs it
    upstream: list[Tensor]
    wanted: list[int]  # indices into `leaves`
    variables: list[int]  # the leaves that any pass may ask for, or that `wrt` names


class BackwardRule(Rule):
    needs_output = False
    follows_batching = False  # whether a batch of requests may be merged as `batching` allows

    def remember(self, exact: Exact, arguments: list[tuple[str, Any]]) -> Callable[[str], Any]:
        """A way to get the user's function that runs in backward, as it is now."""
        return Snapshot(exact.function, arguments).restore

    def is_opaque(self, exact: Exact) -> bool:
        """Whether autograd and vmap cannot see through `gradients`."""
        return True

    def gradients(self, request: Request) -> Sequence[Tensor]:
        """One for each wanted leaf."""
        raise NotImplementedError

    def link(self, call: Call, share: Share) -> Link | None:
        require_tensor_argument(call.plan, call.leaves, share.title)
        inputs = [call.leaves[leaf] for leaf in share.owned]
        if not any(tensor.requires_grad for tensor in inputs):
            return None
        call.saves_outputs |= self.needs_output
        return inputs, self.saved(call, share), self.prepare(call, share, variables(call, share))

    def saved(self, call: Call, share: Share) -> list[Tensor]:
        results = [each for each in call.results if isinstance(each, Tensor) and self.needs_output]
        return [*[call.leaves[leaf] for leaf in share.tensors], *results]

    def prepare(self, call: Call, share: Share, variables: list[int]) -> Pull:
        """Note the state of the call, less its tensors, for backward."""
        exact, plan, layout, autocast = call.exact, call.plan, call.layout, _autocast.current()
        others = {leaf: call.leaves[leaf] for leaf in share.others}
        named = [(plan.paths[leaf], value) for leaf, value in others.items()]
        restore = self.remember(exact, named)
        skeleton = [Tensor if isinstance(each, Tensor) else each for each in call.results]
        blanks = [(output.shape, output.dtype, output.device) for output in call.outputs]

        def pull(saved: Sequence[Tensor], upstream: Gradients, wanted: Sequence[bool]) -> Gradients:
            tensors = iter(saved)
            known = others | {leaf: next(tensors) for leaf in share.tensors}
            request = Request(
                exact,
                plan,
                share,
                layout,
                restore(share.title),
                [known.get(leaf) for leaf in range(len(plan.paths))],
                [next(tensors, None) if each is Tensor else each for each in skeleton],
                [
                    torch.zeros(shape, dtype=dtype, device=device) if each is None else each
                    for each, (shape, dtype, device) in zip(upstream, blanks, strict=True)
                ],
                [leaf for leaf, asked in zip(share.owned, wanted, strict=True) if asked],
                variables,
            )
            with _autocast.restored(autocast):
                found = iter(self._answer(request))
            return [next(found) if asked else None for asked in wanted]

        return pull

    def _answer(self, request: Request) -> Sequence[Tensor]:
        if not self.is_opaque(request.exact):
            return self.gradients(request)
        if any(
            internals.is_legacy_batched(each) or internals.unwrap(each)[1]
            for each in request.upstream
        ):
            raise GradSwapError(
                f"{request.share.title}: this rule cannot serve batched gradients in autograd.grad "
                "(is_grads_batched, vectorize=True). "
                "Use torch.func.jacrev, or a loop."
            )
        return self.final(request, lambda: self.gradients(request))

    def final(self, request: Request, compute: Callable[[], Sequence[Tensor]]) -> Sequence[Tensor]:
        """Gradients that raise when they are differentiated, where a constant would give zero."""
        if not torch.is_grad_enabled():
            return compute()
        sources = [
            each for each in (*request.leaves, *request.upstream) if isinstance(each, Tensor)
        ]
        return _Final.apply(compute, request.share.title, *sources)


def variables(call: Call, share: Share) -> list[int]:
    named = call.exact.sealed.spec.rules[share.rule].wrt is not None
    return [leaf for leaf in share.owned if named or internals.needs_gradient(call.leaves[leaf])]


class _Final(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(
        compute: Callable[[], Sequence[Tensor]], title: str, *_: Tensor
    ) -> tuple[Tensor, ...]:
        return tuple(gradient.clone() for gradient in compute())

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.title = inputs[1]

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> None:
        raise no_second_derivative(ctx.title)


def no_second_derivative(title: str) -> GradSwapError:
    return GradSwapError(
        f"{title}: this rule gives first derivatives only, and a second derivative was taken. "
        "Use an approximation written in torch for higher orders."
    )


class Refusal(BackwardRule):
    """Stands behind the arguments that no rule receives, and raises when one's gradient is asked for."""

    name = "refusal"

    def remember(self, exact: Exact, arguments: list[tuple[str, Any]]) -> Callable[[str], Any]:
        return lambda title: None

    def gradients(self, request: Request) -> Sequence[Tensor]:
        raise refused(request.plan, request.share, request.wanted)


def refused(plan: Plan, share: Share, leaves: Sequence[int]) -> GradSwapError:
    return GradSwapError(
        f"{share.title}: the gradient of {listing([plan.paths[leaf] for leaf in leaves])} is asked "
        "for, and no rule supplies it. Use an approximation that takes it, name it in wrt=, stack "
        "another @grad_from(..., wrt=...) for it, or detach() it."
    )
