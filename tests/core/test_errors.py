"""Each misuse names its cause and its fix."""

import numpy as np
import pytest
import torch
from helpers import leaf
from torch import nn

from gradswap import GradSwapError, estimators, grad_from, identity, native, surrogates, vjp


def exact(x, scale=1.0):
    return x.round()


def generator(x):
    yield x


async def coroutine(x):
    return x


def run(rule, function=exact, shape=(2, 3), **options):
    y = grad_from(rule, **options)(function)(torch.ones(shape, requires_grad=True))
    (y[0] if isinstance(y, tuple) else y).sum().backward()


class Weights(nn.Linear):
    @grad_from(identity)
    def binary(self):
        return self.weight.sign()


def holds_itself():
    box = [leaf(1.0)]
    box.append(box)
    grad_from(lambda box: box[0])(lambda box: box[0])(box)


MISUSES = {
    r"needs a rule.*@grad_from\(torch.tanh\)": lambda: grad_from(),
    r"without a rule\?.*@grad_from\(approximation\)": lambda: grad_from(exact)(leaf(1.0)),
    r"used without a rule": lambda: grad_from(exact)(x=leaf(1.0)),
    r"str is not a rule": lambda: grad_from("tanh"),
    r"Pass `Tanh\(...\)`": lambda: grad_from(nn.Tanh),
    r"Pass `atan\(...\)`": lambda: grad_from(surrogates.atan),
    r"Pass `smoothed\(...\)`": lambda: grad_from(estimators.smoothed),
    r"wrt names 'scal'.*`exact`.*among `x`, `scale`": lambda: grad_from(identity, wrt="scal")(
        exact
    ),
    r"wrt names 2": lambda: grad_from(identity, wrt=2)(exact),
    r"has no argument 'y'": lambda: run(identity, torch.sign, wrt="y"),
    r"selects no argument": lambda: grad_from(identity, wrt=[]),
    r"wrt selects `b`, which the approximation does not take": lambda: grad_from(
        lambda a: a, wrt="b"
    )(lambda a, b: a)(leaf(1.0), leaf(1.0)),
    r"is a class.*`forward`": lambda: grad_from(identity)(nn.ReLU),
    r"is a generator.*returns its results": lambda: grad_from(identity)(generator),
    r"is a coroutine.*plain function": lambda: grad_from(identity)(coroutine),
    r"`exact`.*`<lambda>`.*\(2, 3\).*\(2, 5\).*never broadcast": lambda: run(
        lambda x: x @ torch.ones(3, 5)
    ),
    r"\(2, 1\).*\(2,\)": lambda: run(lambda x: x[:, 0], shape=(2, 1), defer=False),
    r"`identity`.*shape \(\).*\(2, 3\)": lambda: run(identity, torch.sum),
    r"should be a tuple with entries \[0, 1\].*same structure": lambda: run(
        torch.tanh, lambda x: (x, x)
    ),
    r"`output\[1\]` has shape": lambda: run(lambda x: (x, x[0]), lambda x: (x, x), defer=False),
    r"should be a floating tensor.*torch.bool": lambda: run(lambda x: x > 0),
    r"returned only None": lambda: run(lambda x: None),
    r"no number that could carry": lambda: run(identity, lambda x: "text"),
    r"2 floating outputs.*lambda x: \(x, None\)": lambda: run(identity, lambda x: (x, x)),
    r"requires `c`": lambda: run(lambda a, b, c: a),
    r"`x` has shape \(2, 3\), but its gradient has shape \(3,\)": lambda: run(
        vjp(lambda g, x: g[0])
    ),
    r"gradient of `x` is asked for, but came as None": lambda: run(vjp(lambda g, x: None)),
    r"one gradient for each of `x`": lambda: run(vjp(lambda g, x: (g, None))),
    r"vjp needs a function": lambda: vjp(3),
    r"NumPy cannot take `x`.*dequantize": lambda: grad_from(identity, numpy=True)(exact)(
        torch.nested.nested_tensor([torch.ones(1)], layout=torch.jagged)
    ),
    r"2\^20 corners of `x`.*1,048,576.*batching.*smoothed": lambda: run(
        estimators.interpolate(), shape=(20,)
    ),
    r"2\^5000 corners": lambda: run(estimators.interpolate(), shape=(5000,)),
    r"no gradient of its own": lambda: run(native, np.sign),
    r"NumPy code, so it has no gradient": lambda: run(native, lambda x: x.detach().numpy()),
    r"reads `self.weight`.*approximation.*wrt=.*freeze": lambda: Weights(1, 1).binary().backward(),
    r"batching='row' is not known": lambda: run(identity, batching="row"),
    r"batching names 'data'": lambda: run(identity, batching={"data": "rows"}),
    r"client.get_executor": lambda: run(identity, executor=4),
    r"always runs in backward": lambda: run(estimators.smoothed(), defer=False),
    r"Leave one out": lambda: run(torch.tanh, defer=False, fuse=True),
    r"holds itself": holds_itself,
}


@pytest.mark.parametrize("message", MISUSES)
def test_misuse(message):
    state = torch.get_rng_state()
    with pytest.raises(GradSwapError, match=message):
        MISUSES[message]()
    assert torch.is_grad_enabled()
    assert "self.weight" in message or torch.equal(state, torch.get_rng_state())


def test_users_exception_arrives_as_it_is_with_a_note():
    calls = []

    def needs_arrays(x):
        calls.append(type(x))
        return x.astype(int)

    with pytest.raises(AttributeError) as caught:
        run(identity, needs_arrays)
    assert "numpy=True" in caught.value.__notes__[0] and calls == [torch.Tensor]
