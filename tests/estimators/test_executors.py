"""Probes on threads, processes and Dask, and what happens when they fail."""

import io
import multiprocessing
import os
import signal
import sys
import time
import tracemalloc
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest
import torch
from distributed import Client
from helpers import counted, gradients, leaf

from gradswap import GradSwapError, grad_from
from gradswap.estimators import _prober, combinatorial, finite_difference, interpolate, smoothed

SPAWN = multiprocessing.get_context("spawn")


@grad_from(finite_difference(), numpy=True)
def simulate(x, gain=2.0):
    time.sleep(0.002 * (hash(x.tobytes()) % 3))  # scrambles the order of completion
    return np.cumsum(np.sin(gain * x))


@pytest.fixture(scope="module", params=["threads", "processes", "dask"])
def executor(request):
    if request.param == "dask":
        with Client(
            n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
        ) as client:
            yield client.get_executor()
    else:
        with (
            ThreadPoolExecutor(3)
            if request.param == "threads"
            else ProcessPoolExecutor(2, SPAWN) as pool
        ):
            yield pool


@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore:::distributed")
def test_executors(executor):
    x = torch.randn(4, requires_grad=True)
    for rule in (finite_difference(), interpolate(), smoothed(samples=5), combinatorial()):
        found = []
        for each in (None, executor):
            torch.manual_seed(0)
            found += gradients(grad_from(rule, executor=each)(simulate)(x, gain=3.0), x)
        assert torch.equal(*found)

    where = grad_from(interpolate(), numpy=True, executor=executor)(
        lambda x: x * np.random.default_rng().random()
    )
    assert len(torch.vmap(where)(torch.ones(6)).unique()) == 6

    def fails(x):
        if x[1] > 2:
            raise ZeroDivisionError("too far")
        return x

    with pytest.raises(ZeroDivisionError, match="too far") as caught:
        grad_from(finite_difference(0.5), numpy=True, executor=executor)(fails)(
            leaf([1.0, 2.0])
        ).sum().backward()
    assert "`x[1]`, at x = [1. , 2.5]" in caught.value.__notes__[-1]


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (lambda x: x * np.nan, r"NaN or infinite.*`x\[0, 1\]`.*2\.5"),
        (lambda x: x[0], r"shape \(1, 2\).*shape \(2,\).*`x\[0, 1\]`.*2\.5"),
    ],
)
def test_bad_probe_is_reported(result, message):
    x = leaf([[1.0, 2.0]])
    f = grad_from(finite_difference(0.5), numpy=True)(lambda x: result(x) if x[0, 1] > 2 else x)
    with pytest.raises(GradSwapError, match=message):
        f(x).sum().backward()
    assert x.grad is None


def test_dead_worker_ends_the_pass():
    x, parent = torch.ones(200, requires_grad=True), os.getpid()
    with ProcessPoolExecutor(1, SPAWN) as pool, pytest.raises(BrokenExecutor):
        f = grad_from(finite_difference(0.5), numpy=True, executor=pool)(
            lambda x: x if os.getpid() == parent else os._exit(1)
        )
        f(x).sum().backward()
    assert x.grad is None


def test_ctrl_c_cancels_the_rest(request):
    # A job that was started in the background ignores the signal.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous))
    calls, x = [], torch.ones(400, requires_grad=True)

    def slow(x):
        calls.append(1)
        time.sleep(0.02)
        if len(calls) == 5:
            os.kill(os.getpid(), signal.SIGINT)
        return x

    with ThreadPoolExecutor(1) as pool, pytest.raises(KeyboardInterrupt):
        grad_from(finite_difference(0.5), numpy=True, executor=pool)(slow)(x).sum().backward()
    assert len(calls) < 100 and x.grad is None and torch.is_grad_enabled()


@pytest.mark.parametrize(
    "rule", [finite_difference(), smoothed(samples=60_000), combinatorial(max_calls=5)]
)
def test_too_many_calls_are_refused_before_the_first(rule):
    exact, x = counted(lambda x: x), torch.ones(60_000, requires_grad=True)
    state = torch.get_rng_state()
    with pytest.raises(GradSwapError, match=r"would take [\d,]+ calls.*batching.*smoothed"):
        grad_from(rule)(exact)(x).sum().backward()
    assert exact.calls == 1 and torch.equal(state, torch.get_rng_state())


def test_probes_are_streamed():
    y = grad_from(finite_difference(0.5), numpy=True)(lambda x: x)(
        torch.ones(4000, requires_grad=True)
    )
    tracemalloc.start()
    y.sum().backward()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4000 * 4000 * 8 / 3


@pytest.mark.parametrize(
    ("terminal", "delay", "shown"), [(True, 1e-9, True), (True, 60, False), (False, 1e-9, False)]
)
def test_progress_bar(monkeypatch, terminal, delay, shown):
    screen = type("Screen", (io.StringIO,), {"isatty": lambda self: terminal})()
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setattr(_prober, "PROGRESS_DELAY", delay)
    grad_from(finite_difference(0.5))(lambda x: time.sleep(0.02) or x)(
        torch.ones(4, requires_grad=True)
    ).sum().backward()
    assert ("/8" in screen.getvalue()) == shown
