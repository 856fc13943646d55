"""Interleaved timing, memory counts and Markdown tables."""

import gc
import importlib
import statistics
import time

import torch
from torch.profiler import ProfilerActivity, profile


def optional(name):
    """A rival's module, or None with a word about it."""
    try:
        return importlib.import_module(name)
    except ImportError:
        print(f"({name} is not installed: skipped)")
        return None


def race(runners, seconds=0.25, rounds=15, warm=150):
    """The median time of each runner in µs, over rounds that take turns."""
    device = torch.get_default_device()

    def now():
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        return time.perf_counter()

    torch.set_default_device(None)  # which slows every operation down
    try:
        return _race(runners, seconds, rounds, warm, now)
    finally:
        use_device(device)


def use_device(device):
    torch.set_default_device(None if torch.device(device).type == "cpu" else device)


def _race(runners, seconds, rounds, warm, now):
    repeats = {}
    for name, run in runners.items():
        began, calls = now(), 0
        while calls < 5 or (calls < warm and now() - began < 0.5):
            start = now()
            run()
            once, calls = now() - start, calls + 1
        repeats[name] = max(1, round(seconds / rounds / once))
    times = {name: [] for name in runners}
    gc.collect()
    gc.freeze()  # or a full collection lands on whoever happens to run
    names = list(runners)
    for turn in range(rounds):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            run = runners[name]
            run()  # lets the allocator settle after the previous runner
            start = now()
            for _ in range(repeats[name]):
                run()
            times[name].append((now() - start) / repeats[name] * 1e6)
    return {name: statistics.median(each) for name, each in times.items()}


def stepper(function, inputs, upstream):
    """Forward plus backward."""
    wanted = [each for each in inputs if torch.is_tensor(each) and each.requires_grad]

    def step():
        output = function(*inputs)
        return output, torch.autograd.grad(output, wanted, upstream)

    return step


def race_functions(functions, inputs, agree=True, **options):
    """Time forward plus backward, after checking that all give the same values and gradients."""
    first = next(iter(functions.values()))
    upstream = torch.randn_like(first(*inputs))
    steps = {name: stepper(function, inputs, upstream) for name, function in functions.items()}

    def check():
        expected = next(iter(steps.values()))()
        for name, step in steps.items() if agree else ():
            torch.testing.assert_close(
                step(), expected, rtol=2e-3, atol=2e-3, msg=lambda m, name=name: f"{name}: {m}"
            )

    check()
    times = race(steps, **options)
    check()  # again, now that everything is hot
    return times


def saved_megabytes(run, besides):
    """What a forward pass keeps for backward, besides these tensors."""
    kept = {}

    def note(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        run()
    for each in besides:
        kept.pop(each.untyped_storage().data_ptr(), None)
    return sum(kept.values()) / 1e6


def memory(function, inputs):
    """MB kept for backward beyond the inputs, and the peak over forward and backward."""
    saved = saved_megabytes(lambda: function(*inputs), inputs)
    upstream = torch.ones_like(function(*inputs))
    step = stepper(function, inputs, upstream)
    for _ in range(5):
        step()
    if upstream.is_cuda:
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        step()
        return saved, (torch.cuda.max_memory_allocated() - before) / 1e6
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True, acc_events=True) as run:
        step()
    events = [each for each in run.profiler.kineto_results.events() if each.name() == "[memory]"]
    held = peak = 0
    for event in sorted(events, key=lambda each: each.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return saved, peak / 1e6


def table(title, header, rows):
    def cell(value):
        if isinstance(value, float):
            return f"{value:,.0f}" if value >= 100 else f"{value:.1f}"
        return "" if value is None else f"{value:,}" if isinstance(value, int) else value

    print(f"\n### {title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(map(cell, row))} |", flush=True)


def ratio(theirs, ours):
    return f"{theirs / ours:.2f}x"
