"""Follows one run of a model: where values lose their gradient, and where those values go.

Each leaf of the graph has a bit. A tensor is *live* for the leaves that its gradient reaches, and
has a *stain* from each place where some of its inputs' gradient was lost.
"""

from dataclasses import dataclass
from functools import reduce
from operator import or_
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from gradswap._arguments.plan import is_floating
from gradswap._arguments.tree import leaves_of
from gradswap._errors import GradSwapError
from gradswap._runtime import internals
from gradswap._state.reads import values_read

from . import frames
from .spellings import spelling_of

# Their results require a gradient, and it is zero.
STEPS = frozenset(
    "bernoulli ceil floor floor_divide heaviside normal poisson round sign trunc".split()
)
COMPARISONS = frozenset("eq ge gt le lt ne".split())
EXITS = frozenset("array item numpy tolist truth".split())
DETACHED = frozenset("data detach no_grad tensor rewrap".split())
# An index beside a live path is how gating and lookups are meant to work.
_CHOICES = frozenset("argmax argmin argsort kthvalue max median min multinomial sort topk".split())
_TESTS = frozenset("all any isclose isfinite isinf isnan isneginf isposinf".split())
_POINTWISE = frozenset("add copysign div lerp mul sub where".split())


@dataclass(frozen=True)
class Place:
    operation: str
    file: str
    line: int


class Stain(NamedTuple):
    behind: int  # the leaves that lost their gradient
    missing: int  # those of them for which no live path has made up since
    loud: bool  # worth a word even if none is missing


Stains = dict[Place, Stain]


class Flow(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.leaves: list[Tensor] = []
        self.places: list[Place] = []  # in the order of their first cut
        self.escaped: Stains = {}  # what left torch, and cannot be followed
        self._outside = set(frames.outward())
        self._stains = WeakIdKeyDictionary()
        self._detached = WeakIdKeyDictionary()
        self._live: dict[Any, int] = {None: 0}  # by node of the graph
        self._memory: dict[StorageWeakRef, tuple[int, Stains]] = {}
        self._exported: dict[int, tuple[Any, Stains]] = {}  # by the id of a number or an array
        self._last_array: Stains = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, (name, in_place, _) = kwargs or {}, spelling_of(func)
        if name == "backward" and isinstance(leaves_of(args)[0], Tensor):
            raise GradSwapError("find_cuts runs the forward pass alone. Return the loss.")
        read = leaves_of(values_read(func, args, kwargs))
        operands = [(each, self.live(each), self.stains(each)) for each in read]
        result = func(*args, **kwargs)
        if name == "detach":
            self._detached[result] = True
        elif in_place and args and (name == "set" or args[0] in self._detached):
            self._write_unseen(name, operands[1:])
        operands = [each for each in operands if each[1] or each[2]]
        if operands and (name in EXITS or not isinstance(result, str | int)):
            targets = [args[0]] if in_place else leaves_of(result)
            if name in EXITS:
                self._leave(name, result, operands)
            elif name not in _TESTS:
                is_step = name in STEPS or name in COMPARISONS or bool(kwargs.get("rounding_mode"))
                self._derive(
                    name, is_step, [each for each in targets if isinstance(each, Tensor)], operands
                )
                if (
                    in_place
                    and isinstance(args[0], Tensor)
                    and (base := internals.base_of(args[0])) is not None
                ):
                    self._stains[base] = merged([self.stains(base), self.stains(args[0])])
        return result

    def live(self, value: Any) -> int:
        if not isinstance(value, Tensor) or not value.requires_grad:
            return 0
        if value.grad_fn is None and (self.stains(value) or internals.base_of(value) is not None):
            return 0  # a new leaf in the middle of the model, or a view made under no_grad
        with torch.inference_mode(False):
            pending: list[Any] = [root := torch.autograd.graph.get_gradient_edge(value).node]
        while pending:
            if (node := pending[-1]) in self._live:
                pending.pop()
            elif hasattr(node, "variable"):
                self._live[node] = 0 if self.stains(node.variable) else 1 << len(self.leaves)
                self.leaves.append(node.variable)
            elif unknown := [each for each, _ in node.next_functions if each not in self._live]:
                pending += unknown
            else:
                self._live[node] = union(self._live[each] for each, _ in node.next_functions)
        return self._live[root]

    def stains(self, value: Any) -> Stains:
        if not isinstance(value, Tensor):
            known = self._exported.get(id(value))
            return known[1] if known else self._last_array if isinstance(value, np.ndarray) else {}
        if value not in self._stains:
            self._stains[value] = self._on_first_sight(value)
        base = internals.base_of(value)
        return merged([self._stains[value], {} if base is None else self._stains.get(base, {})])

    def _on_first_sight(self, tensor: Tensor) -> Stains:
        """No mode sees `from_numpy`, `nn.Parameter(x)` or `Variable(x)`, but their memory tells."""
        if tensor.grad_fn is not None or (key := _memory_of(tensor)) is None:
            return {}
        if key in self._memory:
            live, stains = self._memory[key]
            return self._cut("rewrap", live, stains) if live else stains
        is_array = not tensor.untyped_storage().resizable() and not isinstance(
            tensor, torch.nn.Parameter
        )
        return self._last_array if is_array else {}

    def _cut(self, operation: str, live: int, stains: Stains) -> Stains:
        """The stains after a place at which these leaves lose their gradient."""
        stack = list(frames.outward(self._outside))
        nodes = [node for frame in stack if (node := frames.function_node(frame)) is not None]
        if any("checkpoint" in type(node).__name__.lower() for node in nodes):
            raise GradSwapError(
                "find_cuts cannot see into a reentrant checkpoint. Turn checkpointing off for this "
                "call, or pass it use_reentrant=False."
            )
        if nodes or frames.has_own_rule(stack) or internals.in_function_forward():
            return stains
        if (place := Place(operation, *frames.line_of(stack))) not in self.places:
            self.places.append(place)
        is_deliberate = operation in DETACHED or operation == "item"
        is_loud = bool(live) and not is_deliberate and operation not in _CHOICES
        if is_deliberate:
            stains = {each: stain._replace(loud=False) for each, stain in stains.items()}
        behind = live or union(stain.missing for stain in stains.values())
        return merged([stains, {place: Stain(behind, behind, is_loud)}])

    def _write_unseen(self, name: str, operands: list[tuple[Any, int, Stains]]) -> None:
        """`weight.data = x` and `weight.data.copy_(x)` take a value where no gradient follows."""
        if live := union(each[1] for each in operands):
            self.escaped = merged([self.escaped, self._cut("data", live, {})])

    def _leave(self, name: str, result: Any, operands: list[tuple[Any, int, Stains]]) -> None:
        ((tensor, live, stains), *_) = operands
        if is_floating(tensor):
            # The `detach` in `.detach().numpy()` is no place of its own.
            here = frames.line_of(list(frames.outward(self._outside)))
            if (detached := stains.get(Place("detach", *here))) is not None:
                live |= detached.missing
                stains = {key: each for key, each in stains.items() if each is not detached}
            stains = self._cut("item" if name in ("tolist", "truth") else name, live, stains)
        self.escaped = merged([self.escaped, stains])
        if isinstance(result, float | np.ndarray):
            self._exported[id(result)] = result, stains
        if isinstance(result, np.ndarray):
            self._last_array = stains

    def _derive(
        self,
        name: str,
        is_step: bool,
        results: list[Tensor],
        operands: list[tuple[Any, int, Stains]],
    ) -> None:
        live = union(each[1] for each in operands)
        stains = merged([_carried(name, each, operands) for each in operands])
        has_floats = any(is_floating(each[0]) for each in operands)
        for result in results:
            if is_step and has_floats:
                found = self._cut(name, live, stains)
                if found is not stains and result.grad_fn is not None:
                    self._live[result.grad_fn] = 0
            elif not is_floating(result):
                found = self._cut(name, live, stains) if has_floats else stains
            elif live and not any(map(self.live_after, results)):
                named = name in ("detach", "tensor") or torch.is_grad_enabled()
                found = self._cut(name if named else "no_grad", live, stains)
            else:
                found = stains
            now = self.live(result) if result.grad_fn is not None else 0
            self._stains[result] = found = {
                place: stain._replace(missing=stain.missing & ~now)
                for place, stain in found.items()
                if stain.loud or stain.missing & ~now
            }
            if (key := _memory_of(result)) is not None and (now or key not in self._memory):
                self._memory[key] = now, found

    def live_after(self, result: Tensor) -> bool:
        """Whether the result is in the graph, or is a leaf that was there before."""
        return result.grad_fn is not None or any(result is leaf for leaf in self.leaves)


def _carried(name: str, operand: tuple[Any, int, Stains], operands: list[Any]) -> Stains:
    """An operand's stains, quiet where it acts as an index, a mask or one half of a detach trick."""
    value, own, stains = operand
    if not stains or not isinstance(value, Tensor):
        return stains
    others = [(each, live) for each, live, _ in operands if each is not value and live]
    alike = [
        (each, live) for each, live in others if name in _POINTWISE and each.shape == value.shape
    ]
    detached = union(
        stain.missing
        for *_, found in operands
        for place, stain in found.items()
        if place.operation == "detach" and name in ("add", "sub")
    )

    def is_excused(place: Place, stain: Stain) -> bool:
        is_mask = place.operation in COMPARISONS
        if not stain.behind & ~detached or (
            others and not is_floating(value) and name not in _POINTWISE
        ):
            return True
        if others and is_mask and name in ("mul", "where") and not own:
            return True
        # `x * x.sign()` has its true slope. A term that is added makes up for the loss only if it
        # is zero, as `x - x.detach()` is; a skip connection does not.
        beside = union(live for each, live in alike if name != "add" or is_mask or not each.any())
        return not stain.behind & ~beside and not own & ~stain.behind

    return {
        place: stain._replace(loud=stain.loud and not is_excused(place, stain))
        for place, stain in stains.items()
    }


def merged(several: list[Stains]) -> Stains:
    several = [each for each in several if each]
    if len(several) == 1:
        return several[0]
    found: Stains = {}
    for stains in several:
        for place, stain in stains.items():
            found[place] = Stain(*map(or_, stain, found.get(place, stain)))
    return found


def union(masks: Any) -> int:
    return reduce(or_, masks, 0)


def _memory_of(tensor: Tensor) -> StorageWeakRef | None:
    plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    return (
        StorageWeakRef(tensor.untyped_storage())
        if plain and not internals.is_wrapped(tensor)
        else None
    )
