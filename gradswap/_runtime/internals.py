"""Every private torch name that gradswap uses. A test pins the meaning of each."""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from operator import attrgetter
from typing import Any, Self, TypeVar

import torch
from torch import Tensor, strided
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.utils import _python_dispatch

F = TypeVar("F", bound=Callable[..., Any])

_C: Any = torch._C
_functorch = _C._functorch

set_grad_enabled: Callable[[bool], None] = _C._set_grad_enabled
functorch_active: Callable[[], bool] = _C._are_functorch_transforms_active
is_legacy_batched: Callable[[Tensor], bool] = _functorch.is_legacy_batchedtensor
without_functorch: Callable[[], AbstractContextManager[None]] = _C._DisableFuncTorch
any_autocast: Callable[[], bool] = _C._is_any_autocast_enabled
if torch.backends.mps.is_built():  # where that one does not look
    any_autocast = lambda: _C._is_any_autocast_enabled() or torch.is_autocast_enabled("mps")  # noqa: E731
count_dispatch_modes: Callable[[], int] = _C._len_torch_dispatch_stack
count_function_modes: Callable[[], int] = _C._len_torch_function_stack
function_modes: Callable[[], list[Any]] = torch.overrides._get_current_function_mode_stack
jit_tracing: Callable[[], object] = _C._get_tracing_state
without_function_modes: Callable[[], AbstractContextManager[None]] = _C.DisableTorchFunction
without_dispatch_modes = _python_dispatch._disable_current_modes

_frame_callback = _C._dynamo.eval_frame.get_eval_frame_callback
saved_tensor_hooks: Callable[[bool], object] = _C._autograd._top_saved_tensors_default_hooks
keeps_graph: Callable[[], bool] = _C._autograd._get_current_graph_task_keep_graph
is_wrapped: Callable[[Tensor], bool] = _functorch.is_functorch_wrapped_tensor
is_zero_tensor: Callable[[Tensor], bool] = _C.TensorBase._is_zerotensor
version_of: Callable[[Tensor], int] = attrgetter("_version")
forward_grad_enabled: Callable[[], bool] = _C._is_fwd_grad_enabled  # off in a Function's forward
version_getter = _C.TensorBase._version.__get__
_owners = _C.TensorBase._use_count
_storage_users = _C._storage_Use_Count


class DispatchMode(_python_dispatch.TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # skipping it would first import it

    # torch's own versions set flags for the whole process, which two threads can leave set for good.
    def __enter__(self) -> Self:
        _python_dispatch._push_mode(self)
        return self

    def __exit__(self, *_: Any) -> None:
        _python_dispatch._pop_mode()


def trace_time(function: F) -> F:
    """`torch.compiler.assume_constant_result`, without the second it takes to import Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def by_id(address: int) -> Any:
    """The object behind an `id()` that traced code took, at trace time.

    Dynamo then guards on that very object, which keeps it alive here. torch 2.9 has no other way
    to hand an object to a `trace_time` function.
    """
    return ctypes.cast(address, ctypes.py_object).value


_DYNAMO_ATTRIBUTE = "_torchdynamo"  # how the attributes begin that Dynamo leaves on a function


def is_compiled(function: Any) -> bool:
    """Whether this came from torch.compile or TorchScript."""
    marked = any(name.startswith(_DYNAMO_ATTRIBUTE) for name in getattr(function, "__dict__", ()))
    return marked or type(function).__name__ in (
        "OptimizedModule",
        "RecursiveScriptModule",
        "TopLevelTracedModule",
    )


def hide_from_torchscript(function: F) -> F:
    """Newer versions have no TorchScript to hide from."""
    return torch.jit.ignore(function) if hasattr(torch.jit, "script") else function


def dynamo_watches() -> bool:
    """Whether Dynamo would compile the functions called from here, as after a graph break."""
    return bool(_frame_callback())


@trace_time
def forward_mode() -> bool:
    return forward_ad._current_level >= 0


@trace_time
def under_functorch() -> bool:
    return functorch_active()


@trace_time
def exporting() -> bool:
    return torch.compiler.is_exporting()  # which torch 2.9's Dynamo would take to be always true


@trace_time
def functionalizing() -> bool:
    return bool(_count_levels(_functorch.TransformType.Functionalize))


def forward_levels() -> int:
    """How many of torch.func's forward-mode transforms surround this call."""
    return _count_levels(_functorch.TransformType.Jvp)


@trace_time
def derivative_levels() -> int:
    """The same in either mode."""
    return forward_levels() + _count_levels(_functorch.TransformType.Grad)


def _count_levels(kind: Any) -> int:
    return sum(level.key() == kind for level in _functorch.get_interpreter_stack() or ())


def autograd_is_on() -> bool:
    """False in inference mode and inside a custom operator, where enable_grad records nothing."""
    return not _C._dispatch_tls_is_dispatch_key_excluded(_C.DispatchKey.AutogradFunctionality)


def in_function_forward() -> bool:
    """Whether the forward of an `autograd.Function` is running."""
    return not forward_grad_enabled() and not torch.is_inference_mode_enabled()


def checkpoint_frame() -> Any:
    """Under a non-reentrant checkpoint, the object whose `recompute_fn` backward will call."""
    hooks: Any = saved_tensor_hooks(True)
    held = [cell.cell_contents for cell in (hooks and getattr(hooks[0], "__closure__", None)) or ()]
    return next((each for each in held if type(each).__name__ == "_CheckpointFrame"), None)


def is_checkpoints(hooks: Any) -> bool:
    """Whether these saved-tensor hooks are those of a non-reentrant checkpoint, in either run."""
    return getattr(hooks[0], "__module__", None) == "torch.utils.checkpoint"


def has_one_owner(tensor: Tensor) -> bool:
    """Whether nothing but its Python object holds it: no view, and no graph."""
    return _owners(tensor) == 1


def fx_tracing() -> bool:
    return torch.fx._symbolic_trace.CURRENT_PATCHER is not None


def recording_graph() -> bool:
    """Whether make_fx is recording operators, as it does for torch.compile."""
    return _C._get_dispatch_mode(_C._TorchDispatchModeKey.PROXY) is not None


def faking() -> bool:
    """Whether tensors have shapes and no values."""
    return _C._get_dispatch_mode(_C._TorchDispatchModeKey.FAKE) is not None


def intercepted() -> object:
    """Whether any transform, tracer or compiler is looking at this call."""
    return (
        functorch_active()
        or forward_ad._current_level >= 0
        or _frame_callback()
        or jit_tracing()
        or (count_dispatch_modes() and (faking() or recording_graph()))
    )


def hollow_tensor(kind: Any) -> Any:
    """One of a subclass that has no data. Nothing computes in its dtype, so code that reads that fails."""
    return Tensor._make_wrapper_subclass(
        kind, (0,), dtype=torch.float4_e2m1fn_x2, device=torch.device("meta"), requires_grad=True
    )


def copy_on_write(tensor: Tensor) -> Tensor:
    """A clone that shares the memory until either is written, where that is safe; else a plain one.

    A write then moves the tensor. Other holders of its memory, such as NumPy, DLPack and CUDA's
    streams, would not follow, and a storage that was shared in this way can no longer grow.
    """
    if tensor.is_cpu and tensor.grad_fn is not None:
        storage = tensor.untyped_storage()
        is_alone = _storage_users(storage._cdata) == (2 if tensor._base is None else 3)
        if is_alone and storage.resizable() and storage.nbytes() <= tensor.nbytes:
            with suppress(RuntimeError):  # pinned or shared memory
                return tensor._lazy_clone()
    return tensor.clone()


def backward_is_watched() -> bool:
    """Whether a transform, a mode or autocast would see a backward pass's operators."""
    return bool(
        count_dispatch_modes()
        or any_autocast()
        or count_function_modes()
        or torch.is_inference_mode_enabled()
        or functorch_active()
        or forward_ad._current_level >= 0
        or _frame_callback()
    )


@contextmanager
def unobserved() -> Iterator[None]:
    """For our own bookkeeping on plain tensors, which no transform or mode should see."""
    with without_functorch(), _C._DisableTorchDispatch(), _C.DisableTorchFunction():
        yield


def unwrap(tensor: Tensor) -> tuple[Tensor, bool]:
    """The plain tensor under torch.func's wrappers, and whether one of them was vmap's."""
    batched = False
    while _functorch.is_functorch_wrapped_tensor(tensor):
        batched = batched or _functorch.is_batchedtensor(tensor)
        tensor = _functorch.get_unwrapped(tensor)
    return tensor, batched


def primal(tensor: Tensor) -> Tensor:
    """The tensor without its forward-mode tangent. `unpack_dual` does not work under vmap."""
    if not _functorch.is_batchedtensor(tensor):
        return forward_ad.unpack_dual(tensor).primal
    level = _functorch.maybe_get_level(tensor)
    inner, dim = _functorch._unwrap_batched(tensor, level)
    return _functorch._add_batch_dim(primal(inner), dim, level)


def unbatched(tensor: Tensor) -> Tensor:
    """The tensor under vmap's wrappers, where it has its graph."""
    while _functorch.is_batchedtensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor


def base_of(view: Tensor) -> Tensor | None:
    return view._base


def is_batched(tensor: Tensor) -> bool:
    """Under vmap, or the older one that `is_grads_batched` uses."""
    return is_legacy_batched(tensor) or unwrap(tensor)[1]


def needs_gradient(tensor: Tensor) -> bool:
    """`requires_grad` at any level of torch.func; vmap's wrapper always says False."""
    while not tensor.requires_grad and not is_dynamo_compiling() and is_wrapped(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor.requires_grad


def versions(leaves: Sequence[Any], indices: Sequence[int]) -> int:
    """A count that every in-place change of these tensors advances. Inference tensors raise."""
    total = 0
    for index in indices:
        total += leaves[index]._version
    return total


def version_witness(tensor: Tensor) -> Tensor:
    """A tensor that shares this one's version counter, and none of its memory."""
    witness = tensor.detach()
    if type(witness) is Tensor and witness.layout is strided:
        witness.data = witness.new_empty(0)
    return witness


def differentiate(
    roots: list[Tensor], seeds: list[Tensor], targets: list[Tensor], create_graph: bool
) -> tuple[Tensor | None, ...]:
    """`torch.autograd.grad` with `allow_unused`, less its Python checks of what is already checked."""
    return torch.autograd.graph._engine_run_backward(
        tuple(roots),
        tuple(seeds),
        create_graph,
        create_graph,
        tuple(targets),
        True,
        accumulate_grad=False,
    )


def is_private(tensor: Tensor) -> bool:
    """Whether a write into this tensor would succeed, and reach no other tensor or array."""
    if type(tensor) is not Tensor or tensor.layout is not strided:
        return False
    storage = tensor.untyped_storage()
    alone = _owners(tensor) == 1 and _storage_users(storage._cdata) == 2 and storage.resizable()
    return alone and (tensor.is_contiguous() or 0 not in tensor.stride())


def guard_for(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """A test that other tensors have the same type, dtype, device, layout, shape and strides."""
    sizes, strides = [list(t.shape) for t in tensors], [list(t.stride()) for t in tensors]
    return _C._dynamo.guards.TensorGuards(
        *tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides
    ).check


def is_requested(node: Any) -> bool:
    """Whether the running backward pass wants the gradient that flows to this node."""
    try:
        return bool(_C._will_engine_execute_node(node))
    except RuntimeError:  # raised for exactly the leaves that autograd.grad asks for
        return True


def at_end_of_pass(callback: Callable[[], Any]) -> None:
    """Run this when the running backward pass has finished, and each pass that it is nested in."""

    def finish() -> None:
        outer = _C._current_autograd_node()
        if outer is None:
            callback()
            return

        # Reentrant checkpointing runs a pass inside a node of the real one.
        def resume(*_: Any) -> None:
            handle.remove()
            at_end_of_pass(callback)

        handle = outer.register_hook(resume)

    torch.autograd.Variable._execution_engine.queue_callback(finish)


def requested(ctx: Any) -> tuple[bool, ...]:
    """For each tensor input of a Function, whether this backward pass asks for its gradient."""
    return tuple([node is not None and is_requested(node) for node, _ in ctx.next_functions])


def lean_apply(function: Any, **defaults: Any) -> Callable[..., Any]:
    """A Function's `apply`, with torch's Python layers cut from both directions.

    Its `ctx` has the defaults as attributes.
    """
    for name, value in {"apply": function.backward, **defaults}.items():
        setattr(function._backward_cls, name, value)
    return super(torch.autograd.Function, function).apply


def assert_async(condition: Tensor, message: str) -> None:
    """Assert without waiting for the device."""
    torch._assert_async(condition, message)


def example_value(number: Any) -> Any:
    """The value that a symbolic number has in the call being traced. It adds no guard."""
    return number.node.hint if isinstance(number, torch.SymInt | torch.SymFloat) else number


def erases_detach() -> bool:
    """Whether a bare make_fx is recording, and will leave `detach` out of its graph."""
    return (
        _NEW_MAKE_FX
        and recording_graph()
        and not (torch.compiler.is_compiling() or functionalizing())
    )


_NEW_MAKE_FX = torch.__version__ >= "2.14"


def parameter_table(module: torch.nn.Module) -> dict[str, Any]:
    """Where a module keeps its own parameters. Any tensor may be put there for a while."""
    return module._parameters


def schema_of(operator: Any) -> Any:
    return operator._schema


def kernel_of(operator: Any) -> Callable[..., Any]:
    """An ATen overload without its Python frame."""
    return operator._op


def give_effects(operator: Any) -> None:
    """Tell compilers to run an operator once, in order, even if its result is not used."""
    from torch._higher_order_ops import effects

    effects._register_effectful_op(operator._opoverload, effects._EffectType.ORDERED)


def forbid_recomputing_everything() -> None:
    """At a memory budget of exactly 0 the compiler would run even an operator with effects again."""
    from torch._functorch import config

    mode = _C._get_dispatch_mode(_C._TorchDispatchModeKey.PROXY)
    if mode is not None and config.activation_memory_budget == 0:
        for node in mode.tracer.graph.nodes:
            node.meta["memory_budget"] = 1e-6


def inductor_compile(graph: torch.fx.GraphModule, inputs: list[Tensor]) -> Callable[..., Any]:
    from torch import _inductor

    return _inductor.compile(graph, list(inputs))


def require_cpp_compiler() -> None:
    """Raise RuntimeError if Inductor can find no C++ compiler."""
    from torch._inductor.cpp_builder import get_cpp_compiler

    get_cpp_compiler()
