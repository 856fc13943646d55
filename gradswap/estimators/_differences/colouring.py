"""Which coordinates can be probed together, since no output depends on two of them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .problem import Array


class Colouring(NamedTuple):
    colours: Array  # of each coordinate, from 0
    # colours -> for each of them and each output, the one coordinate that it may depend on, or -1.
    # A single column speaks for all outputs.
    owners: Callable[[Array], Array]

    @property
    def size(self) -> int:
        return int(self.colours.max()) + 1


def per_owner(owners: Array, values: Array, count: int = 0) -> Array:
    """The sum of the values for each coordinate, after one for those with no owner."""
    values = values.sum(1) if owners.shape[1] == 1 else values
    return np.bincount(owners.ravel() + 1, values.ravel(), count + 1)


def dense(count: int) -> Colouring:
    return Colouring(np.arange(count), lambda colours: colours[:, None])


def grouped(shape: Sequence[int], groups: Sequence[int], group_of_output: Array) -> Colouring:
    """For `batching`: coordinates of shape (*groups, n), or one that broadcasts to it."""
    if not groups:
        return dense(shape[-1])
    places = np.arange(np.prod(shape)).reshape(shape)
    by_group = np.broadcast_to(places, (*groups, shape[-1])).reshape(-1, shape[-1]).T
    return Colouring(
        places.ravel() % shape[-1], lambda colours: by_group[colours][:, group_of_output]
    )


def within(
    radius: Sequence[int], shape: Sequence[int], parts: int, place_of_output: Array
) -> Colouring:
    """For `radius`. An element has `parts` coordinates: two if it is complex."""
    widths = [min(2 * reach + 1, size) for reach, size in zip(radius, shape, strict=True)]
    places = np.indices(shape).reshape(len(shape), -1)
    colours = np.ravel_multi_index(tuple(places % np.array(widths)[:, None]), widths)

    def owners(chosen: Array) -> Array:
        found, inside = 0, np.True_
        residues = np.unravel_index(chosen // parts, widths)
        for place, residue, reach, size in zip(places, residues, radius, shape, strict=True):
            nearest = place - reach + (residue[:, None] - place + reach) % (2 * reach + 1)
            found, inside = found * size + nearest, inside & (nearest >= 0) & (nearest < size)
        return np.where(inside, found * parts + chosen[:, None] % parts, -1)[:, place_of_output]

    return Colouring((colours[:, None] * parts + np.arange(parts)).ravel(), owners)


def patterned(pattern: Any) -> Colouring:
    """For `sparsity`, a CSC matrix: each column takes the first colour that none of its rows has."""
    taken, colours = [0] * pattern.shape[0], []  # for each row, its colours as bits
    for rows in np.split(pattern.indices, pattern.indptr[1:-1]):
        rows, used = rows.tolist(), 0
        for row in rows:
            used |= taken[row]
        free = ~used & (used + 1)
        for row in rows:
            taken[row] |= free
        colours.append(free.bit_length() - 1)
    coloured, entries = np.array(colours), pattern.tocoo()

    def owners(chosen: Array) -> Array:
        found = np.full((len(chosen), pattern.shape[0]), -1)
        for row, colour in zip(found, chosen, strict=True):
            own = coloured[entries.col] == colour
            row[entries.row[own]] = entries.col[own]
        return found

    return Colouring(coloured, owners)


def joined(parts: Sequence[Colouring]) -> Colouring:
    """One after another, with no colour shared."""
    if len(parts) == 1:
        return parts[0]
    first_colours = np.cumsum([0, *[part.size for part in parts]])
    first_places = np.cumsum([0, *[len(part.colours) for part in parts]])

    def owners(chosen: Array) -> Array:
        """`chosen` ascends."""
        found = []
        for part, colour, place in zip(parts, first_colours, first_places, strict=False):
            own = part.owners(chosen[(chosen >= colour) & (chosen < colour + part.size)] - colour)
            found.append(np.where(own < 0, -1, own + place))
        width = max(each.shape[1] for each in found)
        return np.concatenate([np.broadcast_to(each, (len(each), width)) for each in found])

    return Colouring(
        np.concatenate([part.colours + at for part, at in zip(parts, first_colours, strict=False)]),
        owners,
    )
