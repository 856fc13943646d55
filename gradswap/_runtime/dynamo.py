"""Private knowledge of the trace that Dynamo is making. Call these from `trace_time` functions."""

from types import ModuleType
from typing import Any

from torch import Tensor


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
