"""Hide 32 bits in a picture so that they survive Pillow's real JPEG codec."""

import io

import kornia
import numpy as np
import torch
from PIL import Image
from sklearn.datasets import load_sample_image
from torch import nn

from gradswap import grad_from

BITS, SIZE, QUALITY = 32, 32, 25


@grad_from(
    lambda images: kornia.enhance.jpeg_codec_differentiable(images, torch.tensor([float(QUALITY)])),
    numpy=True,
)
def jpeg(images):
    decoded = []
    for image in (images * 255).round().astype(np.uint8):
        Image.fromarray(image.transpose(1, 2, 0)).save(
            file := io.BytesIO(), "JPEG", quality=QUALITY
        )
        decoded.append(np.asarray(Image.open(file)).transpose(2, 0, 1))
    return np.stack(decoded) / 255


cover = (
    torch.tensor(load_sample_image("china.jpg")[200 : 200 + SIZE, 100 : 100 + SIZE] / 255)
    .float()
    .permute(2, 0, 1)
)


def send(encoder, decoder, channel, count):
    bits = torch.randint(2, (count, BITS)).float()
    marked = (cover + 0.02 * encoder(2 * bits - 1).tanh().reshape(-1, *cover.shape)).clamp(0, 1)
    return decoder(10 * (channel(marked) - cover).flatten(1)), bits


for name, channel in (
    ("trained without the codec", lambda images: images),
    ("trained through the codec", jpeg),
):
    torch.manual_seed(0)
    encoder, decoder = nn.Linear(BITS, cover.numel()), nn.Linear(cover.numel(), BITS)
    optimizer = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()], 0.01)
    for _ in range(200):
        optimizer.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(
            *send(encoder, decoder, channel, 32)
        ).backward()
        optimizer.step()
    with torch.no_grad():
        logits, bits = send(encoder, decoder, jpeg, 256)
    print(f"bits that survive, {name}: {100 * ((logits > 0) == bits).float().mean():.1f}%")
