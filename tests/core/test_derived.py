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
from gradswap._derive import fuse as _fuse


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
    assert [each.tolist() for each in saved] == [x.tolist()]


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


@pytest.fixture
def traces(monkeypatch):
    registry.clear()
    made, trace = [], _derived.trace
    monkeypatch.setattr(_derived, "trace", lambda *args: made.append(1) or trace(*args))
    return made


@pytest.mark.parametrize(
    "soft",
    [
        lambda x, k: torch.sigmoid(k * x),
        lambda x, k: torch.atan(x * (k * math.pi)) / math.pi,
        lambda x, k: x.clamp(-k, 1.0) ** 2,
        lambda x, k: (x / k).softmax(-1),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_constant_on_a_schedule_is_an_input_of_one_program(traces, soft, dtype):
    f, x = grad_from(soft)(lambda x, k: x), torch.randn(8, dtype=dtype, requires_grad=True)
    for turn in range(200):
        k = 0.3 + turn / 70
        assert_close(warm(f, x, k, times=1), gradients(soft(x, k), x))
    assert len(traces) == derived_count() == 1


def test_a_setting_that_takes_no_tensor_has_a_program_for_each_value(hot):
    f, x = grad_from(lambda x, k: F.softplus(x, k))(lambda x, k: x), leaf([0.3, -1.0])
    for k in (2.0, 3.0, 2.0, 5.0):
        assert_close(warm(f, x, k), gradients(F.softplus(x, k), x))
    assert "aten::softplus" not in backward_operators(lambda x: f(x, 5.0), x)


@pytest.mark.parametrize(
    "soft",
    [lambda x, w: arctangent(x * w), lambda x, w: (x + w).softmax(-1), lambda x, w: x * w.sum()],
)
def test_one_program_serves_every_batch_size(traces, soft):
    f, w = grad_from(soft)(lambda x, w: x), torch.randn(4, requires_grad=True)
    for size in range(5, 400):
        x = torch.randn(size, 4, requires_grad=True)
        assert_close(warm(f, x, w, times=1), gradients(soft(x, w), x, w))
    assert len(traces) == 2 and derived_count() == 1


@pytest.mark.parametrize(
    "soft",
    [
        lambda x: x / x.std(),
        lambda x: x - x.mean(),
        lambda x: x / x[:7].amax(0),
        lambda x: x / len(x),
        lambda x: x * x.detach()[:4, None].amax(0),
    ],
)
def test_a_program_that_depends_on_a_size_serves_no_other(hot, soft):
    f = grad_from(soft)(step)
    for shape in [
        (4, 6),
        (3, 8),
        (5, 7),
        (2, 12),
        (3, 12),
        (9, 12),
        (4, 2),
        (5, 2),
        (9, 2),
        (1, 2),
    ]:
        x = torch.randn(shape, requires_grad=True)
        assert_close(warm(f, x), gradients(soft(x), x))


@pytest.mark.filterwarnings("ignore:::torch")
@pytest.mark.parametrize(("fuse", "compiler"), [(None, True), (None, False), (False, True)])
def test_it_fuses_by_itself_after_a_fixed_amount_of_work(monkeypatch, fuse, compiler):
    registry.clear()
    monkeypatch.setattr(_fuse, "FUSE_WORK", 2**17 * 20)
    if not compiler:
        monkeypatch.setattr(_fuse.internals, "inductor_compile", None)
    f = grad_from(lambda x, k: arctangent(k * x), fuse=fuse)(lambda x, k: x)
    x, fused = torch.randn(2**17, requires_grad=True), []
    for k in range(2, 30):
        assert_close(warm(f, x, k / 9, times=1), gradients(arctangent(k / 9 * x), x))
        fused.append("aten::mul" not in backward_operators(lambda x: f(x, k / 9), x))
    assert not any(fused[:7]) and fused[-1] == (fuse is None and compiler)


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
    print("torch._dynamo" in sys.modules)
"""
    done = subprocess.run(
        [sys.executable, "-c", program],
        env=os.environ | {"CXX": "absent"},
        capture_output=True,
        text=True,
    )
    assert (
        done.stdout == "False\n" and "GradSwapError: fuse=True needs a C++ compiler" in done.stderr
    )


def test_a_slice_that_covers_small_batches_still_cuts_large_ones(hot):
    soft = lambda x: x * x.detach()[:4, None].mean()
    f = grad_from(soft)(step)
    for rows in (2, 3, 5):
        x = torch.randn(rows, 9, requires_grad=True)
        assert_close(warm(f, x), gradients(soft(x), x))
