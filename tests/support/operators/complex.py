"""Operations on complex numbers that are spelled alike in NumPy and torch, whose module is the first argument."""

import zlib

import numpy as np

from tests.support.complex import draw

UNARY = (
    "sqrt exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh tanh arcsin arccos arctan arcsinh arccosh"
)
UNARY += " arctanh reciprocal square abs angle conj real imag sum prod mean"
VECTOR, SQUARE, TALL = (4,), (3, 3), (3, 2)


def _hermitian_function(xp, a):
    w, v = xp.linalg.eigh(a + a.conj().T)
    return (v * xp.exp(1j * w)) @ v.conj().T


def _polar_factor(xp, a):
    u, s, vt = xp.linalg.svd(a, full_matrices=False)
    return u @ vt * s[0]


BESIDE_TORCH = {
    **{name: (lambda xp, z, name=name: getattr(xp, name)(z), VECTOR) for name in UNARY.split()},
    "arithmetic": (lambda xp, a, b: a * b - a / b + a**b + b**-3, VECTOR, VECTOR),
    "with reals": (lambda xp, a, b: xp.where(a.real > 0, a * b.real, 1j * b.imag), VECTOR, VECTOR),
    "cumprod": (lambda xp, z: xp.cumprod(z, 0), VECTOR),
    "matmul": (lambda xp, a, b: a @ b, SQUARE, TALL),
    "vdot": (lambda xp, a, b: xp.vdot(a, b), VECTOR, VECTOR),
    "norm": (lambda xp, a: xp.linalg.norm(a), TALL),
    "solve": (lambda xp, a, b: xp.linalg.solve(a, b), SQUARE, TALL),
    "det": (lambda xp, a: xp.linalg.det(a) + xp.linalg.slogdet(a)[0], SQUARE),
    "cholesky": (lambda xp, a: xp.linalg.cholesky(a @ a.conj().T), SQUARE),
    "qr": (lambda xp, a: xp.linalg.qr(a)[0] + xp.linalg.qr(a)[1][0], TALL),
    "eigh": (_hermitian_function, SQUARE),
    "svd": (_polar_factor, TALL),
    "pinv": (lambda xp, a: xp.linalg.pinv(a), TALL),
    "eigvals": (lambda xp, a: xp.linalg.eigvals(a), SQUARE),
    "fft2": (lambda xp, z: xp.fft.fft2(z, (4, 2)), SQUARE),
    "rfft": (lambda xp, z: xp.fft.rfft(z.real, norm="ortho"), VECTOR),
    "irfft": (lambda xp, z: xp.fft.irfft(z) + xp.fft.irfft(z, 7)[1:], VECTOR),
    "hfft": (lambda xp, z: xp.fft.hfft(z), VECTOR),
}


def arguments_for(name):
    random = np.random.default_rng(zlib.crc32(name.encode()))
    return [draw(random, *shape) for shape in BESIDE_TORCH[name][1:]]
