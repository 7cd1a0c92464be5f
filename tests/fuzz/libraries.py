"""The kinds of statement that call a library: linear algebra, special functions, images, random numbers."""

import numpy as np

from tests.fuzz.scope import Unfit

# fmt: off
SPECIAL = [
    "special.erf({})", "special.erfc({})", "special.erfcx(3 * np.sin({}))", "special.erfinv(0.9 * np.sin({}))",
    "special.erfcinv(1 + 0.9 * np.sin({}))", "special.ndtr({})", "special.log_ndtr({})", "special.expit({})",
    "special.gamma(2 + np.sin({}))", "special.gammaln(abs({}) + 2.5)", "special.digamma(abs({}) + 2)",
    "special.polygamma(1, abs({}).astype(float) + 1)", "special.logit(0.5 + 0.4 * np.sin({}))",
    "special.i1(3 * np.sin({}))", "special.i0e({})", "special.i1e({})", "special.xlogy({}, abs({}) + 2)",
    "special.xlog1py({}, abs({}))", "special.i0(3 * np.sin({}))", "special.log_expit({})", "nn.relu({})", "nn.gelu({})",
]
# SciPy's compiled code has these values. u and v lie between 0.1 and 0.9, and z is u + iv.
FROM_SCIPY = [
    "special.j0({u}) + special.j1({v}) + special.y0({u}) + special.y1({v}) + special.jv(2, {u}) + special.yn(1, {v})",
    "special.k0({u}) + special.k1({v}) + special.k0e({u}) + special.k1e({v}) + special.kn(2, {u})",
    "special.yv(0.5, {u}) + special.jve(1.5, {v}) + special.yve(1, {u})",
    "special.iv({v}, {u}) + special.ive(1, {u})", "special.kv(1, {u}) + special.kve({u}, {v})",
    "special.spherical_jn(1, {u}) + special.spherical_yn(0, {v}) + special.spherical_kn(2, {u})",
    "special.gammainc({u}, {v}) + special.gammaincinv(2, {u}) + special.gammainccinv(3, {v})",
    "special.betainc(2, {u}, {v}) + special.betaincinv(2, 3, {u}) + special.betainccinv(1, 2, {v})",
    "special.stdtrit(4, {u}) + stats.t.isf({v}, 3) + stats.f.ppf({u}, 3, 4) + stats.f.isf({v}, 2, 5)",
    "stats.poisson.ppf(0.3, {u}) + stats.poisson.isf(0.3, {v})",
    "stats.binom.ppf(0.3, 9, {u}) + stats.binom.isf(0.3, 5, {v})",
    "special.expi({u}) + special.exp1({v}) + special.expn(2, {u}) + special.wrightomega({v}) + special.zeta(2 + {u})",
    "sum(special.sici({u})) + sum(special.shichi({v})) + sum(special.fresnel({u})) + sum(special.airy({v}))",
    "special.hyp0f1(2, {u}) + special.hyp1f1(1, 3, {v}) + special.hyp2f1(1, 2, 4.5, -{u}) + special.hyperu(1, 1.5, {v})",
    "special.ellipk({u}) + special.ellipkm1({v}) + special.ellipe({u}) + special.ellipkinc({u}, {v})",
    "special.ellipeinc({u}, {v}) + sum(special.ellipj({u}, {v})) + special.elliprc({u}, {v})",
    "special.elliprf({u}, {v}, 1) + special.elliprg({u}, 1, {v}) + special.elliprj({u}, 1, 2, 3)",
    "special.voigt_profile({u}, 1, {v}) + special.dawsn({u}) + special.erfi({v})",
    "np.real(special.wofz({z}) + special.dawsn({z}) + special.erfi({z}) + special.lambertw({z}))",
    "np.real(special.erf({z}) + special.erfc({z}) + special.erfcx({z}) + special.gamma({z}) + special.loggamma({z}))",
    "np.real(special.jv(1, {z}) + special.yv(1, {z}) + special.iv(1, {z}) + special.kv(1, {z}))",
    "np.real(special.jve(1, {z}) + special.yve(1, {z}) + special.ive(1, {z}) + special.kve(1, {z}))",
    "np.real(special.hankel1(0, {z}) + special.hankel2(0, {z}) + special.hankel1e(1, {z}) + special.hankel2e(1, {z}))",
    "np.real(special.spherical_yn(1, {z}) + special.spherical_kn(1, {z}) + special.expi({z}) + special.exp1({z}))",
    "np.real(sum(special.sici({z})) + sum(special.shichi({z})) + sum(special.fresnel({z})) + sum(special.airy({z})))",
    "np.real(special.hyp0f1(2, {z}) + special.hyp1f1(1, 3, {z}) + special.hyp2f1(1, 2, 4.5, -{z} / 2))",
]
ALONG_AXIS = [
    "special.logsumexp({x}, {d})", "special.softmax({x}, {d})", "nn.log_softmax({x}, {d})", "np.var({x}, {d})",
    "np.linalg.norm({x}, axis={d})", "np.median({x}, {d})", "np.nansum({x}, {d})", "np.diff({x}, axis={d})",
    "np.gradient({x}, axis={d})", "np.trapezoid({x}, axis={d})", "np.ptp({x}, {d})", "np.flip({x}, {d}).copy()",
    "np.take_along_axis({x}, np.argsort({y}, {d}, kind='stable'), {d})", "np.tensordot({x}, {y}, ({d}, {d}))",
    "np.vecdot({x}, {y}, axis={d})", "nn.layer_norm({x}, {x}.shape[{d}:])", "np.einsum('i...,i...->...', {x}, {y})",
    "np.lib.stride_tricks.sliding_window_view({x}, 2, {d}).sum(-1)", "np.polyval({y}.ravel()[:5], np.sin({x}))",
]
# Vectors are squared or multiplied in pairs, since rounding may decide their signs.
ON_SQUARE = [
    "np.linalg.solve({a}, {b})", "np.linalg.solve({a}.mT, {b})", "np.linalg.inv({a})", "np.linalg.det({a})",
    "np.linalg.slogdet({a})[1]", "np.linalg.slogdet({a})[0]", "linalg.lu_factor({a})[0]",
    "linalg.lu_solve(linalg.lu_factor({a}), {b}, trans={flag:d}, check_finite=False)",
]
ON_DOMINANT = [
    "np.linalg.cholesky({a})", "np.linalg.cholesky({a}, upper=True)", "np.linalg.eigvalsh({a})",
    "np.linalg.eigh({a}, 'UL'[{flag:d}])[1] ** 2", "linalg.eigh({a}, lower={flag})[1] ** 2",
    "linalg.solve_triangular({a}, {b}, lower={flag}, check_finite=False)",
    "linalg.solve_triangular({a}.T, {b}, lower={flag}, unit_diagonal=True, check_finite=False)",
    "linalg.solve_triangular({a}, {b}, trans=1, lower={flag}, check_finite=False)",
    "linalg.cho_solve(linalg.cho_factor({a}, {flag}), {b}, check_finite=False)",
]
ON_RECTANGULAR = [
    "np.linalg.qr({a})[0] ** 2", "np.linalg.qr({a})[1] ** 2", "np.linalg.svd({a}, compute_uv=False)",
    "np.linalg.svd({a}, full_matrices=False)[0] ** 2", "np.linalg.svd({a}, full_matrices=False)[2] ** 2",
    "np.linalg.pinv({a}.astype(float))",  # NumPy rounds the factors of a float32 matrix before it multiplies them
]
ON_NEARLY_SQUARE = ["np.linalg.qr({a}, 'complete')[0] ** 2", "np.linalg.svd({a})[0] ** 2", "np.linalg.svd({a})[2] ** 2"]
# fmt: on


def special_function(s):
    name, x = s.array("f")
    s.define(s.random.choice(SPECIAL).format(name, s.operand(x.shape)))


def function_from_scipy(s):
    name, x = s.array("f")
    if x.size > 500:  # a call may take microseconds
        raise Unfit
    u, v = (f"(0.5 + 0.4 * np.sin(np.nan_to_num({a}, posinf=1, neginf=1)))" for a in (name, s.exactly(x)))
    s.define(s.random.choice(FROM_SCIPY).format(u=u, v=v, z=f"({u} + 1j * {v})"))


def composite(s):
    name, x = s.array("f", 1)
    axis = s.random.randrange(x.ndim)
    if not x.size or (x.size // x.shape[axis]) ** 2 > 10**7:
        raise Unfit
    s.define(s.random.choice(ALONG_AXIS).format(x=name, y=s.exactly(x), d=axis))


def _extent(s, most):
    return s.random.choice([n for n in s.extents if 0 < n <= most] or range(1, min(most, 7)))


def _well_conditioned(s, front, m, n, dtype):
    """Matrices whose singular values, and each triangle's eigenvalues, stay apart and lie between 0.5 and 2.5."""
    shape, k = (*front, m, n), min(m, n)
    noise = f"np.sin(np.nan_to_num({s.filled(shape, dtype)}, posinf=1, neginf=-1)) * {0.3 / (k * max(m, n))}"
    return f"{noise} + (np.eye({m}, {n}) * (1 + np.arange({n}) / {k})).astype('{dtype}')"


def linear_algebra(s):
    """The matrix and its use are one statement, so that no update comes between them."""
    forms = s.random.choice([ON_SQUARE] * 3 + [ON_DOMINANT] * 3 + [ON_RECTANGULAR] * 2 + [ON_NEARLY_SQUARE])
    form, m = s.random.choice(forms), _extent(s, 33) if s.chance(0.6) else s.random.randint(1, 5)
    n = _extent(s, 33) if forms is ON_RECTANGULAR else m
    if forms is ON_NEARLY_SQUARE:  # one vector that completes a basis has a derivative, and two have none
        m, n = s.random.choice([(m + 1, m), (m, m + 1)])
    # SciPy's own float32 routines round far more than fad's, which work in float64.
    is_numpy = form.startswith("np.")
    dtype = s.array("f")[1].dtype if is_numpy else np.dtype(float)
    front = tuple(_extent(s, 9) for _ in range(s.random.choice([0, 0, 1, 1, 2]) * is_numpy))
    matrix, name = _well_conditioned(s, front, m, n, dtype), s.name()
    if forms is ON_SQUARE:
        matrix = f"np.roll({matrix}, {s.random.randrange(m)}, -2)"  # so that rows are exchanged
    columns = s.random.choice([(), (1,), (_extent(s, 65),), (_extent(s, 65),)])
    sides = s.exactly(np.empty((*s.random.choice([front, ()]), m, *columns) if columns else m, dtype))
    s.add(f"{name} = {matrix}\n{s.name()} = {form.format(a=name, b=sides, flag=s.chance(0.5))}")


def _images(s, channels):
    dtype = s.array("f")[1].dtype
    return s.filled((_extent(s, 9), channels, _extent(s, 33), _extent(s, 65)), dtype), dtype


def _pair(s, *choices):
    return s.random.choice(choices), s.random.choice(choices)


def convolution(s):
    groups, inputs, outputs = s.random.choice([1, 1, 2, 3]), _extent(s, 9), _extent(s, 17)
    images, dtype = _images(s, groups * inputs)
    weights = s.filled((groups * outputs, inputs, *_pair(s, 1, 2, 3, 3, 5)), dtype)
    bias = s.filled((groups * outputs,), dtype) if s.chance(0.5) else None
    slide = f"{_pair(s, 1, 1, 2, 3)}, {_pair(s, 0, 1, 2, 4)}, {_pair(s, 1, 1, 1, 2)}"
    s.define(f"nn.conv2d({images}, {weights}, {bias}, {slide}, {groups})")


def pooling(s):
    name, x = s.array("f")
    images = name if x.ndim in (3, 4) else _images(s, _extent(s, 9))[0]
    images = f"nn.relu({images})" if s.chance(0.2) else images
    size = _pair(s, 1, 2, 2, 3, 4)
    padding = tuple(s.random.randint(0, n // 2) for n in size)
    stride = s.random.choice([None, _pair(s, 1, 2, 3)])
    s.define(f"nn.{s.random.choice(['max', 'max', 'avg'])}_pool2d({images}, {size}, {stride}, {padding})")


def sliding_product(s):
    first, second = (f"{s.array('f', 1)[0]}.flatten()[:{s.random.choice([3, 9, 40, 600])}]" for _ in range(2))
    mode = s.random.choice(["full", "same", "valid"])
    s.define(f"np.{s.random.choice(['convolve', 'correlate'])}({first}, {second}, '{mode}')")


def look_up(s):
    (name, x), count = s.array("f", 1), _extent(s, 65)
    if not x.size:
        raise Unfit
    knots, table = f"np.linspace(-2, 2, {count})", s.filled((count,), x.dtype)
    forms = [
        f"np.interp(np.nan_to_num({name}), {knots}, np.nan_to_num(np.sin({table})))",
        f"np.searchsorted({knots}, {name})",
        f"np.bincount(abs({s.position(count, (x.size,))}) % {count}, {name}.flatten(), {count})",
    ]
    if x.ndim == 2:
        forms += [f"nn.embedding(abs({s.position(len(x), (count,))}) % {len(x)}, {name})"]
        forms += [f"nn.cross_entropy({name}, abs({s.position(x.shape[1], x.shape[:1])}) % {x.shape[1]})"]
    s.define(s.random.choice(forms))


def top_k(s):
    name, x = s.array("f", 1)
    if x.size < 16:
        raise Unfit
    count = s.random.choice([1, 2])
    ends = [f"{count - 1})[:{count}]", f"-{count})[-{count}:]"]
    s.define(f"np.sort(np.partition({name}.flatten(), {s.random.choice(ends)})")


def random_numbers(s):
    name, x = s.array("f")
    key = f"random.key({s.position(99)})"
    key = f"random.split({key}, 3)[1]" if s.chance(0.3) else key
    forms = [
        f"random.bits({key}, {x.shape}, 'uint32')",
        f"random.uniform({key}, {x.shape}, '{x.dtype}') * {name}",
        f"random.normal({key}, {x.shape}, '{x.dtype}') + {name}",
        f"nn.dropout({name}, 0.3, key={key})",
        f"random.permutation({key}, {name})" if x.ndim else f"random.bernoulli({key}, 0.5)",
    ]
    s.define(s.random.choice(forms))


WEIGHTS = {
    special_function: 5,
    function_from_scipy: 1,
    composite: 6,
    linear_algebra: 6,
    convolution: 3,
    pooling: 3,
    sliding_product: 2,
    look_up: 2,
    top_k: 1,
    random_numbers: 2,
}
