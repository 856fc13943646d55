"""The derived backward: once a tape is hot, its traced VJP replaces the recomputation."""

import threading
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, get_default_dtype

from gradswap._derive import fuse
from gradswap._derive.codegen import to_python
from gradswap._derive.simplify import simplify
from gradswap._derive.sizes import Sizes, covers, merged, pattern_of
from gradswap._derive.trace import is_plain, trace
from gradswap._protocol.flat_call import Gradients
from gradswap._runtime import internals

# (numbers, saved tensors, upstream gradients, which inputs are asked for) -> their gradients
Recompute = Callable[[list[Any], Sequence[Tensor], Gradients, Sequence[bool]], Gradients]

# Work is counted in elements, and a pass costs about this many before it touches any.
_CALL_WORK = 16_000
# A backward is traced once it has cost about as much as tracing it does.
HOT_WORK = 2_000_000
HOT_CALLS = 3
# Past this many programs for one tape, each further one must be much hotter.
_VARIANTS, _DRIFT_FACTOR = 32, 40
_MAX_FORMS, _MAX_RECENT = 1024, 8

_tracing = threading.Lock()


class Program(NamedTuple):
    sizes: Sizes  # that it serves
    graph: fx.Graph | None  # None if the pass cannot be repeated from a trace
    text: str  # equal for equal programs
    run: Callable[..., Gradients]


class Derived:
    """All programs of one tape. A number that has changed is an input of theirs from then on."""

    def __init__(
        self, recompute: Recompute, numbers: list[tuple[int, Any]], elastic: bool, fuse: bool | None
    ) -> None:
        """`numbers` has the step of each, and its dtype as a tensor."""
        self.recompute, self.numbers, self.elastic, self.fuse = recompute, numbers, elastic, fuse
        self.tables: dict[Any, Table] = {}
        self.by_value = False  # some call takes no tensor for its number
        self.varying: tuple[int, ...] = ()
        self.last: tuple[Any, Any, list[Tensor]] = None, None, []

    def run(
        self,
        numbers: list[Any],
        saved: Sequence[Tensor],
        upstream: Gradients,
        wanted: Sequence[bool],
    ) -> Gradients:
        known, table, scalars = self.last
        if numbers != known:
            known, table, scalars = self.last = self._table_for(numbers, known)
        if len(upstream) == 1 or all(each is not None for each in upstream):
            for entry in table.recent:
                if (
                    entry.fits(*saved, *upstream)
                    and entry.wanted == wanted
                    and entry.default is get_default_dtype()
                ):
                    return entry.run(*saved, *upstream, *scalars)
        return table.run(numbers, scalars, saved, upstream, wanted)

    def _table_for(self, numbers: list[Any], known: Any) -> tuple[Any, "Table", list[Tensor]]:
        changed = {
            step
            for (step, _), was, now in zip(self.numbers, known or (), numbers, strict=False)
            if was != now
        }
        # A call such as `clamp` takes either numbers or tensors, so all of one step's change together.
        more = [at for at, (step, _) in enumerate(self.numbers) if step in changed]
        varying = self.varying = () if self.by_value else tuple(sorted({*self.varying, *more}))
        key = tuple([None if at in varying else each for at, each in enumerate(numbers)])
        if len(self.tables) > _VARIANTS:
            self.tables.clear()
        table = self.tables.get(key) or self.tables.setdefault(key, Table(self, varying))
        return (
            numbers,
            table,
            [
                torch.scalar_tensor(numbers[at], dtype=self.numbers[at][1], device="cpu")
                for at in varying
            ],
        )


class Table:
    """The programs for one choice of constants."""

    def __init__(self, derived: Derived, varying: tuple[int, ...]) -> None:
        self.derived, self.varying = derived, varying
        self.programs: dict[Any, list[Program]] = {}  # by pattern
        self.entries: dict[Any, Entry] = {}  # by form
        self.recent: tuple[Entry, ...] = ()
        self.calls, self.work, self.traces = Counter[Any](), Counter[Any](), 0

    def run(
        self,
        numbers: list[Any],
        scalars: list[Tensor],
        saved: Sequence[Tensor],
        upstream: Gradients,
        wanted: Sequence[bool],
    ) -> Gradients:
        tensors, recompute = (*saved, *upstream), self.derived.recompute
        present = [each for each in tensors if each is not None]
        if not all([is_plain(each) and each.numel() for each in present]):
            return recompute(numbers, saved, upstream, wanted)
        sizes, pattern = pattern_of(tensors)
        pattern = pattern, wanted, get_default_dtype()
        if (entry := self.entries.get(form := (pattern, sizes))) is not None:
            if len(present) == len(tensors) and entry not in self.recent:
                entry.fits = internals.guard_for(present)
                self.recent = entry, *self.recent[: _MAX_RECENT - 1]
            return entry.run(*present, *scalars)

        programs, size = self.programs.get(pattern, []), max([each.numel() for each in present])
        program = next((each for each in programs if covers(each.sizes, sizes)), None)
        if len(self.entries) + len(self.calls) > _MAX_FORMS:
            for counts in (self.entries, self.calls, self.work):
                counts.clear()
        if program is not None and program.graph is not None:
            self.entries[form] = entry = Entry(program, wanted, size, self.derived.fuse, self)
            return entry.run(*present, *scalars)
        # The first two programs are for all sizes together, and may turn out to be one.
        counted = pattern if self.derived.elastic and len(programs) < 2 else form
        if (
            program
            or not self._is_hot(counted, size)
            or _is_capturing(saved[0])
            or not _tracing.acquire(blocking=False)
        ):
            return recompute(numbers, saved, upstream, wanted)
        try:
            gradients, program = self._derive(numbers, scalars, len(saved), tensors, wanted, sizes)
        finally:
            _tracing.release()
        self._add(program, self.programs.setdefault(pattern, []))
        return gradients

    def _is_hot(self, key: Any, size: int) -> bool:
        self.calls[key] += 1
        self.work[key] += size + _CALL_WORK
        needed = HOT_WORK * (_DRIFT_FACTOR if self.traces >= _VARIANTS else 1)
        at_once = bool(self.derived.fuse) and size >= fuse.FUSE_FROM and self.traces < _VARIANTS
        return at_once or (self.calls[key] >= HOT_CALLS and self.work[key] >= needed)

    def _derive(
        self,
        numbers: list[Any],
        scalars: list[Tensor],
        count: int,
        tensors: Gradients,
        wanted: Sequence[bool],
        sizes: Sizes,
    ) -> tuple[Gradients, Program]:
        derived, present = self.derived, [each for each in tensors if each is not None]

        def function(inputs: list[Tensor]) -> Gradients:
            given = iter(inputs)
            filled: Any = [None if each is None else next(given) for each in tensors]
            values = [
                next(given) if at in self.varying else each for at, each in enumerate(numbers)
            ]
            return derived.recompute(values, filled[:count], filled[count:], wanted)

        self.traces += 1
        try:
            gradients, graph = trace(function, [*present, *scalars])
        except (TypeError, RuntimeError):  # a fault of the tape's own comes again below
            graph = None
        if graph is not None and _widens_a_half(graph, len(scalars)):
            graph = None
        if graph is None:
            if scalars:
                derived.by_value, derived.last = True, (None, None, [])
            gradients = derived.recompute(numbers, tensors[:count], tensors[count:], wanted)  # type: ignore[arg-type]
            return gradients, Program(sizes, None, "", function)
        simplify(graph)
        run, text = to_python(graph)
        return gradients, Program(sizes, graph, text, run)

    def _add(self, new: Program, programs: list[Program]) -> None:
        for at, old in enumerate(programs if self.derived.elastic else ()):
            if old.text == new.text and (sizes := merged(old.sizes, new.sizes)):
                programs[at] = old._replace(sizes=sizes)
                return
        programs.append(new)


class Entry:
    """A program for one form of its tensors. It counts its work, and fuses itself when that pays."""

    def __init__(
        self, program: Program, wanted: Sequence[bool], size: int, fuses: bool | None, table: Table
    ) -> None:
        assert program.graph is not None
        self.wanted, self.default, self.fits = wanted, get_default_dtype(), _never
        self.graph, self.plain, self.insists = program.graph, program.run, bool(fuses)
        self.step = 0 if fuses is False else fuse.work_saved(self.graph, size)
        # Sizes that drift would compile without end.
        self.work_left = 0 if fuses and len(table.entries) < _VARIANTS else fuse.FUSE_WORK
        self.run = self._counted if self.step else self.plain

    def _counted(self, *inputs: Tensor) -> Gradients:
        self.work_left -= self.step
        if self.work_left < 0 and not _is_capturing(inputs[0]) and _tracing.acquire(blocking=False):
            try:
                self.run = self.plain
                self.run = fuse.fused(self.graph, list(inputs))
            except Exception:
                if self.insists:
                    raise
            finally:
                _tracing.release()
            return self.run(*inputs)
        return self.plain(*inputs)


def _widens_a_half(graph: fx.Graph, count: int) -> bool:
    """Whether one of the last inputs meets a 0-d tensor of half precision, which a number would not widen."""
    scalars = graph.find_nodes(op="placeholder")[::-1][:count]
    beside = [
        each.meta.get("tensor")
        for node in scalars
        for user in node.users
        for each in user.all_input_nodes
    ]
    return any(meta and not meta.shape and meta.dtype.itemsize < 4 for meta in beside)


def _never(*_: Any) -> bool:
    return False


def _is_capturing(tensor: Tensor) -> bool:
    """Whether a CUDA graph is being captured, during which nothing may compile."""
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()
