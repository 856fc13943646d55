"""Private knowledge of the trace that Dynamo is making."""

import sys
from collections.abc import Callable
from itertools import takewhile
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, fx


def _output() -> Any:
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return InstructionTranslator.current_tx().output


def pending_assignments() -> set[tuple[int, Any]]:
    """(the holder's id, the key) for what traced code has set, which Dynamo applies after the graph."""
    from torch._dynamo.source import GlobalSource

    output = _output()
    effects = output.side_effects
    holders = {id(each): each for each in effects.keepalive}
    found: set[tuple[int, Any]] = set()
    for address, variable in effects.id_to_variable.items():
        holder = holders[address]
        if type(holder) is object and isinstance(variable.source, GlobalSource):
            holder = output.global_scope  # Dynamo tracks each global through a placeholder
        elif isinstance(holder, ModuleType):
            holder = vars(holder)
        found |= {(id(holder), name) for name in effects.store_attr_mutations.get(variable, ())}
        if isinstance(holder, dict | list) and effects.is_modified(variable):
            before = getattr(variable, "original_items", None)
            if before is None:
                found.add((address, ...))  # any item
                continue
            kept = set(map(id, before.values()))
            changed = [key.vt for key, item in variable.items.items() if id(item) not in kept]
            found |= {(address, key.guard_as_python_constant()) for key in changed}
    return found


def pending_writes() -> list[Tensor]:
    """The real tensors that traced code has written into, which may change only after the graph."""
    tracer = _output().root_tracer
    inputs = tracer.graph.find_nodes(op="placeholder")
    inputs = [node for node in inputs if isinstance(node.meta["example_value"], Tensor)]
    return [
        node.meta["grapharg"].example
        for node, version in zip(inputs, tracer._input_versions_at_beginning, strict=True)
        if node.meta["example_value"]._version != version
    ]


def last_node() -> str:
    """A mark for `nodes_since`."""
    return next(
        (node.name for node in reversed(_output().graph.nodes) if node.op != "placeholder"), ""
    )


def nodes_since(mark: str) -> list[fx.Node]:
    nodes = reversed(_output().graph.nodes)
    return [
        node
        for node in takewhile(lambda node: node.name != mark, nodes)
        if node.op != "placeholder"
    ]


def real_inputs(nodes: list[fx.Node]) -> list[Any]:
    """The real values behind the graph's inputs that these nodes read."""
    read = {id(each.meta.get("example_value")) for node in nodes for each in node.all_input_nodes}
    inputs = _output().root_tracer.graph.find_nodes(op="placeholder")
    return [
        node.meta["grapharg"].example for node in inputs if id(node.meta["example_value"]) in read
    ]


def imitates_numpy(node: fx.Node) -> bool:
    return type(node.target).__name__.startswith("numpy_")


def graph_break() -> None:
    torch._dynamo.graph_break()


def eagerly(function: Callable[..., Any], *args: Any) -> Any:
    """Call it as plain Python, from code that Dynamo is tracing or watching."""
    return torch.compiler.disable(function)(*args)


def forget_graphs() -> None:
    """For a module whose `forward` was replaced, which torch 2.9 does not always notice."""
    if "torch._dynamo" in sys.modules:
        torch._dynamo.reset_code_caches()
