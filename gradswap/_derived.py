"""The derived backward: once a signature is hot, its traced VJP replaces the recomputation."""

import threading
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from . import _torch
from ._call import Gradients, Pull
from ._errors import GradSwapError
from ._simplify import simplify, to_python
from ._trace import is_plain, separate, trace

# Work is counted in elements, and a pass costs about this many before it touches any.
_CALL_WORK = 16_000
# A signature is traced once it has cost about as much as tracing it does.
HOT_WORK = 2_000_000
HOT_CALLS = 3
# Past this many variants of one approximation, its constants or shapes are taken to be drifting,
# and each further one must be much hotter, and is not fused.
_VARIANTS, _CONSTANTS_PER_SHAPE, _DRIFT_FACTOR = 32, 3, 40
# Below this size the call into a compiled kernel costs more than fusion saves.
FUSE_FROM = 2**17
_MAX_ENTRIES = 4096


class _Entry:
    __slots__ = ("calls", "program", "work")

    def __init__(self) -> None:
        self.calls = self.work = 0
        self.program: Callable[..., Gradients] | None = None


_entries: dict[Any, _Entry] = {}
_traces: Counter[Any] = Counter()
_tracing = threading.Lock()


def clear() -> None:
    _entries.clear()
    _traces.clear()


def pull(
    recompute: Pull,
    family: str,
    name: str,
    fuse: bool,
    saved: Sequence[Tensor],
    upstream: Gradients,
    wanted: Sequence[bool],
) -> Gradients:
    """`recompute`'s result. `family` names its code, and `name` all else that it depends on."""
    if torch.is_grad_enabled() or _torch.backward_is_watched():
        return recompute(saved, upstream, wanted)
    tensors: Any = (*saved, *upstream)
    key: tuple[Any, ...] = (name, wanted, torch.get_default_dtype())
    for tensor in tensors:
        if tensor is None:
            key += (None,)
        elif is_plain(tensor):
            key += (tensor.shape, tensor.stride(), tensor.dtype, tensor.device)
        else:
            return recompute(saved, upstream, wanted)

    entry = _entries.get(key)
    if entry is None:
        if len(_entries) >= _MAX_ENTRIES:
            _forget_cold()
        entry = _entries[key] = _Entry()
    elif entry.program is not None:
        return entry.program(*tensors)

    sizes = [tensor.numel() for tensor in tensors if tensor is not None]
    entry.calls += 1
    entry.work += max(sizes) + _CALL_WORK
    if entry.calls < HOT_CALLS or entry.work < HOT_WORK or not min(sizes):
        return recompute(saved, upstream, wanted)
    drifting = _traces[family] >= _VARIANTS or _traces[family, key[1:]] >= _CONSTANTS_PER_SHAPE
    if (drifting and entry.work < HOT_WORK * _DRIFT_FACTOR) or not _tracing.acquire(blocking=False):
        return recompute(saved, upstream, wanted)
    try:
        fuse = fuse and max(sizes) >= FUSE_FROM and _traces[family, key[1:]] < _CONSTANTS_PER_SHAPE
        gradients, entry.program = _derive(recompute, len(saved), tensors, wanted, fuse)
        _traces.update([family, (family, key[1:])])
        if entry.program is None:
            entry.calls = -(2**62)  # never again
        return gradients
    finally:
        _tracing.release()


def _forget_cold() -> None:
    hot = {key: entry for key, entry in _entries.copy().items() if entry.program is not None}
    _entries.clear()
    if len(hot) < _MAX_ENTRIES // 2:
        _entries.update(hot)
    else:
        _traces.clear()


def _derive(
    recompute: Pull, count: int, tensors: Gradients, wanted: Sequence[bool], fuse: bool
) -> tuple[Gradients, Callable[..., Gradients] | None]:
    present = [tensor for tensor in tensors if tensor is not None]

    def function(inputs: list[Tensor]) -> Gradients:
        given = iter(inputs)
        upstream = [None if each is None else next(given) for each in tensors]
        return recompute(upstream[:count], upstream[count:], wanted)  # type: ignore[arg-type]

    gradients, graph = trace(function, present)
    if graph is None:
        return gradients, None
    simplify(graph)
    program = _fused(graph, present) if fuse and _gains_from_fusion(graph) else to_python(graph)
    if len(present) == len(tensors):
        return gradients, program
    return gradients, lambda *tensors: program(*[each for each in tensors if each is not None])


def _gains_from_fusion(graph: fx.Graph) -> bool:
    """Inductor merges pointwise steps; a graph of one library kernel it would only imitate."""
    steps = [node for node in graph.nodes if node.op == "call_function"]
    pointwise = [node for node in steps if torch.Tag.pointwise in getattr(node.target, "tags", ())]
    constants = any(isinstance(each, Tensor) for node in steps for each in node.args)
    return len(pointwise) > 1 and not constants


def _fused(graph: fx.Graph, inputs: list[Tensor]) -> Callable[..., Gradients]:
    if inputs[0].is_cpu:
        try:
            _torch.require_cpp_compiler()
        except RuntimeError as error:
            raise GradSwapError(
                "fuse=True needs a C++ compiler, and none was found. Install one (g++ or clang++), "
                "point CXX at it, or leave out fuse=True."
            ) from error
    for node in graph.nodes:
        node.meta.clear()
    return _torch.inductor_compile(fx.GraphModule({}, graph), [separate(each) for each in inputs])
