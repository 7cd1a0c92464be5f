"""Each layer against the installed torch, in values and gradients, over its options."""

import itertools
import types

import numpy as np
import pytest

import fad
from fad import nn

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torch", "ignore:.*(same|reduction):UserWarning")
RANDOM = np.random.default_rng(0)


def torch_recurrence(kind):
    def run(x, state, *weights, lengths=None):
        layer = kind(x.shape[2], weights[1].shape[1], bias=len(weights) > 2, dtype=x.dtype)
        named = dict(zip(dict(layer.named_parameters()), weights, strict=True))
        packed = (
            x
            if lengths is None
            else torch.nn.utils.rnn.pack_padded_sequence(x, lengths, enforce_sorted=False)
        )
        start = None if state is None else fad.tree.map(lambda part: part[None], state)
        y, last = torch.func.functional_call(layer, named, (packed, start))
        y = y if lengths is None else torch.nn.utils.rnn.pad_packed_sequence(y, total_length=len(x))[0]
        return y, fad.tree.map(lambda part: part[0], last)

    return run


TORCH = types.SimpleNamespace(
    **vars(torch.nn.functional), lstm=torch_recurrence(torch.nn.LSTM), gru=torch_recurrence(torch.nn.GRU)
)


def normal(*shape):
    return RANDOM.normal(size=shape)


def cases(name, *args, call=None, **options):
    """A case for each combination of the options' values. A tuple among `args` is the shape of normal numbers."""
    args = [normal(*x) if isinstance(x, tuple) else x for x in args]
    call = call or (lambda m, *args, **options: getattr(m, name)(*args, **options))
    combinations = itertools.product(*options.values())
    return [(name, call, args, dict(zip(options, values, strict=True))) for values in combinations]


def attention(*shapes, **options):
    return cases("scaled_dot_product_attention", *shapes, **options)


def blind(*shape):
    """A mask whose second row hides every key, if it has one."""
    mask = RANDOM.random(shape) > 0.3
    mask[..., 1:2, :] = False
    return mask


def ctc(m, scores, *others, **options):
    return m.ctc_loss(m.log_softmax(scores, -1), *others, **options)


BOTH, REDUCTIONS = [False, True], ["mean", "sum", "none"]
EDGES = np.array([-800, -30, -1.5, -0.0, 0.0, 0.25, 19.0, 30, 800])
LABELS, SHARES = np.array([2, 0, -100, 3, 3]), RANDOM.random((5, 4))
SEQUENCES = np.array([[1, 1, 2], [3, 2, -1], [-1, -1, -1], [2, 2, 2]])
SMALL, LONG = [(2, 3, 5, 4), (2, 3, 7, 4), (2, 3, 7, 6)], [(2, 1, 270, 4), (2, 1, 300, 4), (2, 1, 300, 3)]
LSTM, GRU, LENGTHS = (
    [(8, 3), (8, 2), (8,), (8,)],
    [(6, 3), (6, 2), (6,), (6,)],
    [np.array([2, 5, 1, 4]), None],
)

GROUPS = [
    attention(*SMALL, is_causal=[True, False], scale=[0.3, None]),
    attention(*SMALL, attn_mask=[blind(2, 1, 5, 7), blind(5, 7), blind(2, 1, 1, 7)]),
    attention(*SMALL, np.where(blind(3, 5, 7), normal(3, 5, 7), -np.inf)),
    attention((2, 4, 5, 4), (2, 2, 7, 4), (2, 2, 7, 6), enable_gqa=[True], is_causal=BOTH),
    attention((2, 3, 5, 4), (1, 3, 7, 4), (2, 1, 7, 6)) + attention((5, 4), (7, 4), (7, 2)),
    attention(*LONG, is_causal=[True, False]) + attention((400, 2), (257, 2), (257, 2), is_causal=[True]),
    attention(*LONG, attn_mask=[blind(270, 300), blind(2, 1, 1, 300), blind(270, 1)]),
    attention(*LONG, np.where(blind(270, 300), normal(270, 300), -np.inf)) + attention(*LONG, (2, 1, 1, 300)),
    attention((1, 2, 384, 4), (1, 1, 384, 4), (1, 1, 384, 4), enable_gqa=[True], is_causal=[True]),
    cases("lstm", (5, 4, 3), None, *LSTM, lengths=LENGTHS) + cases("lstm", (5, 4, 3), None, *LSTM[:2]),
    cases("lstm", (5, 4, 3), (4, 2), (4, 2), *LSTM, call=lambda m, x, h, c, *w: m.lstm(x, (h, c), *w)),
    cases("gru", (5, 4, 3), (4, 2), *GRU, lengths=LENGTHS) + cases("gru", (5, 4, 3), None, *GRU[:2]),
    cases("conv1d", (2, 4, 9), (6, 2, 3), (6,), stride=[2, 1], padding=[2, 0], dilation=[2, 1], groups=[2]),
    cases("conv1d", (4, 9), (3, 4, 4), padding=["same", "valid"]) + cases("conv1d", (2, 4, 3), (3, 4, 3)),
    cases(
        "conv3d",
        (2, 4, 5, 4, 5),
        (6, 2, 2, 3, 2),
        (6,),
        stride=[(2, 1, 2), 1],
        padding=[(1, 0, 2), 0],
        dilation=[(2, 1, 1), 1],
        groups=[2],
    ),
    cases("conv3d", (2, 3, 4, 3), (3, 2, 2, 3, 1), padding=["same", "valid"]),
    cases(
        "conv_transpose1d",
        (2, 4, 5),
        (4, 3, 3),
        (6,),
        stride=[2, 3],
        padding=[3, 0],
        output_padding=[1, 0],
        groups=[2],
        dilation=[2, 1],
    ),
    cases("conv_transpose1d", (4, 1), (4, 3, 2), stride=[1, 7], output_padding=[2], dilation=[3]),
    cases(
        "conv_transpose2d",
        (2, 4, 3, 5),
        (4, 3, 3, 2),
        (3,),
        stride=[2, (3, 2)],
        padding=[(1, 2), 0],
        output_padding=[(1, 0), 0],
        dilation=[1, 2],
    ),
    cases(
        "max_pool1d",
        np.round(normal(2, 3, 10)),
        kernel_size=[3, 2],
        stride=[2, None, 4],
        padding=[1, 0],
        dilation=[1, 2],
        ceil_mode=[True, False],
        return_indices=[True],
    ),
    cases("max_pool1d", (3, 9), 3, 2, 1, dilation=[2, 1]),
    cases(
        "avg_pool1d",
        (2, 3, 10),
        kernel_size=[3, 4, 10],
        stride=[2, None, 5],
        padding=[1, 0],
        ceil_mode=[True, False],
        count_include_pad=BOTH,
    ),
    cases("max_pool2d", (2, 6, 7), 3, 2, padding=[0, 1], ceil_mode=[True]),
    cases("avg_pool2d", (2, 6, 7), 3, 2, padding=[1, 0], ceil_mode=[True], count_include_pad=BOTH),
    cases("adaptive_avg_pool2d", (2, 3, 6, 7), output_size=[(4, 3), 1, (3, None), 9]),
    cases(
        "interpolate",
        (1, 2, 5, 6),
        size=[(3, 11), 1, (10, 6)],
        mode=["bicubic", "bilinear"],
        align_corners=BOTH,
        antialias=BOTH,
    ),
    cases(
        "interpolate",
        (1, 2, 5, 6),
        scale_factor=[(1.7, 0.6), 2, 0.5],
        mode=["bilinear", "bicubic", "nearest", "nearest-exact", "area"],
        recompute_scale_factor=[None, True],
    ),
    cases(
        "interpolate", (2, 2, 14), size=[45, 6, 7, 21], mode=["nearest", "nearest-exact", "linear", "area"]
    ),
    cases("interpolate", (1, 2, 3, 4, 2), size=[(5, 2, 3)], mode=["trilinear", "nearest", "area"]),
    cases(
        "pad",
        (2, 3, 4, 5),
        pad=[(2, 1, 0, 3), (-1, 2, 1, -2)],
        mode=["reflect", "constant", "replicate", "circular"],
    ),
    cases("pad", (2, 3), pad=[(1, 2), (0, 0, 2, 0), ()], value=[-1.5]),
    cases("silu", EDGES),
    cases("leaky_relu", EDGES, negative_slope=[0.2, -2]) + cases("leaky_relu", EDGES),
    cases("elu", EDGES, alpha=[0.5, 1]),
    cases("softplus", EDGES, beta=[2.0, 1], threshold=[20, 0.3]),
    cases("group_norm", (3, 6, 2, 2), 2, (6,), (6,), eps=[0.1])
    + cases("group_norm", (3, 6), num_groups=[1, 3]),
    cases("rms_norm", (3, 2, 5), [2, 5], (2, 5), eps=[None, 0.1]) + cases("rms_norm", (3, 5), [5]),
    cases(
        "normalize",
        normal(3, 4, 2) * [[[1]], [[0]], [[1]]],
        p=[2, 1, 3.5, np.inf],
        dim=[1, -1, (1, 2)],
        eps=[1e-3],
    ),
    cases("one_hot", np.array([[0, 3], [1, 1]]), num_classes=[6, -1]),
    cases("nll_loss", (5, 4), LABELS, weight=[SHARES[0], None], reduction=REDUCTIONS),
    cases("nll_loss", (2, 3, 2), np.array([[0, 1], [2, 1]]), ignore_index=[1, -1])
    + cases("nll_loss", (3,), np.array(2)),
    cases(
        "cross_entropy",
        (5, 4),
        LABELS,
        weight=[SHARES[0], None],
        label_smoothing=[0.1, 1.0],
        reduction=REDUCTIONS,
    ),
    cases("cross_entropy", (5, 14000), LABELS, label_smoothing=[0.1, 0.0]),
    cases("l1_loss", (3, 4), (3, 4), reduction=REDUCTIONS) + cases("l1_loss", EDGES, np.zeros(9)),
    cases("smooth_l1_loss", (3, 4), (3, 4), reduction=REDUCTIONS, beta=[0.5, 0.0, 1]),
    cases("kl_div", (5, 4), SHARES, reduction=["batchmean", *REDUCTIONS], log_target=BOTH),
    cases("kl_div", (5, 4), target=[np.eye(5, 4)]),
    cases(
        "binary_cross_entropy_with_logits",
        (5, 4),
        SHARES,
        weight=[SHARES[0], None],
        pos_weight=[SHARES[1], None],
        reduction=REDUCTIONS,
    ),
    cases("binary_cross_entropy_with_logits", EDGES, np.arange(9.0) % 2),
    cases(
        "ctc_loss",
        (6, 4, 4),
        SEQUENCES,
        np.array([6, 4, 3, 4]),
        np.array([3, 2, 0, 3]),
        call=ctc,
        reduction=REDUCTIONS,
        zero_infinity=[True],
    ),
    cases(
        "ctc_loss",
        (6, 2, 4),
        np.array([0, 0, 2, 1]),
        [6, 5],
        [3, 1],
        call=ctc,
        blank=[3],
        reduction=REDUCTIONS,
    ),
    cases("ctc_loss", (6, 4), np.array([1, 3]), np.array(5), np.array(2), call=ctc, reduction=REDUCTIONS),
]


def is_float(x):
    return isinstance(x, np.ndarray) and x.dtype.kind == "f"


def compare(case, backend, dtype=np.float64):
    _, call, args, options = case
    args, options = fad.tree.map(lambda x: x.astype(dtype) if is_float(x) else x, (args, options))
    as_tensor = lambda x: torch.tensor(x) if isinstance(x, np.ndarray) else x
    tensors = [as_tensor(x).requires_grad_() if is_float(x) else as_tensor(x) for x in args]
    results = fad.tree.leaves(call(TORCH, *tensors, **{k: as_tensor(x) for k, x in options.items()}))
    weights = [np.cos(np.arange(y.numel(), dtype=dtype)).reshape(y.shape) for y in results]
    inputs = [t for t, x in zip(tensors, args, strict=True) if is_float(x)]
    total = sum((y * torch.tensor(w)).sum() for y, w in zip(results, weights, strict=True))
    expected = [
        y.detach().numpy() for y in (*results, *(torch.autograd.grad(total, inputs) if inputs else ()))
    ]

    def weighed(floats, args, options):
        given = iter(floats)
        ys = fad.tree.leaves(
            call(nn, *(next(given) if flag else x for flag, x in zip(flags, args, strict=True)), **options)
        )
        return sum(np.sum(y * w) for y, w in zip(ys, weights, strict=True)), ys

    flags, floats = [is_float(x) for x in args], [x for x in args if is_float(x)]
    if floats:
        gradients, values = fad.grad(weighed, has_aux=True, backend=backend)(floats, args, options)
    else:
        gradients, (_, values) = [], fad.jit(weighed, backend=backend)(floats, args, options)
    tolerance = 1e-10 if dtype == np.float64 else 1e-4
    for found in ([*values, *gradients], weighed(floats, args, options)[1]):
        for own, torchs in zip(found, expected, strict=False):
            np.testing.assert_allclose(
                own, torchs, tolerance, tolerance, err_msg=f"{options!r:.300}", strict=True
            )


each_group = pytest.mark.parametrize("group", GROUPS, ids=lambda group: group[0][0])


@each_group
def test_every_combination_on_the_interpreter(group):
    for case in group:
        compare(case, "numpy")


@each_group
@pytest.mark.exhaustive
def test_every_combination_compiled(group):
    compare(group[0], "cpu", np.float32)
    for case in group:
        compare(case, "cpu")
