"""Long runs, threads, interruptions and large structures."""

import gc
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import derived_count, gradients, leaf
from torch import nn
from torch.testing import assert_close

from gradswap import GradFrom, estimators, grad_from, identity, registry, vjp
from gradswap._derive import cache as _derived


def growth(work, count):
    """Allocated Python blocks gained over `count` runs, once the caches have filled."""
    gc.collect()
    gc.disable()
    try:
        for turn in range(min(count, 5000)):
            work(turn)
        before = sys.getallocatedblocks()
        for turn in range(count):
            work(5000 + turn)
        return sys.getallocatedblocks() - before
    finally:
        gc.enable()


def test_memory_is_flat_over_calls():
    x, weight = leaf([0.5, 1.5]), leaf(2.0)
    functions = [
        grad_from(identity)(torch.round),
        grad_from(torch.tanh)(torch.sign),
        grad_from(lambda x: x * weight)(torch.sign),
        grad_from(lambda x: (x, None), numpy=True)(lambda x: (x, x.argmax())),
        grad_from(vjp(lambda g, *, output: g * output))(torch.exp),
    ]
    assert growth(lambda turn: functions[turn % 5](x)[0].sum().backward(), 100_000) < 1000


def test_memory_is_flat_over_decorations():
    x = leaf([0.5])

    def work(turn):
        rule = (lambda x: 2 * x, nn.Linear(1, 1), vjp(lambda g: g))[turn % 3]
        (GradFrom(nn.ReLU(), rule) if turn % 2 else grad_from(rule)(lambda x: x.sign()))(
            x
        ).backward()

    assert growth(work, 10_000) < 1000


def test_threads_share_functions_while_the_registry_is_cleared(monkeypatch):
    monkeypatch.setattr(_derived, "HOT_WORK", 0)
    softs = [lambda x: (3 * x).atan(), lambda x: x.softmax(0) * x, torch.tanh]
    functions, done = [grad_from(soft)(torch.sign) for soft in softs], threading.Event()

    def work(seed):
        for turn in range(300):
            x = torch.randn(2 + (seed + turn) % 3, requires_grad=True)
            assert_close(gradients(functions[turn % 3](x), x), gradients(softs[turn % 3](x), x))

    def clear():
        while not done.wait(0.02):
            registry.clear()

    with ThreadPoolExecutor(9) as pool:
        clearing = pool.submit(clear)
        try:
            list(pool.map(work, range(8)))
        finally:
            done.set()
        clearing.result()


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
@pytest.mark.parametrize("where", ["exact", "recorded", "deferred", "trace", "probe"])
@pytest.mark.parametrize("calls_before", [0, 4])
def test_an_exception_leaves_everything_sound(hot, monkeypatch, error, where, calls_before):
    armed = []

    def fails(x, at):
        if armed and at == where:
            raise error
        return x.tanh()

    exact = lambda x: fails(x, "exact" if torch.equal(x, data) else "probe")
    rule = {
        "recorded": lambda x: fails(x, "recorded"),
        "deferred": lambda x: fails(x, "deferred"),
        "probe": estimators.finite_difference(),
    }
    f = grad_from(rule.get(where, lambda x: x.tanh()), defer=(where == "deferred") or None)(exact)
    data = leaf([0.5, 1.0], torch.float64)
    for _ in range(calls_before * (where != "trace")):
        gradients(f(data), data)
    armed.append(True)
    with monkeypatch.context() as patch, pytest.raises(error):
        patch.setattr(
            "gradswap._derive.trace._is_repeatable", lambda *_: fails(data, "trace") is not None
        )
        with torch.autocast("cpu", enabled=not calls_before):
            y = f(data)
        gradients(y, data)
    armed.clear()
    assert (
        torch.is_grad_enabled()
        and torch.is_autocast_cache_enabled()
        and not torch.is_autocast_enabled("cpu")
    )
    for _ in range(3):
        assert_close(gradients(f(data), data), gradients(data.tanh(), data))
    assert where != "trace" or derived_count()


def lines_run(work):
    """A measure of time that does not depend on the machine."""
    count = 0

    def tracer(frame, event, arg):
        nonlocal count
        count += 1
        return tracer

    previous = sys.gettrace()
    sys.settrace(tracer)
    try:
        work()
    finally:
        sys.settrace(previous)
    return count


def many_leaves(count):
    for rule in (lambda xs: torch.stack(xs).sum(), vjp(lambda g, xs: [g] * len(xs))):
        xs = [leaf(0.5) for _ in range(count)]
        grad_from(rule)(lambda xs: sum(xs).round())(xs).backward()
        assert all(x.grad == 1 for x in xs)


def many_decorators(count):
    f, x = torch.round, leaf(0.5)
    for k in range(count):
        f = grad_from(lambda x, k=k: k * x, wrt=0)(f)
    f(x).backward()
    assert x.grad == count - 1


def long_chain(count):
    f, y = grad_from(lambda x: x + 1)(torch.round), (x := leaf(0.5))
    for _ in range(count):
        y = f(y)
    y.backward()
    assert x.grad == 1


@pytest.mark.parametrize(
    ("work", "count"), [(many_leaves, 1000), (many_decorators, 100), (long_chain, 10_000)]
)
def test_cost_is_linear(work, count):
    work(3)
    assert lines_run(lambda: work(count)) < 12 * lines_run(lambda: work(count // 10))
