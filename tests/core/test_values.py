"""The result is the exact function's, in every mode and form."""

import math
from collections import namedtuple
from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np
import pytest
import scipy.special
import torch
from helpers import counted, expect, gradients, leaf, same_bits, saved_by, uneven
from torch.testing import assert_close

from gradswap import GradSwapError, grad_from, identity, vjp

MODES = [nullcontext, torch.no_grad, torch.inference_mode]
Pair = namedtuple("Pair", "value count")


@dataclass(frozen=True)
class Result:
    value: object
    label: str = "ok"


def test_large_and_infinite_inputs():
    sign = grad_from(identity)(torch.sign)
    x = leaf([3e7, math.inf, -0.3])
    expect(sign(x), [1, 1, -1])
    expect(torch.autograd.grad(sign(x).sum(), x)[0], [1, 1, 1])
    assert sign(leaf(300, torch.bfloat16)) == 1


@pytest.mark.parametrize("mode", MODES)
def test_bits_survive_any_approximation(mode, defer):
    exact = torch.tensor([math.inf, -math.inf, math.nan, -0.0, 1e-45])
    f = grad_from(lambda x: x / 0, defer=defer)(lambda x: exact)
    with mode():
        same_bits(f(torch.ones(5, requires_grad=True)), exact)


def test_exact_function_runs_once_under_a_stack(defer):
    calls = []

    @grad_from(identity, wrt="x")
    @grad_from(lambda x, y: x * y, wrt="y", defer=defer)
    def f(x, y, z):
        calls.append(1)
        return x * y * z

    f(leaf(1.0), leaf(2.0), leaf(3.0)).backward()
    assert len(calls) == 1


@pytest.mark.parametrize("mode", MODES[1:])
def test_approximation_does_not_run_without_gradients(mode):
    approximation = counted(torch.tanh)
    with mode():
        grad_from(approximation)(torch.sign)(leaf(1.0))
    assert approximation.calls == 0


def test_plain_data_runs_no_self_contained_approximation():
    assert not grad_from(lambda x: x.reshape(7))(torch.sign)(torch.ones(2)).requires_grad


@pytest.mark.parametrize("mode", MODES)
def test_nested_outputs(mode, defer):
    def approximation(x):
        return {"pair": (x * 2, None), "result": Result(x.sum() * 3), "list": [None, x * 5]}

    @grad_from(approximation, defer=defer)
    def f(x):
        return {
            "pair": Pair(x.round(), x.argmax()),
            "result": Result(1.5),
            "list": [x + 1, np.ones(2)],
        }

    x = leaf([0.4, 1.6])
    with mode():
        y = f(x)
    assert isinstance(y["pair"], Pair) and y["pair"].count.dtype is torch.int64
    assert (
        y["result"].label == "ok" and y["result"].value.dtype is y["list"][1].dtype is torch.float32
    )
    if mode is nullcontext:
        (
            y["pair"].value.sum() + y["result"].value * 10 + y["list"][0].sum() + y["list"][1][0]
        ).backward()
        expect(x.grad, [37, 32])


def test_torch_named_results():
    f = grad_from(lambda x: (x.logsumexp(0), None))(lambda x: x.max(0))
    x = leaf([0.0, 0.0])
    assert f(x).indices == 0
    expect(torch.autograd.grad(f(x).values, x)[0], [0.5, 0.5])


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("exact", "given", "made"),
    [
        (lambda x: x > 0, torch.bfloat16, torch.bfloat16),
        (lambda x: x > 0, torch.float64, torch.float64),
        (lambda x: x.round().to(torch.int8), torch.float16, torch.float32),
        (lambda x: int(x.item()), torch.float32, torch.float32),
    ],
)
def test_outputs_with_no_floating_one_become_floating(mode, exact, given, made):
    x = leaf(1.4, given)
    with mode():
        y = grad_from(identity)(exact)(x)
    same_bits(y, torch.tensor(1, dtype=made))
    if mode is nullcontext:
        assert torch.autograd.grad(y, x)[0] == 1


def test_an_index_is_never_rounded():
    f = grad_from(identity)(lambda x: torch.tensor(16_777_217))
    assert f(leaf(0.0, torch.float64)).item() == 16_777_217
    with pytest.raises(GradSwapError, match="cannot hold exactly"):
        f(leaf(0.0))


@pytest.mark.parametrize("mode", MODES[:2])
@pytest.mark.parametrize(
    "exact", [lambda x: x, lambda x: x[:], lambda x: x[:1].expand(2), torch.exp]
)
def test_result_can_be_changed_in_place(mode, exact, defer):
    x = leaf([1.0, 2.0])
    with mode():
        y = grad_from(torch.square, defer=defer)(exact)(x).mul_(3)
    expect(x, [1, 2])
    if mode is nullcontext:
        expect(torch.autograd.grad(y.sum(), x)[0], [6, 12])


def test_complex_in_and_out(defer):
    z = leaf([1.2 + 2.6j, -0.4j], torch.complex64)
    f = grad_from(lambda z: z * z.conj() * 1j, defer=defer)(np.round)
    expect(f(z), [1 + 3j, 0])
    assert_close(gradients(f(z), z), gradients(z * z.conj() * 1j, z))
    x = leaf([1.0, 2.0, 4.0])
    fft = grad_from(torch.fft.fft, defer=defer)(np.fft.fft)
    assert fft(x).dtype is torch.complex64
    assert_close(gradients(fft(x), x), gradients(torch.fft.fft(x), x))


@pytest.mark.parametrize("shape", [(), (0,), (2, 0), (3, 2)])
@pytest.mark.parametrize("exact", [torch.floor, np.floor])
def test_ordinary_input_in_other_forms(shape, exact, defer):
    x = torch.randn(shape, requires_grad=True)
    y = grad_from(torch.tanh, defer=defer)(exact)(x.t())
    same_bits(y, x.t().floor())
    assert_close(gradients(y, x), gradients(x.t().tanh(), x))


def test_straight_through_saves_nothing_and_allocates_once():
    x = torch.randn(2**20, requires_grad=True)
    made = []
    y, saved = saved_by(
        grad_from(identity)(lambda x: (r := x.round(), made.append(r.data_ptr()))[0]), x
    )
    assert not saved and made == [y.data_ptr()]


class TestNumpy:
    @pytest.mark.parametrize("values", [[1.0, 2.0, 3.0], [5.0]])
    def test_negative_strides(self, values):
        x = leaf(values)
        y = grad_from(lambda x: x.flip(0), numpy=True)(lambda x: x[::-1])(x)
        expect(y, values[::-1])
        assert_close(gradients(y, x)[0], uneven(x).flip(0))

    def test_scalars(self):
        x = leaf([3.0, 4.0])
        y = grad_from(torch.linalg.norm)(np.linalg.norm)(x)
        same_bits(y, torch.tensor(5.0))
        expect(torch.autograd.grad(y, x)[0], [0.6, 0.8])
        assert grad_from(identity)(lambda x: 0.1)(leaf(1.0, torch.float64)).item() == 0.1

    def test_read_only_results_and_writable_inputs(self):
        def f(x):
            assert x.flags.writeable
            return np.broadcast_to(2.0, 3)

        y = grad_from(identity, numpy=True)(f)(leaf(1.0).expand(3))
        y[0] = 7
        expect(y, [7, 2, 2])

    def test_precision(self):
        x = leaf([1.5, 131072], torch.bfloat16)
        same_bits(grad_from(identity)(np.floor)(x), x.floor())
        half = grad_from(identity, numpy=True)(lambda x: x * np.array([0.5, 0.25]))
        same_bits(half(leaf([1.0, 2.0])), torch.tensor([0.5, 0.5]))

    @pytest.mark.parametrize("numpy", [True, None])
    def test_code_that_writes_into_its_input(self, numpy):
        def double(h):
            array = h if numpy else h.detach().numpy()
            array *= 2
            return array

        x = leaf([0.0, 1.0])
        h = x.exp()
        grad_from(lambda h: 2 * h, numpy=numpy)(double)(h).sum().backward()
        expect(h, [1, math.e])
        expect(x.grad, [2, 2 * math.e])

    def test_code_that_reuses_its_buffer(self):
        buffer = np.zeros(1, np.float32)
        f = grad_from(identity, numpy=True)(lambda x: np.add(x, 1, out=buffer))
        assert [y.item() for y in (f(leaf([1.0])), f(leaf([5.0])))] == [2, 6]

    def test_arrays_in_give_arrays_out(self):
        erf = grad_from(torch.tanh)(scipy.special.erf)
        assert type(erf(np.zeros(2))) is np.ndarray and erf(0.5) == scipy.special.erf(0.5)

    def test_written_gradient_that_writes_into_the_upstream(self):
        def backward(grad, x):
            grad *= 2
            return grad

        for numpy in (True, False):
            x = leaf([1.0, 2.0])
            (grad_from(vjp(backward), numpy=numpy)(lambda x: x)(x) + x).backward(torch.ones(2))
            expect(x.grad, [3, 3])
