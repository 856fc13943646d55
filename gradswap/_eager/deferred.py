"""The backward pass of an approximation that did not run at the call."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, get_default_dtype, is_grad_enabled, nn

from gradswap._arguments.outputs import cast_like, line_up
from gradswap._arguments.plan import Share, call_rule, is_floating
from gradswap._arguments.tree import paths
from gradswap._derive import cache as _derived
from gradswap._errors import GradSwapError
from gradswap._protocol.call import Call, Gradients, Link
from gradswap._runtime import context as _autocast
from gradswap._runtime import internals
from gradswap._state.capture import Pin, fingerprint
from gradswap._state.reach import Reach

_MAX_RECENT = 8


class _Recompute:
    """Runs the approximation on the saved inputs, and differentiates it."""

    def __init__(self, function: Any, call: Call, share: Share) -> None:
        self.function, self.share, self.autocast = function, share, _autocast.current()
        self.plan, self.layout, self.defaults = call.plan, call.layout, call.exact.defaults
        self.template: list[Any] = [None] * len(call.leaves)
        for leaf in share.others:
            self.template[leaf] = call.leaves[leaf]

    def recompute(
        self, saved: Sequence[Tensor], upstream: Gradients, wanted: Sequence[bool]
    ) -> Gradients:
        create_graph = is_grad_enabled()
        try:
            if self.autocast or internals.backward_is_watched():
                # Whatever surrounds this backward pass did not surround the call.
                connected = create_graph or internals.functorch_active()  # which forbids new leaves
                with torch.inference_mode(False), _autocast.restored(self.autocast):
                    aliases, roots, seeds = self._graph(saved, upstream, wanted, connected)
            else:
                aliases, roots, seeds = self._graph(saved, upstream, wanted, create_graph)
        finally:
            internals.set_grad_enabled(create_graph)
        targets = [alias for alias, asked in zip(aliases, wanted, strict=True) if asked]
        found = iter(internals.differentiate(roots, seeds, targets, create_graph) if roots else ())
        gradients = [next(found, None) if asked else None for asked in wanted]
        for index in range(len(self.share.owned)):
            if wanted[index] and gradients[index] is None:
                gradients[index] = torch.zeros_like(aliases[index])
        return gradients

    def _graph(
        self, saved: Sequence[Tensor], upstream: Gradients, wanted: Sequence[bool], connected: bool
    ) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
        """Stand-ins for the inputs, the approximation's outputs on them, and their upstream gradients."""
        internals.set_grad_enabled(True)
        share, leaves = self.share, self.template.copy()
        for leaf, tensor in zip(share.tensors, saved, strict=False):
            leaves[leaf] = tensor.detach() if leaf in share.foreign else tensor
        tensors = [*[leaves[leaf] for leaf in share.owned], *saved[len(share.tensors) :]]
        # Aliases keep two uses of one tensor apart, and its hooks from firing twice.
        aliases = [
            tensor.view_as(tensor) if connected else tensor.detach().requires_grad_(asked)
            for tensor, asked in zip(tensors, wanted, strict=True)
        ]
        for leaf, alias in zip(share.owned, aliases, strict=False):
            leaves[leaf] = alias
        shapes = [None if each is None else each.shape for each in upstream]
        lined = line_up(self.evaluate(leaves, aliases), self.layout, shapes, share.title)
        roots, seeds = [], []
        for root, seed in zip(lined, upstream, strict=True):
            if root is not None and seed is not None and root.requires_grad:
                roots.append(cast_like(root, seed))
                seeds.append(seed)
        self.inspect(roots, aliases)
        return aliases, roots, seeds

    def evaluate(self, leaves: list[Any], aliases: list[Tensor]) -> Any:
        return call_rule(self.function, self.plan, self.share, leaves, self.defaults)

    def inspect(self, roots: list[Tensor], aliases: list[Tensor]) -> None:
        """A chance to refuse the recomputed graph."""


class Deferred(_Recompute):
    """For a self-contained approximation, whose backward can be derived once it is hot."""

    def __init__(self, pin: Pin, call: Call, share: Share, fuse: bool) -> None:
        super().__init__(pin.function, call, share)
        self.pin, self.fuse = pin, fuse
        tree, floating = self.layout
        outputs = tree and (*paths(tree, ""), floating)
        self.key: Any = pin.key, share.description, outputs, self.autocast, fuse
        if share.others or share.defaults:
            constants = [self.template[leaf] for leaf in share.others]
            self.key += (fingerprint(constants + [self.defaults[at] for at in share.defaults]),)
        self.recent: tuple[_derived.Entry, ...] = ()

    def has_constants(self, leaves: Sequence[Any]) -> bool:
        for leaf in self.share.others:  # noqa: SIM110
            if leaves[leaf] is not self.template[leaf]:
                return False
        return True

    def serves(self, leaves: Sequence[Any]) -> bool:
        return self.pin.is_current() and (not self.share.others or self.has_constants(leaves))

    def pull(
        self, saved: Sequence[Tensor], upstream: Gradients, wanted: Sequence[bool]
    ) -> Gradients:
        if is_grad_enabled() or internals.backward_is_watched():
            return self.recompute(saved, upstream, wanted)
        for entry in (
            self.recent if len(upstream) == 1 or all(each is not None for each in upstream) else ()
        ):
            if (
                entry.fits(*saved, *upstream)
                and entry.wanted == wanted
                and entry.default is get_default_dtype()
            ):
                return entry.program(*saved, *upstream)
        gradients, hot = _derived.pull(
            self.recompute, self.pin.family, self.key, self.fuse, saved, upstream, wanted
        )
        if hot is not None:
            self.recent = hot, *self.recent[: _MAX_RECENT - 1]
        return gradients


class Promised(_Recompute):
    """For defer=True: the approximation may read modules, whose parameters get their gradients."""

    holder: nn.Module
    names: list[str]

    @classmethod
    def link(cls, function: Any, call: Call, share: Share) -> Link | None:
        """None where no tensor in sight needs a gradient: only running the approximation can tell."""
        self = cls(function, call, share)
        reach = Reach(
            function, [(call.plan.paths[leaf], call.leaves[leaf]) for leaf in share.others]
        )
        self.holder = _Holder(reach.modules().values())
        parameters = {
            name: parameter
            for name, parameter in self.holder.named_parameters()
            if parameter.requires_grad and is_floating(parameter)
        }
        self.names = list(parameters)
        known = {id(parameter) for parameter in parameters.values()}
        for name, tensor in reach.loose_tensors().items():
            if tensor.requires_grad and id(tensor) not in known:
                raise self._stray(f"`{name}`")
        inputs = [*[call.leaves[leaf] for leaf in share.owned], *parameters.values()]
        if not any(tensor.requires_grad for tensor in inputs):
            return None
        saved = [*[call.leaves[leaf] for leaf in share.tensors], *parameters.values()]
        return inputs, saved, self.recompute

    def evaluate(self, leaves: list[Any], aliases: list[Tensor]) -> Any:
        parameters = dict(zip(self.names, aliases[len(self.share.owned) :], strict=True))
        evaluate = super().evaluate
        return torch.func.functional_call(
            self.holder, parameters, (lambda: evaluate(leaves, aliases),)
        )

    def inspect(self, roots: list[Tensor], aliases: list[Tensor]) -> None:
        def nodes(tensors: list[Tensor]) -> list[Any]:
            edge = torch.autograd.graph.get_gradient_edge
            return [edge(tensor).node for tensor in tensors if tensor.requires_grad]

        seen, pending = {None, *nodes(aliases)}, nodes(roots)
        while pending:
            if (node := pending.pop()) not in seen:
                seen.add(node)
                if hasattr(node, "variable"):
                    raise self._stray(f"a tensor of shape {tuple(node.variable.shape)}")
                pending += [following for following, _ in node.next_functions]

    def _stray(self, what: str) -> GradSwapError:
        return GradSwapError(
            f"{self.share.title}: the approximation reads {what}, which needs a gradient and is "
            "neither an argument nor a parameter of its module. Pass it as an argument, or "
            "leave out defer=True."
        )


class _Holder(nn.ModuleList):
    """Lets `functional_call` swap the parameters of several modules around any function."""

    def forward(self, function: Callable[[], Any]) -> Any:
        return function()
