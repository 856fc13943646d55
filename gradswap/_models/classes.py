"""Routing a module class's `forward` through a function, for as long as anyone asks for that."""

import functools
import threading
from collections import Counter
from collections.abc import Callable
from typing import Any

_users: Counter[type] = Counter()
_originals: dict[type, Any] = {}  # None where the class inherits its forward
_lock = threading.Lock()


def divert(kind: Any, through: Callable[..., Any]) -> None:
    """`through` gets the class, its forward, and the arguments."""
    with _lock:
        if not _users[kind]:
            _originals[kind], forward = vars(kind).get("forward"), kind.forward

            @functools.wraps(forward)
            def diverted(*args: Any, **kwargs: Any) -> Any:
                return through(kind, forward, args, kwargs)

            kind.forward = diverted
        _users[kind] += 1


def restore(kind: Any) -> None:
    with _lock:
        _users[kind] -= 1
        if not _users[kind]:
            del _users[kind], kind.forward
            if (original := _originals.pop(kind)) is not None:
                kind.forward = original
