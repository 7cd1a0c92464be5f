"""What a type checker makes of decorated functions. mypy reads this file, and nothing runs it."""

# mypy: warn-unused-ignores

from typing import Any, assert_type

import fad


def loss(x: float, scale: int = 2) -> float:
    return scale * x


class Model:
    @fad.jit
    def value(self, x: float) -> float:
        return x

    @fad.grad(argnums=0)
    def slope(self, x: float) -> float:
        return x


assert_type(fad.jit(loss)(1.0, scale=3), float)
assert_type(fad.jit(static_argnums=1)(loss)(1.0), float)
assert_type(fad.checkpoint(loss)(1.0), float)
assert_type(fad.custom_jvp(loss)(1.0), float)
assert_type(fad.custom_vjp(nondiff_argnums=1)(loss)(1.0), float)
assert_type(Model().value(1.0), float)
assert_type(Model.value(Model(), 1.0), float)
assert_type(fad.backward(donate=True)(loss)(fad.GradBuffer.like(1.0), 1.0, weight=2), tuple[Any, Any])
assert_type(fad.grad(loss).cache_info().traces, int)
assert_type(fad.grad(loss).__name__, str)

fad.grad(fad.grad(loss))("text")  # type: ignore[arg-type]
fad.vmap(loss)(1.0, size=3)  # type: ignore[call-arg]
fad.hvp(loss)(1.0, 1.0, scale="text")  # type: ignore[arg-type]
fad.custom_jvp(loss).defvjp(loss, loss)  # type: ignore[attr-defined]
Model().slope("text")  # type: ignore[arg-type]
