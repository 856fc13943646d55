"""Other people's models, unedited. Pass --download, with transformers and peft installed."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from helpers import same_bits
from torch import nn
from torch.testing import assert_close

import gradswap
from gradswap import apply, find_cuts, ops, override

INT4 = partial(ops.quantize, bits=4, group_size=32)
TOKENS = torch.randint(5_000, (2, 16), generator=torch.Generator().manual_seed(0))


@pytest.fixture
def transformers(request):
    if not request.config.getoption("--download"):
        pytest.skip("pass --download to fetch distilgpt2")
    import transformers

    return transformers


@pytest.fixture
def resnet18(transformers):
    sizes = {"depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512]}
    config = transformers.ResNetConfig(layer_type="basic", **sizes)
    return transformers.ResNetForImageClassification(config).eval()


@pytest.fixture
def gpt(transformers):
    return transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")


def guided(grad, input):
    return grad.clamp(min=0) * (input > 0)


@pytest.mark.parametrize(
    ("rule", "slope"),
    [(gradswap.vjp(guided), guided), (F.softplus, lambda grad, input: grad * input.sigmoid())],
)
def test_resnet_with_other_relu_gradients(resnet18, rule, slope):
    class Written(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.relu()

        @staticmethod
        def backward(ctx, grad):
            return slope(grad, *ctx.saved_tensors)

    image, edited = torch.randn(2, 3, 64, 64, requires_grad=True), copy.deepcopy(resnet18)
    for module in edited.modules():
        if isinstance(module, nn.ReLU):
            module.forward = Written.apply
    with override({nn.ReLU: rule}) as active:
        found = resnet18(image).logits
    same_bits(found, expected := edited(image).logits)
    assert_close(*[torch.autograd.grad(each[:, 1].sum(), image) for each in (found, expected)])
    assert active.hits == {nn.ReLU: 17}


def test_healthy_models_have_no_cuts(resnet18, gpt):
    assert not find_cuts(resnet18.train(), torch.randn(2, 3, 64, 64), labels=torch.tensor([0, 1]))
    assert not find_cuts(gpt.train(), TOKENS, attention_mask=TOKENS > 500, labels=TOKENS)


def train(model, steps):
    optimizer, losses = torch.optim.Adam(model.train().parameters(), 1e-4), []
    for _ in range(steps):
        losses.append(loss := model(TOKENS, labels=TOKENS).loss)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return losses


@pytest.mark.parametrize("reentrant", [False, True])
def test_int4_with_checkpointing_resumes(gpt, reentrant, tmp_path):
    handle = apply(gpt, INT4, to="*.c_*.weight")
    twin = copy.deepcopy(gpt)
    gpt.gradient_checkpointing_enable({"use_reentrant": reentrant})
    runs = []
    for model in (gpt, twin):
        torch.manual_seed(0)
        runs.append(train(model, 3))
    assert_close(*runs)
    assert len(handle.names) == 24 and runs[0][-1] < runs[0][0] - 1

    gpt.save_pretrained(tmp_path)
    resumed = type(gpt).from_pretrained(tmp_path)
    assert_close(resumed.state_dict(), gpt.state_dict(), rtol=0, atol=0)
    unquantized = resumed(TOKENS, labels=TOKENS).loss
    apply(resumed, INT4, to="*.c_*.weight")
    same_bits(resumed(TOKENS, labels=TOKENS).loss, loss := gpt.eval()(TOKENS, labels=TOKENS).loss)
    assert loss != unquantized


@pytest.mark.parametrize("lora_first", [False, True])
def test_int4_with_lora(gpt, lora_first):
    import peft

    baked = copy.deepcopy(gpt)
    apply(baked, INT4, to="*.c_*.weight").bake()
    config = peft.LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True)
    if not lora_first:
        apply(gpt, INT4, to="*.c_*.weight")
    runs = []
    for model in (gpt, baked):
        torch.manual_seed(0)
        adapted = peft.get_peft_model(model, config)
        if lora_first and model is gpt:
            apply(adapted, INT4, to=["*.base_layer.weight", "*.c_fc.weight", "*.c_proj.weight"])
        runs.append(train(adapted, 3))
    assert_close(*runs)
    assert runs[0][0] != runs[0][-1]
