"""The one walk over what a callable reads besides its arguments."""

import re
import sys
from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from itertools import islice
from operator import call, is_
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from gradswap._arguments.tree import is_immutable
from gradswap._names import name_of
from gradswap._state.code import UNBOUND, Code, cells, contents, scan

# Their code is not read: it is large, and keeps no state of the user's.
_FOUNDATIONS = sys.stdlib_module_names | {"numpy", "scipy", "torch"}
_MODULE_TABLES = ("_parameters", "_buffers", "_modules")
_MAX_ITEMS, _MAX_SLOTS = 256, 20_000


class Slot(NamedTuple):
    """A variable, attribute or item that the code reads, with the value that it had."""

    path: str  # as the user's code spells it
    holder: Any  # a namespace, cell, object or container
    key: Any
    read: Callable[[], Any]  # gives its present value
    value: Any
    owner: Any  # the function or partial whose variable it is, if any


class Reach:
    """The functions that calling something runs, and the slots that their code names.

    `function` may be a tuple of several.
    """

    def __init__(self, function: Any, arguments: Iterable[tuple[str, Any]] = ()) -> None:
        self.root = function
        self.slots: list[Slot] = []
        self.functions: dict[FunctionType, Code] = {}
        self.objects: dict[int, tuple[str, Any]] = {}  # by id: its path, and itself
        self.names: set[str] = set()  # attributes that the code mentions
        self._keys: set[str] = set()  # strings that it mentions
        self.variables: dict[int, dict[Any, int]] = {}  # each function's and partial's slots, by id
        self._opened: dict[int, set[Any]] = {}
        self._roots = list(function if type(function) is tuple else (function,))
        for each in self._roots.copy():
            self.visit(each, "self", True)
        for path, argument in arguments:
            self.visit(argument, path, path == "self")
        # A method that an object leads to may name further attributes of any object.
        known = None
        while known != (known := (len(self.objects), len(self.functions))):
            for path, each in list(self.objects.values()):
                if len(self.slots) < _MAX_SLOTS:
                    self._open(each, path)

    def visit(self, value: Any, path: str, direct: bool) -> None:
        """`direct` says that no library's globals lie between the root and this value."""
        if id(value) in self.variables or id(value) in self.objects or is_immutable(value):
            return
        if isinstance(value, partial):
            self.variables[id(value)] = {}
            self._roots.append(value.func)
            self.visit(value.func, path, direct)
            for each in value.args:
                self.visit(each, "self", direct)
            for key in value.keywords:
                self._note(key, value.keywords, key, value, direct)
        elif isinstance(value, MethodType):
            self.visit(value.__func__, path, direct)
            self.visit(value.__self__, "self", direct)
        elif type(value) is FunctionType:
            self.visit_function(value, direct)
        elif value is not UNBOUND and not is_foundation(value):
            self.objects[id(value)] = path, value
            self._opened[id(value)] = {"direct"} if direct else set()

    def visit_function(self, function: FunctionType, direct: bool) -> None:
        space = function.__globals__
        self.variables[id(function)] = {}
        if is_users(space, direct):
            self.functions[function] = code = scan(function.__code__)
            self.names.update(code.attributes)
            self._keys.update(code.texts)
            for name in code.globals:
                # A library's helpers are followed only inside its own module.
                inside = getattr(space.get(name), "__globals__", None) is space
                self._note(name, space, name, function, direct and inside)
            for name in ("__code__", "__defaults__"):
                read = partial(getattr, function, name)
                self._add(Slot("a default", function, name, read, read(), function))
            for each in function.__defaults__ or ():
                self.visit(each, "a default", direct)
            for name in function.__kwdefaults__ or ():
                self._note(name, function.__kwdefaults__, name, function, direct)
            if vars(function):
                self.objects[id(function)] = function.__name__, function
                self._opened[id(function)] = set()
        # A decorator's closure leads to the function that it wraps.
        for name, cell in cells(function).items():
            if function in self.functions or callable(contents(cell)):
                slot = Slot(
                    name, cell, "cell_contents", partial(contents, cell), contents(cell), function
                )
                self._add(slot, name)
                self.visit(slot.value, name, direct)
        if function not in self.functions:
            self.visit(getattr(function, "__wrapped__", None), function.__name__, direct)

    def _note(self, path: str, table: Any, key: Any, owner: Any, direct: bool) -> None:
        read = partial(dict.get, table, key, UNBOUND)  # a subclass's `get` may be anything
        self._add(slot := Slot(path, table, key, read, read(), owner))
        self.visit(slot.value, path, direct)

    def _add(self, slot: Slot, name: Any = None) -> None:
        self.slots.append(slot)
        if slot.owner is not None:
            self.variables[id(slot.owner)][name or slot.key] = len(self.slots) - 1

    def _open(self, value: Any, path: str) -> None:
        """Note the items and attributes of an object that the code may read."""
        done = self._opened[id(value)]
        if isinstance(value, Tensor | np.ndarray):
            return
        if "once" not in done:
            done.add("once")
            self._open_container(value, path)
        direct = "direct" in done
        kind = value if isinstance(value, type) else type(value)
        home = getattr(sys.modules.get(kind.__module__), "__dict__", {})
        readable = is_users(home, direct) if home else True
        names = set(self.names)
        is_called = path != "self" or any(value is each for each in self._roots)
        if is_called and callable(value) and not isinstance(value, type | FunctionType):
            names |= {"forward" if isinstance(value, nn.Module) else "__call__", "pyfunc"}
            self.visit(getattr(value, "__wrapped__", None), path, direct)
        # Library code is not read, so any attribute may matter to it.
        unread = not readable and isinstance(value, nn.Module)
        if unread:
            names |= {name for name in vars(value) if not name.startswith("_")}
            names.update(*[vars(value).get(table, ()) for table in _MODULE_TABLES])
        for name in sorted(names - done - {"__dict__"}):
            done.add(name)
            if (found := _find_attribute(value, name)) is not None:
                read = partial(stored_attribute, value, name)
                self._add(slot := Slot(f"{path}.{name}", found, name, read, read(), None))
                self.visit(slot.value, slot.path, direct and name == "pyfunc")
            elif readable and (
                name == "forward"
                or not hasattr(nn.Module, name)
                or not isinstance(value, nn.Module)
            ):
                method = getattr(kind, name, None)
                method = method.fget if isinstance(method, property) else method
                if isinstance(method, FunctionType | MethodType):
                    self.visit(method, name, direct)

    def _open_container(self, value: Any, path: str) -> None:
        if isinstance(value, dict):
            named = [key for key in self._keys if key in dict.keys(value)]
            for key in sorted(named) or list(islice(dict.keys(value), _MAX_ITEMS)):
                self._note(f"{path}[{key!r}]", value, key, None, False)
        elif isinstance(value, list | tuple):
            last = [-1] * any(code.counts_back for code in self.functions.values())
            for index in (*range(min(len(value), _MAX_ITEMS)), *last):
                read = partial(_item, value, index)
                self._add(slot := Slot(f"{path}[{index}]", value, index, read, read(), None))
                self.visit(slot.value, slot.path, False)

    def guard(self) -> Callable[[], bool]:
        """A quick test that every slot still holds its value."""
        distinct = {(id(slot.holder), slot.key): slot for slot in self.slots}.values()
        reads, values = [slot.read for slot in distinct], [slot.value for slot in distinct]
        return lambda: all(map(is_, map(call, reads), values))

    def converts(self) -> bool:
        """Whether the code turns tensors into arrays itself."""
        return any("numpy" in code.methods for code in self.functions.values())

    def modules(self) -> dict[int, tuple[str, nn.Module]]:
        return {key: each for key, each in self.objects.items() if isinstance(each[1], nn.Module)}

    def tensors(self) -> dict[str, Tensor]:
        """By path: the tensors that the code names, and the parameters of every module within reach."""
        found = {key: each for key, each in self.objects.items() if isinstance(each[1], Tensor)}
        for path, module in self.modules().values():
            found = {id(t): (name, t) for name, t in module.named_parameters(path)} | found
        return dict(found.values())


def may_write(function: Any) -> bool:
    """Whether the code within reach shows any sign of changing a tensor in place."""
    reach = Reach(function)
    # While a model is being unpickled, it may not have its tables yet.
    modules = [each for _, each in reach.modules().values()]
    modules += [each for module in modules for each in vars(module).get("_modules", {}).values()]
    return (
        any(code.writes_in_place for code in reach.functions.values())
        or any(vars(module).get("inplace") for module in modules if module is not None)
        or name_of(function).endswith("_")
        or "inplace" in getattr(function, "keywords", ())
    )


def declares_in_place(function: Any) -> bool:
    """Whether it is a torch callable that overwrites its input, as `relu_` and `nn.ReLU(inplace=True)` do."""
    settings = getattr(function, "keywords", None) or getattr(
        getattr(function, "__self__", function), "__dict__", {}
    )
    module = (
        getattr(function, "__module__", None) or getattr(function, "__objclass__", type).__module__
    )
    is_torchs = module.startswith("torch") and re.search("[^_]_$", name_of(function)) is not None
    return is_torchs or (
        module.startswith(("torch", "functools")) and settings.get("inplace") is True
    )


def is_foundation(value: Any) -> bool:
    """Whether this is an exception, or a module, class or builtin of Python, NumPy, SciPy or torch."""
    if isinstance(value, ModuleType):
        return not is_users(vars(value), False)
    if isinstance(value, type) and issubclass(value, BaseException):
        return True
    is_builtin = isinstance(value, type | type(len) | np.ufunc)
    return is_builtin and is_foundations(getattr(value, "__module__", "numpy"))


def is_foundations(module: str | None) -> bool:
    return str(module).partition(".")[0] in _FOUNDATIONS


def is_users(space: dict[str, Any], direct: bool) -> bool:
    """Whether to read a module's code: the user's always, and a library's if it is called directly."""
    return _is_readable_file(space.get("__name__") or "", space.get("__file__") or "", direct)


@lru_cache(maxsize=1024)
def _is_readable_file(module: str, file: str, direct: bool) -> bool:
    if is_foundations(module) or module.startswith("gradswap._"):
        return False
    return direct or not ("site-packages" in file or "dist-packages" in file)


def _item(items: Any, index: int) -> Any:
    return items[index] if -len(items) <= index < len(items) else UNBOUND


def _find_attribute(owner: Any, name: str) -> Any:
    """What holds an attribute that is data: its owner, or a module's table. No user code runs."""
    space = getattr(owner, "__dict__", {})
    if name in space:
        return space if isinstance(owner, ModuleType) else owner
    for table in _MODULE_TABLES:
        if name in space.get(table, ()):
            return space[table]
    shared = getattr(type(owner), name, UNBOUND)
    is_slot = type(shared).__name__ == "member_descriptor"
    return (
        owner
        if is_slot or (shared is not UNBOUND and not hasattr(type(shared), "__get__"))
        else None
    )


def stored_attribute(owner: Any, name: str) -> Any:
    holder = _find_attribute(owner, name)
    if holder is None:
        return UNBOUND
    if isinstance(owner, type):
        return vars(owner).get(name, UNBOUND)
    return getattr(owner, name, UNBOUND) if holder is owner else holder[name]
