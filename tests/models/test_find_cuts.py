"""`find_cuts` on small models. In a broken one, the line to blame ends with `# cut`."""

import inspect
import math
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import same_bits
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import gradswap
from gradswap import GradSwapError, find_cuts, ops, override

BROKEN, HEALTHY = {}, {}


class Model(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.first, self.last, self.middle = nn.Linear(4, 4), nn.Linear(4, 4), middle
        self.table = nn.Parameter(torch.randn(4, 4))

    def forward(self, x):
        return self.last(self.middle(self, self.first(x)))


def broken(operation, repairs=True, total=True):
    def note(middle):
        BROKEN[middle.__name__] = middle, operation, repairs, total

    return note


def healthy(middle):
    HEALTHY[middle.__name__] = middle


@broken("round")
def rounding(self, h):
    scaled = h * 4
    return scaled.round() / 4  # cut


@broken("floor")
def in_place(self, h):
    h = h * 4
    h.floor_()  # cut
    return h


@broken("sign")
def binary(self, h):
    return torch.sign(h / 4)  # cut


@broken("gt")
def spikes(self, h):
    fired = h > 0.1  # cut
    return fired.float()


@broken("lt")
def constant_choices(self, h):
    negative = h < 0  # cut
    return torch.where(negative, -1.0, 1.0)


@broken("argmax")
def routing(self, h):
    index = h.argmax(-1)  # cut
    return self.table[index]


@broken("argmin")
def nearest_code(self, h):
    index = torch.cdist(h, self.table.detach()).argmin(-1)  # cut
    return F.one_hot(index, 4).float()


@broken("argmax", repairs=False)
def constant_branch(self, h):
    best = h.mean(0).argmax()  # cut
    return torch.ones(3, 4) if best == 0 else torch.zeros(3, 4)


@broken("long")
def integer_cast(self, h):
    levels = (h * 8).long()  # cut
    return levels.float() / 8


@broken("to")
def bytes_(self, h):
    return (h.sigmoid() * 255).to(torch.uint8) / 255  # cut


@broken("floor_divide")
def buckets(self, h):
    return h // 0.25  # cut


@broken("div")
def division(self, h):
    return torch.div(h, 0.25, rounding_mode="floor")  # cut


@broken("item", repairs=False)
def number(self, h):
    size = h.norm().item()  # cut
    return torch.full((3, 4), math.sqrt(size))


@broken("item", repairs=False)
def lists(self, h):
    return torch.tensor(h.tolist())  # cut


@broken("numpy", repairs=False)
def through_numpy(self, h):
    array = h.detach().numpy()  # cut
    return torch.from_numpy(np.tanh(array))


@broken("tensor", repairs=False)
def rebuilt(self, h):
    return torch.tensor([h.mean(), h.std(), h.min(), h.max()], requires_grad=True)  # cut


@broken("rewrap", repairs=False)
def new_parameter(self, h):
    return nn.Parameter(h) * 2  # cut


@broken("detach")
def detached(self, h):
    return h.detach().tanh()  # cut


@broken("detach")
def data(self, h):
    return h.data * 2  # cut


@broken("no_grad", repairs=False)
def no_grad(self, h):
    with torch.no_grad():
        return h.tanh()  # cut


@broken("topk", repairs=False)
def top_two(self, h):
    chosen = h.topk(2).indices  # cut
    return torch.zeros(3, 4).scatter(1, chosen, 1.0)


@broken("multinomial", repairs=False)
def drawn(self, h):
    index = torch.multinomial(h.softmax(-1), 1)  # cut
    return self.table[index[:, 0]]


@broken("bernoulli")
def coin(self, h):
    return torch.bernoulli(h.sigmoid())  # cut


@broken("normal", repairs=False)
def drawn_around(self, h):
    return torch.normal(h, h.exp())  # cut


@broken("gt")
def compared_in_place(self, h):
    return h.gt_(0)  # cut


@broken("data", repairs=False)
def written_into_a_weight(self, h):
    self.table.data = h.T @ h  # cut
    return self.table[:3]


@broken("data", repairs=False)
def copied_into_a_weight(self, h):
    self.table.data.copy_(h.T @ h)  # cut
    return self.table[:3]


@broken("round", total=False)
def beside_a_skip_connection(self, h):
    return h + (h @ self.table.detach()).round().sin() * 2  # cut


@broken("round")
def in_a_checkpoint(self, h):
    def inner(h):
        return h.round()  # cut

    return checkpoint(inner, h, use_reentrant=False)


@healthy
def masked(self, h):
    return h * (h > 0) + h * (h < -1).float() + torch.where(h > 1, h, 0) + h.masked_fill(h < 0, 0)


@healthy
def indexed(self, h):
    values, index = h.sort(-1)
    return h.gather(-1, index) + values + h[:, h.sum(0).argsort()] + h.max(-1, keepdim=True)[0]


@healthy
def gated_experts(self, h):
    weight, index = h.softmax(-1).max(-1)
    return self.table[index] * weight[:, None]


@healthy
def detach_tricks(self, h):
    hard = F.one_hot(h.argmax(-1), 4).float()
    soft = h.softmax(-1)
    return (
        h
        + (h.round() - h).detach()
        + (h.sign().detach() - h.detach() + h)
        + (hard - soft.detach() + soft)
    )


@healthy
def detach_tricks_in_other_orders(self, h):
    return (h.round() + h - h.detach()) * (h.floor() + (h - h.detach()))


@healthy
def true_slopes(self, h):
    return h * h.sign() + (h - h.floor())


@healthy
def load_balancing(self, h):
    share = F.one_hot(h.topk(2).indices, 4).float().mean((0, 1))
    return h + (share * h.softmax(-1).mean(0)).sum()


@healthy
def clipped_weights(self, h):
    self.table.data.clamp_(-1, 1)
    self.table.data = self.table.data.sign()
    return h @ self.table


@healthy
def stabilised(self, h):
    return (h - h.max().detach()).exp() / h.detach().abs().max()


@healthy
def logged(self, h):
    self.mean, self.copy = h.mean().item(), h.detach().numpy()
    if h.isnan().any() or h.max() > 1e6:
        raise ValueError
    return h


@healthy
def decorated(self, h):
    return (
        ops.round(h)
        + ops.argmax_onehot(h)
        + ops.fake_quantize(h, 0.1, qmin=-8, qmax=7)
        + ops.quantize(h)
    )


class Own(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return torch.from_numpy(x.detach().round().numpy())

    @staticmethod
    def backward(ctx, grad):
        return grad


@healthy
def own_function(self, h):
    return Own.apply(h)


@healthy
def torchs_own(self, h):
    h = F.gumbel_softmax(h, hard=True) + F.dropout(h) + F.normalize(h) + h.clamp(-1, 1)
    return h + torch.zeros_like(h) + h.new_ones(4) + torch.randn_like(h) + h.shape[0]


@pytest.mark.filterwarnings("ignore:Converting a tensor")
@pytest.mark.parametrize("name", BROKEN)
def test_it_names_the_line(name):
    middle, operation, repairs, total = BROKEN[name]
    lines, start = inspect.getsourcelines(middle)
    (line,) = [start + at for at, text in enumerate(lines) if text.endswith("# cut\n")]
    model, x = Model(middle), torch.randn(3, 4)
    cuts = find_cuts(model, x)
    (cut,) = [each for each in cuts if "first.weight" in each.parameters]
    assert (cut.file, cut.line, cut.operation, cut.total) == (__file__, line, operation, total)
    assert cut.parameters == ("first.weight", "first.bias")
    assert f"{__file__}:{line}" in str(cuts) and cut.fix in str(cuts)
    assert (cut in cuts.rules) == repairs
    if repairs:
        torch.manual_seed(1)
        before = model(x)
        torch.manual_seed(1)
        with override({cut: cut.rule}):
            after = model(x)
        same_bits(after, before)
        assert torch.autograd.grad(after.square().sum(), model.first.weight)[0].any()


@pytest.mark.parametrize("name", HEALTHY)
def test_no_false_alarm(name):
    cuts = find_cuts(Model(HEALTHY[name]), torch.randn(3, 4))
    assert not cuts, cuts


@pytest.mark.parametrize(
    "layer",
    [
        nn.TransformerEncoderLayer(4, 2, 8, batch_first=True),
        nn.LSTM(4, 3),
        nn.Sequential(nn.Conv1d(3, 2, 2), nn.BatchNorm1d(2), nn.ReLU(True), nn.MaxPool1d(2)),
        nn.utils.parametrizations.spectral_norm(nn.Linear(4, 2)),
    ],
)
def test_torchs_layers_are_healthy(layer):
    assert not find_cuts(layer, torch.randn(2, 3, 4))


def test_several_cuts_in_a_row_are_all_repaired():
    def middle(self, h):
        h = (h * 4).round()
        return (h @ self.table).floor() + (h > 0).float()

    model, x = Model(middle), torch.randn(3, 4)
    cuts = find_cuts(model, x)
    assert [cut.operation for cut in cuts] == ["round", "floor", "gt"]
    with override(cuts.rules):
        y = model(x)
    h = ops.round(model.first(x) * 4)
    expected = model.last(ops.floor(h @ model.table) + 1 - ops.heaviside(-h))
    parameters = list(model.parameters())
    assert_close(*[torch.autograd.grad(each.square().sum(), parameters) for each in (y, expected)])


def test_total_cuts_come_first():
    def middle(self, h):
        partly = h + h.sin().round().cos() * 2
        return partly @ self.table.sign()

    cuts = find_cuts(Model(middle), torch.randn(3, 4))
    assert [(cut.operation, cut.total) for cut in cuts] == [("sign", True), ("round", False)]
    assert cuts[0].parameters == ("table",)


def test_a_cut_as_a_key_is_that_line_alone():
    def middle(self, h):
        wanted = h.round()
        return wanted + 0 * h.detach().round() + self.table.round().sum()

    model, x = Model(middle), torch.randn(3, 4)
    first = find_cuts(model, x)[0]
    with override({first: gradswap.identity}):
        model(x).sum().backward()
    assert model.first.weight.grad.any() and not model.table.grad.any()


def test_it_leaves_no_trace():
    def middle(self, h):
        self.norm(h.mul_(random.random() + np.random.rand()))
        self.voltage, self.memory["v"] = h, h
        return F.dropout(h).round()

    model, x = Model(middle), torch.randn(3, 4)
    model.norm, model.memory = nn.BatchNorm1d(4), {"v": 0.0}
    model.first.weight.grad = grad = torch.ones(4, 4)
    state = {key: each.clone() for key, each in model.state_dict().items()}
    streams = torch.get_rng_state(), random.getstate(), np.random.get_state()[1].copy(), x.clone()
    with torch.no_grad():
        assert find_cuts(lambda x: model(x.add_(1)), x=x)
    assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert model.first.weight.grad is grad and (grad == 1).all() and model.last.weight.grad is None
    assert model.memory == {"v": 0.0} and not hasattr(model, "voltage")
    assert streams[0].equal(torch.get_rng_state()) and streams[1] == random.getstate()
    assert (streams[2] == np.random.get_state()[1]).all() and x.equal(streams[3])


def test_an_input_counts_as_a_parameter():
    (cut,) = find_cuts(lambda image: image.floor(), torch.ones(2, requires_grad=True))
    assert cut.parameters == ("image",)


def test_what_it_cannot_judge_raises():
    layer, x = nn.Linear(2, 2), torch.ones(2, requires_grad=True)
    with pytest.raises(GradSwapError, match="requires a gradient"):
        find_cuts(torch.round, torch.ones(2))
    with pytest.raises(GradSwapError, match="Return the loss"):
        find_cuts(lambda: layer(x).sum().backward())
    assert layer.weight.grad is None
    with pytest.raises(GradSwapError, match="lazy module"):
        find_cuts(nn.LazyLinear(2), x)
    with pytest.raises(GradSwapError, match="reentrant"):
        find_cuts(lambda: checkpoint(layer, x, use_reentrant=True))
