"""Approximations that read state, against running them at the call."""

import copy
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import natural
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import derived_count, gradients, leaf, oracle, saved_by
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.distributions import Normal
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from gradswap import GradFrom, check, grad_from, ops, registry
from gradswap._derive import cache

NAMES = list(natural.approximations())
RECORDED = {
    "keeps_its_last": "stores a value",
    "a network with batch norm": "writes into a tensor from outside",
    "a distribution": "looks at values",
    "a number from the data": "looks at values",
    "a hand-written Function": "hand-written Function",
}


@pytest.mark.parametrize("name", NAMES)
def test_approximations_as_people_write_them(name, hot):
    soft = natural.approximations()[name]
    f, owner = grad_from(soft)(torch.sign), getattr(soft, "__self__", soft)
    parameters = list(owner.parameters()) if isinstance(owner, nn.Module) else []
    for rows in (6, 6, 6, 9, 5, 700, 700):
        x = torch.randn(rows, 8, requires_grad=True)
        v = x * 1
        v -= f(v)
        expected = x - oracle(x.sign(), soft(x * 1))
        found, expected = (
            gradients(each, x, *parameters, allow_unused=True) for each in (v, expected)
        )
        assert_close(found, expected, rtol=1e-3, atol=1e-3)
    assert RECORDED.get(name, "deferred") in check(f, x[:6]).routes[-1]


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, grad):
        return 3 * grad


def hooked(s, x):
    y = x * 2
    result = y.sin()
    y.register_hook(lambda grad: grad * 0.5)
    return result


def counting(s, x):
    s.count += 1
    return x * (s.count % 3 + 1) * 0.5


def keeping(s, x):
    y = x.tanh()
    if s.flag:
        s.kept = y
    return y


def averaging(s, x):
    y = x * (x + s.buffer)
    with torch.no_grad():
        s.buffer.lerp_(x.mean(0).clamp(-1, 1), 0.3) if s.flag else s.buffer.mul_(0.9)
    return y


def through_data(s, x):
    y = (x - s.buffer).tanh()
    s.buffer.data.mul_(0.5).add_(x.detach().mean().clamp(-1, 1))
    return y


def caught(s, x):
    try:
        return torch.as_tensor(x, dtype=torch.float64).float()
    except BaseException:
        return 2 * x


def masking(s, x):
    y = x.clone()
    y[:, 0] = s.weight[0] * x[:, 1]
    return y.mul_(s.alpha)


def without_gradient(s, x):
    with torch.no_grad():
        scale = x.abs().mean() + s.weight.abs().sum()
    return x / scale


def with_autograd(s, x):
    (slope,) = torch.autograd.grad(x.sin().sum(), x, create_graph=True)
    return slope


STEPS = [
    lambda s, x: x * s.alpha,
    lambda s, x: torch.atan(s.alpha * x) / 3 + 0.5,
    lambda s, x: s.alpha - x / (1 + s.alpha * x.abs()),
    lambda s, x: x.clamp(-s.alpha, 1.5),
    lambda s, x: F.softplus(x, s.alpha),
    lambda s, x: x.tanh() ** s.power,
    lambda s, x: x.roll(s.power, 1),
    lambda s, x: x * s.weight,
    lambda s, x: x + s.weight.exp().sum(),
    lambda s, x: x * s.buffer.clone(),
    lambda s, x: x.sin() if s.flag else x.cos(),
    lambda s, x: s.linear(x),
    lambda s, x: s.norm(x),
    lambda s, x: F.dropout(x, 0.5 * s.flag),
    lambda s, x: x * torch.rand(x.shape),
    lambda s, x: x * random.random(),
    lambda s, x: x / x.shape[0] + x.mean(0),
    lambda s, x: torch.stack(x.unbind(0)[::-1]),
    lambda s, x: x.reshape(-1, 2).softmax(-1).view_as(x),
    lambda s, x: x * 2 if x.sum() > 0 else x,
    lambda s, x: ops.round(x * s.alpha) / s.alpha,
    lambda s, x: x * ops.heaviside(x, alpha=s.alpha),
    lambda s, x: s.inner(x) * x,
    lambda s, x: torch.vmap(lambda row: row * row.sum())(x) / 4,
    lambda s, x: checkpoint(lambda t: F.dropout(t.sin(), 0.5), x, use_reentrant=False),
    lambda s, x: x.clamp(-x.std().item(), 1.0),
    lambda s, x: x * x.detach()[:4, None].mean(),
    lambda s, x: x * len(x.tensor_split(torch.tensor([s.power]), 1)[0].T),
    lambda s, x: x + (x * 2).detach_(),
    through_data,
    caught,
    hooked,
    counting,
    keeping,
    averaging,
    masking,
    without_gradient,
    with_autograd,
]


class State(nn.Module):
    def __init__(self, steps):
        super().__init__()
        self.steps, self.alpha, self.power, self.flag, self.count, self.kept = (
            steps,
            1.5,
            2,
            False,
            0,
            None,
        )
        self.weight, self.linear = nn.Parameter(torch.randn(4)), nn.Linear(4, 4)
        self.norm, self.extras = nn.BatchNorm1d(4), [torch.positive]
        self.inner = GradFrom(torch.sign, nn.PReLU())
        self.register_buffer("buffer", torch.ones(4))

    def forward(self, x):
        x = self.extras[0](x)  # which turns into a Function later
        for step in self.steps:
            x = step(self, x)
        return x

    def change(self, turn):
        self.alpha, self.power, self.flag = 0.5 + turn / 7, 1 + turn // 3, turn % 4 == 2
        self.norm.train(turn % 3 == 0)
        self.extras = [Scaled.apply if turn > 5 else torch.positive]
        self.buffer = self.buffer + 0.1


@settings(max_examples=250)
@given(
    steps=st.lists(st.sampled_from(STEPS), min_size=1, max_size=4),
    rows=st.lists(st.sampled_from([2, 3, 5, 1100]), min_size=8, max_size=8),
    is_hot=st.booleans(),
)
def test_random_approximations_with_changing_state(steps, rows, is_hot):
    registry.clear()
    torch.manual_seed(0)
    ours = State(steps)
    theirs, f = copy.deepcopy(ours), grad_from(ours)(lambda x: x.round())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cache, "HOT_WORK", 0 if is_hot else 10**9)
        patch.setattr(cache, "HOT_CALLS", 1)
        for turn, count in enumerate(rows):
            x, found = torch.randn(count, 4, requires_grad=True), []
            for state, run in ((ours, f), (theirs, lambda x: oracle(x.round(), theirs(x)))):
                torch.manual_seed(turn)
                random.seed(turn)
                y = run(x * 1)
                left = (
                    state.kept,
                    state.count,
                    torch.rand(1),
                    random.random(),
                    list(state.buffers()),
                )
                state.change(turn)
                found.append((gradients(y, x, *state.parameters(), materialize_grads=True), left))
            scale = 1 + max(each.abs().max().item() for each in found[1][0])
            assert_close(*found, rtol=1e-3, atol=2e-4 * scale)


def test_a_module_saves_only_its_inputs_and_is_derived(hot):
    soft = nn.Sequential(nn.Linear(4, 50), nn.Tanh(), nn.Linear(50, 4))
    f, x = GradFrom(torch.sign, soft), torch.randn(9, 4, requires_grad=True)
    assert [each.shape for each in saved_by(f, x)[1]] == [
        each.shape for each in (x, *soft.parameters())
    ]
    for _ in range(2):
        assert_close(gradients(f(x), *soft.parameters()), gradients(soft(x), *soft.parameters()))
    assert derived_count() == 1


@pytest.mark.parametrize("size", [3, 5000])
@pytest.mark.parametrize(
    "write", [torch.Tensor.zero_, lambda v: v.data.zero_(), lambda v: v.detach().numpy().fill(0)]
)
@pytest.mark.parametrize("view", [False, True])
def test_an_input_may_be_overwritten_in_any_way(size, write, view, hot):
    f = grad_from(torch.atan)(torch.sign)
    for _ in range(3):
        x = torch.randn(2, size, requires_grad=True)
        v = (x * 2)[0] if view else x[0] * 2
        y = f(v)
        write(v)
        assert_close(gradients(y, x), gradients((x[0] * 2).atan(), x))


def test_a_buffer_that_the_approximation_changes_after_using_it():
    scale, x = torch.tensor(2.0), leaf([1.0])

    @grad_from(lambda x: (x * scale, scale.mul_(3))[0])
    def f(x):
        return x.round()

    assert [torch.autograd.grad(y, x)[0].item() for y in [f(x) for _ in range(3)]] == [2, 6, 18]


def test_second_derivatives_reach_parameters():
    soft = nn.Sequential(nn.Linear(3, 3), nn.Tanh())
    x, found = torch.randn(2, 3, requires_grad=True), []
    for f in (GradFrom(torch.sign, soft), soft):
        (first,) = gradients(f(x * 2), x, create_graph=True)
        found.append(gradients(first, x, *soft.parameters()))
    assert_close(*found)


@pytest.mark.parametrize("soft", [nn.Tanh(), nn.Sequential(nn.PReLU(), nn.Dropout(), nn.Tanh())])
def test_a_checkpoint_saves_the_same_both_times(soft):
    f, x = GradFrom(torch.sign, soft), torch.randn(9, requires_grad=True)
    for _ in range(3):
        registry.clear()
        torch.manual_seed(1)
        y = checkpoint(lambda x: f(x * 2) * x, x, use_reentrant=False)
        f(x)
        torch.manual_seed(1)
        assert_close(gradients(y, x), gradients(oracle(x.sign(), soft(x * 2)) * x, x))


@pytest.mark.parametrize(
    "draw",
    [
        lambda: torch.rand(()),
        lambda: torch.rand(()).item(),
        lambda: random.random(),
        lambda: Normal(0.0, 1.0).sample(),
        lambda: np.random.default_rng().normal(),
    ],
)
def test_a_function_that_draws_runs_on_every_call(draw):
    f, x = grad_from(lambda x: x * draw())(torch.sign), leaf(1.0)
    assert len({torch.autograd.grad(f(x), x)[0].item() for _ in range(5)}) == 5


def test_threads_share_one_approximation():
    barrier, x, found = threading.Barrier(2), leaf([1.0]), {}

    def soft(x, k):
        y = x * k
        barrier.wait(5)
        return y.sin()

    def work(k):
        found[k] = [gradients(f(x, k), x) for _ in range(5)]

    f = grad_from(soft)(lambda x, k: x)
    threads = [threading.Thread(target=work, args=(k,)) for k in (2.0, 3.0)]
    for action in ("start", "join"):
        for thread in threads:
            getattr(thread, action)()
    assert_close(found, {k: [gradients((x * k).sin(), x)] * 5 for k in (2.0, 3.0)})


def test_autocast_that_is_switched_off_inside():
    def soft(x):
        y = x @ x
        with torch.autocast("cpu", enabled=False):
            return x @ x + y.float()

    f, x = grad_from(soft)(torch.sign), torch.randn(3, 3, requires_grad=True)
    with torch.autocast("cpu"):
        results = f(x * 1), soft(x * 1)
    assert_close(*[gradients(each, x) for each in results], rtol=0, atol=0)


def test_a_rare_draw_is_not_taken_for_a_constant():
    f, x = grad_from(lambda x: x * (2 if torch.rand(()) < 0.1 else 1))(torch.sign), leaf(1.0)
    assert {torch.autograd.grad(f(x), x)[0].item() for _ in range(60)} == {1, 2}


def test_a_checkpoint_whose_first_run_looks_at_values():
    class Calibrated(nn.Module):
        scale = None

        def forward(self, x):
            self.scale = self.scale or x.detach().abs().mean().item()
            y = (x / self.scale).tanh()
            return y

    def asserting(x):
        y = x.tanh()
        assert y.isfinite().all()
        return y

    x = torch.randn(9, requires_grad=True)
    for soft in (Calibrated(), asserting):
        y = checkpoint(grad_from(soft)(torch.sign), x * 2, use_reentrant=False)
        assert_close(gradients(y, x), gradients(soft(x * 2), x))


def test_an_empty_first_batch_hides_no_draw():
    f, x = grad_from(nn.Dropout())(torch.sign), torch.ones(99, requires_grad=True)
    f(x[:0])
    y = f(x[:])
    assert_close(gradients(y, x, retain_graph=True), gradients(y, x))


def test_an_attribute_on_an_argument():
    f, w = (
        grad_from(lambda w: w * getattr(w, "scale", 1.0))(torch.sign),
        nn.Parameter(torch.ones(5000)),
    )
    for w.scale in (2.0, 2.0, 2.0, 3.0):
        assert torch.autograd.grad(f(w).sum(), w)[0][0] == w.scale


def test_an_approximation_that_uses_threads():
    with ThreadPoolExecutor(2) as pool:
        soft = lambda x: sum(pool.map(lambda k: (k * x).sin(), range(1, 9)))
        x = leaf([0.3, 1.0])
        assert_close(gradients(grad_from(soft)(torch.sign)(x), x), gradients(soft(x), x))


def test_a_changing_number_beside_a_half_precision_scalar(hot):
    f = grad_from(lambda x, k: x * (x <= k))(lambda x, k: x)
    for k in (0.3, 0.1, 0.1, 0.1, 0.7, 0.7, 0.7):
        x = leaf(k, torch.bfloat16)
        assert torch.autograd.grad(f(x, k), x)[0] == (x <= k)


def test_large_data_keeps_its_memory():
    data, w = torch.ones(5000), nn.PReLU()
    address = data.data_ptr()
    y = grad_from(w)(torch.sign)(data)
    assert data.fill_(-2).data_ptr() == address and torch.autograd.grad(y.sum(), w.weight)[0] == 0
    assert data.resize_(9000).fill_(1).all()
