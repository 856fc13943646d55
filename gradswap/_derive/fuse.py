"""One compiled kernel in place of a derived backward's pointwise steps."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from gradswap._derive.trace import separate
from gradswap._errors import GradSwapError
from gradswap._runtime import internals

# Below this size the call into a compiled kernel costs more than fusion saves.
FUSE_FROM = 2**14
# Elements times pointwise steps. That takes a few seconds, as compiling does.
FUSE_WORK = 10**10


def work_saved(graph: fx.Graph, size: int) -> int:
    """By one fused pass. Inductor merges pointwise steps; a library's kernel it would only imitate."""
    steps = [node for node in graph.nodes if node.op == "call_function"]
    pointwise = [node for node in steps if torch.Tag.pointwise in getattr(node.target, "tags", ())]
    constants = any(isinstance(each, Tensor) for node in steps for each in node.args)
    return len(pointwise) * size * (len(pointwise) > 1 and size >= FUSE_FROM and not constants)


def fused(graph: fx.Graph, inputs: list[Tensor]) -> Callable[..., Any]:
    if inputs[0].is_cpu:
        try:
            internals.require_cpp_compiler()
        except RuntimeError as error:
            raise GradSwapError(
                "fuse=True needs a C++ compiler, and none was found. Install one (g++ or clang++), "
                "point CXX at it, or leave out fuse=True."
            ) from error
    graph = copy.deepcopy(graph)
    for node in graph.nodes:
        node.meta = {}
    inputs = [separate(each) for each in inputs]
    kernel = internals.inductor_compile(fx.GraphModule({}, graph), inputs)
    kernel(*inputs)  # its first run loads and tunes it, which a CUDA graph could not capture
    return kernel
