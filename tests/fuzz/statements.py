"""The kinds of statement that are plain NumPy: arithmetic, views, reductions, products and updates."""

import contextlib
import math

import numpy as np

from tests.fuzz.scope import Unfit, read_only

# fmt: off
UNARY = [
    "-{}", "{} * 0.5", "{} + 1", "{} ** 2", "abs({})", "np.tanh({})", "np.sin({})", "np.cos({})", "{}.copy()",
    "np.exp(-abs({}))", "np.log1p({} ** 2)", "np.sqrt({} ** 2 + 1)", "1 / (2 + {} ** 2)", "np.maximum({}, 0)",
    "np.clip({}, -0.5, 1)",
]
RARE_UNARY = [
    "np.exp(np.tanh({}))", "np.expm1(np.sin({}))", "np.log(abs({}) + 1)", "np.floor({})", "np.ceil({})", "np.rint({})",
    "np.trunc({})", "np.sign({})", "np.arctan({})", "np.arcsinh({})", "np.cbrt({} ** 2 + 1)", "np.isnan({})",
    "np.isfinite({})", "(abs({}) + 1) ** -1.5", "np.log2(abs({}) + 1)", "np.cosh(np.sin({}))", "np.zeros_like({})",
    "np.signbit({})", "np.exp2(np.sin({}))", "np.log10(abs({}) + 1)", "np.tan(np.sin({}))", "np.arcsin(np.sin({}) / 2)",
    "np.arccos(np.sin({}) / 2)", "np.sinh(np.sin({}))", "np.arccosh(abs({}) + 2)", "np.arctanh(np.sin({}) / 2)",
    "{} ** 3", "np.nan_to_num({}, posinf=2, neginf=-2)", "np.nextafter({}, 9)",
]
BINARY = [
    "{} + {}", "{} - {}", "{} * {}", "{} + {}", "{} - {}", "{} * {}", "{} / (1 + {} ** 2)", "np.maximum({}, {})",
    "np.minimum({}, {})",
]
RARE_BINARY = [
    "{} > {}", "{} <= {}", "{} != {}", "np.logaddexp({}, {})", "np.logaddexp2({}, {})", "np.hypot({}, abs({}) + 1)",
    "np.arctan2({}, abs({}) + 1)", "{} % (abs({}) + 1)", "{} // (abs({}) + 1)", "np.fmod({}, abs({}) + 1)",
    "(abs({}) + 1) ** np.sin({} + 0.5)", "np.copysign({}, {} + 0.5)", "np.fmax({}, {})",
]
ON_INTEGERS = [
    "{} + {}", "{} * {}", "{} - {}", "{} // {}", "{} % {}", "{} & {}", "{} | {}", "{} ^ {}", "{} << ({} & 7)",
    "{} >> ({} & 7)", "{} == {}", "{} < {}", "np.maximum({}, {})", "~{} + {}", "np.fmod({}, {})", "{} ** ({} & 3)",
]
DTYPES = ["float64", "float32", "int64", "int32", "int16", "int8", "uint8", "uint16", "uint32", "uint64", "bool"]
# fmt: on


def unary(s):
    s.define(s.random.choice(UNARY if s.chance(0.7) else RARE_UNARY).format(s.array("f")[0]))


def binary(s):
    name, x = s.array("f")
    operands = [name, s.operand(x.shape, "f" if s.chance(0.85) else "fiub")]
    s.define(s.random.choice(BINARY if s.chance(0.7) else RARE_BINARY).format(*s.random.sample(operands, 2)))


def on_integers(s):
    name, x = s.array("iub")
    s.define(s.random.choice(ON_INTEGERS).format(name, s.operand(x.shape, "iub")))


def select(s):
    name, x = s.array()
    s.define(f"np.where({s.operand(x.shape)} > 0.1, {name}, {s.operand(x.shape, x.dtype.kind)})")


def cast(s):
    (name, x), dtype = s.array(), s.random.choice(DTYPES)
    if x.dtype.kind == "f" and np.dtype(dtype).kind in "iu":  # out of range, the conversion is undefined
        name = f"np.where(abs({name}) < 9, abs({name}) * 9, 1)[()]"
    s.define(f"{name}.astype('{dtype}')")


def convert(s):
    """An assignment that changes the dtype."""
    name, x = s.pick("fiub", 1, lambda x: np.ndim(x) and x.flags.writeable)
    key = s.key(x, fancy=False)
    value = s.operand(np.shape(s.evaluate(f"{name}[{key}]")), "fiub" if x.dtype.kind in "fb" else "iub")
    s.add(f"{name}[{key}] = {value}.copy()")


def outer(s):
    (first, x), (second, _) = s.array("f", 1), s.array("f", 1)
    line = f"{second}[{'0, ' * (s.values[second].ndim - 1)}:]"
    s.define(f"{first}[..., None] {s.random.choice('+-*')} {line}" if x.ndim < 3 else f"{first}[0]")


def view(s):
    name, x = s.array(least_axes=1)
    order = tuple(s.random.sample(range(x.ndim), x.ndim))
    factor = s.random.choice([n for n in range(1, 40) if x.size % n == 0])
    forms = [
        *[f"{name}[{s.key(x, fancy=False)}]"] * 4,
        f"{name}.transpose({order})",
        f"{name}.transpose({order}).copy().reshape({factor}, {x.size // factor})",
        f"{name}.reshape({x.size // factor}, {factor})",
        f"{name}.ravel()",
        f"np.broadcast_to({name}, {(s.random.choice(s.extents), *x.shape)})",
        f"np.diagonal({name})",
    ]
    new = s.define(s.random.choice(forms))
    # Whether a reshape copies depends on a layout, so it gives no way to write where that is refused.
    if not s.values[name].flags.writeable:
        s.values[new] = read_only(s.values[new])


def stencil(s):
    name, x = s.array("f", 1)
    axis, gap = s.random.randrange(x.ndim), s.random.choice([1, 1, 2, 3])
    front = ":, " * axis
    s.define(f"{name}[{front}{gap}:] {s.random.choice('+-*')} {name}[{front}:-{gap}]")


def join(s):
    name, x = s.array(least_axes=1)
    axis, other = s.random.randrange(x.ndim), s.exactly(x)
    part = f"{other}[{':, ' * axis}{s.span(x.shape[axis])}]"
    widths = [(s.random.randrange(3), s.random.randrange(3)) for _ in x.shape]
    forms = [
        f"np.concatenate([{name}, {part}], {axis})",
        f"np.concatenate([{part}, {name}, {other}], {axis})",
        f"np.stack([{name}, {other}], {s.random.randrange(x.ndim + 1)})",
        f"np.pad({name}, {widths}, '{s.random.choice(['constant', 'constant', 'edge', 'wrap'])}')",
        f"np.roll({name}, {s.random.randint(-3, 3)}, {axis})",
        f"np.repeat({name}, 2, {axis})",
        f"np.tile({name}, 2)",
        f"np.tril({name})",
    ]
    s.define(s.random.choice(forms))


def reduce(s):
    name, x = s.array(least_axes=1)
    axes = tuple(s.random.sample(range(x.ndim), s.random.choice([1, s.random.randint(1, x.ndim)])))
    how = f"{axes}, keepdims={s.chance(0.5)}"
    forms = [f"{name}.{kind}({how})" for kind in ("sum", "sum", "max", "min")]
    forms += [f"({name} > 0).{s.random.choice(['any', 'all', 'sum'])}({how})"]
    if x.dtype.kind == "f" and x.size:
        forms += [f"{name}.mean({how})", f"(1 + np.sin({name}) / 16).prod({how})"]
        forms += [f"{name} - {name}.{kind}({axes}, keepdims=True)" for kind in ("mean", "max")]
    s.define(s.random.choice(forms))


def along_axis(s):
    name, x = s.array(least_axes=1)
    forms = ["np.cumsum({}, {})"] * 3 + [
        "np.maximum.accumulate({}, {})",
        "np.minimum.accumulate({}, {})",
        "np.argmax({}, {})",
        "np.sort({}, {})",
    ]
    forms += ["np.argsort({}, {}, kind='stable')"] + ["np.cumprod(np.cos({}), {})"] * (x.dtype.kind == "f")
    s.define(s.random.choice(forms).format(name, s.random.randrange(x.ndim)))


def product(s):
    name, x = s.array("f" if s.chance(0.9) else "iub", 1)
    columns = s.random.choice([(), (s.random.choice(s.extents),)])
    other = s.exactly(np.empty((x.shape[-1], *columns), x.dtype))
    forms = [f"{name} @ {other}"] * 2 + [f"{name} @ np.swapaxes({name}, -1, -2)"] * (x.ndim > 1)
    if x.ndim == 3 and columns:
        forms += [f"{name} @ {s.exactly(np.empty((len(x), x.shape[-1], *columns), x.dtype))}"] * 4
    text = s.random.choice(forms)
    if s.chance(0.3):
        with contextlib.suppress(ValueError):
            text = f"{s.operand(np.shape(s.evaluate(text)))} + {text}"
    s.define(text)


def gather(s):
    name, x = s.array(least_axes=1)
    s.define(f"{name}[{s.key(x, fancy=True)}]")


def create(s):
    shape = tuple(s.random.choice(s.extents) for _ in range(s.random.randint(1, 2)))
    forms = [f"np.zeros({shape})", f"np.full({shape}, 0.5, 'float32')", f"np.eye({shape[0]})"]
    s.define(s.random.choice([*forms, f"np.sin(np.arange({math.prod(shape)}.0)).reshape({shape})"]))


def update(s):
    name, x = s.pick("f" if s.chance(0.85) else "iu", 1, lambda x: np.ndim(x) and x.flags.writeable)
    is_fancy = s.chance(0.4)
    key = s.key(x, is_fancy)
    shape = np.shape(s.evaluate(f"{name}[{key}]"))
    if math.prod(shape) > 40_000:
        raise Unfit
    value = s.operand(shape, x.dtype.kind)
    # NumPy does not always guard an assignment against overlap with its own target.
    value = s.random.choice([f"{value}.copy()", f"{value} * 2"])
    forms = [f"{name}[{key}] {sign} {value}" for sign in ("=", "=", "+=", "+=", "-=", "*=")]
    forms += [f"np.add.at({name}, np.s_[{key}], {value})"] * 4 * is_fancy
    forms += [f"np.maximum.at({name}, np.s_[{key}], {value})"] * is_fancy
    forms += [f"{name} {s.random.choice('+-*')}= {s.operand(x.shape, x.dtype.kind)}"] * 2
    forms += [f"{name}[{name} > 0.3] = 0"]
    s.add(s.random.choice(forms))


WEIGHTS = {
    unary: 10,
    binary: 16,
    on_integers: 2,
    select: 3,
    cast: 2,
    convert: 3,
    outer: 3,
    view: 9,
    stencil: 4,
    join: 5,
    reduce: 10,
    along_axis: 4,
    product: 5,
    gather: 5,
    create: 2,
    update: 16,
}
