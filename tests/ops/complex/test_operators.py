"""The rows of the operator table that NumPy takes complex numbers for: values, derivatives and torch's gradients."""

import functools
import json
import pathlib
import warnings

import numpy as np
import pytest

import fad
from tests.support.complex import assert_close, assert_gradient, assert_higher_orders, assert_same_values
from tests.support.cuda import case
from tests.support.operators.complex import BESIDE_TORCH, arguments_for
from tests.support.operators.table import ROWS

pytestmark = pytest.mark.usefixtures("guard_bytes")
REFUSED = {
    "Carlson's",
    "maximum.at",
    "error functions",
    "wide svd",
    "tall qr",
}  # the last two complete a basis
UNBATCHED = {"gradient", "vander"}  # their values decide on a formula, or on a dtype


def complex_arguments(row, dtype=np.complex128):
    pairs = zip(row.arguments(), row.arguments(seed=5), strict=True)
    return [np.asarray(x + 0.5j * y, dtype) for x, y in pairs]


@functools.cache
def has_complex_form(row):
    """Whether the plain function takes complex numbers without dropping their imaginary parts."""
    with (
        warnings.catch_warnings(action="error", category=np.exceptions.ComplexWarning),
        np.errstate(all="ignore"),
    ):
        try:
            return bool(np.isfinite(row.function(*complex_arguments(row))).all())
        except (TypeError, ValueError, np.exceptions.ComplexWarning):
            return False


def usable(row):
    if not has_complex_form(row) or row.name in REFUSED:
        pytest.skip("for real numbers only")
    return row.function, complex_arguments(row)


def each_row(every):
    """All rows in an exhaustive run, and else one in `every`."""
    cases = [
        pytest.param(row, id=row.name, marks=case(always=k % every == 0).marks) for k, row in enumerate(ROWS)
    ]
    return pytest.mark.parametrize("row", cases)


@each_row(4)
def test_values_and_gradients(row):
    function, arguments = usable(row)
    assert_same_values(function, arguments)
    assert_same_values(function, complex_arguments(row, np.complex64), tolerance=2e-4)
    assert_gradient(function, arguments)


@each_row(16)
def test_forward_mode_second_order_and_batches(row):
    assert_higher_orders(*usable(row), tolerance=1e-5, batches=row.name not in UNBATCHED)


@each_row(40)
def test_compiled(row):
    assert_gradient(*usable(row), "cpu")


@pytest.mark.parametrize("row", [row for row in ROWS if row.name in REFUSED], ids=lambda row: row.name)
def test_the_other_rows_refuse(row):
    with pytest.raises(fad.UnsupportedError):
        assert_gradient(row.function, complex_arguments(row))


@pytest.mark.parametrize("name", BESIDE_TORCH)
def test_gradients_are_torchs(name):
    recorded = json.loads((pathlib.Path(__file__).parents[2] / "data/torch_complex.json").read_text())[name]
    arguments = arguments_for(name)
    loss = lambda *args: abs(BESIDE_TORCH[name][0](np, *args) + 1).sum()
    gradients = fad.grad(loss, tuple(range(len(arguments))), backend="numpy")(*arguments)
    assert_close([g.ravel() for g in gradients], [np.array(g) @ [1, 1j] for g in recorded], 1e-9)
