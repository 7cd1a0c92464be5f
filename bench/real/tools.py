"""Each tool's layers and training step, as its own best users would write them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

from bench.real.models import MODELS, Arrays, Model

Step = Callable[[], float]  # takes one step, waits for it, and gives the loss
RATE, MOMENTUM, DECAY, MAX_NORM = 1e-4, 0.9, 0.01, 1.0


def fad_program(model: Model, params: Arrays) -> tuple[Any, tuple[Any, ...]]:
    """The compiled step, and the arguments that it updates."""
    import fad
    from fad import nn

    own = {
        "batch_norm": lambda x, w, b: nn.batch_norm(x, None, None, w, b, training=True)[0],
        "lstm": lambda x, *weights: nn.lstm(x, None, *weights)[0],
        "sparse_embedding": nn.embedding,
        "top": lambda x, k: np.take_along_axis(x, np.argpartition(x, -k)[:, -k:], 1),
    }
    layers = SimpleNamespace(**{name: getattr(nn, name) for name in nn.__all__} | own)

    def loss(params: Arrays, given: Arrays) -> Any:
        with fad.options(matmul_precision="bfloat16" if model.in_bfloat16 else "float32"):
            return model.loss(layers, params, given)

    if model.optimiser is None:
        return fad.value_and_grad(loss), (params,)
    opt = {
        "adamw": fad.optim.adamw(RATE, weight_decay=DECAY),
        "sgd": fad.optim.sgd(RATE, momentum=MOMENTUM),
        "sparse adam": fad.optim.adam(RATE),
    }[model.optimiser]
    backward, clips = fad.backward(loss), model.optimiser == "adamw"

    def step(params: Arrays, state: Any, buf: Any, given: Arrays) -> Any:
        value, buf = backward(buf, params, given)
        return value, *opt.step(params, state, buf.clip(MAX_NORM) if clips else buf)

    buf = fad.GradBuffer.like(params, sparse=model.optimiser == "sparse adam")
    return fad.jit(step, donate_argnums=(0, 1, 2)), (params, opt.init(params), buf)


def _stepping(model: Model, function: Any, carried: Any, given: Arrays) -> Step:
    def step() -> float:
        nonlocal carried
        value, *results = function(*carried, given)
        carried = results if model.optimiser else carried
        return float(value)

    return step


def with_fad(model: Model, params: Arrays, given: Arrays) -> Step:
    return _stepping(model, *fad_program(model, params), given)


def _jax_layers() -> Any:
    import jax
    import jax.numpy as jnp
    import optax
    from jax import lax

    def normed(x: Any, axes: Any, w: Any, b: Any) -> Any:
        return (x - x.mean(axes, keepdims=True)) * lax.rsqrt(x.var(axes, keepdims=True) + 1e-5) * w + b

    def attention(*qkv: Any, is_causal: bool) -> Any:
        return jax.nn.dot_product_attention(*(x.swapaxes(1, 2) for x in qkv), is_causal=is_causal).swapaxes(
            1, 2
        )

    def lstm(x: Any, w_ih: Any, w_hh: Any, b_ih: Any, b_hh: Any) -> Any:
        def cell(state: Any, given: Any) -> Any:
            i, f, g, o = jnp.split(given + state[0] @ w_hh.T, 4, axis=1)
            c = jax.nn.sigmoid(f) * state[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
            return (h := jax.nn.sigmoid(o) * jnp.tanh(c), c), h

        return lax.scan(cell, (jnp.zeros((x.shape[1], w_hh.shape[1])),) * 2, x @ w_ih.T + b_ih + b_hh)[1]

    def max_pool2d(x: Any, size: int, stride: int, side: int) -> Any:
        padding = [(0, 0), (0, 0), (side, side), (side, side)]
        return lax.reduce_window(x, -jnp.inf, lax.max, (1, 1, size, size), (1, 1, stride, stride), padding)

    return SimpleNamespace(
        embedding=lambda indices, table: table[indices],
        layer_norm=lambda x, _, w, b: normed(x, -1, w, b),
        batch_norm=lambda x, w, b: normed(x, (0, 2, 3), w[:, None, None], b[:, None, None]),
        scaled_dot_product_attention=attention,
        gelu=lambda x, approximate: jax.nn.gelu(x, approximate == "tanh"),
        relu=jax.nn.relu,
        conv2d=lambda x, w, _, stride, side: lax.conv_general_dilated(
            x, w, (stride,) * 2, [(side, side)] * 2
        ),
        max_pool2d=max_pool2d,
        cross_entropy=lambda x, labels: optax.softmax_cross_entropy_with_integer_labels(x, labels).mean(),
        lstm=lstm,
        top=lambda x, k: lax.top_k(x, k)[0],
    )


def _moved(arrays: Arrays, convert: Callable[[np.ndarray], Any]) -> Arrays:
    """Empties `arrays` as it goes, so that no tool's peak memory counts two copies."""
    return {name: convert(arrays.pop(name)) for name in list(arrays)}


def with_jax(model: Model, params: Arrays, given: Arrays) -> Step:
    import jax
    import optax

    gradient = jax.value_and_grad(functools.partial(model.loss, _jax_layers()))
    params, given = _moved(params, jax.device_put), _moved(given, jax.device_put)
    if model.optimiser is None:
        return _stepping(model, jax.jit(gradient), (params,), given)
    adamw = optax.chain(optax.clip_by_global_norm(MAX_NORM), optax.adamw(RATE, weight_decay=DECAY))
    opt = adamw if model.optimiser == "adamw" else optax.sgd(RATE, MOMENTUM)

    def step(params: Arrays, state: Any, given: Arrays) -> Any:
        value, grads = gradient(params, given)
        updates, state = opt.update(grads, state, params)
        return value, optax.apply_updates(params, updates), state

    return _stepping(model, jax.jit(step, donate_argnums=(0, 1)), (params, opt.init(params)), given)


def with_torch(model: Model, params: Arrays, given: Arrays, compiled: bool = False) -> Step:
    import torch
    from torch.nn import functional

    def lstm(x: Any, *weights: Any) -> Any:  # what torch.nn.LSTM calls
        state = (x.new_zeros(1, x.shape[1], weights[1].shape[1]),) * 2
        return torch.lstm(x, state, weights, True, 1, 0.0, True, False, False)[0]

    own = {
        "batch_norm": lambda x, w, b: functional.batch_norm(x, None, None, w, b, training=True),
        "lstm": lstm,
        "sparse_embedding": functools.partial(functional.embedding, sparse=True),
        "top": lambda x, k: torch.topk(x, k, sorted=False)[0],
    }
    loss = functools.partial(model.loss, SimpleNamespace(**vars(functional) | own))
    loss = torch.compile(loss) if compiled else loss

    def tensor(x: np.ndarray) -> Any:
        is_channels_last = model.in_bfloat16 and x.ndim == 4
        return torch.from_numpy(x).to(
            memory_format=torch.channels_last if is_channels_last else torch.preserve_format
        )

    params, given = _moved(params, lambda x: tensor(x).requires_grad_()), _moved(given, tensor)
    leaves = list(params.values())
    opt = {
        "adamw": lambda: torch.optim.AdamW(leaves, RATE, weight_decay=DECAY, fused=True),
        "sgd": lambda: torch.optim.SGD(leaves, RATE, MOMENTUM, fused=True),
        "sparse adam": lambda: torch.optim.SparseAdam(leaves, RATE),
        None: lambda: None,
    }[model.optimiser]()

    def step() -> float:
        with torch.autocast("cpu", torch.bfloat16, enabled=model.in_bfloat16):
            value = loss(params, given)
        value.backward()
        if model.optimiser == "adamw":
            torch.nn.utils.clip_grad_norm_(leaves, MAX_NORM)
        if opt:
            opt.step()
        for leaf in leaves:
            leaf.grad = None
        return value.item()

    return step


STEPS: dict[str, Callable[[Model, Arrays, Arrays], Step]] = {
    "fad": with_fad,
    "jax": with_jax,
    "torch": with_torch,
    "torch.compile": functools.partial(with_torch, compiled=True),
}
# optax has no sparse rule, and torch.compile hands sparse gradients and LSTMs back to eager torch.
LEFT_OUT = {("jax", "table"), ("torch.compile", "table"), ("torch.compile", "lstm")}
LEFT_OUT |= {("jax", name) for name, model in MODELS.items() if model.in_bfloat16}  # it has no autocast
