"""The settings of the calling thread, for work that happens later or somewhere else."""

import contextvars
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple, Self, TypeVar

import torch

from gradswap._runtime import internals

T = TypeVar("T")

_accelerator = torch.accelerator.current_accelerator()
_DEVICES = ("cpu",) if _accelerator is None else ("cpu", _accelerator.type)


class Context(NamedTuple):
    autocast: tuple[tuple[str, torch.dtype], ...] = ()
    device: torch.device | None = None  # the default device, if one is set
    variables: contextvars.Context | None = None

    @classmethod
    def current(cls, variables: bool = True) -> Self:
        if not is_unusual():
            return cls((), None, contextvars.copy_context() if variables else None)
        autocast = [
            (device, torch.get_autocast_dtype(device))
            for device in _DEVICES
            if torch.is_autocast_enabled(device)
        ]
        return cls(
            tuple(autocast),
            torch.get_default_device() if internals.count_function_modes() else None,
            contextvars.copy_context() if variables else None,
        )

    def run(self, function: Callable[..., T], *args: Any) -> T:
        """Call the function under these settings, whichever this thread has."""
        if self.variables is not None:  # a copy, since a context can be entered only once at a time
            return self.variables.copy().run(self._run, function, *args)
        return self._run(function, *args)

    def _run(self, function: Callable[..., T], *args: Any) -> T:
        if (
            not self.autocast
            and not self.device
            and not is_unusual()
            and internals.autograd_is_on()
        ):
            return function(*args)
        gradients = torch.is_grad_enabled()
        with ExitStack() as stack:
            # Leaving inference mode also brings autograd back inside a custom operator.
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.set_grad_enabled(gradients))
            if self.device or internals.count_function_modes():
                stack.enter_context(torch.device(self.device or "cpu"))
            for device in _DEVICES:
                dtype = dict(self.autocast).get(device)
                stack.enter_context(
                    torch.autocast(device, dtype, dtype is not None, cache_enabled=False)
                )
            return function(*args)


PLAIN = Context()


def is_unusual() -> bool:
    """Whether this thread's settings may differ from `PLAIN`. It is quicker than reading them."""
    return bool(internals.any_autocast() or internals.count_function_modes())
