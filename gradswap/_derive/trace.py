"""Records the operators of one real backward pass as a graph.

Unlike `make_fx`, this imports nothing heavy, patches nothing for other threads, and takes about
as long as the pass itself.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.dlpack import from_dlpack

from gradswap._arguments.arrays import ConversionWatch
from gradswap._protocol.flat_call import Gradients
from gradswap._runtime import internals

aten = torch.ops.aten
WIDE = (torch.float32, torch.float64)  # in which a constant may be rounded first

# These give the same data back, or read nothing but shapes and dtypes.
_UNRECORDED = ("detach", "alias", "promote_types", "result_type", "is_same_size")


class Meta(NamedTuple):
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


def meta_of(tensor: Tensor) -> Meta:
    return Meta(tensor.shape, tensor.stride(), tensor.dtype, tensor.device)


def trace(
    function: Callable[[list[Tensor]], Gradients], inputs: Sequence[Tensor]
) -> tuple[Gradients, fx.Graph | None]:
    """The function's result, and its graph unless that could be wrong for other values.

    Each node's `meta` has its "tensor" (a Meta), and "temporary" if no other tensor sees its memory.
    """
    inputs = [separate(tensor) for tensor in inputs]
    recorder = _Recorder(inputs)
    with ConversionWatch() as watch, recorder:
        results = function(inputs)
    outputs = [None if each is None else recorder.node_of(each) for each in results]
    recorder.graph.output(outputs)
    return results, recorder.graph if recorder.sound and not watch.converted else None


def separate(tensor: Tensor) -> Tensor:
    """The same memory as a storage of its own, so that one tensor passed twice counts as two."""
    return from_dlpack(tensor.detach())


class _Recorder(internals.DispatchMode):
    def __init__(self, inputs: list[Tensor]) -> None:
        super().__init__()
        self.graph, self.sound = fx.Graph(), True
        self._nodes: dict[Any, fx.Node] = {}
        self._makers: dict[Any, fx.Node] = {}  # by storage
        for index, tensor in enumerate(inputs):
            self._note(tensor, self.graph.placeholder(f"input{index}"), temporary=False)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is aten._efficientzerotensor.default:  # it has no data, and crashes under a mode
            self.sound = False
            return aten.zeros.default(*args, **kwargs)
        if not self.sound or func.__name__.partition(".")[0] in _UNRECORDED:
            return func(*args, **kwargs)
        if func is aten.lift_fresh.default:  # torch.tensor(...) of constants
            self._note(args[0], self.graph.call_function(aten.clone.default, (args[0].clone(),)))
            return args[0]
        node_args, node_kwargs = fx.node.map_aggregate((args, kwargs), self._lift)
        result = func(*args, **kwargs)
        if torch.Tag.inplace_view in func.tags:
            func = getattr(
                getattr(aten, func.__name__.split(".")[0][:-1]), func.__name__.split(".")[1], func
            )
        results = list(result) if isinstance(result, tuple | list) else [result]
        self.sound = self.sound and _is_repeatable(func, results)
        if self.sound:
            node = self.graph.call_function(func, node_args, dict(node_kwargs))
            if internals.schema_of(func).is_mutable:
                # A write is safe to repeat only into a temporary that has no views.
                self.sound = result is args[0] and node_args[0].meta["temporary"]
                del self._makers[_storage(result)]
            if isinstance(result, Tensor):
                self._note(result, node)
            for index, each in enumerate(() if isinstance(result, Tensor) else results):
                if each is not None:
                    self._note(each, self.graph.call_function(operator.getitem, (node, index)))
        return result

    def _lift(self, value: Any) -> Any:
        return self.node_of(value) if isinstance(value, Tensor) else value

    def node_of(self, tensor: Tensor) -> Any:
        node = self._nodes.get(_identity(tensor)) if self.sound else None
        self.sound = node is not None
        return node

    def _note(self, tensor: Tensor, node: fx.Node, temporary: bool = True) -> None:
        maker = self._makers.setdefault(_storage(tensor), node)
        if maker is not node and self._nodes.get(_identity(tensor)):
            return  # a view that changes nothing
        node.meta["tensor"] = meta_of(tensor)
        maker.meta["temporary"] = node.meta["temporary"] = temporary and maker is node
        self._nodes[_identity(tensor)] = node


def _identity(tensor: Tensor) -> Any:
    """Autograd makes new tensor objects for the same data, so `id` will not do."""
    return _storage(tensor), tensor.storage_offset(), meta_of(tensor)


def _storage(tensor: Tensor) -> StorageWeakRef:
    """It stays unique while it is held, and lets the memory go."""
    return StorageWeakRef(tensor.untyped_storage())


def _is_repeatable(func: Any, results: list[Any]) -> bool:
    varies = (
        torch.Tag.data_dependent_output,
        torch.Tag.dynamic_output_shape,
        torch.Tag.nondeterministic_seeded,
    )
    return (
        not any(tag in func.tags for tag in varies)
        and "as_strided" not in func.__name__
        and any(each is not None for each in results)
        and all(each is None or is_plain(each) for each in results)
    )


def is_plain(tensor: Any) -> bool:
    """Lazy conjugates and exotic layouts are more than a Meta can tell apart."""
    return (
        type(tensor) in (Tensor, torch.nn.Parameter)
        and tensor.layout is torch.strided
        and not (
            tensor.is_complex()
            or tensor.is_neg()
            or tensor.is_meta
            or internals.is_zero_tensor(tensor)
            or internals.is_legacy_batched(tensor)
        )
    )
