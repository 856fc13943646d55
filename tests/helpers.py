import pytest
import torch
from torch.testing import assert_close

from gradswap._tape.steps import roots


def require_torchscript():
    if not hasattr(torch.jit, "trace"):
        pytest.skip("this torch has no TorchScript")


def leaf(values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype, requires_grad=True)


def uneven(like):
    """An upstream gradient with no two entries alike, and both signs."""
    ramp = torch.arange(like.numel(), dtype=torch.float64, device=like.device).reshape(like.shape)
    values = (ramp * 1.7 + 0.4).sin() + 0.25
    return (values * (1 + 0.5j) if like.is_complex() else values).to(like.dtype)


def gradients(output, *inputs, **options):
    return torch.autograd.grad(output, inputs, uneven(output), **options)


def oracle(exact, approximate):
    return exact.detach() + (approximate - approximate.detach())


def expect(tensor, values, **tolerances):
    assert_close(
        tensor.detach(), torch.tensor(values, dtype=tensor.dtype), equal_nan=True, **tolerances
    )


def same_bits(a, b):
    assert (a.dtype, a.shape) == (b.dtype, b.shape)
    if not a.numel():
        return
    a, b = (
        each.detach()
        .resolve_conj()
        .reshape(-1)
        .clone(memory_format=torch.contiguous_format)
        .view(torch.uint8)
        for each in (a, b)
    )
    assert torch.equal(a, b)


def counted(function):
    def wrapper(*args, **kwargs):
        wrapper.calls += 1
        return function(*args, **kwargs)

    wrapper.calls = 0
    return wrapper


def saved_by(function, *args):
    """The result, and the tensors that autograd keeps for it."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        return function(*args), saved


def operators_in(function):
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], acc_events=True
    ) as profile:
        function()
    return [event.name for event in profile.events()]


def derived_programs():
    """All since `registry.clear()`."""
    programs, pending = [], list(roots.values())
    while pending:
        step = pending.pop()
        pending += step.values() if isinstance(step, dict) else ()
        pending += [*step.next.values(), *step.ends.values()] if hasattr(step, "ends") else ()
        for table in step.derived.tables.values() if hasattr(step, "derived") else ():
            programs += [each for alike in table.programs.values() for each in alike if each.graph]
    return list({id(each): each for each in programs}.values())


def derived_count():
    return len(derived_programs())
