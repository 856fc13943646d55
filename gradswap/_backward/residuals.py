"""What a rule that runs in backward keeps of a call, and how it is asked for a derivative."""

import inspect
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from gradswap._arguments.arrays import dense, is_numeric_array, to_tensor
from gradswap._arguments.plan import RulePlan, is_floating, values_from
from gradswap._arguments.tree import align, is_immutable
from gradswap._errors import GradSwapError
from gradswap._protocol.call import Caches, Call
from gradswap._protocol.flat_call import FlatCall
from gradswap._protocol.layer import Layer
from gradswap._protocol.rerun import Rerun
from gradswap._runtime import internals
from gradswap._runtime.context import Context
from gradswap._state.snapshot import Snapshot

_observing = ContextVar("observing", default=True)


@contextmanager
def trial() -> Iterator[None]:
    """For calls that only examine a function: gradients are on, and no rule learns from them."""
    token = _observing.set(False)
    try:
        with torch.inference_mode(False), torch.enable_grad():
            yield
    finally:
        _observing.reset(token)


def is_opaque(layer: Layer, numpy: bool) -> bool:
    """Whether autograd and vmap cannot look into the rule."""
    return numpy or layer.converts or not layer.traits.differentiable


def _methods_of(rule: Any) -> tuple[Any, ...]:
    return tuple(
        each
        for kind in type(rule).__mro__
        for each in vars(kind).values()
        if inspect.isfunction(each) and not each.__module__.startswith(("torch", "gradswap"))
    )


def saved_tensors(call: FlatCall, layer: Layer, part: RulePlan) -> list[Tensor]:
    results = [
        each for each in call.results if isinstance(each, Tensor) and layer.spec.reads_output
    ]
    return [*[call.leaves[leaf] for leaf in part.tensors], *results]


def variables_of(call: FlatCall, layer: Layer, part: RulePlan) -> list[int]:
    """The served leaves that any pass may ask for, or that `wrt` names."""
    named = layer.wrt is not None or internals.forward_mode()
    return [leaf for leaf in part.served if named or internals.needs_gradient(call.leaves[leaf])]


class Residuals:
    """All of a call but its `saved_tensors`, which autograd keeps."""

    def __init__(self, call: FlatCall, layer: Layer, part: RulePlan, variables: list[int]) -> None:
        self.exact, self.plan, self.layout = call.exact, call.plan, call.layout
        self.layer, self.part, self.variables = layer, part, variables
        self.others = {leaf: call.leaves[leaf] for leaf in part.others}
        self.skeleton = [Tensor if isinstance(each, Tensor) else each for each in call.results]
        self.context = Context.current()
        self.caches: Caches = {}

        named = [(self.plan.paths[leaf], value) for leaf, value in self.others.items()]
        self.capture = capture = layer.capture()
        self.snapshot = None
        has_objects = not is_immutable(tuple(self.others.values()))
        if layer.function is not None and (has_objects or not capture.is_closed):
            self.snapshot = Snapshot(layer.function, named)
        elif has_objects:  # the rule's own code says what it reads of them
            self.snapshot = Snapshot(_methods_of(layer.rule), named)
        self.rerun = Rerun(call, part.title) if layer.traits.reruns else None

    def derivative(
        self,
        saved: Sequence[Tensor],
        upstream: Sequence[Tensor],
        wanted: Sequence[int],
        tangents: dict[int, Tensor],
    ) -> list[Tensor]:
        """The VJP for the `wanted` leaves, the JVP along `tangents`, or with both the HVP."""
        tensors = iter(saved)
        known = self.others | {leaf: next(tensors) for leaf in self.part.tensors}
        leaves = [known.get(leaf) for leaf in range(len(self.plan.paths))]
        results = [next(tensors, None) if each is Tensor else each for each in self.skeleton]
        flat = FlatCall(self.exact, self.plan, leaves).finish(results, self.layout)

        def run(function: Any) -> list[Tensor]:
            copies = self.layer.writes or is_opaque(self.layer, self.exact.numpy)
            call = Call(flat, self.part, function, self.rerun, copies, self.caches)
            call.variables = [self.plan.paths[leaf] for leaf in self.variables]
            return _Exchange(self.layer, call, flat, self.part).ask(upstream, wanted, tangents)

        if self.snapshot is None:
            return self.context.run(run, self.capture.function)
        return self.context.run(self.snapshot.guarded, run, self.layer.written, self.part.title)


def observe(call: FlatCall, layer: Layer, part: RulePlan) -> None:
    """Show the rule copies of a finished call, with gradients on so that it can train."""
    if not _observing.get():
        return

    def copies(leaves: Sequence[Any]) -> list[Any]:
        return [each.detach().clone() if isinstance(each, Tensor) else each for each in leaves]

    with torch.inference_mode(False), torch.enable_grad():
        flat = FlatCall(call.exact, call.plan, copies(call.leaves))
        flat.finish(copies(call.results), call.layout)
        layer.rule.observe(Call(flat, part, layer.function, None, True, {}))


class _Exchange:
    """Translates between the routes' lists of tensors and what a rule's methods take and return."""

    def __init__(self, layer: Layer, call: Call, flat: FlatCall, part: RulePlan) -> None:
        self.rule, self.by_path, self.call = layer.rule, layer.traits.flat, call
        self.flat, self.plan, self.title = flat, flat.plan, part.title
        self.hand_over: Callable[..., Any] = call._hand_over

    def ask(
        self, upstream: Sequence[Tensor], wanted: Sequence[int], tangents: dict[int, Tensor]
    ) -> list[Tensor]:
        rule, call = self.rule, self.call
        if not wanted:
            return self._as_outputs(rule.jvp(call, self._tangents(tangents)))
        names = {self._key(leaf) for leaf in wanted}
        if tangents:
            found = rule.hvp(call, self._upstream(upstream), self._tangents(tangents), names)
        else:
            found = rule.vjp(call, self._upstream(upstream), names)
        return self._as_gradients(found, wanted)

    def _value(self, leaf: int) -> int:
        return bisect_right(self.plan.spans, leaf, key=itemgetter(0)) - 1

    def _key(self, leaf: int) -> str:
        plan = self.plan
        return (
            plan.names[self._value(leaf)] if plan.nested and not self.by_path else plan.paths[leaf]
        )

    def _upstream(self, upstream: Sequence[Tensor]) -> Any:
        if self.by_path:
            return dict(zip(self.flat.layout.paths(), upstream, strict=True))
        return self.call.like_output(self.hand_over(upstream))

    def _tangents(self, tangents: dict[int, Tensor]) -> dict[str, Any]:
        if self.by_path:
            return {self._key(leaf): tangent for leaf, tangent in tangents.items()}
        leaves = [
            tangents.get(leaf, torch.zeros_like(each) if is_floating(each) else None)
            for leaf, each in enumerate(self.flat.leaves)
        ]
        values = values_from(self.plan, self.hand_over(leaves))
        return {self._key(leaf): values[self._value(leaf)] for leaf in tangents}

    def _as_gradients(self, found: Any, wanted: Sequence[int]) -> list[Tensor]:
        plan = self.plan
        if not isinstance(found, dict):
            raise GradSwapError(
                f"{self.title}: the rule returned a {type(found).__name__}. Return a dict of "
                "gradients by argument name."
            )
        if plan.nested and not self.by_path:
            by_name, found = found, {}
            for value in sorted(set(map(self._value, wanted))):
                name, paths = plan.names[value], plan.paths[slice(*plan.spans[value])]
                parts = align(plan.signature[1][value], by_name.get(name), name, self.title)
                found |= zip(paths, parts, strict=True)
        return [
            self._checked(
                found.get(plan.paths[leaf]), self.flat.leaves[leaf], plan.paths[leaf], "gradient"
            )
            for leaf in wanted
        ]

    def _as_outputs(self, found: Any) -> list[Tensor]:
        layout, found = self.flat.layout, found if self.by_path else self.call.floating(found)
        parts = [found.get(path) for path in layout.paths()]
        return [
            self._checked(part, output, path, "tangent")
            for part, output, path in zip(parts, self.flat.outputs, layout.paths(), strict=True)
        ]

    def _checked(self, found: Any, like: Tensor, path: str, what: str) -> Tensor:
        if is_numeric_array(found) or isinstance(found, (int, float, complex)):
            found = to_tensor(found, like.real.dtype, like.device)
        if not isinstance(found, Tensor):
            raise GradSwapError(
                f"{self.title}: the {what} of `{path}` is asked for, but came as {found!r}. Return a "
                "tensor or array for it (zeros, if that is what you mean), or detach() it."
            )
        if found.shape != like.shape:
            raise GradSwapError(
                f"{self.title}: `{path}` has shape {tuple(like.shape)}, but its {what} has shape "
                f"{tuple(found.shape)}. Shapes are never broadcast: sum or reshape it to fit."
            )
        found = (found if like.is_complex() else found.real).to(like)
        return dense(found) if like.layout is torch.strided else found
