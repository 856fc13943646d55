"""The calls that tapes are made of, in a tree that all runs share.

A call is spelled as (function, whether gradients are on, keywords, *arguments), and an argument as

    a slot number              an earlier value
    `float` or `int`           the run's next number
    (Tensor, ...)              the next tensor that the run read from elsewhere
    (None, value, ...)         a constant
    (container type, *items)
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradswap._runtime.internals import set_grad_enabled

Spelled = tuple[Any, ...]

_MAX_STEPS = 20_000


class Verdict(NamedTuple):
    """What a trial showed about a call."""

    doubt: str = ""  # why it cannot wait for backward
    results: int = 0
    pack: Callable[[list[Any]], Any] | None = None  # None for a single tensor
    scalar: torch.dtype | None = None  # its numbers may change, and be 0-d tensors of this dtype
    by_layout: bool = False  # the verdict holds only for these shapes and strides
    shares: bool = False  # a result is a tensor from outside, or a view of one
    elastic: bool = True  # it runs the same operators at any size


class Step:
    """A call, after those of its ancestors."""

    made = 0

    def __init__(self, parent: "Step | None", call: Spelled, verdict: Verdict) -> None:
        self.parent, self.call, self.verdict = parent, call, verdict
        self.depth: int = parent.depth + 1 if parent else 0
        self.next: dict[Spelled, Any] = {}  # a step, or several if numbers or layouts matter
        self.answers: dict[Any, Any] = {}  # to questions about shapes, by call and layout
        self.ends: dict[tuple[int, ...], Any] = {}  # the backward of a tape, by its outputs' slots
        self.is_simple = not verdict.doubt and verdict.pack is None
        Step.made += 1
        if Step.made % _MAX_STEPS == 0:
            roots.clear()

    def path(self) -> list["Step"]:
        steps, step = [], self
        while step.parent is not None:
            steps.append(step)
            step = step.parent
        return steps[::-1]


roots: dict[Any, Step] = {}


class Player:
    """Makes spelled calls on real tensors. The first `count` inputs are the first values."""

    def __init__(self, inputs: Iterable[Tensor], count: int, numbers: Iterable[Any]) -> None:
        self._inputs, self._numbers = iter(inputs), iter(numbers)
        self.values: list[Any] = [next(self._inputs) for _ in range(count)]

    def play(self, call: Spelled) -> Any:
        function, enabled, keywords, *items = call
        args = list(map(self._value, items))
        kwargs = {name: args.pop() for name in reversed(keywords)}
        before = torch.is_grad_enabled()
        set_grad_enabled(enabled)
        try:
            result = function(*args, **kwargs)
        finally:
            set_grad_enabled(before)
        self.values += (
            result if isinstance(result, tuple | list) else [result] * (result is not None)
        )
        return result

    def _value(self, item: Any) -> Any:
        if type(item) is int:
            return self.values[item]
        if item is float or item is int:
            return next(self._numbers)
        kind, *rest = item
        if kind is Tensor:
            return next(self._inputs)
        if kind is None:
            return rest[0]
        return slice(*map(self._value, rest)) if kind is slice else kind(map(self._value, rest))


class Tape:
    """The steps of a finished run."""

    def __init__(self, last: Step, count: int, outputs: Sequence[int]) -> None:
        steps = last.path()
        self._count, self._outputs = count, outputs
        self.elastic = all(step.verdict.elastic for step in steps)
        # For each number: its step, and the dtype that it may take as a tensor.
        self.numbers = [
            (step.depth, step.verdict.scalar)
            for step in steps
            for item in step.call[3:]
            if item is float or item is int
        ]
        last_use = {slot: step for step in steps for slot in _slots(step.call[3:])}
        self._calls: dict[Step, list[int]] = {step: [] for step in steps}
        for slot in last_use.keys() - outputs:
            self._calls[last_use[slot]].append(slot)

    def play(self, inputs: Sequence[Tensor], numbers: Sequence[Any]) -> list[Tensor]:
        player = Player(inputs, self._count, numbers)
        for step, dying in self._calls.items():
            player.play(step.call)
            for slot in dying:
                player.values[slot] = None
        return [player.values[slot] for slot in self._outputs]


def _slots(items: Sequence[Any]) -> Iterable[int]:
    for item in items:
        if type(item) is int:
            yield item
        elif type(item) is tuple and item[0] not in (None, Tensor):
            yield from _slots(item[1:])
