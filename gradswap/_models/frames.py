"""What the Python stack tells about a torch call: whose line it is, and what it runs inside."""

import os
import sys
from collections.abc import Container, Iterator
from types import FrameType
from typing import Any

import torch

from gradswap._decoration.swap import Swap

_TORCH = os.path.dirname(torch.__file__) + os.sep
_GRADSWAP = os.path.dirname(os.path.dirname(__file__)) + os.sep
_OPS = _GRADSWAP + "ops" + os.sep


def outward(until: Container[FrameType] = ()) -> Iterator[FrameType]:
    """The caller's frames from the innermost, up to and with the first one in `until`."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = None if frame in until else frame.f_back


def line_of(frames: list[FrameType]) -> tuple[str, int]:
    """The innermost file and line that are neither torch's nor ours."""
    for frame in frames:
        if not frame.f_code.co_filename.startswith((_TORCH, _GRADSWAP)):
            break
    return frame.f_code.co_filename, frame.f_lineno


def has_own_rule(frames: list[FrameType]) -> bool:
    """Whether the call is a part of a decorated function, of its rule or of an operation of ours."""
    return any(
        frame.f_code is Swap.call.__code__ or frame.f_code.co_filename.startswith(_OPS)
        for frame in frames[:-1]
    )


def first_argument(frame: FrameType) -> Any:
    code = frame.f_code
    return frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None


def function_node(frame: FrameType) -> Any:
    """If this is the forward of an `autograd.Function`, its node in the graph."""
    code = frame.f_code
    if code.co_name != "forward" or code.co_varnames[:1] == ("self",):
        return None
    node = first_argument(frame)
    return node if isinstance(node, torch.autograd.function.BackwardCFunction) else None


def is_checkpoint(frame: FrameType) -> bool:
    return frame.f_code.co_name == "checkpoint" and frame.f_code.co_filename.startswith(_TORCH)
