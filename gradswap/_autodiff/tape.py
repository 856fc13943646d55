"""The derivative of a run, as a list of linear steps between numbered slots.

Every number that a run computes gets a slot; slot 0 stands for all constants. Arrays hold slot
numbers beside their values, so moving data, views and writes in place need no step at all.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

Array = np.ndarray


class Linear(NamedTuple):
    """How the new slots depend on some earlier ones."""

    sources: Any  # slot numbers, in any shape
    push: Callable[[Array], Any]  # from their tangents to those of the new slots
    pull: Callable[[Array], Any]  # its transpose, conjugated as in torch
    is_real: bool = True  # whether the sources are


class Scaled(NamedTuple):
    """The commonest such map: each new slot is a multiple of one source, broadcast alike."""

    sources: Any  # slot numbers, or a slice of them in the result's shape
    factor: Any


class _Step(NamedTuple):
    start: int
    stop: int
    shape: tuple[int, ...]
    is_real: bool
    terms: Sequence[Any]  # each `Linear` or `Scaled`


class Mark(NamedTuple):
    step: int
    slot: int


class Tape:
    def __init__(self) -> None:
        self.steps: list[_Step] = []
        self.size, self.is_complex, self.is_paused = 1, False, False

    def record(self, value: Any, terms: Sequence[Linear | Scaled]) -> Any:
        """New slots for a value, in its shape. With no terms they are inputs."""
        start, shape, is_real = self.size, value.shape, value.dtype.kind != "c"
        self.size += value.size
        self.is_complex |= not is_real
        if terms:
            self.steps.append(_Step(start, self.size, shape, is_real, terms))
        return (
            np.arange(start, self.size).reshape(shape)
            if isinstance(value, Array)
            else np.int64(start)
        )

    def mark(self) -> Mark:
        return Mark(len(self.steps), self.size)

    def rewind(self, mark: Mark) -> None:
        """Forget steps whose results are not used."""
        del self.steps[mark.step :]

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Treat everything as a constant, while a solver searches."""
        was, self.is_paused = self.is_paused, True
        try:
            yield
        finally:
            self.is_paused = was

    def _seeded(self, seeds: Sequence[tuple[Any, Any]]) -> Array:
        vector = np.zeros(self.size, complex if self.is_complex else float)
        for slots, seed in seeds:
            np.add.at(vector, np.ravel(slots), np.ravel(seed if self.is_complex else np.real(seed)))
        vector[0] = 0
        return vector

    def push(self, seeds: Sequence[tuple[Any, Any]], since: int = 0) -> Array:
        """The tangent of every slot, from (slots, their tangents)."""
        tangents = self._seeded(seeds)
        for start, stop, shape, is_real, terms in self.steps[since:]:
            total: Any = 0
            for term in terms:
                seed = tangents[term.sources]
                if type(term) is Scaled:
                    seed = seed.reshape(shape) if type(term.sources) is slice else seed
                    total = total + _times(seed, term.factor)
                elif seed.any():
                    total = total + np.reshape(
                        term.push(seed.real if term.is_real else seed), shape
                    )
            tangents[start:stop].reshape(shape)[...] = total.real if is_real else total
        return tangents

    def pull(self, seeds: Sequence[tuple[Any, Any]], since: int = 0) -> Array:
        """The gradient of every slot, from (slots, their upstream gradients)."""
        gradients = self._seeded(seeds)
        for start, stop, shape, is_real, terms in reversed(self.steps[since:]):
            seed = gradients[start:stop].reshape(shape) if shape else gradients[start]
            seed = seed.real if is_real else seed
            if not (seed.any() if shape else seed):
                continue
            for term in terms:
                if type(term) is Scaled:
                    found = _times(seed, term.factor if is_real else np.conj(term.factor))
                else:
                    found = term.pull(seed)
                    found = found if self.is_complex else np.real(found)
                _accumulate(gradients, term.sources, found)
        return gradients

    def jacobian(self, outputs: Array, inputs: Array, since: int) -> Array:
        """Between the real slots of a short stretch, such as one run of a callback."""
        rows = [self.pull([(slot, 1.0)], since)[inputs.ravel()].real for slot in outputs.ravel()]
        return np.array(rows).reshape(outputs.size, inputs.size)


def _times(seed: Any, factor: Any) -> Any:
    """Zero times anything is zero, so that a branch which `where` drops may be NaN."""
    if type(factor) is int and factor == 1:
        return seed
    product = seed * factor
    if type(factor) is int:
        return product
    if isinstance(product, Array):
        return np.where(seed == 0, 0, product) if np.isnan(product.sum()) else product
    return product if seed else seed


def _accumulate(gradients: Array, sources: Any, found: Any) -> None:
    if type(sources) is slice:
        gradients[sources] += found.ravel()
        return
    if not sources.shape:
        gradients[sources] += found.sum() if isinstance(found, Array) else found
        return
    if np.shape(found) != sources.shape:
        sources, found = np.broadcast_arrays(sources, found)
    # Given a view of `gradients`, NumPy would copy all of it, so `found` is copied.
    np.add.at(gradients, sources.ravel(), found.astype(gradients.dtype, "C").ravel())
