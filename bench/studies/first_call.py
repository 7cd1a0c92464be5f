"""Times the first call of three large programs, in fad and in JAX.

    python -m bench.studies.first_call [NAME ...]

Each call is made in a new process: fad's with an empty disk cache (cold) and again with the cache that this
leaves (warm), and JAX's, if it is installed, with none. A figure is the first call's time less the second's, so it
leaves out running the program. The weights are random, and the tools' answers are compared.
"""

import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import time

import numpy as np

LONGEST = 60  # seconds for one process. XLA may take minutes over Adam's step
RANDOM = np.random.default_rng(0)


def weights(*shape):
    return np.float32(0.04) * RANDOM.random(shape, np.float32) - np.float32(0.02)


def language_model(layers, width, heads, words, batch, length):
    """GPT-2's loss as a function of the array module, its parameters, and a batch of tokens."""

    def norm(xp, x, gain, bias):
        centred = x - x.mean(-1, keepdims=True)
        return centred / xp.sqrt((centred**2).mean(-1, keepdims=True) + 1e-5) * gain + bias

    def softmax(xp, x):
        odds = xp.exp(x - x.max(-1, keepdims=True))
        return odds / odds.sum(-1, keepdims=True)

    def loss(params, tokens, xp):
        dense = lambda x, pair: x @ pair[0] + pair[1]
        x = params["words"][tokens[:, :-1]] + params["places"]
        is_earlier = np.tri(length, dtype=bool)
        for layer in params["layers"]:
            qkv = dense(norm(xp, x, *layer["norm1"]), layer["qkv"]).reshape(batch, length, 3, heads, -1)
            q, k, v = (qkv[:, :, i].transpose(0, 2, 1, 3) for i in range(3))
            scores = xp.where(is_earlier, q @ k.swapaxes(-1, -2) * (width // heads) ** -0.5, -1e9)
            x = x + dense((softmax(xp, scores) @ v).transpose(0, 2, 1, 3).reshape(x.shape), layer["out"])
            h = dense(norm(xp, x, *layer["norm2"]), layer["up"])
            x = x + dense(0.5 * h * (1 + xp.tanh(0.7978845608 * (h + 0.044715 * h**3))), layer["down"])
        logits = norm(xp, x, *params["norm"]) @ params["words"].T
        logits = logits - logits.max(-1, keepdims=True)
        right = xp.take_along_axis(logits, tokens[:, 1:, None], -1)[..., 0]
        return (xp.log(xp.exp(logits).sum(-1)) - right).mean()

    affine = lambda inputs, outputs: (weights(inputs * width, outputs * width), weights(outputs * width))
    gains = lambda: (1 + weights(width), weights(width))
    sizes = {"qkv": (1, 3), "out": (1, 1), "up": (1, 4), "down": (4, 1)}
    layer = lambda: {"norm1": gains(), "norm2": gains()} | {k: affine(*n) for k, n in sizes.items()}
    params = {"words": weights(words, width), "places": weights(length, width), "norm": gains()}
    params["layers"] = [layer() for _ in range(layers)]
    return loss, params, RANDOM.integers(0, words, (batch, length + 1))


# Each of these gives a function that makes one call and returns a number, and keeps any state itself.


def transformer(tool):
    """The gradient of 12 layers of width 128, on 4 x 77 tokens."""
    loss, params, tokens = language_model(12, 128, 4, 1000, 4, 77)
    if tool == "fad":
        import fad

        gradient = fad.grad(lambda params, tokens: loss(params, tokens, np))
    else:
        import jax

        gradient = jax.jit(jax.grad(lambda params, tokens: loss(params, tokens, jax.numpy)))
    return lambda: np.abs(np.asarray(gradient(params, tokens)["places"])).sum()


def distilgpt2(tool, words=50257):
    """The gradient, clipping and AdamW's step, on 4 x 64 tokens."""
    loss, params, tokens = language_model(6, 768, 12, words, 4, 64)
    if tool == "fad":
        import fad.optim

        opt = fad.optim.adamw(1e-4, weight_decay=0.01)
        carried = [params, opt.init(params), fad.GradBuffer.like(params)]

        @fad.jit(donate_argnums=(0, 1, 2))
        def step(params, state, buf, tokens):
            value, grads = fad.value_and_grad(loss)(params, tokens, np)
            return *opt.step(params, state, buf.accumulate(grads).clip(1.0)), value
    else:
        import jax
        import optax

        opt = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-4, weight_decay=0.01))
        carried = jax.block_until_ready([jax.device_put(params), opt.init(params)])

        def step(params, state, tokens):
            value, grads = jax.value_and_grad(loss)(params, tokens, jax.numpy)
            updates, state = opt.update(grads, state, params)
            return optax.apply_updates(params, updates), state, value

        step = jax.jit(step, donate_argnums=(0, 1))

    def call():
        *carried[:], value = step(*carried, tokens)
        return value

    return call


def adam(tool):
    """Adam's step for 300 leaves, of which no two have the same shape."""
    shapes = [(20 + k, 16 + k % 7) if k % 2 else (16 + 3 * k,) for k in range(300)]
    params, grads = ([weights(*shape) for shape in shapes] for _ in range(2))
    if tool == "fad":
        import fad.optim

        opt = fad.optim.adam()
        step = opt.update
    else:
        import jax
        import optax

        opt = optax.adam(1e-3)

        @jax.jit
        def step(params, state, grads):
            updates, state = opt.update(grads, state)
            return optax.apply_updates(params, updates), state

    state = opt.init(params)
    return lambda: np.abs(np.asarray(step(params, state, grads)[0][-1])).sum()


PROGRAMS = {program.__name__: program for program in (transformer, distilgpt2, adam)}


def measure(tool, name):
    call, answers, marks = PROGRAMS[name](tool), [], []
    for _ in range(2):
        marks.append((time.perf_counter(), time.process_time()))
        answers.append(float(call()))
    first, second = np.diff([*marks, (time.perf_counter(), time.process_time())], axis=0)
    return answers[0], *(first - second)


def in_process(tool, name, cache):
    command = [sys.executable, "-m", "bench.studies.first_call", "--tool", tool, name]
    environment = {**os.environ, "FAD_CACHE_DIR": cache}
    try:
        done = subprocess.run(command, check=True, stdout=subprocess.PIPE, env=environment, timeout=LONGEST)
    except subprocess.TimeoutExpired:
        return None
    return json.loads(done.stdout)


def main(names):
    tools = ["fad", "fad"] + ["jax"] * all(map(importlib.util.find_spec, ("jax", "optax")))
    print("| Seconds (CPU seconds) | fad, cold | fad, warm | JAX |\n|---|--:|--:|--:|")
    for name in names or PROGRAMS:
        with tempfile.TemporaryDirectory() as cache:
            runs = [in_process(tool, name, cache) for tool in tools]
        answers = np.array([run[0] for run in runs if run])
        assert np.allclose(answers, answers[:1], rtol=1e-3), (name, answers)
        cells = (f"{run[1]:.1f} ({run[2]:.1f}) |" if run else f"stopped at {LONGEST} |" for run in runs)
        print(f"| {name} |", *cells, flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--tool"]:
        print(json.dumps(measure(*sys.argv[2:])))
    else:
        main(sys.argv[1:])
