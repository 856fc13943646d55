import numpy as np
import pytest
import torch
from helpers import gradients
from torch.testing import assert_close

from gradswap import estimators, grad_from, identity, ops, vjp

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

TORCH = [
    grad_from(identity)(torch.round),
    grad_from(torch.tanh)(lambda x: x > 0),
    grad_from(torch.tanh, defer=False)(lambda x: x.long()),
    grad_from(vjp(lambda g, x: g * x))(torch.sign),
    ops.heaviside,
    ops.argmax_onehot,
    lambda x: ops.fake_quantize(x, 0.25, qmin=-2, qmax=1),
]
OTHERS = [
    grad_from(torch.tanh)(np.sign),
    grad_from(vjp(lambda g, x: g * x))(np.sign),
    grad_from(estimators.finite_difference())(np.sin),
    grad_from(estimators.interpolate(), batching="elementwise")(torch.floor),
    grad_from(lambda x: (2 * x).atan(), fuse=True)(torch.sign),
]


@pytest.mark.parametrize("f", TORCH + OTHERS)
def test_results_and_gradients_are_on_the_device(f, hot):
    x = torch.randn(2**17, requires_grad=True)
    on_gpu = x.detach().cuda().requires_grad_()
    for _ in range(3):
        y = f(on_gpu)
        assert_close(
            (y, *gradients(y, on_gpu)), [each.cuda() for each in (f(x), *gradients(f(x), x))]
        )


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("f", TORCH)
def test_no_host_sync(f, hot):
    x = torch.randn(8, device="cuda", requires_grad=True)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(3):
            f(x).backward(torch.ones_like(x))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert x.grad.is_cuda
