"""The operator table's rows for NumPy's composite functions. Related functions share a row."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

GAPS = np.array([[0, np.nan, 0, 0, 0], [0, 0, 0, 0, 0], [np.nan, 0, 0, np.nan, 0]], np.float32)
LABELS = np.array([2, 0, 2, 4, 0, 2, 1])


def joined(*parts):
    return np.concatenate([np.ravel(part) for part in parts])


def filled(x, v):
    a, b = x * 1, x * 2
    np.fill_diagonal(a, v)
    np.fill_diagonal(b, v[0])
    a.flat[1::7] += v[1]
    np.einsum("ii->i", b)[1:] *= v[1:]
    return a * b


def written(x, v):
    y = x * 1
    np.put(y, [3, 7, 3], v[:2])
    np.putmask(y, x > 1, v)
    np.place(y, x < -1, v)
    np.copyto(y, v[:, None], where=abs(x) < 0.3)
    np.put_along_axis(y, np.argmin(x, axis=1, keepdims=True), v[:, None], 1)
    return y * x


def greatest_at(x, v):
    y = x * 1
    np.maximum.at(y, LABELS, v)
    return y * x


def sorted_in_place(x):
    y = x * x
    y[:, 1:].sort(axis=0)
    return y * x


def split(x):
    (a, b), (c, d, e) = np.split(x, 2), np.array_split(x, 3, axis=1)
    return joined(a * b, c[:, 1:] * d * e, np.hsplit(x, [2])[0] * np.unstack(x, axis=1)[0][:, None])


def rows(row):
    positive = {"low": 0.2, "high": 3.0}
    return [
        row("fmax and fmin", lambda x, y: np.fmax(x + GAPS, y) * np.fmin(y, x + GAPS), (3, 5), (5,)),
        row("logaddexp2", np.logaddexp2, (5, 1), (7,)),
        row("heaviside", lambda x, y: np.heaviside(np.fix(x), y) * x, (9,), (9,)),
        row("ldexp and frexp", lambda x: np.ldexp(x, LABELS) * np.frexp(x)[0] * np.modf(x)[0], (7,)),
        row("nextafter", lambda x: np.nextafter(x, 0) * x + np.spacing(x), (7,)),
        row("sinc and i0", lambda x: np.sinc(x) * np.i0(x), (13,)),
        row("nan_to_num", lambda x: np.nan_to_num(x + GAPS, nan=x[1, 1]) * np.real(x) + x.imag, (3, 5)),
        row(
            "select and choose",
            lambda x: np.select([x > 1, x > 0], [x * x, -x], 2) * np.choose(LABELS, [x, 1, x * x, 2, -x]),
            (7,),
        ),
        row("logaddexp.reduce", lambda x: np.logaddexp.reduce(x, axis=1), (3, 6)),
        row("other folds", lambda x: np.hypot.reduce(x) * np.subtract.reduce(x), (5, 3)),
        row("logaddexp.accumulate", np.logaddexp.accumulate, (6,)),
        row("maximum.at", greatest_at, (5,), (7,)),
        row("reduceat", lambda x: np.add.reduceat(x * x, [0, 3, 2, 5]), (7, 2)),
        row("cumulative_sum", lambda x: np.cumulative_sum(x * x, include_initial=True) * np.ptp(x), (7,)),
        row("var and std", lambda x: x.var(axis=0) * np.std(x, ddof=1), (6, 5)),
        row("average", lambda x, w: np.average(x, axis=1, weights=w), (3, 6), (6,), **positive),
        row("cov", lambda x: np.cov(x) * np.corrcoef(x.T, rowvar=False), (3, 7)),
        row(
            "nan sums",
            lambda x: np.nansum(x + GAPS, 0) * np.nanmean(x + GAPS) + np.nanstd(x + GAPS, 0),
            (3, 5),
        ),
        row("nan extremes", lambda x: np.nanmax(x + GAPS, 0) * np.nanmedian(x + GAPS, 0), (3, 5)),
        row("bincount", lambda w: np.bincount(LABELS, w * w, minlength=6), (7,)),
        row("histogram", lambda x: np.histogram(x, [-2, -1, 0.5, 2], weights=x * x)[0], (11,)),
        row("sort", lambda x: np.sort(x) * np.take_along_axis(x, np.argsort(-x, axis=0), 0), (3, 6)),
        row("sort in place", sorted_in_place, (5, 3)),
        row("median", lambda x: np.median(x, axis=0) * np.median(x), (5, 6)),
        row("quantile", lambda x, q: np.quantile(x, q, axis=1), (3, 7), (2,), low=0.05, high=0.95),
        row("searchsorted", lambda x, v: x[np.searchsorted(np.sort(x)[1:], v)] * v, (7,), (5,)),
        row("interp", lambda x, xp, fp: np.interp(x, np.cumsum(xp * xp) / 3 - 1.5, fp), (11,), (6,), (6,)),
        row("diff", lambda x: np.diff(x * x, 2, axis=0, prepend=x[1, 1]), (6, 5)),
        row(
            "gradient",
            lambda f, h: np.gradient(f, np.cumsum(h), edge_order=2) * np.gradient(f, h[0]),
            (7,),
            (7,),
            **positive,
        ),
        row("trapezoid", lambda y, x: np.trapezoid(y, x) * np.trapezoid(y, dx=x[0]), (3, 7), (7,)),
        row("unwrap", lambda x: np.unwrap(4 * x) * x, (9,)),
        row("convolve", lambda x, v: joined(np.convolve(x, v), np.convolve(v[:3], x, "same")), (19,), (6,)),
        row("correlate", lambda x, v: joined(np.correlate(x, v), np.correlate(v, x, "same")), (13,), (6,)),
        row("polyval", lambda p, x: np.polyval(np.polyder(np.polyint(p, 2)), x), (4,), (7,)),
        row("vander", lambda x: np.vander(x, 5) * np.poly(x[:4]), (6,)),
        row(
            "einsum chain",
            lambda a, b, c: np.einsum("bij,jk,bkl->lbi", a, b, c),
            (2, 5, 6),
            (6, 5),
            (2, 5, 3),
        ),
        row("einsum diagonal", lambda a, v: np.einsum("iij,...j->...i", a, v), (5, 5, 3), (2, 3)),
        row("tensordot", lambda a, b: np.tensordot(a, b, ([2, 0], [0, 1])), (2, 5, 3), (3, 2, 6)),
        row("inner and outer", lambda a, v: np.outer(np.inner(a, v), v) * np.vdot(a, a), (3, 5), (5,)),
        row("vecdot", lambda a, v: np.vecdot(a, v[:, None], axis=0), (5, 3), (5,)),
        row("kron", np.kron, (2, 3), (3, 5)),
        row("cross", np.cross, (7, 3), (3,)),
        row("diagonals", lambda x: np.diag(np.diag(x, 1), -1) * np.trace(x) + x.diagonal()[1], (5, 6)),
        row("triangles", lambda x: np.tril(x * x, -1) + np.triu(x, 2), (2, 5, 6)),
        row("fill_diagonal", filled, (5, 5), (5,)),
        row("put and copyto", written, (3, 5), (3,)),
        row("linspace", lambda a, b: np.linspace(a, b, 6) * np.logspace(b, a, 6), (3,), ()),
        row("geomspace", lambda a, b: np.geomspace(a, b, 6), (), (), **positive),
        row("meshgrid", lambda x, y: np.multiply(*np.meshgrid(x, y)), (5,), (6,)),
        row(
            "stacking",
            lambda a, v: np.vstack([np.column_stack([a, v]), np.hstack([v[:3], v[4]])]) ** 2,
            (5, 3),
            (5,),
        ),
        row("block", lambda a, v: np.block([[a, v[:, None]], [v, v[0]]]) ** 2, (5, 5), (5,)),
        row("split", split, (6, 7)),
        row("insert and delete", lambda x: np.insert(np.delete(x, [1, 4]), 2, x[:3]) * np.append(x, 1), (7,)),
        row("tile and repeat", lambda x: np.tile(x, (2, 1)) * x.repeat(2, axis=0), (3, 5)),
        row("uneven repeat", lambda x: np.repeat(x, LABELS) * np.resize(x, 11), (7,)),
        row("roll", lambda x: np.roll(x, (1, -2), (0, 1)) * np.roll(x, 3), (5, 7)),
        row(
            "pad", lambda x: np.pad(x, (1, 2), constant_values=x[0, 0]) * np.pad(x, (2, 1), "reflect"), (3, 5)
        ),
        row("rot90", lambda x: np.rot90(x) * np.fliplr(x.T) * np.flipud(x.T), (3, 5)),
        row("sliding windows", lambda x: (sliding_window_view(x, 5) ** 2).sum(-1), (19,)),
        row("apply_along_axis", lambda x: np.apply_along_axis(lambda v: v[:2] * v.sum(), 0, x), (5, 3)),
    ]
