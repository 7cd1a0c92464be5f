"""fad.nn against recorded torch results, and its initialisers and errors."""

import json
import math
import pathlib

import numpy as np
import pytest

import fad
from fad import nn
from tests.support.nn_cases import CASES, cotangent, numbers

RECORDED = json.loads((pathlib.Path(__file__).parents[1] / "data" / "torch_nn.json").read_text())
KEY = fad.random.key(0)
each_case = pytest.mark.parametrize("name", CASES)


def assert_recorded(actual, name, dtype):
    tolerance = 1e-12 if dtype == np.float64 else 3e-5
    for own, torchs in zip(actual, RECORDED[name], strict=False):
        assert own.dtype == dtype and own.shape == np.shape(torchs)
        np.testing.assert_allclose(own, torchs, rtol=tolerance, atol=tolerance)


def results(name, *inputs):
    """The result, and then any running statistics."""

    def constant(values):
        values = np.array(values)
        return values.astype(inputs[0].dtype) if values.dtype.kind == "f" else values

    return fad.tree.leaves(CASES[name][0](nn, constant, *inputs))


@each_case
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_plain_values_match_torch(name, dtype):
    assert_recorded(results(name, *(x.astype(dtype) for x in CASES[name][1])), name, dtype)


@each_case
def test_values_and_gradients_match_torch(name, backend):
    def everything(inputs):
        outputs, pullback = fad.vjp(lambda *args: results(name, *args), *inputs)
        weights = [cotangent(y.shape).astype(y.dtype) for y in outputs]
        return [*outputs, *pullback(weights)]  # running statistics have no derivative, whatever their weights

    inputs = CASES[name][1]
    both = fad.jit(lambda *args: [everything(x) for x in args], backend=backend)
    doubles, singles = both(inputs, [x.astype(np.float32) for x in inputs])
    assert len(doubles) == len(RECORDED[name])
    assert_recorded(doubles, name, np.float64)
    assert_recorded(singles, name, np.float32)


def test_numbers_lists_and_mixed_dtypes():
    assert nn.relu(-2) == 0 and nn.sigmoid(0) == 0.5 and nn.softmax(3.0) == 1
    assert fad.grad(nn.relu)(2.0) == 1 and fad.grad(nn.sigmoid)(0.0) == 0.25
    assert nn.cross_entropy([[0, 0]], [1]) == pytest.approx(math.log(2))
    single = np.ones((1, 1, 3, 3), np.float32)
    assert nn.mse_loss(single, 2.0).dtype == fad.jit(nn.mse_loss)(single, 2.0).dtype == np.float32
    assert nn.conv2d(single.astype(np.uint8), single, padding=1).dtype == np.float32
    assert nn.conv2d(single, single.astype(np.float64), padding=1).dtype == np.float64


def test_cross_entropy_along_any_axis_and_of_any_integers(backend):
    logits, labels = numbers(2, 3, 4), np.array([[0, 3, 1], [2, 2, 0]])
    picked = np.take_along_axis(logits, labels[..., None], -1)[..., 0]
    expected = np.mean(np.log(np.exp(logits).sum(-1)) - picked)
    loss = fad.jit(nn.cross_entropy, backend=backend)
    for dtype in (np.uint8, np.int32):
        assert loss(logits, labels.astype(dtype), axis=-1) == pytest.approx(expected, rel=1e-13)


def test_bad_labels_and_indices_are_named_on_every_call(backend):
    gradient = fad.grad(nn.cross_entropy, backend=backend)
    lookup = fad.grad(lambda w, rows: nn.embedding(rows, w).sum(), backend=backend)
    table = numbers(3, 4)
    for function in (gradient, lookup):
        function(table, np.array([0, 1, 2]))
    for bad in (4, -1):
        for function in (nn.cross_entropy, gradient):
            with pytest.raises(fad.IndexingError, match=f"label {bad} is out of range for 4 classes"):
                function(table, np.array([0, bad, 2]))
        with pytest.raises(fad.IndexingError, match=rf"(?s)index {bad} .* 3 rows.*test_nn\.py"):
            lookup(table, np.array([0, bad, 2]))


def test_dropout(backend):
    x = np.full(4000, 3, np.float32)
    plain = nn.dropout(x, 0.25, key=KEY)
    assert set(plain) == {0, 4} and abs(np.mean(plain == 0) - 0.25) < 0.03

    compiled = fad.value_and_grad(lambda x, p, key: nn.dropout(x, p, key=key).sum(), backend=backend)
    value, gradient = compiled(x, 0.25, KEY)
    assert value.dtype == np.float32 and value == plain.sum()
    np.testing.assert_array_equal(gradient, plain / 3)
    assert compiled(x, 0.0, KEY)[0] == x.sum() and compiled(x, 1.0, KEY)[0] == 0
    assert compiled.cache_info().traces == 1
    with pytest.raises(fad.ArgumentError, match=r"p must be from 0 to 1, not 1\.5"):
        compiled(x, 1.5, KEY)
    np.testing.assert_array_equal(nn.dropout(x, training=False, key=None), x)


def test_empty_batches(backend):
    def net(w, x):
        y = nn.max_pool2d(nn.conv2d(x, w, padding=1), 2)
        return nn.cross_entropy(y.reshape(0, 8), np.zeros(0, int), reduction="sum")

    w, x = numbers(2, 1, 3, 3), np.zeros((0, 1, 4, 4))
    value, gradient = fad.value_and_grad(net, backend=backend)(w, x)
    assert value == net(w, x) == 0 and gradient.shape == w.shape and not gradient.any()


def test_default_layers_are_uniform_within_the_root_of_the_fan():
    for layer, shape in (
        (nn.init.linear(KEY, 100, 300), (300, 100)),
        (nn.init.conv2d(KEY, 20, 300, (5, 2), groups=2), (300, 10, 5, 2)),
    ):
        assert {name: x.shape for name, x in layer.items()} == {"w": shape, "b": (300,)}
        for x in layer.values():
            assert x.dtype == np.float32 and 0.095 < np.abs(x).max() <= np.float32(0.1)
            assert np.std(x) == pytest.approx(0.1 / math.sqrt(3), rel=0.1)
        assert not np.array_equal(layer["w"].flat[:300], layer["b"])
    assert list(nn.init.linear(KEY, 2, 3, bias=False)) == ["w"]
    assert np.std(nn.init.embedding(KEY, 200, 100)) == pytest.approx(1, rel=0.02)


@pytest.mark.parametrize(
    ("scheme", "options", "variance"),
    [
        (nn.init.kaiming_uniform, {}, 2 / 200),
        (nn.init.kaiming_normal, {"mode": "fan_out", "gain": 3}, 9 / 600),
        (nn.init.xavier_uniform, {"gain": 2}, 4 / 400),
        (nn.init.xavier_normal, {}, 1 / 400),
    ],
)
def test_schemes_have_their_variance(scheme, options, variance):
    w = scheme(KEY, (150, 50, 2, 2), **options)
    assert w.dtype == np.float32 and np.mean(w**2) == pytest.approx(variance, rel=0.03)
    assert (np.abs(w).max() ** 2 < 3.001 * variance) == ("uniform" in scheme.__name__)


def test_initialisers_under_vmap(backend):
    keys = fad.random.split(KEY, 3)
    ensemble = fad.vmap(lambda key: nn.init.linear(key, 4, 5), backend=backend)(keys)
    np.testing.assert_allclose(ensemble["w"][2], nn.init.linear(keys[2], 4, 5)["w"], atol=1e-7)


W = np.ones((4, 3, 2, 2))
MISTAKES = [  # each is given images of shape (2, 3, 5, 5)
    (lambda x: nn.conv2d(x[0, 0], W), fad.ShapeError, r"not \(5, 5\)"),
    (lambda x: nn.conv2d(x, W[0]), fad.ShapeError, r"not \(3, 2, 2\)"),
    (lambda x: nn.conv2d(x, None), fad.DTypeError, "w must be an array"),
    (lambda x: nn.conv2d(x.transpose(0, 2, 3, 1), W), fad.ShapeError, "need 3 input channels.* has 5"),
    (lambda x: nn.conv2d(x, W[:, :1], groups=3), fad.ShapeError, "4 output channels .* 3 groups"),
    (lambda x: nn.conv2d(x, W, np.ones(3)), fad.ShapeError, r"bias of shape \(4,\)"),
    (lambda x: nn.conv2d(x, W, dilation=5), fad.ShapeError, "spans 6x6.* only 5x5"),
    (lambda x: nn.conv2d(x, W, stride=0), fad.ArgumentError, "stride must be at least 1"),
    (lambda x: nn.conv2d(x, W, stride=1.0), fad.DTypeError, "stride must be an int"),
    (lambda x: nn.conv2d(x, W, padding=(1, 1, 1)), fad.ArgumentError, "padding must be an int or a pair"),
    (lambda x: nn.conv2d(x, W, padding=2**40), fad.ShapeError, "at most"),
    (lambda x: nn.conv2d(x, W, padding="full"), fad.ArgumentError, "'full'"),
    (lambda x: nn.conv2d(x, W, stride=2, padding="same"), fad.ArgumentError, "stride of 1"),
    (lambda x: nn.conv2d(x, W.astype(np.complex64)), fad.DTypeError, "complex64"),
    (lambda x: nn.max_pool2d(x, 6), fad.ShapeError, "spans 6x6"),
    (lambda x: nn.avg_pool2d(x, 3, padding=2), fad.ArgumentError, "at most half"),
    (lambda x: nn.linear(x, np.ones((5, 2))), fad.ShapeError, r"\(outputs, inputs\)"),
    (lambda x: nn.linear(x, np.ones((2, 5)), np.ones(5)), fad.ShapeError, r"b must have shape \(2,\)"),
    (lambda x: nn.embedding(x, x[0, 0]), fad.DTypeError, "indices must be integers"),
    (lambda x: nn.embedding([0], x), fad.ShapeError, "rows, features"),
    (lambda x: nn.embedding([0], x[0, 0], 5), fad.IndexingError, "padding_idx 5"),
    (lambda x: nn.softmax(x, 4), fad.AxisError, "axis 4"),
    (lambda x: nn.gelu(x, "fast"), fad.ArgumentError, "'none', 'tanh'"),
    (lambda x: nn.layer_norm(x, 3), fad.ShapeError, "last axes"),
    (lambda x: nn.layer_norm(x, 5, np.ones(1)), fad.ShapeError, "weight must have shape"),
    (lambda x: nn.layer_norm(x, 5, eps=-1), fad.ArgumentError, "eps must be 0 or more"),
    (lambda x: nn.batch_norm(x, None, None), fad.ArgumentError, "running mean and var"),
    (lambda x: nn.batch_norm(x, np.ones(5), np.ones(5)), fad.ShapeError, r"mean must have shape \(3,\)"),
    (lambda x: nn.batch_norm(x[:1, :, 0, 0], None, None, training=True), fad.ShapeError, "several values"),
    (lambda x: nn.dropout(x, key=3), fad.DTypeError, "fad.random.key"),
    (lambda x: nn.dropout(x, math.nan, key=KEY), fad.ArgumentError, "not nan"),
    (lambda x: nn.mse_loss(x[0, 0, :, :1], x[0, 0, 0]), fad.ShapeError, "every pair"),
    (lambda x: nn.mse_loss(x, x, reduction="avg"), fad.ArgumentError, "'avg'"),
    (lambda x: nn.cross_entropy(x[0, 0], np.zeros(5)), fad.DTypeError, "labels are float64"),
    (lambda x: nn.cross_entropy(x[0, 0], np.eye(5, dtype=int)), fad.ShapeError, "float probabilities"),
    (lambda x: nn.cross_entropy(x[0, 0], np.zeros(5, int), axis=2), fad.AxisError, "axis 2"),
    (lambda x: nn.cross_entropy(x[0, 0, 0, 0], 0), fad.AxisError, "dimension 0"),
    (lambda x: nn.cross_entropy(x[0, 0, :, :0], np.zeros(5, int)), fad.ShapeError, "no classes"),
    (lambda x: nn.cross_entropy(x, x, ignore_index=0), fad.ArgumentError, "only to integer labels"),
    (lambda x: nn.cross_entropy(x, x, weight=np.ones(5)), fad.ShapeError, "one for each class"),
    (lambda x: nn.init.conv2d(KEY, 3, 4, 2, groups=2), fad.ShapeError, "2 groups"),
    (lambda x: nn.init.xavier_normal(KEY, (3,)), fad.ShapeError, "outputs, inputs"),
]


@pytest.mark.parametrize(("mistake", "error", "words"), MISTAKES, ids=[words for _, _, words in MISTAKES])
def test_mistakes_are_named_with_their_line(mistake, error, words):
    for function in (mistake, fad.jit(mistake, backend="numpy")):
        with pytest.raises(error, match=words) as caught:
            function(np.ones((2, 3, 5, 5)))
        assert caught.value.source.line == mistake.__code__.co_firstlineno
