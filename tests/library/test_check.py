"""`check` on good and on subtly broken functions."""

import random

import check_cases
import matplotlib
import numpy as np
import pytest
import scipy.special
import scipy.stats
import torch
import torch.nn.functional as F
from helpers import counted, leaf
from torch import nn

from gradswap import (
    GradFrom,
    GradSwapError,
    check,
    estimators,
    grad_from,
    identity,
    native,
    surrogates,
    vjp,
)

matplotlib.use("Agg")
W = torch.randn(6, 6, generator=torch.Generator().manual_seed(3))


def step(x):
    return x > 0


def onehot(x):
    return x == x.amax(-1, keepdim=True)


def cheapest(x):
    return x == x.amin(-1, keepdim=True)


def product(x):
    return x.sign() @ W.to(x.dtype)


def scale_of(x):
    return x.detach().abs().mean()


GOOD = {
    "sign, tanh": grad_from(torch.tanh)(torch.sign),
    "sign, identity": grad_from(identity)(torch.sign),
    "round, identity": grad_from(identity)(torch.round),
    "floor, identity": grad_from(identity)(np.floor),
    "step, sigmoid": grad_from(surrogates.sigmoid())(step),
    "step, atan": grad_from(surrogates.atan())(step),
    "falling step": grad_from(lambda x: torch.sigmoid(-x))(lambda x: x < 0),
    "argmax, softmax": grad_from(lambda x: (x / scale_of(x)).softmax(-1))(onehot),
    "max, logsumexp": grad_from(lambda x: (x / scale_of(x)).logsumexp(-1))(lambda x: x.amax(-1)),
    "count": grad_from(lambda x: x.sigmoid().sum())(lambda x: (x > 0).sum()),
    "rank": grad_from(
        lambda x: ((x[..., None] - x[:, None]) / scale_of(x)).sigmoid().sum(-1), numpy=True
    )(lambda x: scipy.stats.rankdata(x, axis=-1)),
    "binary layer": grad_from(lambda x: x.tanh() @ W.to(x.dtype))(product),
    "flip": grad_from(lambda x: x.flip(0))(lambda x: x.round().flip(0)),
    "floored square": grad_from(torch.square)(lambda x: x.square().floor()),
    "stochastic rounding": grad_from(identity)(lambda x: (x + torch.rand_like(x)).floor()),
    "native": grad_from(native)(torch.relu),
    "written": grad_from(vjp(lambda g, x: 3 * x**2 * g), numpy=True)(lambda x: x**3),
    "written surrogate": grad_from(vjp(lambda g, x: g))(torch.sign),
    "finite differences": grad_from(estimators.finite_difference())(np.arcsinh),
    "smoothed": grad_from(estimators.smoothed(1.0, 30), batching="elementwise")(torch.floor),
    "solver": grad_from(estimators.combinatorial(), batching="rows")(cheapest),
}
BROKEN = {
    "wrong sign": grad_from(lambda x: -x.tanh())(torch.sign),
    "falling step, rising sigmoid": grad_from(torch.sigmoid)(lambda x: x < 0),
    "wrong sign on one side": grad_from(torch.abs)(torch.round),
    "softmin for argmax": grad_from(lambda x: F.softmin(x / scale_of(x), -1))(onehot),
    "dead: round": grad_from(torch.round)(torch.round),
    "dead: detached": grad_from(lambda x: x.detach().tanh())(torch.sign),
    "dead: saturated": grad_from(lambda x: torch.tanh(x.abs() + 50))(torch.sign),
    "dead: native step": grad_from(native)(step),
    "NaN: root": grad_from(torch.sqrt)(torch.sign),
    "NaN: where": grad_from(lambda x: torch.where(x > 0, x.sqrt(), x))(torch.round),
    "flipped": grad_from(lambda x: x.flip(0))(torch.round),
    "rolled": grad_from(lambda x: x.roll(1, -1).tanh())(torch.sign),
    "transposed": grad_from(lambda x: x.T)(torch.round),
    "identity for a sort": grad_from(identity)(lambda x: x.sort().values),
    "transposed weight": grad_from(lambda x: x @ W.T.to(x.dtype))(product),
    "half dropped": grad_from(lambda x: torch.cat([x[:3], x[3:].detach()]))(lambda x: 2 * x),
    "written, sign": grad_from(vjp(lambda g, x: -2 * x * g))(torch.square),
    "written, no upstream": grad_from(vjp(lambda g, x: 2 * x))(torch.square),
    "false rows": grad_from(identity, batching="rows")(lambda x: x - x.mean(0)),
    "false elementwise": grad_from(identity, batching="elementwise")(lambda x: x / x.abs().amax()),
}


@pytest.mark.parametrize(
    ("scale", "dtype"),
    [
        (1, torch.float32),
        (1, torch.float64),
        (1, torch.bfloat16),
        (1e-2, torch.float32),
        (10, torch.float32),
        (10, torch.float64),
    ],
)
@pytest.mark.parametrize("name", [*GOOD, *BROKEN])
def test_verdict(name, scale, dtype):
    report = check((GOOD | BROKEN)[name], (torch.randn(6, 6) * scale).to(dtype))
    assert report.ok == (name in GOOD), report


@pytest.mark.parametrize("size", [5, 5000])
def test_written_gradient_one_percent_off(size):
    x, gain = torch.rand(size, dtype=torch.float64) + 1, torch.ones(size, dtype=torch.float64)
    f = grad_from(vjp(lambda g, x: g * gain / x))(torch.log)
    assert check(f, x).ok and check(f, x).findings["x"].error < 1e-8
    gain[3] = 1.01
    finding = check(f, x).findings["x"]
    assert not finding.ok
    if size == 5:
        assert finding.worst == "x[3]" and finding.error == pytest.approx(0.01, rel=1e-4)


def test_input_with_no_gradient():
    x, scale = torch.randn(8), torch.tensor(0.5)
    exact = lambda x, scale, unused: (x / scale).round() * scale
    for rule in (identity, lambda x, scale, unused: x):
        report = check(grad_from(rule)(exact), x, scale=scale, unused=scale)
        assert report.findings["x"].ok and not report.findings["scale"].ok
    assert report.findings["unused"].ok and "moves the exact value" in str(report)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.shift = nn.Parameter(torch.tensor(0.7)), nn.Parameter(torch.tensor(0.1))

    @grad_from(lambda self, x: x * self.scale)
    def forward(self, x):
        return (x * self.scale + self.shift).round()

    @grad_from(lambda self, a: a * self.scale, wrt="a")
    @grad_from(lambda self, b: b * self.scale, wrt="b")
    def twice(self, a, b):
        return ((a + b) * self.scale).round()


def test_captured_parameters_and_routes():
    report = check(Layer(), torch.randn(30) * 3)
    assert [name for name, each in report.findings.items() if not each.ok] == ["self.shift"]
    assert "read only by the exact function" in str(report.findings["self.shift"])
    assert "deferred: only the inputs are saved" in str(report)
    assert "gets the sum" in str(
        check(Layer().twice, torch.randn(9), torch.randn(9)).findings["self.scale"]
    )
    assert "deferred" in str(check(GOOD["sign, tanh"], torch.randn(3)))


def test_deterministic_and_leaves_everything_alone():
    norm = nn.BatchNorm1d(3)
    f = GradFrom(lambda x: (x + random.random() + np.random.rand() + torch.rand(())).round(), norm)
    x = torch.randn(8, 3, requires_grad=True)
    state = lambda: (
        random.getstate(),
        np.random.get_state()[1].tolist(),
        torch.get_rng_state().tolist(),
        str(norm.state_dict()),
        x.tolist(),
    )
    before = state()
    with torch.no_grad():
        report = check(f, x)
    report.plot()
    assert state() == before and x.grad is None and norm.weight.grad is None
    torch.rand(5)
    assert str(check(f, x)) == str(report)


def test_bounded_calls():
    exact = counted(torch.round)
    assert check(grad_from(identity)(exact), torch.randn(100_000) * 1e-3).ok and exact.calls < 1500


def test_plot():
    figure = check(GOOD["sign, tanh"], torch.linspace(-2, 2, 9)).plot()
    (x, exact), (_, soft), (_, slope) = (
        line.get_data() for line in (*figure.axes[0].lines, figure.axes[1].lines[0])
    )
    np.testing.assert_allclose(
        [exact, soft, slope],
        [np.sign(x.astype(np.float32)), np.tanh(x), np.cosh(x) ** -2.0],
        atol=1e-6,
    )


def test_nothing_to_check():
    with pytest.raises(GradSwapError, match="no decorated function"):
        check(torch.tanh, leaf(1.0))
    with pytest.raises(GradSwapError, match="no floating input"):
        check(GOOD["sign, tanh"], torch.zeros(0))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_written_gradient_in_low_precision(dtype):
    x = torch.randn(64, 64).to(dtype)
    for narrow in (lambda y: y, lambda y: y.float()):
        assert check(
            grad_from(vjp(lambda g, x: 2 * g * x))(lambda x: narrow(x).square().sum()), x
        ).ok
    assert not check(grad_from(vjp(lambda g, x: g.expand_as(x)))(torch.mean), x).ok


def test_faults_in_one_part():
    assert not check(grad_from(lambda x: x * torch.arange(2))(torch.round), torch.randn(10, 2)).ok
    f = grad_from(vjp(lambda g, x: g[0] * 1e3 + g[1] * 1.01))(lambda x: (x * 1e3, x))
    assert not check(f, torch.randn(5, dtype=torch.float64)).ok


def test_written_gradient_on_a_kink():
    assert check(
        grad_from(vjp(lambda g, x: g * (x > 0)))(torch.relu), torch.tensor([0.0, 1, -1])
    ).ok


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", [*check_cases.GOOD, *check_cases.BROKEN])
def test_whole_models_and_subtle_faults(name, request):
    if name == "fd_loose_ode_step_in_noise":
        request.applymarker(pytest.mark.xfail(reason="no step gives a slope to compare with"))
    report = check(*(check_cases.GOOD | check_cases.BROKEN)[name]())
    assert report.ok == (name in check_cases.GOOD), report


def test_surrogate_off_its_step_is_named():
    report = check(grad_from(surrogates.atan())(lambda v: v > 3), 2 * torch.randn(200))
    assert "not where the step is: the exact value steps at 3" in str(report)
