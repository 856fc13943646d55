"""The random generators that a call draws from, so that the same draw can be made again."""

import random
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from gradswap._runtime import internals
from gradswap._state.reach import Reach

_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)
_drawing = threading.RLock()  # threads share the generators

# A generator, or the name of a library's own: a worker has its own copy of those.
Stream = Any


class Streams:
    """The state of each generator within reach, as it is now."""

    def __init__(self, reach: Reach) -> None:
        objects = [
            getattr(each, "__self__", each) if callable(each) else each
            for _, each in reach.objects.values()
        ]
        own = [
            each
            for each in objects
            if isinstance(each, _GENERATORS) and not isinstance(each, random.SystemRandom)
        ]
        devices = list(range(len(torch.cuda.default_generators)))
        self._states = [
            (each, _get_state(each)) for each in ("numpy", "random", "torch", *devices, *own)
        ]

    def moved(self) -> list[tuple[Stream, Any]]:
        """Those that were drawn from since, each with its earlier state."""
        return [(stream, was) for stream, was in self._states if not _same(_get_state(stream), was)]

    def rewind(self) -> None:
        for stream, state in self.moved():
            _set_state(stream, state)


class OutOfReach(Exception):
    """A worker imports a module's generator, and so does not use the copy that it was sent."""


class Replayed:
    """A function that always starts from these states, and leaves the generators as it found them."""

    def __init__(
        self, function: Callable[..., Any], states: list[tuple[Stream, Any]], tests: bool = False
    ) -> None:
        """With `tests`, it raises `OutOfReach` if the function draws from other copies of them."""
        self.function, self.states, self.tests = function, states, tests

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with _drawing:
            present = [(stream, _get_state(stream)) for stream, _ in self.states]
            try:
                for stream, state in self.states:
                    _set_state(stream, state)
                result = self.function(*args, **kwargs)
                own = [
                    (each, was)
                    for each, was in self.states
                    if self.tests and isinstance(each, _GENERATORS)
                ]
                if any(_same(_get_state(each), was) for each, was in own):
                    raise OutOfReach
                return result
            finally:
                for stream, state in present:
                    _set_state(stream, state)


def _resolve(stream: Stream) -> Any:
    if isinstance(stream, int):
        return torch.cuda.default_generators[stream]
    named = {"numpy": np.random, "random": random, "torch": torch.default_generator}
    return named[stream] if isinstance(stream, str) else stream


def _get_state(stream: Stream) -> Any:
    generator = _resolve(stream)
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, torch.Generator):
        with internals.unobserved():
            return generator.get_state().numpy()
    return (
        generator.getstate()
        if hasattr(generator, "getstate")
        else generator.get_state(legacy=False)
    )


def _set_state(stream: Stream, state: Any) -> None:
    generator = _resolve(stream)
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, torch.Generator):
        generator.set_state(torch.from_numpy(state))
    else:
        (generator.setstate if hasattr(generator, "setstate") else generator.set_state)(state)


def _same(now: Any, was: Any) -> bool:
    if isinstance(now, dict):
        return all(_same(now[key], was[key]) for key in now)
    return bool((now == was).all() if isinstance(now, np.ndarray) else now == was)
