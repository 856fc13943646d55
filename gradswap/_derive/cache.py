"""The derived backward: once a signature is hot, its traced VJP replaces the recomputation."""

import threading
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from gradswap._derive.codegen import to_python
from gradswap._derive.simplify import simplify
from gradswap._derive.trace import is_plain, separate, trace
from gradswap._errors import GradSwapError
from gradswap._protocol.flat_call import Backward, Gradients
from gradswap._runtime import internals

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
_MAX_COLD, _MAX_HOT = 4096, 1024


class Entry:
    """A derived backward, and a quick test for the passes that it serves."""

    def __init__(
        self, program: Callable[..., Gradients], tensors: Any, wanted: Sequence[bool]
    ) -> None:
        self.program, self.wanted, self.default = program, wanted, torch.get_default_dtype()
        self.fits = (
            _never if any(each is None for each in tensors) else internals.guard_for(tensors)
        )


def _never(*_: Any) -> bool:
    return False


_entries: dict[Any, Entry] = {}
_usage: dict[Any, tuple[int, int]] = {}  # calls and work so far
_traces: Counter[Any] = Counter()
_tracing = threading.Lock()


def clear() -> None:
    for entry in _entries.copy().values():
        entry.fits = _never
    for table in (_entries, _usage, _traces):
        table.clear()


def differentiate(
    recompute: Backward,
    family: str,
    name: Any,
    fuse: bool,
    saved: Sequence[Tensor],
    upstream: Gradients,
    wanted: Sequence[bool],
) -> tuple[Gradients, Entry | None]:
    """`recompute`'s result, and the entry to try first next time.

    `family` names its code, and `name` all else that it depends on.
    """
    tensors: Any = (*saved, *upstream)
    form: tuple[Any, ...] = (wanted, torch.get_default_dtype())
    size = 0
    for tensor in tensors:
        if tensor is None:
            form += (None,)
        elif is_plain(tensor) and tensor.numel():
            form += (tensor.shape, tensor.stride(), tensor.dtype, tensor.device)
            size = max(size, tensor.numel())
        else:
            return recompute(saved, upstream, wanted), None
    key = name, form
    if entry := _entries.get(key):
        return entry.program(*tensors), entry if entry.fits(*tensors) else None

    if len(_usage) >= _MAX_COLD:
        _usage.clear()
    calls, work = _usage.get(key, (0, 0))
    _usage[key] = calls, work = calls + 1, work + size + _CALL_WORK
    if calls < HOT_CALLS or work < HOT_WORK or _is_capturing(saved[0]):
        return recompute(saved, upstream, wanted), None
    repeated = _traces[family, form] >= _CONSTANTS_PER_SHAPE
    drifting = repeated or _traces[family] >= _VARIANTS
    if (drifting and work < HOT_WORK * _DRIFT_FACTOR) or not _tracing.acquire(blocking=False):
        return recompute(saved, upstream, wanted), None
    try:
        gradients, program = _derive(
            recompute, len(saved), tensors, wanted, fuse and size >= FUSE_FROM and not repeated
        )
        if len(_entries) >= _MAX_HOT:
            clear()
        _traces.update([family, (family, form)])
        if program is None:
            _usage[key] = -(2**62), 0  # never again
        else:
            _entries[key] = Entry(program, tensors, wanted)
        return gradients, None
    finally:
        _tracing.release()


def _is_capturing(tensor: Tensor) -> bool:
    """Whether a CUDA graph is being captured, during which nothing may compile."""
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def _derive(
    recompute: Backward, count: int, tensors: Gradients, wanted: Sequence[bool], fuse: bool
) -> tuple[Gradients, Callable[..., Gradients] | None]:
    present = [tensor for tensor in tensors if tensor is not None]

    def function(inputs: list[Tensor]) -> Gradients:
        given = iter(inputs)
        upstream = [None if each is None else next(given) for each in tensors]
        return recompute(upstream[:count], upstream[count:], wanted)  # type: ignore[arg-type]

    gradients, graph = trace(function, present)
    if graph is None:
        return function(present), None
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
            internals.require_cpp_compiler()
        except RuntimeError as error:
            raise GradSwapError(
                "fuse=True needs a C++ compiler, and none was found. Install one (g++ or clang++), "
                "point CXX at it, or leave out fuse=True."
            ) from error
    for node in graph.nodes:
        node.meta.clear()
    inputs = [separate(each) for each in inputs]
    kernel = internals.inductor_compile(fx.GraphModule({}, graph), inputs)
    kernel(*inputs)  # its first run loads and tunes it, which a CUDA graph could not capture
    return kernel
