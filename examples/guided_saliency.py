"""Guided backpropagation on an unedited classifier: its maps point at the ink."""

import torch
from digits import X_TEST, Y_TEST, fit
from torch import nn

import gradswap

torch.manual_seed(0)
layers = [nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)]
model = fit(nn.Sequential(*layers), epochs=20)


def report(name):
    images = X_TEST.clone().requires_grad_()
    (maps,) = torch.autograd.grad(model(images).gather(1, Y_TEST[:, None]).sum(), images)
    print(
        f"{name}, likeness to the image: {100 * torch.cosine_similarity(maps, X_TEST).mean():.1f}%"
    )


report("the plain gradient")
guided = gradswap.vjp(lambda grad, input: grad.clamp(min=0) * (input > 0))
with gradswap.override({nn.ReLU: guided}):
    report("guided")
