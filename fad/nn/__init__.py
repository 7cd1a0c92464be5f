"""Layers and losses with the meaning of torch.nn.functional. They run on plain arrays and under every transformation."""

from fad.nn import init
from fad.nn.activations import elu, gelu, leaky_relu, log_softmax, relu, sigmoid, silu, softmax, softplus
from fad.nn.attention import scaled_dot_product_attention
from fad.nn.convolution import conv1d, conv2d, conv3d, conv_transpose1d, conv_transpose2d
from fad.nn.ctc import ctc_loss
from fad.nn.layers import (
    batch_norm,
    dropout,
    embedding,
    group_norm,
    layer_norm,
    linear,
    normalize,
    one_hot,
    rms_norm,
)
from fad.nn.losses import (
    binary_cross_entropy_with_logits,
    cross_entropy,
    kl_div,
    l1_loss,
    mse_loss,
    nll_loss,
    smooth_l1_loss,
)
from fad.nn.pooling import avg_pool1d, avg_pool2d, max_pool1d, max_pool2d
from fad.nn.recurrent import gru, lstm
from fad.nn.resampling import adaptive_avg_pool2d, interpolate, pad

__all__ = [
    "adaptive_avg_pool2d",
    "avg_pool1d",
    "avg_pool2d",
    "batch_norm",
    "binary_cross_entropy_with_logits",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "cross_entropy",
    "ctc_loss",
    "dropout",
    "elu",
    "embedding",
    "gelu",
    "group_norm",
    "gru",
    "init",
    "interpolate",
    "kl_div",
    "l1_loss",
    "layer_norm",
    "leaky_relu",
    "linear",
    "log_softmax",
    "lstm",
    "max_pool1d",
    "max_pool2d",
    "mse_loss",
    "nll_loss",
    "normalize",
    "one_hot",
    "pad",
    "relu",
    "rms_norm",
    "scaled_dot_product_attention",
    "sigmoid",
    "silu",
    "smooth_l1_loss",
    "softmax",
    "softplus",
]
