"""The function under test, as a map from flat float64 vectors to flat float64 vectors."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gradswap._arguments.parameters import bind, read_signature
from gradswap._arguments.plan import is_floating
from gradswap._arguments.tree import flatten, frozen, leaves_of, paths, unflatten_each
from gradswap._decoration.swap import Swap, listening
from gradswap._errors import GradSwapError
from gradswap._names import name_of
from gradswap._protocol.flat_call import FlatCall
from gradswap._protocol.layer import Layer
from gradswap._state.reach import Reach


def flat(tensor: Tensor) -> Tensor:
    tensor = tensor.detach().resolve_conj().cpu()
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
    layer: Layer | None = None  # the one that takes it as it is, if any

    @property
    def size(self) -> int:
        return self.tensor.numel() * (1 + self.tensor.is_complex())

    def element(self, index: int) -> str:
        position = np.unravel_index(index // (1 + self.tensor.is_complex()), self.tensor.shape)
        return f"{self.name}[{', '.join(map(str, position))}]" if position else self.name


class ReadWatch(TorchFunctionMode):
    """Collects the trainable tensors that code touches."""

    def __init__(self) -> None:
        super().__init__()
        self.read: dict[int, Tensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") not in (
            "__get__",
            "is_complex",
            "is_floating_point",
            "dim",
            "size",
        ):
            for leaf in leaves_of((args, kwargs)):
                if is_floating(leaf) and leaf.requires_grad and leaf.is_leaf and leaf._base is None:
                    self.read[id(leaf)] = leaf
        return func(*args, **(kwargs or {}))


class Subject:
    calls: list[tuple[Swap, FlatCall]]  # the decorated calls that one run makes
    outputs: list[Tensor]
    base: Tensor

    def __init__(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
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

        choosy = any(is_floating(leaf) and leaf.requires_grad for leaf in self.leaves)
        self.targets: list[Target] = []
        for index, leaf in enumerate(self.leaves):
            if is_floating(leaf) and leaf.numel() and (leaf.requires_grad or not choosy):
                with torch.inference_mode(False):
                    self.leaves[index] = leaf.detach().clone().requires_grad_()
                self.targets.append(Target(spelled[index], self.leaves[index]))
        self.reach = Reach(function, zip(spelled, self.leaves, strict=True))
        self._buffers: dict[tuple[Any, str], tuple[Tensor, Tensor]] = {}
        self._protect(self.reach)
        self.generator = torch.Generator().manual_seed(0)

    def _protect(self, reach: Reach) -> None:
        for _, root in reach.modules().values():
            for module in root.modules():
                for name, buffer in module.named_buffers(recurse=False):
                    self._buffers.setdefault((module, name), (buffer, buffer.detach().clone()))

    @contextmanager
    def undisturbed(self) -> Iterator[None]:
        states = random.getstate(), np.random.get_state()
        tensors = [leaf for leaf in self.leaves if isinstance(leaf, Tensor)]
        devices = {tensor.device for tensor in tensors if tensor.is_cuda}
        self._buffers = {
            key: (getattr(*key), getattr(*key).detach().clone()) for key in self._buffers
        }
        try:
            with torch.random.fork_rng(devices), torch.inference_mode(False), torch.enable_grad():
                self._devices = devices
                yield
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])
            self._restore_buffers()

    def _restore_buffers(self) -> None:
        for (module, name), (buffer, value) in self._buffers.items():
            buffer.data.copy_(value)
            setattr(module, name, buffer)

    def reset(self) -> None:
        """Give every run the same noise and the same buffers."""
        torch.default_generator.manual_seed(0)
        for device in self._devices:
            torch.cuda.default_generators[device.index].manual_seed(0)
        np.random.seed(0)
        random.seed(0)
        self._restore_buffers()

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
        self.calls = []

        def note(swap: Swap, call: FlatCall) -> None:
            self.calls.append((swap, call))
            for function in (
                swap.exact.function,
                *[
                    layer.rule if layer.function is None else layer.function
                    for layer in swap.layers
                ],
            ):
                self.reaches.append(Reach(function, zip(call.plan.paths, call.leaves, strict=True)))
                self._protect(self.reaches[-1])

        self.reaches = [self.reach]
        with listening(note):
            yield

    def observe(self) -> None:
        """Run once, to find the decorated calls and the parameters."""
        with self.watching(), ReadWatch() as watch:
            self.outputs = self.run()
        if not self.calls:
            raise GradSwapError(
                f"`{self.name}` calls no decorated function. Use torch.autograd.gradcheck for it."
            )
        passed = {id(leaf): given for leaf, given in zip(self.leaves, self.given, strict=True)}
        names = {
            id(tensor): name
            for reach in reversed(self.reaches)
            for name, tensor in reach.tensors().items()
        }
        for key, tensor in watch.read.items():
            if key not in passed and tensor.numel():
                name = names.get(key, f"parameter of shape {tuple(tensor.shape)}")
                self.targets.append(
                    Target(name + "'" * sum(each.name == name for each in self.targets), tensor)
                )
        if not self.targets or not sum(output.numel() for output in self.outputs):
            raise GradSwapError(
                f"`{self.name}` has no floating input or output to check. Pass it real data."
            )
        self.base = torch.cat(list(map(flat, self.outputs)))
        for target in self.targets:
            target.layer = self._layer_of(passed.get(id(target.tensor), target.tensor))

    def in_float64(self) -> "Subject":
        """The same call on wider arguments, where the function takes them."""
        leaves = [
            leaf.detach()
            .to(torch.promote_types(leaf.dtype, torch.float64))
            .requires_grad_(leaf.requires_grad)
            if is_floating(leaf)
            else leaf
            for leaf in self.leaves
        ]
        wide = Subject(self.function, *self._arguments(leaves))
        wide._devices = self._devices
        try:
            wide.observe()
            wide.gradients(wide.targets[0], wide.random_upstreams(1))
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
        original = target.tensor.data
        try:
            target.tensor.data = unflat(point, original)
            yield
        finally:
            target.tensor.data = original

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

    def random_upstreams(self, count: int) -> Tensor:
        count = max(4, min(count, 2**24 // len(self.base)))
        noise = torch.randn(count, len(self.base), generator=self.generator)
        return noise.bfloat16().double() * self.base.isfinite()  # exact in every dtype

    def gradients(self, target: Target, upstreams: Tensor) -> Tensor | None:
        """The target's gradient for each row of upstream gradients; None if it does not arrive."""
        outputs = self.run()
        sizes = [len(flat(output)) for output in outputs]
        live = [index for index, output in enumerate(outputs) if output.requires_grad]
        rows = []
        for upstream in upstreams if live else ():
            parts = upstream.split(sizes)
            seeds = [unflat(parts[index], outputs[index]) for index in live]
            roots = [outputs[index] for index in live]
            (gradient,) = torch.autograd.grad(
                roots, target.tensor, seeds, retain_graph=True, allow_unused=True
            )
            if gradient is None:
                return None
            rows.append(flat(gradient.to_dense()))
        return torch.stack(rows) if rows else None
