"""The operator table's rows for fad.nn."""

import numpy as np

import fad
from fad import nn

LABELS = np.array([2, 0, -100, 4, 4, 1])


def batch_norm(x, weight, bias):
    return nn.batch_norm(x, None, None, weight, bias, training=True)[0]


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
        row("pooling", lambda x: nn.max_pool2d(x, 3, 2, 1) ** 2 * nn.avg_pool2d(x, 3, 2, 1), (2, 2, 5, 7)),
    ]
