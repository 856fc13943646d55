"""`override`, against gradients written by hand."""

import threading

import pytest
import torch
import torch.nn.functional as F
from helpers import gradients, leaf, oracle, same_bits
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import gradswap
from gradswap import GradSwapError, grad_from, identity, override

VALUES = [-1.3, -0.4, 0.2, 0.7, 1.6]


def agrees(result, exact, approximate, *inputs):
    same_bits(result, exact)
    assert_close(
        *[
            gradients(each, *inputs, retain_graph=True)
            for each in (result, oracle(exact, approximate))
        ]
    )


@pytest.mark.parametrize(
    "spelling",
    [
        torch.round,
        torch.Tensor.round,
        lambda x: x.round(),
        lambda x: x.round_(),
        lambda x: torch.round_(x),
        lambda x: torch.round(input=x),
        torch.special.round,
        torch.ops.aten.round.default,
    ],
)
@pytest.mark.parametrize("key", [torch.round, torch.Tensor.round_])
def test_every_spelling(key, spelling):
    x = leaf(VALUES)
    with override({key: torch.sin}) as active:
        y = spelling(x * 2)
    agrees(y, (x * 2).round(), (x * 2).sin(), x)
    assert active.hits == {key: 1}


@pytest.mark.parametrize(
    "relu",
    [F.relu, torch.relu, nn.ReLU(), nn.ReLU(inplace=True), torch.relu_, lambda x: F.relu(x, True)],
)
def test_relu_by_function(relu):
    x = leaf(VALUES)
    with override({torch.relu: F.softplus}):
        y = relu(x * 2)
    agrees(y, F.relu(x * 2), F.softplus(x * 2), x)


def test_a_write_in_place_reaches_other_names_and_the_base():
    x = leaf(VALUES)
    with override({torch.round: identity}):
        whole = x * 3
        whole[1:3].round_()
    exact = torch.cat([x[:1] * 3, (x[1:3] * 3).round(), x[3:] * 3])
    agrees(whole, exact, x * 3, x)


def test_operators_both_ways_round():
    a, b = leaf(VALUES), leaf([0.3, 0.5, 0.7, 0.9, 1.1])
    with override({torch.floor_divide: lambda input, other: input / other}):
        found = a // b, 5 // b, a // 0.5
    agrees(found[0], a // b, a / b, a, b)
    agrees(found[1], 5 // b, 5 / b, b)
    agrees(found[2], a // 0.5, a / 0.5, a)


@pytest.mark.parametrize(
    "use",
    [
        lambda m, x: m.float(),
        lambda m, x: m.to(x.dtype) * x,
        lambda m, x: m * x,
        lambda m, x: 2.0 * m - 1,
        lambda m, x: (1 - m.long()).float(),
        lambda m, x: m.type_as(x).sum(),
        lambda m, x: m.sum() * 1.0,
    ],
)
def test_a_comparison_used_as_a_number(use):
    x = leaf(VALUES)
    with override({torch.gt: lambda input, other: (input - other).sigmoid()}):
        mask = x > 0.1
    assert mask.dtype is torch.bool
    y = use(mask, x)
    soft = oracle((x > 0.1).float(), (x - 0.1).sigmoid())
    soft.long = lambda: soft
    agrees(y, use(x > 0.1, x), use(soft, x), x)


def test_a_comparison_that_is_converted_or_counted():
    x = leaf(VALUES)
    with override({torch.gt: lambda input, other: (input - other).sigmoid()}):
        y = torch.as_tensor(x > 0, dtype=torch.float) + (x > 0).count_nonzero()
    agrees(y, (x > 0) + 3.0, x.sigmoid() + x.sigmoid().sum(), x)


def test_a_comparison_still_serves_as_a_mask():
    x = leaf(VALUES)
    with override({torch.gt: lambda input, other: (input - other).sigmoid()}):
        mask = x > 0
        picked, either = x[mask], torch.where(mask, x * 2, -x)
        neither = (~mask & (x > -1)).float()
        written = x.clone()
        written[mask] = 0
        assert mask.any() and mask.tolist() == [False, False, True, True, True]
    soft = oracle((x > 0).float(), x.sigmoid())
    agrees(picked, x[x > 0], x[x > 0], x)
    agrees(either, torch.where(x > 0, x * 2, -x), soft * x * 2 - (1 - soft) * x, x)
    agrees(written, x.masked_fill(x > 0, 0), x * (1 - soft), x)
    above = oracle((x > -1).float(), (x + 1).sigmoid())
    agrees(neither, ((x <= 0) & (x > -1)).float(), (1 - soft) * above, x)


@pytest.mark.parametrize(
    "choose",
    [
        lambda index, table: table[index],
        lambda index, table: table[index.long().cpu(), :],
        lambda index, table: table.T.index_select(1, index).T,
        lambda index, table: (index[:, None] == torch.arange(4)).float() @ table,
        lambda index, table: F.embedding(index, table),
        lambda index, table: F.one_hot(index, 4).float() @ table,
        lambda index, table: torch.zeros(3, 4).scatter_(1, index[:, None], 1.0) @ table,
        lambda index, table: torch.zeros(3, 4).scatter(1, index.unsqueeze(1), 1.0) @ table,
    ],
)
def test_an_argmax_that_chooses(choose):
    scores, table = torch.randn(3, 4).requires_grad_(), torch.randn(4, 2).requires_grad_()
    with override({torch.argmax: lambda x, dim: x.softmax(dim)}):
        y = choose(scores.argmax(-1), table)
    hard = F.one_hot(scores.argmax(-1), 4).float()
    agrees(y, hard @ table, oracle(hard, scores.softmax(-1)) @ table, scores, table)


def test_an_index_that_can_pass_no_gradient_is_refused():
    x = leaf([0.2, 1.4])
    with override({torch.Tensor.long: identity}), pytest.raises(GradSwapError, match="an index"):
        torch.arange(3.0)[x.long()]


def test_detach_and_data():
    x = leaf(VALUES)
    with override({torch.detach: identity}) as active:
        y = x.detach() * x.data
    agrees(y, x * x, x * x, x)
    assert active.hits[torch.detach] == 2


class Residual(nn.Module):
    def __init__(self, inplace=True):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)
        self.relu = nn.ReLU(inplace)

    def forward(self, x):
        y = self.second(self.relu(self.first(x)))
        y += x
        return self.relu(y)


def by_hand(model, x, soft=(True, True)):
    for block, is_soft in zip(model, soft, strict=True):
        relu = (lambda t: oracle(t.relu(), F.softplus(t))) if is_soft else torch.relu
        x = relu(block.second(relu(block.first(x))) + x)
    return x


@pytest.fixture
def model():
    return nn.Sequential(Residual(), Residual(False))


@pytest.mark.parametrize("key", [nn.ReLU, F.relu])
def test_a_module_class(model, key):
    x, forward = torch.randn(3, 4), nn.ReLU.forward
    with override({key: F.softplus}) as active:
        y = model(x)
    agrees(y, model(x), by_hand(model, x), *model.parameters())
    assert active.hits == {key: 4} and nn.ReLU.forward is forward


def test_a_rule_that_runs_in_backward(model):
    x = torch.randn(3, 4, requires_grad=True)
    guided = gradswap.vjp(lambda g, input: g.clamp(min=0) * (input > 0))
    with override({nn.ReLU: guided}):
        y = model[0](x)
    block = model[0]
    inner = block.first(x)
    g = (block.second(inner.relu()) + x > 0) * 1.0
    expected = g + ((g @ block.second.weight).clamp(min=0) * (inner > 0)) @ block.first.weight
    assert_close(torch.autograd.grad(y.sum(), x)[0], expected)


def test_a_rule_may_read_the_module():
    layer, x = nn.Linear(3, 2), torch.randn(4, 3, requires_grad=True)
    with override({nn.Linear: lambda self, input: F.linear(input, self.weight, self.bias).tanh()}):
        y = layer(x)
    agrees(y, layer(x), layer(x).tanh(), x, *layer.parameters())


@pytest.mark.parametrize("key", [nn.ReLU, F.relu])
def test_within(model, key):
    x = torch.randn(3, 4)
    with override({key: F.softplus}, within=model[1]):
        y = model(x)
    agrees(y, model(x), by_hand(model, x, (False, True)), *model.parameters())


def test_nesting_and_the_decorator_form():
    x = leaf(VALUES)

    @override({torch.round: torch.sin})
    def inner(x):
        return x.round() + x.floor()

    with override({torch.round: torch.tanh, torch.floor: identity}):
        y = inner(x) + inner(x) + x.round()
    agrees(y, 3 * x.round() + 2 * x.floor(), 2 * x.sin() + 2 * x + x.tanh(), x)
    assert not gradients(x.round(), x)[0].any()


def test_other_threads_are_left_alone():
    x, found = leaf(VALUES), []
    with override({torch.round: identity, nn.ReLU: F.softplus}):
        thread = threading.Thread(target=lambda: found.append(x.round() + nn.ReLU()(x)))
        thread.start()
        thread.join()
        x.round()
    agrees(found[0], x.round() + x.relu(), x.relu(), x)


def test_a_decorated_function_keeps_its_own_rule():
    x, own = leaf(VALUES), grad_from(lambda x: x.floor() + x.sin())(lambda x: x.floor())
    with override({torch.floor: identity}):
        y = own(x) + x.floor()
        found = gradients(y, x)
    assert_close(found, gradients(x.sin() + x, x))


@pytest.mark.parametrize("key", [nn.ReLU, F.relu])
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("backward_inside", [False, True])
@pytest.mark.parametrize("narrow", [None, "block", "model"])
def test_checkpoints(model, key, reentrant, backward_inside, narrow):
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            for block in self:
                x = checkpoint(block, x, use_reentrant=reentrant)
            return x

    x, outer = torch.randn(3, 4, requires_grad=True), Checkpointed(*model)
    within = {None: None, "block": model[1], "model": outer}[narrow]
    with override({key: F.softplus}, within=within):
        loss = outer(x).square().sum()
        if backward_inside:
            loss.backward()
    if not backward_inside:
        loss.backward()
    inputs = [x, *model.parameters()]
    expected = by_hand(model, x, (narrow != "block", True)).square().sum()
    assert_close([each.grad for each in inputs], list(torch.autograd.grad(expected, inputs)))
    assert not torch.overrides._get_current_function_mode_stack()


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_from_before_the_block_is_left_alone(reentrant):
    x = leaf(VALUES)
    y = checkpoint(lambda x: x.relu() * x, x, use_reentrant=reentrant)
    with override({torch.relu: F.softplus}):
        (y + x.relu()).sum().backward()
    assert_close(x.grad, 2 * x.relu() + x.sigmoid())


@pytest.mark.parametrize("key", [nn.ReLU, F.relu])
@pytest.mark.filterwarnings("ignore:The .grad attribute")  # Dynamo reads it after a graph break
@pytest.mark.parametrize("transform", ["grad", "jacfwd", "vmap", "compile", "inside compile"])
def test_transforms(model, key, transform):
    torch.compiler.reset()
    x = torch.randn(3, 4)
    expected = torch.func.grad(lambda x: by_hand(model, x).sum())(x)
    total, block = (lambda x: model(x).sum()), override({key: F.softplus})
    if "compile" in transform:
        compiled = torch.compile(
            block(total) if "inside" in transform else total, backend="aot_eager"
        )
        compiled(x.requires_grad_())  # a graph from before the block must not serve in it
        found = torch.autograd.grad((compiled if "inside" in transform else block(compiled))(x), x)[
            0
        ]
    else:
        with block:
            found = {
                "grad": torch.func.grad(total),
                "jacfwd": torch.func.jacfwd(total),
                "vmap": torch.vmap(torch.func.grad(total)),
            }[transform](x)
    assert_close(found, expected)


def test_without_gradients_it_changes_nothing():
    x = leaf(VALUES)
    with override({torch.gt: identity, nn.ReLU: identity}), torch.no_grad():
        assert type(x > 0) is torch.Tensor and not nn.ReLU()(x).requires_grad


def test_a_random_function_draws_once():
    p = leaf([0.2, 0.5, 0.9] * 9)
    with override({torch.bernoulli: identity}):
        found = torch.bernoulli(p), torch.rand(1)
    torch.manual_seed(0)
    agrees(found[0], torch.bernoulli(p), p, p)
    assert found[1] == torch.rand(1)


def test_a_block_in_which_nothing_matched_raises():
    with pytest.raises(GradSwapError, match="nothing in the block called `round`"):  # noqa: SIM117
        with override({torch.round: identity}):
            leaf(VALUES).floor()


@pytest.mark.parametrize(
    ("rules", "options", "message"),
    [
        ({}, {}, "at least one rule"),
        ({nn.ReLU(): identity}, {}, "give its class"),
        ({"round": identity}, {}, "no torch function"),
        ({agrees: identity}, {}, "use grad_from"),
        ({torch.round: 3}, {}, "not a rule"),
        ({torch.round: identity}, {"within": "layer1"}, "takes a module"),
    ],
)
def test_bad_input(rules, options, message):
    with pytest.raises(GradSwapError, match=message):
        override(rules, **options)


def test_an_error_in_the_block_leaves_nothing_behind():
    forward = nn.ReLU.forward
    with pytest.raises(ZeroDivisionError), override({nn.ReLU: identity, torch.round: identity}):
        _ = 1 / 0
    assert nn.ReLU.forward is forward and not torch.overrides._get_current_function_mode_stack()
