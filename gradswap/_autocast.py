"""Autocast as it stood at a call, for work that happens later or on another thread."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from . import _torch

State = tuple[tuple[str, torch.dtype], ...]

_accelerator = torch.accelerator.current_accelerator()
_DEVICES = ("cpu",) if _accelerator is None else ("cpu", _accelerator.type)


def current() -> State:
    state: State = ()
    for device in _DEVICES if _torch.any_autocast() else ():
        if torch.is_autocast_enabled(device):
            state += ((device, torch.get_autocast_dtype(device)),)
    return state


@contextmanager
def restored(state: State) -> Iterator[None]:
    with ExitStack() as stack:
        if state or current():
            for device in _DEVICES:
                dtype = dict(state).get(device)
                enabled = dtype is not None
                stack.enter_context(torch.autocast(device, dtype, enabled, cache_enabled=False))
        yield
