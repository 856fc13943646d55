"""The function under test, as a map from flat float64 vectors to flat float64 vectors."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradswap._arguments.arrays import dense
from gradswap._arguments.parameters import bind, read_signature
from gradswap._arguments.plan import is_floating, values_from
from gradswap._arguments.tree import flatten, frozen, is_immutable, leaves_of, paths, unflatten_each
from gradswap._backward.residuals import trial
from gradswap._decoration.swap import Swap, listening
from gradswap._decoration.wrapper import wrap
from gradswap._errors import GradSwapError
from gradswap._names import name_of
from gradswap._protocol.flat_call import FlatCall
from gradswap._protocol.layer import Layer
from gradswap._state.reach import Reach
from gradswap._state.reads import ReadWatch
from gradswap._state.streams import Streams
from gradswap._state.undisturbed import Buffers

_FEW = 8


def flat(tensor: Tensor) -> Tensor:
    tensor = dense(tensor.detach()).resolve_conj().cpu()
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).reshape(-1).double()


def unflat(vector: Tensor, like: Tensor) -> Tensor:
    if like.is_complex():
        vector = torch.view_as_complex(vector.reshape(-1, 2).clone())
    return vector.reshape(like.shape).to(like.dtype, copy=True).to(like.device)


@dataclass
class Target:
    """A tensor whose gradient is checked: our copy of an argument, or a captured parameter."""

    name: str
    tensor: Tensor
    outer_name: str = ""  # in the report on the function that made this call
    layer: Layer | None = None  # the one that takes it as it is, if any

    @property
    def size(self) -> int:
        return self.tensor.numel() * (1 + self.tensor.is_complex())

    def element(self, index: int) -> str:
        position = np.unravel_index(index // (1 + self.tensor.is_complex()), self.tensor.shape)
        return f"{self.name}[{', '.join(map(str, position))}]" if position else self.name


def _detached(leaf: Any) -> Any:
    return (
        leaf.detach().clone().requires_grad_(leaf.requires_grad)
        if isinstance(leaf, Tensor)
        else frozen(leaf)
    )


class Subject:
    calls: list[tuple[Swap, FlatCall]]  # the decorated calls that one run makes
    outputs: list[Tensor]
    base: Tensor
    is_last = True  # of the like calls that the whole function makes

    def __init__(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        takes_all: bool = True,
    ) -> None:
        """With `takes_all`, every floating argument is a target if none requires a gradient."""
        self.function, self.count, self.keywords = function, len(args), tuple(kwargs)
        self.name = name_of(function)
        values = [*args, *kwargs.values()]
        names = {
            each.source: each.name
            for each in bind(read_signature(function)[0], len(args), self.keywords, ["x"])
        }
        self.leaves: list[Any] = []
        self.trees = [flatten(value, self.leaves, whole=True) for value in values]
        spelled = [
            path
            for at, tree in enumerate(self.trees)
            for path in paths(tree, names.get(at, f"args[{at}]"))
        ]

        choosy = not takes_all or any(
            is_floating(leaf) and leaf.requires_grad for leaf in self.leaves
        )
        self.targets: list[Target] = []
        for index, leaf in enumerate(self.leaves):
            if is_floating(leaf) and leaf.numel() and (leaf.requires_grad or not choosy):
                with torch.inference_mode(False):
                    self.leaves[index] = leaf.detach().clone().requires_grad_()
                self.targets.append(Target(spelled[index], self.leaves[index]))
        self.reach = Reach(function, zip(spelled, self.leaves, strict=True))
        self._buffers = Buffers(self.reach)
        self._graph: list[Tensor] | None = None  # the outputs of a run at the present point
        self.generator = torch.Generator().manual_seed(0)

    @contextmanager
    def undisturbed(self) -> Iterator[None]:
        self._buffers, streams = Buffers(self.reach), Streams(self.reach)
        try:
            with trial():
                yield
        finally:
            streams.rewind()
            self._buffers.restore()

    def reset(self) -> None:
        """Give every run the same noise and the same buffers."""
        torch.default_generator.manual_seed(0)
        for generator in torch.cuda.default_generators:
            generator.manual_seed(0)
        np.random.seed(0)
        random.seed(0)
        self._buffers.restore()

    def run(self) -> list[Tensor]:
        self.reset()
        # Copies, which the function may write into.
        self.given = [
            leaf.clone() if isinstance(leaf, Tensor) else frozen(leaf) for leaf in self.leaves
        ]
        args, kwargs = self._arguments(self.given)
        result = self.function(*args, **kwargs)
        return [leaf for leaf in leaves_of(result) if is_floating(leaf)]

    @contextmanager
    def watching(self) -> Iterator[None]:
        self.calls, self._alike = [], dict[Any, list[Any]]()

        def note(swap: Swap, call: FlatCall) -> None:
            if not torch.is_grad_enabled():  # inside another exact function
                return
            # Of calls that are alike, the first and the last stand for all.
            kind = [
                each.shape if isinstance(each, Tensor) else id(each)
                for each in call.leaves
                if not is_immutable(each)
            ]
            alike = self._alike.setdefault((swap, *kind), [])
            alike[1:] = []
            alike.append((swap, call, [_detached(each) for each in call.leaves]))
            self.calls.append((swap, call))
            if len(alike) > 1:
                return
            for function in (
                swap.exact.function,
                *[
                    layer.rule if layer.function is None else layer.function
                    for layer in swap.layers
                ],
            ):
                self.reaches.append(Reach(function, zip(call.plan.paths, call.leaves, strict=True)))
                self._buffers.add(self.reaches[-1])

        self.reaches = [self.reach]
        with listening(note):
            yield

    def observe(self, strict: bool = True) -> bool:
        """Run once, to find the decorated calls and the parameters. False if there is nothing to check."""
        with self.watching(), ReadWatch(self.leaves) as watch:
            self.outputs = self.run()
        if not self.calls:
            raise GradSwapError(
                f"`{self.name}` calls no decorated function. Use torch.autograd.gradcheck for it."
            )
        self._passed = passed = {
            id(leaf): given for leaf, given in zip(self.leaves, self.given, strict=True)
        }
        names = {
            id(tensor): name
            for reach in reversed(self.reaches)
            for name, tensor in reach.tensors().items()
        }
        for key, tensor in {id(each): each for each in watch.parameters()}.items():
            if key not in passed and tensor.numel():
                name = names.get(key, f"parameter of shape {tuple(tensor.shape)}")
                self.targets.append(
                    Target(name + "'" * sum(each.name == name for each in self.targets), tensor)
                )
        if not self.targets or not sum(output.numel() for output in self.outputs):
            if not strict:
                return False
            raise GradSwapError(
                f"`{self.name}` has no floating input or output to check. Pass it real data."
            )
        self.base = torch.cat(list(map(flat, self.outputs)))
        for target in self.targets:
            target.layer = self._layer_of(passed.get(id(target.tensor), target.tensor))
        return True

    def decorated_calls(self) -> list["Subject"]:
        """A subject for each kind of decorated call that needs a gradient, on the arguments that it got."""
        names = {
            id(self._passed.get(id(each.tensor), each.tensor)): each.name for each in self.targets
        }
        subjects = []
        for number, alike in enumerate(self._alike.values(), 1):
            for at, (swap, call, leaves) in enumerate(alike, 1):
                values, keywords = values_from(call.plan, leaves), call.plan.signature[0]
                count = len(values) - len(keywords)
                function = wrap(swap)
                if swap.exact.method and count:
                    function, values, count = MethodType(function, values[0]), values[1:], count - 1
                subject = Subject(
                    function,
                    tuple(values[:count]),
                    dict(zip(keywords, values[count:], strict=True)),
                    False,
                )
                subject.is_last = at == len(alike)
                if not subject.observe(strict=False):
                    continue
                given = [
                    each
                    for each in call.leaves
                    if is_floating(each) and each.numel() and each.requires_grad
                ]
                tensors = [*given, *[each.tensor for each in subject.targets[len(given) :]]]
                for target, tensor in zip(subject.targets, tensors, strict=True):
                    target.outer_name = names.get(
                        id(tensor), f"{target.name} of call {number}, `{swap.exact.name}`"
                    )
                subjects.append(subject)
        return subjects

    def in_float64(self) -> "Subject":
        """The same call on wider arguments, where the function and the device take them."""
        try:
            leaves = [
                leaf.detach()
                .to(torch.promote_types(leaf.dtype, torch.float64))
                .requires_grad_(leaf.requires_grad)
                if is_floating(leaf)
                else leaf
                for leaf in self.leaves
            ]
            wide = Subject(self.function, *self._arguments(leaves), False)
            wide.observe()
            wide.gradient(wide.targets[0], wide.random_upstreams(1)[0])
        except Exception:  # its own weights are narrower, say
            return self
        return wide

    def _arguments(self, leaves: list[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        values = unflatten_each(self.trees, leaves)
        return tuple(values[: self.count]), dict(
            zip(self.keywords, values[self.count :], strict=True)
        )

    def layers(self) -> list[Layer]:
        return [swap.layers[part.rule] for swap, call in self.calls for part in call.plan.parts]

    def _layer_of(self, passed: Tensor) -> Layer | None:
        swap, call = self.calls[0]
        parts = [
            part
            for part in call.plan.parts
            if any(call.leaves[leaf] is passed for leaf in part.served)
        ]
        return swap.layers[parts[0].rule] if parts and len(self.calls) == 1 else None

    @contextmanager
    def moved(self, target: Target, point: Tensor) -> Iterator[None]:
        original, graph = target.tensor.data, self._graph
        try:
            target.tensor.data, self._graph = unflat(point, original), None
            yield
        finally:
            target.tensor.data, self._graph = original, graph

    def value(self, target: Target, point: Tensor) -> Tensor:
        """The exact outputs there; NaN where the point is outside the function's domain."""
        try:
            with self.moved(target, point), torch.no_grad(), np.errstate(all="ignore"):
                return torch.cat(list(map(flat, self.run()))).reshape(self.base.shape)
        except Exception:
            return torch.full_like(self.base, torch.nan)

    def sides(self, target: Target, direction: Tensor) -> tuple[Tensor, Tensor]:
        """f(x + direction) - f(x) and f(x) - f(x - direction). Each stands in for a NaN in the other."""
        point, finite = flat(target.tensor), self.base.isfinite()
        up, down = (
            sign * (self.value(target, point + sign * direction) - self.base).where(finite, 0)
            for sign in (1, -1)
        )
        return up.where(up.isfinite(), down), down.where(down.isfinite(), up)

    def change(self, target: Target, direction: Tensor) -> Tensor:
        return torch.add(*self.sides(target, direction))

    def noise(self, target: Target, count: int) -> Tensor:
        return torch.randn(count, target.size, generator=self.generator).double()

    def small_parts(self, target: Target) -> Iterator[tuple[str, Tensor]]:
        """Masks for each of several outputs, and for each of an output's few columns."""
        sizes = [len(flat(each)) for each in self.outputs]
        owner = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
        for at, output in enumerate(self.outputs[:_FEW]):
            name, width = f"output[{at}]" if len(sizes) > 1 else "output", (1, *output.shape)[-1]
            if len(sizes) > 1:
                yield name, owner == at
            if (
                1 < width <= _FEW
                and output.shape != target.tensor.shape
                and not output.is_complex()
            ):
                columns = (torch.arange(len(owner)) - sum(sizes[:at])) % width
                yield from (
                    (f"{name}[..., {each}]", (owner == at) & (columns == each))
                    for each in range(width)
                )

    def random_upstreams(self, count: int) -> Tensor:
        noise = torch.randn(count, len(self.base), generator=self.generator)
        return noise.bfloat16().double() * self.base.isfinite()  # exact in every dtype

    def gradients_of(self, targets: list[Target], upstream: Tensor) -> list[Tensor | None]:
        """None where a gradient does not arrive."""
        if self._graph is None:
            self._graph = self.run()
        parts = upstream.split([each.numel() * (1 + each.is_complex()) for each in self._graph])
        live = [
            (each, unflat(part, each))
            for each, part in zip(self._graph, parts, strict=True)
            if each.requires_grad
        ]
        if not live:
            return [None] * len(targets)
        roots, seeds = zip(*live, strict=True)
        tensors = [target.tensor for target in targets]
        found = torch.autograd.grad(roots, tensors, seeds, retain_graph=True, allow_unused=True)
        return [None if each is None else flat(each) for each in found]

    def gradient(self, target: Target, upstream: Tensor) -> Tensor | None:
        return self.gradients_of([target], upstream)[0]

    def gradient_or_zeros(self, target: Target, upstream: Tensor) -> Tensor:
        found = self.gradient(target, upstream)
        return torch.zeros(target.size, dtype=torch.float64) if found is None else found
