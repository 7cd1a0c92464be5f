"""What the layers do with lengths that vary, empty axes and bad arguments."""

import numpy as np
import pytest

import fad
from fad import nn, random

KEY, ONES = random.key(0), np.ones
attend = nn.scaled_dot_product_attention
W = np.random.default_rng(0).normal(size=(8, 2))

OF_SEQUENCES = {  # of shape (length, 2)
    "attention": lambda x: attend(x, x, x, is_causal=True),
    "masked attention": lambda x: attend(x[:3], x, x, x[:, 0] > 0, 0.5, dropout_key=KEY),
    "lstm": lambda x: nn.lstm(x[:, None], None, W, W, lengths=[3])[0],
    "convolutions": lambda x: nn.conv_transpose1d(nn.conv1d(x.T, W.reshape(2, 2, 4)), W.reshape(2, 2, 4)),
    "pooling": lambda x: nn.max_pool1d(x.T, 2, ceil_mode=True) * nn.avg_pool1d(x.T, 2, ceil_mode=True),
    "resampling": lambda x: nn.interpolate(nn.pad(x.T[None], (1, 2), "reflect"), 5, mode="linear"),
    "norms": lambda x: nn.group_norm(x.T[None], 1)[0].T * nn.rms_norm(x, 2) * nn.normalize(x, dim=0),
    "losses": lambda x: nn.l1_loss(x, x * x) + nn.nll_loss(x, x.argmax(1)) + nn.kl_div(x, x * x),
    "smoothing": lambda x: nn.cross_entropy(x, x.argmax(1), label_smoothing=0.1),
    "ctc_loss": lambda x: nn.ctc_loss(x, [1, 1], len(x), 2),
    "top": lambda x: np.partition(x[:, 0], 1)[:2],
    "draws": lambda x: random.categorical(KEY, x) * x[:, 0] + random.randint(KEY, len(x), 0, 9),
}


@pytest.mark.parametrize("name", OF_SEQUENCES)
def test_lengths_that_vary(name):
    f = lambda x: np.sum(np.sin(OF_SEQUENCES[name](x)))
    both = fad.value_and_grad(f, backend="numpy")
    for length in range(9, 15):
        x = np.random.default_rng(length).normal(size=(length, 2))
        value, slope = both(x)
        assert value == pytest.approx(f(x))
        assert np.sum(slope * x) == pytest.approx((f(x * (1 + 1e-6)) - f(x * (1 - 1e-6))) / 2e-6, abs=1e-6)


EMPTY = [
    (lambda x: attend(x(0, 3, 2), x(0, 4, 2), x(0, 4, 5)), np.zeros((0, 3, 5))),
    (lambda x: attend(x(3, 2), x(0, 2), x(0, 5)), np.zeros((3, 5))),
    (lambda x: attend(x(3, 0), x(4, 0), x(4, 5)), ONES((3, 5))),
    (lambda x: nn.gru(x(0, 3, 2), x(3, 1), x(3, 2), x(3, 1))[1], ONES((3, 1))),
    (lambda x: nn.conv3d(x(0, 1, 3, 3, 3), x(2, 1, 2, 2, 2)), ONES((0, 2, 2, 2, 2))),
    (lambda x: nn.conv_transpose1d(x(0, 1, 3), x(1, 2, 2)), ONES((0, 2, 4))),
    (lambda x: nn.ctc_loss(-x(2, 1, 3), np.zeros((1, 0), int), [2], [0]), np.float64(2)),
    (lambda x: nn.ctc_loss(-x(2, 1, 3), [[1, 2, 1]], [2], [3]), np.float64(np.inf)),
    (lambda x: nn.pad(x(0), (1, 1)), np.zeros(2)),
]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("call", "expected"), EMPTY)
def test_empty_axes(call, expected):
    traced = fad.jit(lambda one: call(lambda *shape: ONES(shape) * one), backend="numpy")
    for found in (call(lambda *shape: ONES(shape)), traced(1.0)):
        np.testing.assert_allclose(found, expected, strict=True)


Q, SEQUENCE, IMAGE = ONES((2, 4, 3, 2)), ONES((3, 1, 2)), ONES((1, 2, 4, 4))
MISTAKES = [
    (lambda: attend(Q, Q[:, :2], Q[:, :2]), fad.ShapeError, "enable_gqa=True"),
    (lambda: attend(Q, Q[:, :3], Q[:, :3], enable_gqa=True), fad.ShapeError, "must divide"),
    (lambda: attend(Q, Q.mT, Q), fad.ShapeError, "do not fit"),
    (lambda: attend(Q, Q, Q, ONES((3, 3), int)), fad.DTypeError, "mask != 0"),
    (lambda: attend(Q, Q, Q, ONES((2, 3), bool)), fad.ShapeError, "mask of padding"),
    (lambda: attend(Q, Q, Q, dropout_p=0.1), fad.ArgumentError, "dropout_key"),
    (lambda: nn.lstm(SEQUENCE, ONES((1, 2)), W, W), fad.ArgumentError, "a pair"),
    (lambda: nn.lstm(SEQUENCE, (ONES((1, 1, 2)),) * 2, W, W), fad.ShapeError, "batch, units"),
    (lambda: nn.lstm(SEQUENCE, None, W, W, lengths=[4]), fad.ArgumentError, "from 0 to 3, not 4"),
    (lambda: nn.gru(SEQUENCE, None, W, W), fad.ShapeError, r"3 \* units"),
    (lambda: nn.conv1d(IMAGE, IMAGE), fad.ShapeError, "sequences of shape"),
    (lambda: nn.conv_transpose2d(IMAGE, IMAGE), fad.ShapeError, "need 1 input channels"),
    (lambda: nn.conv_transpose2d(IMAGE, Q, output_padding=1), fad.ArgumentError, "less than the stride"),
    (lambda: nn.max_pool1d(SEQUENCE, 3), fad.ShapeError, "window spans 3"),
    (lambda: nn.interpolate(IMAGE), fad.ArgumentError, "one of size and scale_factor"),
    (lambda: nn.interpolate(IMAGE, 2, mode="linear"), fad.ShapeError, "1 more axes"),
    (lambda: nn.interpolate(IMAGE, scale_factor=0.1), fad.ArgumentError, "no usable size"),
    (lambda: nn.pad(IMAGE, (4, 0), "reflect"), fad.ShapeError, "cannot be padded"),
    (lambda: nn.pad(IMAGE, (1,)), fad.ArgumentError, "a pair of ints"),
    (lambda: nn.group_norm(IMAGE, 3), fad.ShapeError, "3 equal groups"),
    (lambda: nn.one_hot([3], 3), fad.IndexingError, "label 3"),
    (lambda: nn.nll_loss(ONES((1, 2)), [2]), fad.IndexingError, "label 2"),
    (lambda: nn.binary_cross_entropy_with_logits(ONES((2, 1)), ONES(2)), fad.ShapeError, "like the input"),
    (lambda: nn.ctc_loss(SEQUENCE, [[2]], [3], [1]), fad.IndexingError, "label 2"),
    (lambda: nn.ctc_loss(SEQUENCE, [1, 1], [3], [1]), fad.ShapeError, "add up to 1"),
    (lambda: random.randint(KEY, 2, 0.5, 3), fad.DTypeError, "minval must be integers"),
    (lambda: random.categorical(KEY, ONES(2), shape=3, replace=False), fad.ShapeError, "3 distinct"),
]


@pytest.mark.parametrize(("mistake", "error", "words"), MISTAKES, ids=[row[2] for row in MISTAKES])
def test_mistakes_are_named_with_their_line(mistake, error, words):
    with pytest.raises(error, match=rf"(?s){words}") as caught:
        mistake()
    assert "test_arguments.py" in str(caught.value)
