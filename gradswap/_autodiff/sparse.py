"""SciPy's sparse matrices with tracked entries, their products, and linear solves."""

import operator
from collections.abc import Callable
from functools import partial, partialmethod
from typing import Any

import numpy as np

from .calls import LibraryCall, handles, tracked
from .tape import Array
from .tracked import (
    Traced,
    Tracked,
    as_tracked,
    each_leaf,
    is_active,
    moved,
    plain,
    slots_of,
)
from .ufuncs import linear, scatter_add


def _scipy() -> Any:
    import scipy.sparse.linalg

    return scipy.sparse


class Sparse(Traced):
    """`slots` is a second matrix, of slot numbers, or None for a constant."""

    __array_ufunc__ = None

    def __init__(self, run: Any, value: Any, slots: Any = None) -> None:
        # A copy, since SciPy lets matrices share entries, and a write would change values but no slots.
        self.run, self.value, self.slots = run, value.copy(), slots
        self._data: Tracked | None = None

    @property
    def data(self) -> Any:
        """The stored entries, which the code may write into."""
        matrix = self.value
        if matrix.format not in ("csr", "csc") or not matrix.has_canonical_format:
            if self.is_active:
                self.run.refuse("`.data` is read of a sparse matrix that is not sorted CSR or CSC")
            return self.run.constant(matrix.data.copy())
        if self._data is None or self._data.slots is not self.slots.data:
            slots = np.zeros(matrix.nnz, np.int64)
            if self.slots is not None and matrix.nnz:
                slots[:] = np.ravel(self.slot_matrix().tocsr()[matrix.tocoo().coords])
            self._data, self.slots = Tracked(self.run, matrix.data, slots), matrix.copy()
            self.slots.data = slots
        return self._data

    @data.setter
    def data(self, new: Any) -> None:
        self.data[...] = new

    @property
    def is_active(self) -> bool:
        return self.slots is not None and not self.run.tape.is_paused

    def slot_matrix(self) -> Any:
        return type(self.value)(
            _scipy().coo_array(self.value.shape)
            if self.slots is None
            else self.slots.astype(float, copy=False)
        )

    def active_entries(self) -> tuple[Array, Array, Tracked]:
        """Rows, columns and values of the entries that have a slot, even if they are zero."""
        slots = self.slot_matrix().tocoo()
        values = np.ravel(self.value.tocsr()[slots.row, slots.col]) if slots.nnz else np.zeros(0)
        return slots.row, slots.col, Tracked(self.run, values, slots.data.astype(np.int64))

    def _moved(self, move: Callable[[Any], Any]) -> Any:
        return _wrapped(
            self.run, move(self.value), move(self.slot_matrix()) if self.is_active else None
        )

    def __getattr__(self, name: str) -> Any:
        if name == "T":
            return self._moved(operator.attrgetter(name))
        if name in _MOVES:
            return lambda *args, **kwargs: self._moved(
                operator.methodcaller(name, *plain(args), **kwargs)
            )
        if self.is_active and name not in (
            "shape",
            "ndim",
            "nnz",
            "dtype",
            "format",
            "indices",
            "indptr",
            "row",
            "col",
            "nonzero",
        ):
            self.run.refuse(f"`.{name}` is read of a sparse matrix that needs a gradient")
        return self.run.lifted(getattr(self.value, name))

    def __getitem__(self, key: Any) -> Any:
        return self._moved(operator.itemgetter(plain(key)))

    def _written(self, write: Callable[[Any, Any], None], new: Any) -> None:
        write(self.value, plain(new := as_tracked(new)))
        if self.slots is not None or is_active(new):
            self.slots = (
                self.slots
                if getattr(self.slots, "format", "") == "lil"
                else self.slot_matrix().tolil()
            )
            write(self.slots, _slots(new))

    def __setitem__(self, key: Any, new: Any) -> None:
        self._written(lambda matrix, each: matrix.__setitem__(plain(key), each), new)

    def setdiag(self, values: Any, k: int = 0) -> None:
        self._written(lambda matrix, each: matrix.setdiag(each, k), values)

    def _combined(self, other: Any, operation: Any, reflected: bool = False) -> Any:
        other = as_tracked(other)
        first, second = (other, self) if reflected else (self, other)
        value = operation(plain(first), plain(second))
        if not (is_active(first) or is_active(second)):
            return self.run.constant(value)
        is_matrix = isinstance(self.value, _scipy().spmatrix)
        if operation is operator.mul and is_matrix and np.ndim(plain(other)):
            operation = operator.matmul
        return _RULES[operation](self.run, value, first, second)

    def dot(self, other: Any) -> Any:
        return self @ other if np.ndim(plain(other)) else self * other

    def multiply(self, other: Any) -> Any:
        return _product(self.run, self.value.multiply(plain(other)), self, as_tracked(other))

    def sum(self, axis: int | None = None) -> Any:
        total = (
            self @ np.ones(self.shape[1])
            if axis in (None, 1, -1)
            else np.ones(self.shape[0]) @ self
        )
        return total.sum() if axis is None else total.reshape(np.shape(self.value.sum(axis)))

    def __neg__(self) -> Any:
        return self._combined(-1, operator.mul)

    def __truediv__(self, other: Any) -> Any:
        return self * (1 / other)


_MOVES = frozenset(
    "asformat copy diagonal reshape toarray tocoo tocsc tocsr todia tolil transpose".split()
)
for _name in ("add", "sub", "mul", "matmul"):
    for _prefix in ("", "r"):
        setattr(
            Sparse,
            f"__{_prefix}{_name}__",
            partialmethod(
                Sparse._combined, operation=getattr(operator, _name), reflected=bool(_prefix)
            ),
        )


def _wrapped(run: Any, value: Any, slots: Any) -> Any:
    if hasattr(value, "tocoo"):
        return Sparse(run, value, slots)
    return (
        run.constant(value)
        if slots is None
        else moved(run, value, np.asarray(slots).astype(np.int64), [])
    )


def _slots(value: Any) -> Any:
    """Slot numbers as floats, which is what SciPy keeps."""
    return each_leaf(
        lambda leaf: (
            leaf.slot_matrix()
            if isinstance(leaf, Sparse)
            else None
            if leaf is None
            else slots_of(leaf) * 1.0
        ),
        value,
    )


def _assembled(run: Any, value: Any, *parts: tuple[Array, Array, Any]) -> Any:
    """The value, whose entries change as the sums of these (rows, columns, terms) do."""
    rows, columns, terms = (np.concatenate(each) for each in zip(*parts, strict=True))
    places, where = np.unique(rows.astype(np.int64) * value.shape[1] + columns, return_inverse=True)
    sums = slots_of(scatter_add(where, terms, len(places)))
    slots = _scipy().csr_array((sums * 1.0, np.divmod(places, value.shape[1])), value.shape)
    return _wrapped(
        run,
        value if hasattr(value, "tocoo") else np.asarray(value),
        slots if hasattr(value, "tocoo") else slots.toarray(),
    )


def _entries(run: Any, matrix: Any) -> tuple[Array, Array, Any]:
    return (
        matrix if isinstance(matrix, Sparse) else from_dense(tracked(run, matrix))
    ).active_entries()


def from_dense(array: Tracked) -> Sparse:
    return Sparse(
        array.run,
        _scipy().csr_array(array.value),
        _scipy().csr_array(array.slots * 1.0) if array.is_active else None,
    )


def _sum(sign: int, run: Any, value: Any, first: Any, second: Any) -> Any:
    rows, columns, terms = _entries(run, second)
    return _assembled(
        run, value, _entries(run, first), (rows, columns, terms if sign > 0 else -terms)
    )


def _product(run: Any, value: Any, first: Any, second: Any) -> Any:
    """Elementwise. Each factor in turn varies, while the other is held."""
    parts = []
    for varied, held in ((first, plain(second)), (second, plain(first))):
        if isinstance(varied, Sparse) and varied.is_active:
            rows, columns, terms = varied.active_entries()
            factors = (
                np.ravel(held.tocsr()[rows, columns])
                if hasattr(held, "tocsr")
                else np.broadcast_to(held, value.shape)[rows, columns]
            )
            parts.append((rows, columns, terms * factors))
        elif is_active(varied):
            held = held.tocoo()
            parts.append(
                (
                    held.row,
                    held.col,
                    np.broadcast_to(varied, value.shape)[held.row, held.col] * held.data,
                )
            )
    return _assembled(run, value, *parts) if parts else run.constant(value)


def _matmul(run: Any, value: Any, first: Any, second: Any) -> Any:
    if not isinstance(first, Sparse):
        return _matmul(run, value.T, second.T, np.transpose(first)).T
    matrix = first.value.tocsr(copy=True)
    if isinstance(second, Sparse):
        rows, columns, terms = _spread(second.T.active_entries(), matrix.T)
        return _assembled(
            run, value, _spread(first.active_entries(), second.value), (columns, rows, terms)
        )
    second = tracked(run, second)
    found = linear(np.asarray(value), (second, lambda t: matrix @ t, lambda g: matrix.T.conj() @ g))
    if first.is_active:
        rows, columns, terms = first.active_entries()
        held = second.value.reshape(len(second), -1)
        places = rows[:, None] * held.shape[1] + np.arange(held.shape[1])
        changes = scatter_add(
            places.ravel(), (terms[:, None] * held[columns]).ravel(), found.size
        ).reshape(found.shape)
        found = found + (changes - plain(changes))
    return found


def _spread(entries: tuple[Array, Array, Any], held: Any) -> tuple[Array, Array, Any]:
    """The terms of a product of these entries with a constant matrix."""
    rows, columns, terms = entries
    met = held.tocsr()[columns].tocoo()
    return rows[met.row], met.col, terms[met.row] * met.data


_RULES: dict[Any, Any] = {
    operator.add: partial(_sum, 1),
    operator.sub: partial(_sum, -1),
    operator.mul: _product,
    operator.matmul: _matmul,
}


@handles(
    "diags diags_array spdiags dia_matrix dia_array bmat block_array block_diag hstack vstack tril triu",
    "scipy.sparse",
)
def _arrange(call: LibraryCall) -> Any:
    """These only move the entries of their first argument."""
    data, *rest = call.args
    data = (
        (_slots(data[0]), plain(data[1]))
        if call.function.__name__.startswith("dia_")
        else _slots(data)
    )
    return Sparse(
        call.run,
        call.value,
        call.function(
            data,
            *plain(rest),
            **plain(call.kwargs) | ({"dtype": float} if "dtype" in call.kwargs else {}),
        ),
    )


@handles(
    " ".join(
        f"{form}_{kind}" for form in ("coo", "csc", "csr", "lil") for kind in ("matrix", "array")
    ),
    "scipy.sparse",
)
def _construct(call: LibraryCall) -> Any:
    data = call.args[0]
    if not isinstance(data, tuple):
        return Sparse(
            call.run,
            call.value,
            (
                data if isinstance(data, Sparse) else from_dense(tracked(call.run, data))
            ).slot_matrix(),
        )
    terms, places = tracked(call.run, data[0]), plain(data[1])
    if len(data) == 3:
        pattern = call.function((np.ones(terms.size), *plain(data[1:])), call.value.shape).tocoo()
        places = pattern.row, pattern.col
    return _assembled(call.run, call.value, (np.asarray(places[0]), np.asarray(places[1]), terms))


@handles("kron", "scipy.sparse")
def _kron(call: LibraryCall) -> Any:
    first, second = (
        each if isinstance(each, Sparse) else from_dense(tracked(call.run, each))
        for each in call.args[:2]
    )
    (height, width), parts = second.shape, []
    for varied, held in ((first, second), (second, first)):
        ours, other = [each[:, None] for each in varied.active_entries()], held.value.tocoo()
        outer, inner = (ours, other.coords) if varied is first else (other.coords, ours)
        parts.append(
            (
                (outer[0] * height + inner[0]).ravel(),
                (outer[1] * width + inner[1]).ravel(),
                (ours[2] * other.data).ravel(),
            )
        )
    return _assembled(call.run, call.value, *parts)


class Factored(Traced):
    """An LU factorization, which also serves the transposed solve of the gradient."""

    def __init__(self, run: Any, matrix: Any) -> None:
        self.run, self.matrix = (
            run,
            matrix.copy() if isinstance(matrix, Sparse) else from_dense(tracked(run, matrix)),
        )
        self.value = _scipy().linalg.splu(_scipy().csc_array(self.matrix.value * np.float64(1)))

    @property
    def is_active(self) -> bool:
        return self.matrix.is_active

    def _plain(self, b: Array, trans: str = "N") -> Array:
        if np.iscomplexobj(b) and not np.iscomplexobj(self.matrix.value):
            return self._plain(b.real, trans) + 1j * self._plain(b.imag, trans)
        return self.value.solve(np.array(b, np.result_type(self.matrix.value.dtype, float)), trans)

    def solve(self, b: Any) -> Any:
        """x changes as the solution for the change of b - A x does, with x held."""
        b = tracked(self.run, b.toarray() if isinstance(b, Sparse) else b)
        solution = self._plain(b.value)
        return linear(
            solution,
            (b - self.matrix @ solution.copy(), self._plain, partial(self._plain, trans="H")),
        )

    __call__ = solve


handles("splu factorized", "scipy.sparse.linalg", always=True)(
    lambda call: Factored(call.run, call.args[0])
)


@handles("spsolve", "scipy.sparse.linalg")
def _spsolve(call: LibraryCall) -> Any:
    found = Factored(call.run, call.arguments["A"]).solve(call.arguments["b"])
    return found.ravel() if found.shape[1:] == (1,) else found


@handles("bicg bicgstab cg gmres lgmres minres", "scipy.sparse.linalg")
def _iterative(call: LibraryCall) -> Any:
    if not isinstance(call.arguments["A"], Sparse | Tracked):
        return NotImplemented
    exact = Factored(call.run, call.arguments["A"]).solve(call.arguments["b"])
    return moved(call.run, call.value[0], slots_of(exact), []), call.value[1]


@handles("solve_banded", "scipy.linalg")
def _banded(call: LibraryCall) -> Any:
    (lower, upper), bands, b = list(call.arguments.values())[:3]
    size = np.shape(bands)[1]
    matrix = call.run.call(
        _scipy().dia_array, ((bands, np.arange(upper, -lower - 1, -1)), (size, size)), {}
    )
    return call.with_gradient_of(Factored(call.run, matrix).solve(b))
