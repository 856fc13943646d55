"""`apply` and `override` on other people's models."""

import copy
from functools import partial

import torch
from timing import optional, race, saved_megabytes, table
from torch import nn

import gradswap


def _with_linear_layers(transformers):
    """distilgpt2 with `nn.Linear` for its `Conv1D`, since torchao's QAT replaces nothing else."""
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    for path, module in list(model.named_modules()):
        if isinstance(module, transformers.Conv1D):
            linear = nn.Linear(*module.weight.shape)
            linear.load_state_dict({"weight": module.weight.T, "bias": module.bias})
            model.set_submodule(path, linear)
    return model.train()


def fine_tuning():
    transformers, qat = optional("transformers"), optional("torchao.quantization.qat")
    if not (transformers and qat):
        return
    from torchao.quantization import quantize_

    plain, tokens = _with_linear_layers(transformers), torch.randint(50_000, (4, 64))
    models = {"not quantized": plain} | {
        name: copy.deepcopy(plain) for name in ("torchao", "gradswap")
    }
    weights = qat.IntxFakeQuantizeConfig(torch.int4, group_size=32)
    quantize_(models["torchao"].transformer, qat.QATConfig(weight_config=weights, step="prepare"))
    int4 = partial(gradswap.ops.quantize, bits=4, group_size=32)
    gradswap.apply(models["gradswap"], int4, to="*.c_*.weight")

    def step(model):
        return torch.autograd.grad(model(tokens, labels=tokens).loss, list(model.parameters()))

    def saved(model):
        return saved_megabytes(lambda: model(tokens, labels=tokens), model.parameters())

    times = race({name: partial(step, each) for name, each in models.items()}, rounds=3, warm=0)
    table(
        "distilgpt2 with int4 weights in groups of 32, 4 x 64 tokens",
        ["", "step, ms", "saved for backward, MB"],
        [[name, times[name] / 1e3, saved(each)] for name, each in models.items()],
    )


def overriding():
    x, relu, rows = torch.randn(64, requires_grad=True), nn.ReLU(), []
    swapped = gradswap.grad_from(gradswap.identity)(torch.round)
    for name, operation, plain in (
        ("x * x, not overridden", lambda: x * x, None),
        ("torch.sin(x), not overridden", lambda: torch.sin(x), None),
        ("x.sum(dim=0), not overridden", lambda: x.sum(dim=0), None),
        ("nn.ReLU, not overridden", lambda: relu(x), None),
        ("x.round(), against grad_from", lambda: x.round(), lambda: swapped(x)),
    ):

        def repeat(operation):
            for _ in range(1000):
                operation()

        @gradswap.override({torch.round: gradswap.identity})
        def inside(operation):
            x.round()
            repeat(operation)

        times = race({"out": partial(repeat, plain or operation), "in": partial(inside, operation)})
        rows.append([name, times["out"] / 1e3, times["in"] / 1e3])
    table("One operation, µs", ["", "outside", "inside `override`"], rows)


SECTIONS = [fine_tuning, overriding]
