"""Which trainable tensors a function reads besides its arguments, found by watching it run."""

import weakref
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from gradswap._runtime import internals

# These read nothing but a tensor's description.
_HARMLESS = frozenset(
    """__get__ __len__ dim empty_like full_like is_complex is_floating_point new_empty new_full
    new_ones new_tensor new_zeros numel ones_like rand_like randn_like size zeros_like""".split()
)
_SECOND_IS_A_MODEL = frozenset(["expand_as", "reshape_as", "to", "type_as", "view_as"])
_VIEWS = (Tensor.data.__get__, Tensor.T.__get__, Tensor.mT.__get__, Tensor.real.__get__)  # type: ignore[attr-defined]


def values_read(func: Any, args: Sequence[Any], kwargs: dict[str, Any] | None) -> Sequence[Any]:
    """The arguments of a torch call whose values matter to it."""
    name = getattr(func, "__name__", "")
    if name in _HARMLESS and func not in _VIEWS:
        return args[1:] if name == "new_tensor" else ()
    args = args[:1] if name in _SECOND_IS_A_MODEL else args
    return (*args, *kwargs.values()) if kwargs else args


class ReadWatch(TorchFunctionMode):
    def __init__(self, arguments: Sequence[Any]) -> None:
        super().__init__()
        self._arguments = arguments
        self._seen: list[Tensor] = []
        self._made: list[Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_dynamo_compiling():  # compiled code inside the function
            return func(*args, **(kwargs or {}))
        self._note(values_read(func, args, kwargs))
        result = func(*args, **kwargs) if kwargs else func(*args)
        if func is Tensor.requires_grad_ or (kwargs and kwargs.get("requires_grad")):
            self._made.append(result)
        return result

    def _note(self, values: Iterable[Any]) -> None:
        for value in values:
            if isinstance(value, Tensor):
                if internals.needs_gradient(value):
                    self._seen.append(value)
            elif type(value) in (list, tuple):
                self._note(value)

    def parameters(self) -> list[Tensor]:
        """The leaves of the graph behind what was read, other than the arguments and the function's own."""
        known = {*map(id, self._arguments), *map(id, self._made)}
        read = {
            id(tensor): weakref.ref(internals.unbatched(tensor))
            for tensor in self._seen
            if id(tensor) not in known
        }
        self._seen.clear()  # what dies with this was the function's own
        found = {id(leaf): leaf for each in read.values() for leaf in _leaves_behind(each())}
        return [leaf for key, leaf in found.items() if key not in known]


def _leaves_behind(tensor: Tensor | None) -> Iterable[Tensor]:
    if tensor is None or not tensor.requires_grad:
        return ()
    base = internals.base_of(tensor)
    if base is not None and base.requires_grad and not tensor.grad_fn:
        return ()  # a view made with gradients off, whose base was seen too
    if tensor.grad_fn is None:
        return (tensor,)
    # Remembered on the node, so that a state which grows step by step is walked once.
    node: Any = tensor.grad_fn
    found = node.metadata["gradswap"] = leaves_of_graph([node], set())
    return found.values()


def leaves_of_graph(nodes: list[Any], boundary: set[Any]) -> dict[int, Tensor]:
    """By id, the leaves that autograd reaches from these nodes without passing the boundary."""
    found: dict[int, Tensor] = {}
    seen = {None, *boundary}
    while nodes:
        if (node := nodes.pop()) not in seen:
            seen.add(node)
            if hasattr(node, "variable"):
                found[id(node.variable)] = node.variable
            elif "gradswap" in node.metadata:
                found |= node.metadata["gradswap"]
            else:
                nodes += [following for following, _ in node.next_functions]
    return found


def unreached_among(roots: list[Tensor], inputs: list[Tensor]) -> list[Tensor]:
    """The inputs to which autograd finds no way from the roots, short of passing another input."""
    nodes = [root.grad_fn or root for root in roots]
    ends, seen = {each.grad_fn or each for each in inputs}, set[Any]()
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            seen.add(getattr(node, "variable", node))
            if node not in ends:
                nodes += [each for each, _ in getattr(node, "next_functions", ())]
    return [each for each in inputs if (each.grad_fn or each) not in seen]
