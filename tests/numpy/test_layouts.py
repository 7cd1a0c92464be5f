"""Memory order and strides, and which results are views, are as in NumPy."""

import pytest

from tests.support import bodies

pytestmark = pytest.mark.filterwarnings("error::fad.PerformanceWarning")


LAYOUTS = """
return m.ravel("f"), m.reshape(4, 3, order="f"), m.ravel(None), np.exp(m, order=None)
return m.T.ravel("K"), m.T.ravel("A"), m[::-1].T.ravel("K"), np.eye(3, 4, order="F").ravel("K") * v[0]
a = np.zeros((3, 4), order="F"); a[:] = m; a.ravel()[1] = 9; a.T.ravel()[2] = 8; return a, a.ravel("K")
a = np.add(m.T, 1, order="C"); b = np.add(m, 1, order="F"); a.ravel()[1] = b.ravel()[1] = 9; return a, b
a = m.T @ m; a.ravel()[::5] += v; return a
a = np.linalg.matrix_power(m[:, :3], 1); a *= 2; return a
a = np.float64(v); a[0] = 3; return a
a = b = copy.copy(v[0]); a += 1; return a, b
a = b = np.tensordot(v, v, 1); a += 1; return b, np.squeeze(v[0]), np.flip(v[0]), v[0].reshape(())
return as_strided(m[1], (2, 3), (-16, m.strides[0] // 4)) * 1, as_strided(v, (2, 2)) * 1
as_strided(m, (3,), (40,))[:] *= 2; return m
"""


@pytest.mark.parametrize("body", LAYOUTS.strip().splitlines())
def test_values_and_gradients(body):
    bodies.check_with_gradient(body)


def test_layouts_in_native_code():
    lines = LAYOUTS.strip().splitlines()
    for body in (lines[2], lines[9], lines[10]):
        bodies.check(body, "cpu")
