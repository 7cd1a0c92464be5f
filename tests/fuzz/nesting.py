"""The kinds of statement that have functions inside, or that decide what runs."""

import numpy as np

from tests.fuzz.scope import Unfit, read_only


def _fresh(x):
    return x.copy() if x.ndim else x[()]


def _listed(names):
    return f"({''.join(f'{name}, ' for name in names)})"


def _carried(s):
    """The names of a loop's initial values, and the body's own names for them."""
    starts = [s.array() for _ in range(s.random.randint(1, 3))]
    return [name for name, _ in starts], {s.name(): _fresh(x) for _, x in starts}


def _next_carry(body, carry):
    """Some carries are squashed, so that not all of a long loop overflows."""
    texts = [name if body.chance(0.2) else body.exactly(x) for name, x in carry.items()]
    is_float = [x.dtype.kind == "f" for x in carry.values()]
    return [f"np.sin({t})" if f and body.chance(0.3) else t for t, f in zip(texts, is_float, strict=True)]


def _steps(s):
    return s.random.choice([0, 1, 2, 2, 3, 3, 5] if s.repeats < 8 else [1, 2])


def _count(s, most):
    """A number of steps that the data gives."""
    return f"abs({s.position(most + 1)})"


def scan(s):
    starts, carry = _carried(s)
    rows, xs = s.pick("fi", 1, lambda x: np.ndim(x) > 0 and 0 < len(x) * s.repeats <= 40)
    row, name = s.name(), s.name("step")
    body = s.inner({**carry, row: read_only(xs[0])}, len(xs))
    body.lines.append(f"{_listed(carry)} = carry")
    body.fill(s.random.randint(1, 4))
    result = f"{_listed(_next_carry(body, carry))}, {body.array()[0]}"
    call = f"fad.scan({name}, {_listed(starts)}, {rows}, reverse={s.chance(0.3)})"
    s.add(
        f"{body.function(name, ['carry', row], result)}\n{_listed(s.name() for _ in carry)}, {s.name()} = {call}"
    )


def counted_loop(s):
    (starts, carry), counter, name, steps = _carried(s), s.name("i"), s.name("step"), _steps(s)
    body = s.inner({**carry, counter: 0}, max(steps, 1))
    body.lines.append(f"{_listed(carry)} = carry")
    body.fill(s.random.randint(1, 4))
    text = body.function(name, [counter, "carry"], _listed(_next_carry(body, carry)))
    end = steps if s.chance(0.6) else _count(s, steps)
    s.add(f"{text}\n{_listed(s.name() for _ in carry)} = fad.fori_loop(0, {end}, {name}, {_listed(starts)})")


def sweep(s):
    """A loop whose whole body is one pass over its carry, with one row of another array."""
    rows, xs = s.array("f", 2)
    if not 0 < len(xs) * s.repeats <= 70:
        raise Unfit
    start, step = s.exactly(xs[0]), s.name("step")
    other = s.random.choice(["row", "row[0]", "row[::-1]", "y[::-1]", "y[0]", "np.roll(y, 1, 0)", "y.mean()"])
    new = s.random.choice(["y + row * {}", "0.5 * y + {}", "np.maximum(y, {} - row)"]).format(other)
    stacked = s.random.choice(["None", "None", "y", "(y * row).sum()"])
    text = f"def {step}(y, row):\n    return {new}, {stacked}"
    names = f"{s.name()}, {'_' if stacked == 'None' else s.name()}"
    s.add(f"{text}\n{names} = fad.scan({step}, {start}, {rows}, reverse={s.chance(0.3)})")


def while_loop(s):
    (starts, carry), counter, name, steps = _carried(s), s.name("i"), s.name("step"), _steps(s)
    body = s.inner({**carry, counter: 0}, max(steps, 1))
    body.lines.append(f"{_listed([counter, *carry])} = carry")
    body.fill(s.random.randint(1, 4))
    text = body.function(name, ["carry"], _listed([f"{counter} + 1", *_next_carry(body, carry)]))
    call = f"fad.while_loop(lambda carry: carry[0] < {_count(s, steps)}, {name}, {_listed(['0', *starts])})"
    s.add(f"{text}\n{_listed(['_', *(s.name() for _ in carry)])} = {call}")


def branch(s):
    """The operands and results are copies: plain branches could pass on aliases, which compiled ones do not."""
    starts, operands = _carried(s)
    models, texts, names = list(operands.values()), [], [s.name("branch"), s.name("branch")]
    for name in names:
        body = s.inner({key: x.copy() for key, x in operands.items()})
        body.fill(s.random.randint(0, 3))
        texts.append(body.function(name, operands, _listed(f"{body.exactly(x)}.copy()" for x in models)))
    call = f"fad.cond({s.operand(())} > 0, {', '.join(names + [f'{x}.copy()' for x in starts])})"
    s.add("\n".join([*texts, f"{_listed(s.name() for _ in models)} = {call}"]))


def _function_of(s, x, repeats=1):
    name, parameter = s.name("inner"), s.name()
    body = s.inner({parameter: read_only(x)}, repeats)
    body.fill(s.random.randint(1, 4))
    return name, body.function(name, [parameter], "{}"), body.array("f")[0]


def batch(s):
    argument, x = s.array(least_axes=1)
    axis = s.random.randrange(x.ndim)
    if not 0 < x.shape[axis] * s.repeats <= 40:
        raise Unfit
    name, text, result = _function_of(s, np.take(x, 0, axis), x.shape[axis])
    s.add(f"{text.format(result)}\n{s.name()} = fad.vmap({name}, {axis}, {-s.chance(0.3)})({argument})")


def decision(s):
    """Python asks for a value, so other arguments may need another trace."""
    if s.depth:
        raise Unfit
    name, x = s.array("f")
    forms = [f"{name} * 2 if {s.operand(())} > 0 else np.sin({s.exactly(x)})", f"{name}[{name} > 0].sum()"]
    s.define(s.random.choice(forms))


def custom_rule(s):
    """The function hides its own derivative, and its rule gives the true one. A rule covers no closure."""
    if s.repeats > 4:
        raise Unfit
    (first, x), (second, y), inner, ruled = s.array("f"), s.array("f"), s.name("inner"), s.name("ruled")
    parameters = {s.name(): read_only(x), s.name(): read_only(y)}
    body = s.inner(parameters, 2, is_closed=True)
    body.fill(s.random.randint(1, 3))
    kind, rule = s.random.choice(
        [
            ("jvp", f"lambda xs, ts: ({ruled}(*xs), fad.jvp({inner}, xs, ts)[1])"),
            ("vjp", f"lambda *xs: ({ruled}(*xs), xs), lambda xs, c: fad.vjp({inner}, *xs)[1](c)"),
        ]
    )
    lines = [
        body.function(inner, parameters, f"np.sin({body.array('f')[0]})"),
        f"{ruled} = fad.custom_{kind}(lambda x, y: fad.stop_gradient({inner}(x, y)))",
        f"{ruled}.def{kind}({rule})",
        f"{s.name()} = {ruled}({first}, {second})",
    ]
    s.add("\n".join(lines))


def derivative(s):
    if s.repeats > 4:  # as plain NumPy, each run of this statement is a trace
        raise Unfit
    argument, x = s.array("f")
    name, text, result = _function_of(s, x, 2)
    result, call = s.random.choice(
        [
            (f"np.sum(np.sin({result}))", f"fad.grad({name})({argument})"),
            (f"np.sin({result})", f"fad.jvp({name}, ({argument},), ({s.exactly(x)},))[1]"),
            (f"np.sin({result})", f"fad.checkpoint({name})({argument})"),
        ]
    )
    s.add(f"{text.format(result)}\n{s.name()} = {call}")


WEIGHTS = {
    sweep: 2,
    scan: 3,
    counted_loop: 3,
    while_loop: 2,
    branch: 3,
    batch: 3,
    derivative: 3,
    custom_rule: 2,
    decision: 1,
}
