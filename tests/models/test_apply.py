"""`apply`, against `functional_call` on weights that went through the function."""

import copy
import inspect
import io
from functools import partial

import pytest
import torch
from helpers import counted, gradients, oracle, same_bits
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from gradswap import GradSwapError, apply, grad_from, identity, ops


class Tiny(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(6, 8), nn.Linear(8, 6, bias=False)
        self.block = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)
        self.mixers = nn.ParameterList([torch.randn(8, 8) / 3])
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        return self.head(self.block(self.embed(tokens)) @ self.mixers[0])


TOKENS = torch.tensor([[0, 3, 5], [2, 2, 1]])
PATTERNS = ["embed.weight", "*.linear?.weight", "*proj*weight", "mixers.*"]
INT3 = partial(ops.quantize, bits=3, group_size=4)


def by_hand(plain, names, function=INT3, tokens=TOKENS):
    weights = {
        name: oracle(function(each.detach()), each)
        for name, each in plain.named_parameters()
        if name in names
    }
    return torch.func.functional_call(plain, weights, tokens)


def agree(found, model, expected, plain):
    assert_close(found, expected)
    assert_close(gradients(found, *model.parameters()), gradients(expected, *plain.parameters()))


@pytest.fixture
def three():
    plain = Tiny()
    model = copy.deepcopy(plain)
    return plain, model, apply(model, INT3, to=PATTERNS)


def test_values_gradients_and_what_stays(three):
    plain, model, handle = three
    assert len(handle.names) == 7 and "head.weight" in handle.names
    agree(model(TOKENS), model, by_hand(plain, handle.names), plain)
    assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)
    assert [*map(type, model.modules())] == [*map(type, plain.modules())]
    assert model.head.weight is model.embed.weight and type(model.head.weight) is nn.Parameter
    assert inspect.signature(model.head.forward) == inspect.signature(plain.head.forward)


def test_in_evaluation_and_on_a_part(three):
    plain, model, handle = three
    expected = by_hand(plain, handle.names)
    with torch.no_grad():  # where torch's transformer takes a fused path
        assert_close(model.eval()(TOKENS), expected)
        assert_close(model.embed.forward(TOKENS), INT3(plain.embed.weight)[TOKENS])


def test_each_weight_goes_through_once_for_each_use():
    model, function = Tiny(), counted(INT3)
    apply(model, function, to=["*.linear?.weight", "*proj*weight"])
    function.calls = 0
    model(TOKENS)
    assert function.calls == 4


def test_set_bake_and_remove(three):
    plain, model, handle = three
    handle.set(bits=2)
    expected = by_hand(plain, handle.names, partial(INT3, bits=2))
    assert_close(model(TOKENS), expected)
    with pytest.raises(GradSwapError, match="2 to 24 bits"):
        handle.set(bits=0)
    other, twin = copy.deepcopy((model, handle))
    twin.remove()
    same_bits(other(TOKENS), plain(TOKENS))
    handle.bake()
    assert_close(model(TOKENS), expected)
    same_bits(model.head.weight, INT3(plain.head.weight, bits=2))
    assert not any("forward" in vars(each) for each in (*model.modules(), *other.modules()))
    with pytest.raises(GradSwapError, match="removed or baked"):
        handle.set(bits=4)


def stored(model):
    torch.save(model, buffer := io.BytesIO())
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)


@pytest.mark.parametrize("clone", [copy.deepcopy, stored])
def test_a_copy_uses_its_own_weights(clone):
    plain = Tiny()
    model = copy.deepcopy(plain)
    handle = apply(model, lambda w: INT3(w), to=PATTERNS)
    twin = clone(model)
    for each in model.parameters():
        nn.init.zeros_(each)
    agree(twin(TOKENS), twin, by_hand(plain, handle.names), plain)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(three, reentrant):
    plain, model, handle = three
    hidden = checkpoint(model.block, model.embed(TOKENS), use_reentrant=reentrant)
    hidden.square().sum().backward()
    seen = []
    plain.block.register_forward_hook(lambda _, __, result: seen.append(result))
    by_hand(plain, handle.names)
    seen[0].square().sum().backward()
    assert_close(*[[each.grad for each in m.block.parameters()] for m in (model, plain)])


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # Dynamo reads it after a graph break
@pytest.mark.parametrize("before", [False, True])
def test_compile(before):
    torch.compiler.reset()
    plain = Tiny()
    model = copy.deepcopy(plain)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=torch.__version__ >= "2.13")
    if before:
        compiled(TOKENS)
    handle = apply(model, INT3, to=PATTERNS)
    agree(compiled(TOKENS), model, by_hand(plain, handle.names), plain)
    handle.set(bits=2)
    assert_close(compiled(TOKENS), by_hand(plain, handle.names, partial(INT3, bits=2)))
    handle.remove()
    assert_close(compiled(TOKENS), plain(TOKENS))


def test_functional_call_and_casts(three):
    plain, model, handle = three
    model.double(), plain.double()
    weights = dict(model.named_parameters())
    found = torch.func.grad(lambda w: torch.func.functional_call(model, w, TOKENS).sin().sum())(
        weights
    )
    expected = torch.autograd.grad(
        by_hand(plain, handle.names).sin().sum(), list(plain.parameters())
    )
    assert_close(tuple(found.values()), expected)


def test_a_recurrent_layer():
    plain, x = nn.LSTM(4, 4), torch.randn(3, 4)
    model = copy.deepcopy(plain)
    handle = apply(model, INT3, to="weight_*")
    agree(model(x)[0], model, by_hand(plain, handle.names, tokens=x)[0], plain)
    handle.remove()
    same_bits(model(x)[0], plain(x)[0])


def test_an_error_in_forward_leaves_the_weights(three):
    _, model, _ = three
    with pytest.raises(RuntimeError):
        model.head(torch.ones(3))
    assert type(model.head.weight) is nn.Parameter


@pytest.mark.parametrize(
    ("function", "to", "message"),
    [
        (INT3, "*.linaer1.weight", "nearest are `block.linear1.weight`"),
        (INT3, [], "takes a pattern"),
        (torch.round, "embed.*", "would stop the gradient of `embed.weight`"),
        (grad_from(identity)(lambda w: w.half()), "embed.*", "shape and dtype"),
        (partial(ops.quantize, group_size=5), "embed.*", "must divide"),
    ],
)
def test_bad_input_changes_nothing(function, to, message):
    model = Tiny()
    with pytest.raises(GradSwapError, match=message):
        apply(model, function, to=to)
    assert not any("forward" in vars(each) for each in model.modules())


def test_a_second_function_on_one_weight_is_refused(three):
    with pytest.raises(GradSwapError, match="already goes through"):
        apply(three[1], ops.ternary, to="head.weight")


class Direct(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.weight, self.reentrant = nn.Parameter(torch.randn(4, 4)), reentrant

    def block(self, x):
        return (x @ self.weight).tanh() @ self.weight

    def forward(self, x):
        return checkpoint(self.block, x, use_reentrant=self.reentrant)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_of_a_method_that_reads_the_weight(reentrant):
    model, x = Direct(reentrant), torch.randn(3, 4, requires_grad=True)
    baked = copy.deepcopy(model)
    apply(baked, ops.ternary, to="weight").bake()
    apply(model, ops.ternary, to="weight")
    for each in (model, baked):
        each(each(x)).square().sum().backward()
    assert_close(model.weight.grad, baked.weight.grad)
    assert type(model.weight) is nn.Parameter


def test_a_use_that_would_miss_the_function_is_refused():
    class Clipping(nn.Linear):
        def forward(self, x):
            self.weight.data.clamp_(-1, 1)
            return super().forward(x)

    listed = nn.Linear(2, 2)
    listed.all = [listed.weight]
    for model, message in (
        (prune.random_unstructured(nn.Linear(2, 2), "weight", 0.5), "a hook computes"),
        (Clipping(2, 2), "through `.data`"),
        (listed, "`Linear.all` holds it too"),
    ):
        with pytest.raises(GradSwapError, match=message):
            apply(model, ops.ternary, to="weight*")
    apply(table := nn.Embedding(3, 2, max_norm=0.1), ops.ternary, to="weight")
    with pytest.raises(GradSwapError, match="changes a weight in place"):
        table(torch.tensor([1]))
