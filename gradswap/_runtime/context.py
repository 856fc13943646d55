"""Autocast as it stood at a call, for work that happens later or on another thread."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

import torch

from gradswap._runtime import internals

State = tuple[tuple[str, torch.dtype], ...]

_accelerator = torch.accelerator.current_accelerator()
_DEVICES = ("cpu",) if _accelerator is None else ("cpu", _accelerator.type)


def current() -> State:
    state: State = ()
    for device in _DEVICES if internals.any_autocast() else ():
        if torch.is_autocast_enabled(device):
            state += ((device, torch.get_autocast_dtype(device)),)
    return state


def restored(state: State) -> AbstractContextManager[None]:
    return _entered(state) if state or internals.any_autocast() else nullcontext()


@contextmanager
def _entered(state: State) -> Iterator[None]:
    with ExitStack() as stack:
        for device in _DEVICES:
            dtype = dict(state).get(device)
            stack.enter_context(
                torch.autocast(device, dtype, dtype is not None, cache_enabled=False)
            )
        yield
