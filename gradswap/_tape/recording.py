"""One run of an approximation on placeholders.

Whatever touches no placeholder runs at once, as usual, and a tensor that meets one becomes a further
input. At the first doubt the placeholders turn into real tensors, and the run goes on under autograd.
"""

from threading import get_ident
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, is_grad_enabled

from gradswap._arguments.tree import is_immutable
from gradswap._errors import GradSwapError
from gradswap._runtime import internals
from gradswap._runtime.context import Context
from gradswap._runtime.internals import (
    any_autocast,
    forward_grad_enabled,
    intercepted,
    saved_tensor_hooks,
    version_of,
)
from gradswap._tape.placeholders import Placeholder, Unseen, references
from gradswap._tape.steps import Player, Spelled, Step, Verdict
from gradswap._tape.trial import Trial, is_ordinary

_MAX_DEPTH, _MAX_CASES = 2000, 256
_QUERIES = frozenset(
    [
        getattr(Tensor, name)
        for name in "__len__ dim is_complex is_floating_point numel size".split()
    ]
    + [torch.is_complex, torch.is_floating_point, torch.numel, internals.version_getter]
    + [
        getattr(Tensor, name).__get__
        for name in "device dtype is_cpu is_cuda is_meta is_nested is_sparse layout ndim shape".split()
    ]
)
_RESTLESS = "is very long, or makes other calls each time"
_CONTAINERS = (tuple, list, torch.Size)


class Owner(Protocol):
    hooks: object  # the saved-tensor hooks at the start

    def keep(self, tensor: Tensor) -> Tensor:
        """The tensor, safe from later writes if need be."""

    def prepare(self, kept: list[Tensor]) -> list[Tensor]:
        """The arguments for a run under autograd."""


class _Unspellable(Exception):
    pass


class _Cases(dict[Any, Step]):
    """The steps for one call, by its numbers and perhaps by the inputs' layout."""

    is_simple = False

    def __init__(self, verdict: Verdict) -> None:
        self.by_numbers, self.by_layout = verdict.scalar is None, verdict.by_layout
        self.steps: dict[Any, Step] = {}  # layouts with one verdict share a step, and so a tape


class Recording:
    """It is used again and again, since placeholders take long to make."""

    def __init__(self) -> None:
        self.placeholders: list[Any] = []
        self.numbers: list[Any] = []
        self.end()

    def end(self) -> None:
        """Let go of the run's tensors."""
        self.step: Any = None
        self.trial: Trial | None = None
        self.owner: Any = None
        self.originals: list[Tensor] = []  # the arguments, and then what the run read besides
        self.inputs: list[Tensor] = []  # the same as they were then

    def start(
        self, root: Step, context: Context, arguments: list[Tensor], owner: Owner
    ) -> list[Any]:
        """The placeholders for the arguments."""
        self.step, self.context, self.owner, self.doubt = root, context, owner, ""
        self.originals, self.inputs = arguments, [*map(owner.keep, arguments)]
        self.versions, self.numbers = [*map(version_of, arguments)], []
        self.count = self.arguments = count = len(arguments)
        self.autocast, self.thread = context.autocast, get_ident()
        self.is_lost = self.read_attribute = False
        if count > len(self.placeholders):
            self._grow(count)
        return self.placeholders[:count]

    def note(self, function: Any, args: Any, kwargs: dict[str, Any] | None) -> Any:
        step, numbers = self.step, self.numbers
        if step is None:
            raise GradSwapError(
                "An approximation stored this tensor in a run that had to start again. "
                "Pass defer=False."
            )
        if not forward_grad_enabled() or get_ident() != self.thread:
            raise self.lost()
        known, call = len(numbers), [function, is_grad_enabled(), (*kwargs,) if kwargs else ()]
        try:
            for each in (*args, *kwargs.values()) if kwargs else args:
                kind = type(each)
                if kind is Placeholder and each.recording is self:
                    call.append(each.slot)
                elif (kind is float or kind is int) and each:
                    call.append(kind)
                    numbers.append(each)
                else:
                    call.append(self._spell(each, True))
        except _Unspellable as error:
            self.settle(f"passes a {error} to torch")
            return function(*args, **kwargs or {})

        found = step.next.get(spelled := tuple(call))
        if (self.autocast or any_autocast()) and Context.current(False).autocast != self.autocast:
            self.settle("changes autocast")
        elif found is not None and found.is_simple:
            self.step, self.count = found, (slot := self.count) + 1
            if slot == len(self.placeholders):
                self._grow(self.count)
            return self.placeholders[slot]
        elif function in _QUERIES:
            if args:
                return self._answer(function, args, kwargs or {}, spelled, known)
            self.settle("passes a tensor by keyword")
        elif found := self._find(spelled, known):
            self.step, self.count = found, (slot := self.count) + found.verdict.results
            pack = found.verdict.pack
            return pack(self.placeholders[slot : self.count]) if pack else self.placeholders[slot]
        return function(*args, **kwargs or {})

    def _spell(self, value: Any, outermost: bool = False) -> Any:
        kind = type(value)
        if kind is Placeholder and value.recording is self:
            return value.slot
        if isinstance(value, Tensor) and is_ordinary(value) and not value.is_inference():
            if intercepted():
                raise self.lost()
            self.originals.append(value)
            self.inputs.append(self.owner.keep(value))
            self.versions.append(version_of(value))
            return Tensor, value.dtype, value.device, value.requires_grad
        if kind in _CONTAINERS:
            return kind, *map(self._spell, value)
        if kind is slice:
            return kind, *map(self._spell, (value.start, value.stop, value.step))
        if outermost and isinstance(value, np.floating | np.integer) and value:
            self.numbers.append(value.item())
            return type(self.numbers[-1])
        if is_immutable(value) or kind in (torch.memory_format, torch.layout):
            return None, value, kind, str(value)  # since 0 == False == -0.0
        raise _Unspellable(kind.__name__)

    def _find(self, call: Spelled, known: int) -> Step | None:
        """The step for a call that is new or has several. None if the run has settled."""
        step, numbers = self.step, tuple(self.numbers[known:])
        found = cases = step.next.get(call)
        if type(cases) is _Cases:
            found = cases.get(self._case(cases, numbers))
        if found is None:
            verdict = self._judge(call, len(step.next if cases is None else cases))
            if self.doubt:
                return None
            if cases is None and (verdict.by_layout or (numbers and verdict.scalar is None)):
                cases = step.next[call] = _Cases(verdict)
            found = Step(step, call, verdict)
            if cases is None:
                found = step.next.setdefault(call, found)
            else:
                found = cases.steps.setdefault((cases.by_numbers and numbers, verdict), found)
                cases[self._case(cases, numbers)] = found
        if found.verdict.doubt:
            self.settle(found.verdict.doubt)
            return None
        self._grow(self.count + found.verdict.results)
        return found

    def _case(self, cases: _Cases, numbers: tuple[Any, ...]) -> Any:
        return cases.by_numbers and numbers, cases.by_layout and self._layout()

    def _layout(self) -> tuple[Any, ...]:
        return tuple([(each.shape, each.stride()) for each in self.inputs])

    def _judge(self, call: Spelled, cases: int) -> Verdict:
        if intercepted():
            raise self.lost()
        if self.step.depth >= _MAX_DEPTH or cases >= _MAX_CASES:
            self.settle(_RESTLESS)
            return Verdict()
        try:
            return self.tried().judge(call)
        except Exception:  # the real call will say what is wrong
            self.settle("raised an error")
            return Verdict()

    def _answer(self, function: Any, args: Any, kwargs: Any, call: Spelled, known: int) -> Any:
        """For a question about a shape, dtype or device, which is no part of the tape."""
        slot, numbers = call[3], tuple(self.numbers[known:])
        del self.numbers[known:]
        if slot < self.arguments:
            return function(self.originals[slot], *args[1:], **kwargs)
        answers, question = self.step.answers, (call, numbers, self._layout())
        if question not in answers:
            if len(answers) >= _MAX_CASES:
                self.settle(_RESTLESS)
                return function(*args, **kwargs)
            answers[question] = function(self.tried().values[slot], *args[1:], **kwargs)
        return answers[question]

    def attribute(self, slot: int, name: str) -> Any:
        """One that the user put on a tensor, such as `weight.scale`."""
        if self.step is None or slot >= self.arguments:
            raise AttributeError(f"'Tensor' object has no attribute '{name}'")
        self.read_attribute = True
        return getattr(self.originals[slot], name)

    def lost(self) -> Unseen:
        """The run must start again. If it catches this, its next call gets another."""
        self.is_lost, self.thread = True, 0
        return Unseen()

    def tried(self) -> Trial:
        """A trial that has run all steps so far."""
        if self.trial is None:
            self.trial = Trial(self.inputs, self.arguments, self.numbers, self.context)
        self.trial.catch_up(self.step)
        for slot in range(self.arguments, self.count):
            if not references(self.placeholders[slot : slot + 1]):
                self.trial.values[slot] = None
        return self.trial

    def _grow(self, count: int) -> None:
        while len(self.placeholders) < count:
            self.placeholders.append(Placeholder(self, len(self.placeholders)))

    def has_leaked(self) -> bool:
        """Whether the run, now over, stored a placeholder somewhere."""
        return references(self.placeholders[: self.count]) > 0

    def changed(self) -> list[int]:
        """The inputs that the run changed in place after it had read them."""
        now = [*map(version_of, self.originals)]
        return (
            []
            if now == self.versions
            else [at for at, was in enumerate(self.versions) if now[at] != was]
        )

    def settle(self, doubt: str) -> list[Tensor]:
        """Make the calls so far, and turn each placeholder into its value. It gives those values."""
        # The calls so far belong to no transform or checkpoint that the run has entered since.
        if intercepted() or saved_tensor_hooks(True) != self.owner.hooks:
            raise self.lost()
        self.doubt = doubt
        with internals.without_function_modes(), torch.enable_grad():
            return self.context.run(self._play)

    def _play(self) -> list[Tensor]:
        steps, changed = self.step.path(), self.changed()
        inputs = self.owner.prepare(self.inputs[: self.arguments])
        # A later write into `buffer.to(x)` must reach the buffer.
        shares = any(step.verdict.shares for step in steps)
        for at in range(self.arguments, len(self.inputs)):
            original, kept = self.originals[at], self.inputs[at]
            if at in changed and kept is original:
                raise GradSwapError(
                    f"An approximation changed a tensor of shape {tuple(kept.shape)} in place after "
                    "it had used it. Change it out of place, or pass defer=False."
                )
            inputs.append(original if shares and at not in changed else kept)
        player = Player(inputs, self.arguments, self.numbers)
        self._make_real(player.values, 0, False)
        for step in steps:
            first = len(player.values)
            player.play(step.call)
            self._make_real(player.values, first, not step.verdict.shares)
        return player.values

    def _make_real(self, values: list[Tensor], first: int, are_ours: bool) -> None:
        for slot in range(first, len(values)):
            held, value = self.placeholders[slot], values[slot]
            is_new = are_ours and not any(value is each for each in values[:slot])
            spare = value if is_new and internals.has_one_owner(value) else value.view_as(value)
            held.become(spare)
            values[slot], self.placeholders[slot] = held, spare
