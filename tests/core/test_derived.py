"""The derived and the fused backward."""

import math
import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from helpers import derived_count, gradients, leaf, operators_in, saved_by, uneven
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from gradswap import grad_from, registry
from gradswap._derive import cache as _derived


def arctangent(x):
    return torch.atan(math.pi * x) / math.pi + 0.5


def step(x):
    return (x > 0).to(x.dtype)


def warm(f, *args, times=3):
    for _ in range(times):
        found = gradients(
            f(*args), *[each for each in args if torch.is_tensor(each) and each.requires_grad]
        )
    return found


def backward_operators(f, x):
    y = f(x)
    upstream = uneven(y)
    return operators_in(lambda: torch.autograd.grad(y, x, upstream))


def test_hot_by_default_with_no_dead_code():
    registry.clear()
    f, x = grad_from(arctangent)(step), torch.randn(64, requires_grad=True)
    assert "aten::atan" in backward_operators(f, x)
    assert_close(warm(f, x, times=130), gradients(arctangent(x), x))
    ran = backward_operators(f, x)
    assert [name for name in ran if name.startswith("aten::")] == [
        "aten::mul",
        "aten::mul",
        "aten::add",
        "aten::div",
    ]


def test_grid_sample_never_runs_forward(hot):
    f = grad_from(lambda image, grid: F.grid_sample(image, grid, align_corners=False))(
        lambda image, grid: image[..., :3, :3]
    )
    image, grid = torch.randn(1, 2, 8, 8), torch.rand(1, 3, 3, 2, requires_grad=True)
    assert_close(
        warm(f, image, grid), gradients(F.grid_sample(image, grid, align_corners=False), grid)
    )
    ran = operators_in(lambda: warm(f, image, grid, times=1))
    assert "aten::grid_sampler_2d_backward" in ran and "aten::grid_sampler_2d" not in ran


def test_only_inputs_are_saved():
    x = torch.randn(9, requires_grad=True)
    _, saved = saved_by(grad_from(lambda x: x.sin().exp().tanh().sqrt().softmax(0))(step), x)
    assert [each.data_ptr() for each in saved] == [x.data_ptr()]


@pytest.mark.parametrize("values", [(2, 2.0, 3.0, True), (0.0, -0.0)])
def test_constants_never_share_a_trace(hot, values):
    x = leaf([1.0, -2.0])
    for k in values:
        soft = lambda x, k: x * math.copysign(1 + k, k) / (3 if isinstance(k, int) else 1)
        for f, args in [
            (grad_from(lambda x: soft(x, k))(step), ()),
            (grad_from(soft)(lambda x, k: x), (k,)),
            (grad_from(soft)(lambda x, k=k: x), ()),
        ]:
            assert_close(warm(f, x, *args), gradients(soft(x, k), x))


def test_each_set_of_wanted_gradients_and_outputs(hot):
    soft = lambda a, b: (a * b.sin(), a.exp() + b)
    f, a, b = grad_from(soft)(lambda a, b: (a, b)), leaf([1.0, 2.0]), leaf([3.0, 4.0])
    for _ in range(3):
        for inputs in ((a,), (b,), (a, b)):
            for pick in (lambda y: y[0], lambda y: y[1], sum):
                assert_close(
                    gradients(pick(f(a, b)), *inputs), gradients(pick(soft(a, b)), *inputs)
                )
    assert derived_count()


def test_hot_function_still_serves_higher_orders_and_modes(hot):
    soft = lambda x: (x @ x).sin()
    f, x = grad_from(soft)(step), torch.randn(3, 3, requires_grad=True)
    warm(f, x)
    second = lambda f: gradients(gradients(f(x), x, create_graph=True)[0], x)
    batched = lambda f: torch.autograd.grad(
        f(x), x, torch.eye(9).reshape(9, 3, 3), is_grads_batched=True
    )
    assert_close((second(f), batched(f)), (second(soft), batched(soft)))
    with FlopCounterMode(display=False) as counter:
        warm(f, x, times=1)
    assert counter.get_total_flops()
    with torch.autocast("cpu"):
        results = [f(x) for _ in range(3)]
        expected = soft(x).float()
    assert_close(
        [gradients(y, x) for y in results], [gradients(expected, x)] * 3, rtol=0.01, atol=0.01
    )


def test_drifting_constants_and_shapes_do_not_thrash(monkeypatch):
    registry.clear()
    traces, trace = [], _derived.trace
    monkeypatch.setattr(_derived, "trace", lambda *args: traces.append(1) or trace(*args))
    f = grad_from(lambda x, k: torch.sigmoid(k * x))(lambda x, k: x)
    for k in range(20):
        warm(f, torch.ones(8, requires_grad=True), 1 + k / 7, times=130)
    assert len(traces) == 3
    for size in range(1, 4500):
        warm(f, torch.ones(size, requires_grad=True), 1.0, times=1)
    assert len(traces) == 3 and len(_derived._usage) <= 4096 and derived_count() == 3


@pytest.mark.parametrize(
    "soft", [arctangent, lambda x: (3 * x).softmax(-1), lambda x: x.T.tanh().T * 2]
)
@pytest.mark.filterwarnings("ignore:::torch")
def test_fused(hot, soft):
    f = grad_from(soft, fuse=True)(step)
    for x in (torch.randn(512, 256), torch.randn(256, 512).T):
        before = x.requires_grad_().detach().clone()
        assert_close(warm(f, x), gradients(soft(x), x))
        assert "aten::mul" not in backward_operators(f, x) and torch.equal(x, before)


def test_no_compiler_is_needed_unless_fused():
    program = """
import sys, torch, gradswap
x = torch.randn(2**20, requires_grad=True)
for fuse in (False, True):
    f = gradswap.grad_from(lambda x: (2 * x).atan(), fuse=fuse)(torch.sign)
    for _ in range(5):
        f(x).sum().backward()
    print(len(gradswap._derive.cache._traces), "torch._dynamo" in sys.modules)
"""
    done = subprocess.run(
        [sys.executable, "-c", program],
        env=os.environ | {"CXX": "absent"},
        capture_output=True,
        text=True,
    )
    assert (
        done.stdout == "2 False\n"
        and "GradSwapError: fuse=True needs a C++ compiler" in done.stderr
    )
