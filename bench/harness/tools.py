"""Each tool's way to run a workload, as its own best users would write it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from bench.workloads.standard import Library, Workload

# Runs the timed unit once and waits for it. Gives the value, and the gradient or the new parameters.
Unit = Callable[[], tuple[Any, Any]]
LEARNING_RATE, MOMENTUM = 1e-3, 0.9


def fad_library() -> Library:
    import fad

    nn = fad.nn
    return Library(np, fad.scan, nn.relu, nn.sigmoid, nn.conv2d, nn.max_pool2d, nn.cross_entropy)


def fad_program(workload: Workload, params: Any) -> tuple[Any, tuple[Any, ...]]:
    """The compiled function, and the arguments that come before the data."""
    import fad

    loss = workload.loss(fad_library())
    if workload.optimiser is None:
        return fad.value_and_grad(loss), (params,)
    is_adam = workload.optimiser == "adam"
    opt = fad.optim.adam(LEARNING_RATE) if is_adam else fad.optim.sgd(LEARNING_RATE, momentum=MOMENTUM)
    backward = fad.backward(loss)

    def step(params: Any, state: Any, buf: Any, *data: Any) -> Any:
        value, buf = backward(buf, params, *data)
        return value, *opt.step(params, state, buf)

    return fad.jit(step, donate_argnums=(0, 1, 2)), (params, opt.init(params), fad.GradBuffer.like(params))


def with_fad(workload: Workload, params: Any, *data: Any) -> Unit:
    function, arguments = fad_program(workload, params)
    if workload.optimiser is None:
        return lambda: function(params, *data)
    (_, state, buf), (x, y) = arguments, data

    def unit() -> Any:
        nonlocal params, state, buf
        value, params, state, buf = function(params, state, buf, x, y)
        return value, params

    return unit


def with_jax(workload: Workload, params: Any, *data: Any) -> Unit:
    import jax
    import jax.numpy as jnp
    import optax

    jax.config.update("jax_enable_x64", workload.optimiser is None)

    def max_pool2d(x: Any, size: int) -> Any:  # by reshaping, whose gradient is faster than reduce_window's
        n, c, h, w = x.shape
        return x.reshape(n, c, h // size, size, w // size, size).max(axis=(3, 5))

    conv2d = lambda x, w, b: jax.lax.conv(x, w, (1, 1), "VALID") + b[:, None, None]
    cross_entropy = lambda logits, y: optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()
    library = Library(jnp, jax.lax.scan, jax.nn.relu, jax.nn.sigmoid, conv2d, max_pool2d, cross_entropy)
    gradient = jax.value_and_grad(workload.loss(library))
    params, data = jax.device_put((params, data))
    if workload.optimiser is None:
        function = jax.jit(gradient)

        def differentiate() -> Any:
            result = function(params, *data)
            result[0].block_until_ready()  # one program gives all its results at once
            return result

        return differentiate
    opt = optax.adam(LEARNING_RATE) if workload.optimiser == "adam" else optax.sgd(LEARNING_RATE, MOMENTUM)
    state = opt.init(params)

    def step(params: Any, state: Any, *data: Any) -> Any:
        value, grads = gradient(params, *data)
        updates, state = opt.update(grads, state, params)
        return value, optax.apply_updates(params, updates), state

    compiled = jax.jit(step, donate_argnums=(0, 1))

    def unit() -> Any:
        nonlocal params, state
        value, params, state = compiled(params, state, *data)
        return value.block_until_ready(), params

    return unit


def with_torch(workload: Workload, params: Any, *data: Any, compiled: bool = False) -> Unit:
    import torch
    from torch.nn import functional

    def scan(step: Any, carry: Any, xs: Any) -> Any:
        ys = []
        for x in xs:
            carry, y = step(carry, x)
            ys.append(y)
        return carry, torch.stack(ys)

    library = Library(
        torch,
        scan,
        torch.relu,
        torch.sigmoid,
        functional.conv2d,
        functional.max_pool2d,
        functional.cross_entropy,
    )
    loss = torch.compile(workload.loss(library)) if compiled else workload.loss(library)
    tensor = lambda x: torch.tensor(x, requires_grad=True)
    params = (
        {name: tensor(params[name]) for name in sorted(params)}
        if isinstance(params, dict)
        else tensor(params)
    )
    leaves = list(params.values()) if isinstance(params, dict) else [params]
    data = tuple(map(torch.tensor, data))
    if workload.optimiser is None:
        return lambda: (value := loss(params, *data), torch.autograd.grad(value, leaves))
    if workload.optimiser == "adam":
        opt = torch.optim.Adam(leaves, LEARNING_RATE, fused=True)
    else:
        opt = torch.optim.SGD(leaves, LEARNING_RATE, MOMENTUM, fused=True)

    def unit() -> Any:
        value = loss(params, *data)
        value.backward()
        opt.step()
        opt.zero_grad()
        return value, leaves

    return unit


def with_torch_compile(workload: Workload, *inputs: Any) -> Unit:
    return with_torch(workload, *inputs, compiled=True)


def by_hand(workload: Workload, *inputs: Any) -> Unit:
    from bench.workloads.by_hand import GRADIENTS

    gradient = GRADIENTS[workload.name]
    return lambda: gradient(*inputs)


# By name: how to run it, and the modules that it needs.
TOOLS: dict[str, tuple[Callable[..., Unit], tuple[str, ...]]] = {
    "fad": (with_fad, ("fad",)),
    "jax": (with_jax, ("jax", "optax")),
    "torch": (with_torch, ("torch",)),
    "torch.compile": (with_torch_compile, ("torch",)),
    "by hand": (by_hand, ("numba",)),
}
PEERS = ("jax", "torch", "torch.compile")
