"""`override`: other gradients for torch's functions and for module classes, inside a block."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ContextDecorator, ExitStack, contextmanager
from types import FrameType
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from gradswap._decoration.stack import decoration_of
from gradswap._errors import GradSwapError
from gradswap._names import listing, name_of, public
from gradswap._runtime import dynamo, internals

from . import classes, frames
from .carriers import Carrier
from .cuts import Cut
from .spellings import spelling_of
from .swaps import FunctionSwap, module_swap

_CONVERSIONS = (torch.as_tensor, torch.asarray)


@public("gradswap")
class override(ContextDecorator):
    """Swap the gradient of torch functions and module classes, in a `with` block or a function.

    >>> import torch, gradswap
    >>> x = torch.tensor([0.4, 1.7], requires_grad=True)
    >>> with override({torch.round: gradswap.identity}) as active:
    ...     y = (3 * x).round()
    >>> torch.autograd.grad(y.sum(), x), active.hits[torch.round]
    ((tensor([3., 3.]),), 1)

    Args:
        rules: What `grad_from` takes, by torch function, module class or `Cut`. A function stands
            for all its spellings: method, operator, alias and in place.
        within: A module or several. Only calls inside them are swapped.

    Values stay the same, bit for bit. Blocks nest, and affect only their own thread. One in which
    nothing matched raises.
    """

    def __init__(
        self, rules: Mapping[Any, Any], *, within: nn.Module | Iterable[nn.Module] | None = None
    ) -> None:
        if not isinstance(rules, Mapping) or not rules:
            raise GradSwapError(
                "override needs a dict with at least one rule, such as "
                "{torch.round: gradswap.identity}."
            )
        self.rules, self.keys = dict(rules), dict[Any, list[Any]]()
        for key in sorted(rules, key=lambda key: not isinstance(key, Cut)):  # the narrow ones first
            decoration_of(rules[key], None, None, False)
            self.keys.setdefault(_target_of(key), []).append(key)
        roots = [within] if isinstance(within, nn.Module | str) else list(within or ())
        if within is not None and not (
            roots and all(isinstance(each, nn.Module) for each in roots)
        ):
            raise GradSwapError("within= takes a module or several, such as model.layer4.")
        # A container has no forward, so its items stand for it.
        containers = [each for each in roots if isinstance(each, nn.ModuleList | nn.ModuleDict)]
        self.within = [*roots, *[child for each in containers for child in each.children()]]
        self._swaps: dict[Any, Callable[..., Any]] = {}

    def __enter__(self) -> "Block":
        if is_dynamo_compiling():
            return dynamo.eagerly(self.__enter__)
        block = Block(self, self.within)
        block.exit.enter_context(_entered([block]))
        return block

    def __exit__(self, kind: Any, *_: Any) -> None:
        block = _modes()[-1].blocks[-1]
        block.exit.close()
        if kind is None and not any(block.hits.values()):
            raise GradSwapError(
                f"override: nothing in the block called {listing(map(_title, self.rules))}. Calls "
                "inside torch's own functions, TorchScript and decorated functions are not seen. "
                "`gradswap.find_cuts` lists the places where a gradient stops."
            )

    def swap(self, key: Any, function: Any) -> Callable[..., Any]:
        if (key, function) not in self._swaps:
            make = module_swap if isinstance(key, type) else FunctionSwap
            self._swaps[key, function] = make(function, self.rules[key])
        return self._swaps[key, function]


Around = list[tuple[override, list[Any]]]  # each with the modules that still narrow it


class Block:
    """One entry into an override. `hits` counts the calls that each of its keys matched."""

    def __init__(self, source: override, within: list[Any]) -> None:
        self.source, self.within, self.exit = source, within, ExitStack()
        self.hits = dict.fromkeys(source.rules, 0)
        self.outside, self.checkpoint = set(frames.outward()), internals.checkpoint_frame()
        self.exit.callback(self.outside.clear)

    def match(self, target: Any, stack: list[FrameType], module: Any) -> Any:
        """The key for this call, if there is one."""
        if target not in self.source.keys or frames.has_own_rule(stack):
            return None
        if self.within and module not in self.within and not self.is_within(stack):
            return None
        for key in self.source.keys[target]:
            if not isinstance(key, Cut) or (key.file, key.line) == frames.line_of(stack):
                self.hits[key] += 1
                return key
        return None

    def is_within(self, stack: list[FrameType]) -> bool:
        methods = [frame for frame in stack if frame.f_code.co_varnames[:1] == ("self",)]
        return not {*map(id, self.within)}.isdisjoint(map(id, map(frames.first_argument, methods)))


class _Mode(TorchFunctionMode):
    """One for all the blocks of a thread. torch keeps a stack of modes for each."""

    def __init__(self) -> None:
        super().__init__()
        self.blocks: list[Block] = []
        self.targets: set[Any] = set()
        self.ignored: set[Any] = set()
        self.replayed: WeakSet[Any] = WeakSet()

    def update(self, blocks: list[Block]) -> None:
        self.blocks, self.ignored = blocks, set()
        self.targets = {target for block in blocks for target in block.source.keys}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_dynamo_compiling():
            if spelling_of(func).name not in self.targets:
                return func(*args, **(kwargs or {}))
            return dynamo.eagerly(self.serve, spelling_of(func).name, func, args, kwargs or {})
        if func in self.ignored:
            return func(*args, **kwargs) if kwargs else func(*args)
        if func in _CONVERSIONS:  # which ask no subclass
            result = func(*args, **(kwargs or {}))
            return args[0].to(result) if args and type(args[0]) is Carrier else result
        if (name := spelling_of(func).name) not in self.targets:
            self.ignored.add(func)
            return func(*args, **(kwargs or {}))
        return self.serve(name, func, args, kwargs or {})

    def serve(self, target: Any, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        stack, chosen = list(frames.outward()), function
        module = args[0] if isinstance(target, type) else None
        for block in self.blocks:  # the innermost wins
            if (key := block.match(target, _inside(block, stack), module)) is not None:
                chosen = block.source.swap(key, function)
        if chosen is not function:
            self.prepare_reruns(stack)
        return chosen(*args, **kwargs)

    def prepare_reruns(self, stack: list[FrameType]) -> None:
        """A checkpoint runs its forward again in backward, where the blocks must hold too."""
        for depth, frame in enumerate(_inside(self.blocks[0], stack)):
            if (node := frames.function_node(frame)) is not None and node not in self.replayed:
                self.replayed.add(node)
                _around_backward(node, self.around(stack, depth))
        checkpoint = internals.checkpoint_frame()
        if checkpoint not in (self.blocks[0].checkpoint, None) and checkpoint not in self.replayed:
            self.replayed.add(checkpoint)
            depths = [depth for depth, frame in enumerate(stack) if frames.is_checkpoint(frame)]
            if not depths and len(self.blocks) + len(self.blocks[0].within) > 1:
                raise GradSwapError(
                    "override cannot be nested or narrowed around this kind of checkpoint. "
                    "Use torch.utils.checkpoint.checkpoint."
                )
            again = _again(self.around(stack, min(depths, default=0)))
            checkpoint.recompute_fn = again(checkpoint.recompute_fn)

    def around(self, stack: list[FrameType], depth: int) -> Around:
        """The blocks that surround the frame at this depth."""
        return [
            (block.source, [] if block.is_within(stack[depth:]) else block.within)
            for block in self.blocks
            if stack[depth] not in block.outside
        ]


def _inside(block: Block, stack: list[FrameType]) -> list[FrameType]:
    """The frames up to the one that holds the block."""
    depth = next((at for at, frame in enumerate(stack) if frame in block.outside), len(stack))
    return stack[: depth + 1]


def _modes() -> list[_Mode]:
    return [mode for mode in internals.function_modes() if isinstance(mode, _Mode)]


@contextmanager
def _entered(blocks: list[Block]) -> Iterator[None]:
    with ExitStack() as stack:
        mode = _modes()[-1] if _modes() else stack.enter_context(_Mode())
        stack.callback(mode.update, mode.blocks)
        mode.update([*mode.blocks, *blocks])
        for kind in [key for block in blocks for key in block.hits if isinstance(key, type)]:
            classes.divert(kind, _forward)
            stack.callback(classes.restore, kind)
        yield


@contextmanager
def _again(around: Around) -> Iterator[None]:
    with _entered([Block(*each) for each in around]):
        yield


def _around_backward(node: Any, around: Around) -> None:
    """For a reentrant checkpoint, torch's or another library's."""
    running = ExitStack()
    node.register_prehook(lambda _: running.enter_context(_again(around)))
    node.register_hook(lambda *_: running.close())


def _forward(kind: type, forward: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A diverted class's forward, which other threads run too."""
    if not internals.count_function_modes():
        return forward(*args, **kwargs)
    if is_dynamo_compiling():
        return dynamo.eagerly(_forward, kind, forward, args, kwargs)
    modes = _modes()
    return modes[-1].serve(kind, forward, args, kwargs) if modes else forward(*args, **kwargs)


def _target_of(key: Any) -> Any:
    """A module class, or the name of an operation."""
    if isinstance(key, Cut):
        return key.operation
    if isinstance(key, type) and issubclass(key, nn.Module):
        return key
    home = getattr(key, "__module__", None) or getattr(key, "__objclass__", type).__module__
    if (
        isinstance(key, nn.Module | Tensor | type)
        or not callable(key)
        or not home.startswith("torch")
    ):
        raise GradSwapError(
            f"override: `{_title(key)}` is no torch function, module class or Cut. For one module, "
            "give its class and within=. For a function of your own, use grad_from."
        )
    return spelling_of(key).name


def _title(key: Any) -> str:
    if isinstance(key, Cut):
        return f"{key.operation} at {key.file}:{key.line}"
    return key if isinstance(key, str) else name_of(key)
