"""Other people's code, wrapped in one line."""

import dataclasses
from functools import partial

import numpy as np
import pytest
import scipy.fft
import scipy.interpolate
import scipy.linalg
import scipy.ndimage
import scipy.optimize
import scipy.signal
import scipy.spatial
import scipy.special
import scipy.stats
import skimage.exposure
import skimage.filters
import skimage.morphology
import skimage.transform
import sklearn.ensemble
import sklearn.isotonic
import sklearn.metrics
import sklearn.preprocessing
import snntorch
import torch
from helpers import gradients
from PIL import Image, ImageFilter, ImageOps
from torch.testing import assert_close

from gradswap import estimators, grad_from

rng = np.random.default_rng(0)
V, U, M = rng.uniform(0.1, 0.9, 6), rng.uniform(0.1, 0.9, 6), rng.uniform(0.1, 0.9, (6, 6))
SPD = M @ M.T + np.eye(6)
FOREST = sklearn.ensemble.RandomForestRegressor(3, random_state=0).fit(M, V)


def pillow(edit):
    return lambda x: np.asarray(edit(Image.fromarray((x * 255).astype(np.uint8))))


# callable, arguments (arrays become tensors), keywords
OWN = [
    (np.sort, M),
    (np.argsort, V),
    (np.median, M),
    (np.cumsum, V),
    (np.clip, V, 0.3, 0.6),
    (np.percentile, V, 30),
    (np.interp, V, np.sort(U), U),
    (np.convolve, V, U),
    (np.outer, V, U),
    (np.matmul, M, V),
    (np.modf, V * 5),
    (np.einsum, "ij,j->i", M, V),
    (np.concatenate, [V, U]),
    (np.histogram, V, 3),
    (np.gradient, M),
    (np.polyfit, V, U, 2),
    (np.linalg.eigh, SPD),
    (np.linalg.slogdet, SPD),
    (np.linalg.solve, SPD, V),
    (np.fft.rfft, V),
    (np.add.reduce, M),
    (np.heaviside, V - 0.5, 0.5),
    (np.digitize, V, [0.3, 0.6]),
    (np.poly1d([1, 2, 3]), V),
    (partial(np.quantile, q=0.2, axis=1), M),
    (scipy.special.gammaln, V),
    (scipy.special.jv, 2, V),
    (scipy.special.softmax, M),
    (scipy.special.airy, V),
    (scipy.stats.rankdata, V),
    (scipy.stats.norm.ppf, V),
    (scipy.stats.gamma(2).cdf, V),
    (scipy.stats.spearmanr, V, U),
    (scipy.stats.linregress, V, U),
    (scipy.stats.pearsonr, V, U),
    (scipy.stats.wasserstein_distance, V, U),
    (scipy.linalg.expm, M),
    (scipy.linalg.sqrtm, SPD),
    (scipy.linalg.svd, M),
    (scipy.fft.dct, V),
    (scipy.signal.medfilt, V),
    (scipy.signal.lfilter, [1.0], [1.0, -0.5], V),
    (scipy.ndimage.median_filter, M, 3),
    (scipy.ndimage.rotate, M, 30),
    (scipy.spatial.distance.cdist, M, SPD),
    (scipy.optimize.nnls, M, V),
    (scipy.optimize.linear_sum_assignment, M),
    (scipy.optimize.isotonic_regression, V),
    (scipy.interpolate.CubicSpline(np.linspace(0, 1, 6), U), V),
]
OTHERS = [
    (sklearn.preprocessing.normalize, M),
    (sklearn.preprocessing.scale, M),
    (sklearn.metrics.r2_score, V, U),
    (sklearn.metrics.pairwise.rbf_kernel, M),
    (sklearn.isotonic.isotonic_regression, V),
    (FOREST.predict, M),
    (skimage.filters.gaussian, M),
    (skimage.filters.sobel, M),
    (skimage.filters.threshold_otsu, M),
    (skimage.transform.resize, M, (3, 4)),
    (skimage.exposure.equalize_hist, M),
    (skimage.morphology.dilation, M),
    (pillow(ImageOps.equalize), M),
    (pillow(lambda image: image.filter(ImageFilter.GaussianBlur(1))), M),
    (pillow(lambda image: image.rotate(20)), M),
]


def numbers(value):
    if isinstance(value, dict) or dataclasses.is_dataclass(value):
        value = list((value if isinstance(value, dict) else vars(value)).values())
    if isinstance(value, tuple | list):
        return [number for each in value for number in numbers(each)]
    return [value]


@pytest.mark.parametrize(
    "case", [*OWN, *OTHERS], ids=lambda case: getattr(case[0], "__name__", type(case[0]).__name__)
)
def test_values_equal_the_direct_call(case):
    function, *args = case
    tensors = []

    def lift(value):
        if isinstance(value, np.ndarray):
            tensors.append(value := torch.tensor(value, requires_grad=True))
        return [lift(each) for each in value] if isinstance(value, list) else value

    numpy = None if any(case is each for each in OWN) else True
    result = grad_from(estimators.smoothed(0.02, 8), numpy=numpy)(function)(*map(lift, args))
    expected = function(*args)
    assert type(result) is type(expected) or torch.is_tensor(result)
    for found, wanted in zip(numbers(result), numbers(expected), strict=True):
        np.testing.assert_array_equal(found.detach() if torch.is_tensor(found) else found, wanted)
    first = next(each for each in numbers(result) if torch.is_tensor(each) and each.requires_grad)
    if function is not scipy.optimize.isotonic_regression:  # its other outputs change shape
        assert all(each.isfinite().all() for each in gradients(first, *tensors))


def test_snntorch_neuron():
    spike = grad_from(lambda v: torch.atan(torch.pi * v) / torch.pi)(lambda v: v > 0)
    currents = torch.randn(30, 8, requires_grad=True)
    results = []
    for spike_grad in (spike, snntorch.surrogate.atan(2.0)):
        neuron = snntorch.Leaky(beta=0.9, spike_grad=spike_grad, learn_beta=True)
        voltage, spikes = neuron.reset_mem(), []
        for current in currents:
            fired, voltage = neuron(current, voltage)
            spikes.append(fired)
        results.append([y := torch.stack(spikes), *gradients(y, currents, neuron.beta)])
    assert_close(*results)


def test_hugging_face_model(request):
    if not request.config.getoption("--download"):
        pytest.skip("pass --download to fetch distilgpt2")
    import transformers

    def quantize(w):
        step = w.abs().amax(0) / 7
        return (w / step).round() * step

    class Written(torch.autograd.Function):
        @staticmethod
        def forward(ctx, w):
            ctx.save_for_backward(w)
            return quantize(w)

        @staticmethod
        def backward(ctx, grad):
            return grad * (1 - ctx.saved_tensors[0].tanh() ** 2)

    results, tokens = [], torch.randint(50_000, (2, 16))
    for swap in (grad_from(torch.tanh)(quantize), Written.apply):
        model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
        layers = [each for each in model.modules() if isinstance(each, transformers.Conv1D)]
        for layer in layers:
            layer.forward = lambda x, layer=layer: x @ swap(layer.weight) + layer.bias
        for _ in range(5):  # until the backward is derived
            loss = model(tokens, labels=tokens).loss
            found = torch.autograd.grad(loss, list(model.parameters()))
        results.append([loss, *found])
    assert len(layers) == 24
    assert_close(*results)
