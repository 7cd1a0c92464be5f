"""The operator table's rows for fad.nn."""

import numpy as np

import fad
from fad import nn

LABELS = np.array([2, 0, -100, 4, 4, 1])
attend = nn.scaled_dot_product_attention


def batch_norm(x, weight, bias):
    return nn.batch_norm(x, None, None, weight, bias, training=True)[0]


def conv1d_and_back(x, w):
    return nn.conv_transpose1d(nn.conv1d(x, w, stride=2), w, stride=2)


def rows(row):
    return [
        row("activations", lambda x: nn.relu(x) * nn.sigmoid(x) + nn.gelu(x) * nn.gelu(x, "tanh"), (19,)),
        row("softmaxes", lambda x: nn.softmax(x, 0) * nn.log_softmax(x), (5, 7)),
        row("linear", nn.linear, (2, 5, 7), (6, 7), (6,)),
        row("embedding", lambda w: nn.embedding(np.array([[3, 0], [3, 1]]), w) ** 2, (5, 6)),
        row("layer_norm", lambda x, w, b: nn.layer_norm(x, 7, w, b), (5, 7), (7,), (7,)),
        row("batch_norm", batch_norm, (5, 3, 2), (3,), (3,)),
        row("dropout", lambda x: nn.dropout(x, 0.3, key=fad.random.key(1)) * x, (19,)),
        row("mse_loss", nn.mse_loss, (5, 7), (5, 7)),
        row("cross_entropy", lambda x: nn.cross_entropy(x, LABELS), (6, 5)),
        row("cross_entropy of probabilities", nn.cross_entropy, (6, 5), (6, 5)),
        row(
            "conv2d",
            lambda x, w, b: nn.conv2d(x, w, b, (2, 1), 1, (1, 2), 2) ** 2,
            (2, 4, 5, 6),
            (6, 2, 3, 2),
            (6,),
        ),
        row("more activations", lambda x: nn.silu(x) * nn.elu(x) + nn.softplus(x) * nn.leaky_relu(x), (19,)),
        row("attention", lambda *qkv: attend(*qkv, is_causal=True), (2, 5, 3), (2, 6, 3), (2, 6, 2)),
        row("lstm", lambda x, *w: nn.lstm(x, None, *w, lengths=[3, 1])[0], (3, 2, 5), (8, 5), (8, 2), (8,)),
        row("gru", lambda *args: nn.gru(*args)[1], (3, 2, 5), (2, 2), (6, 5), (6, 2)),
        row("conv1d and its transpose", conv1d_and_back, (2, 3, 7), (2, 3, 3)),
        row("conv3d", lambda x, w: nn.conv3d(x, w, padding=1) ** 2, (1, 2, 2, 3, 3), (2, 2, 2, 2, 2)),
        row("pooling 1-D", lambda x: nn.max_pool1d(x, 3, 2, ceil_mode=True) * nn.avg_pool1d(x, 2), (2, 8)),
        row("interpolate", lambda x: nn.interpolate(x, (5, 3), mode="bilinear") ** 2, (1, 2, 3, 5)),
        row("more norms", lambda x: nn.group_norm(x, 2) * nn.rms_norm(x, 5) * nn.normalize(x), (2, 4, 5)),
        row("ctc_loss", lambda x: nn.ctc_loss(x, [[1, 1], [2, 0]], [4, 3], [2, 1]), (4, 2, 3)),
        row("pooling", lambda x: nn.max_pool2d(x, 3, 2, 1) ** 2 * nn.avg_pool2d(x, 3, 2, 1), (2, 2, 5, 7)),
    ]
