"""Names in torch, math and NumPy that read no state, draw no random numbers and write nothing.

A name that is missing here costs speed, never correctness.
"""

MODULES = frozenset(
    "math numpy torch torch.fft torch.linalg torch.nn torch.nn.functional torch.special".split()
)

BUILTINS = frozenset(
    """abs all any bool complex dict divmod enumerate float hasattr int isinstance len list max min pow
    range reversed round slice sorted sum tuple type zip""".split()
)

# These write into their input when a trailing positional argument is True.
MAYBE_IN_PLACE = frozenset(
    "celu elu hardsigmoid hardswish hardtanh leaky_relu mish relu relu6 selu silu threshold".split()
)

ATTRIBUTES = MAYBE_IN_PLACE | frozenset(
    """
    Tensor fft functional linalg nn special e inf nan pi tau items keys values indices append
    bfloat16 bool complex64 complex128 double float float16 float32 float64 half int int32 int64
    long finfo eps tiny promote_types device dim dtype ndim numel shape size is_complex
    is_floating_point

    abs absolute acos acosh add addcdiv addcmul angle arccos arcsin arcsinh arctan arctan2 arctanh
    asin asinh atan atan2 atanh ceil clamp clamp_max clamp_min clip complex conj copysign cos cosh
    digamma div divide erf erfc erfinv exp exp2 expit expm1 fabs floor fmod frac hypot imag lerp
    lgamma log log10 log1p log2 log_ndtr logaddexp logit maximum minimum mul multiply nan_to_num
    ndtr neg negative polar pow real reciprocal remainder round rsqrt sgn sigmoid sign sin sinc sinh
    sqrt square sub subtract tan tanh trunc xlogy

    eq ge gt isfinite isinf isnan isneginf isposinf le logical_and logical_not logical_or lt ne
    masked_fill where

    gelu glu hardshrink log_softmax logsigmoid normalize one_hot prelu softmax softmin softplus
    softshrink softsign tanhshrink layer_norm cosine_similarity mse_loss l1_loss

    all amax amin any argmax argmin argsort cumprod cumsum diff kthvalue logcumsumexp logsumexp max
    mean median min norm prod sort std sum topk var vector_norm

    addmm bmm cdist cholesky cross det diag diag_embed diagonal dot einsum inner inv kron linear
    matmul mm mv outer solve tensordot trace tril triu vecdot ifft irfft rfft fft2 ifft2

    adaptive_avg_pool2d affine_grid avg_pool1d avg_pool2d conv1d conv2d conv3d grid_sample
    interpolate max_pool1d max_pool2d pad unfold

    T mT broadcast_tensors broadcast_to cat chunk clone concat contiguous detach expand expand_as
    flatten flip gather index_select meshgrid movedim narrow permute repeat reshape reshape_as roll
    scatter scatter_add select split squeeze stack t take_along_dim tile to transpose type_as unbind
    atleast_1d cummax cummin unflatten unsqueeze view view_as view_as_complex view_as_real

    device_mesh from_local full_tensor placements redistribute

    arange as_tensor eye full full_like linspace new_full new_ones new_tensor new_zeros ones
    ones_like tensor zeros zeros_like
    """.split()
)
