"""What differs between versions of Python: their instructions, lazy imports, and the refusal of newer ones."""

import dis
import subprocess
import sys

import numpy as np
import pytest

import fad
from fad import versions
from fad.capture.bytecode import opcodes
from tests.support.subprocesses import run

pytestmark = pytest.mark.filterwarnings("error::fad.PerformanceWarning")
has_lazy_imports = pytest.mark.skipif(sys.version_info < (3, 15), reason="needs Python 3.15")


def test_a_newer_python_is_refused_at_import():
    major, minor = versions.NEWEST
    script = f"import sys; sys.version_info = ({major}, {minor + 1}, 0); import fad"
    errors = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert f"ImportError: fad does not run on CPython {major}.{minor + 1}" in errors


def test_every_instruction_that_a_function_can_hold_is_known():
    never_in_a_function = {"IMPORT_STAR", "PRINT_EXPR"}
    internal = {
        "CACHE",
        "ENTER_EXECUTOR",
        "EXIT_INIT_CHECK",
        "EXTENDED_ARG",
        "INTERPRETER_EXIT",
        "RESERVED",
        "TRACE_RECORD",
    }
    real = {name for name, code in dis.opmap.items() if code < 256 and not name.startswith("INSTRUMENTED_")}
    assert real - opcodes.KNOWN - never_in_a_function - internal == set()


def test_an_unknown_instruction_is_refused(monkeypatch):
    monkeypatch.setattr(opcodes, "KNOWN", opcodes.KNOWN - {"UNARY_INVERT"})

    def flipped(x):
        return [~item for item in x]

    with pytest.raises(fad.UnsupportedError, match=r"instruction UNARY_INVERT[\s\S]*return \[~item"):
        fad.jit(flipped)(np.arange(2))


@pytest.mark.parametrize("key", [-1, None, "", True])
def test_an_entry_under_a_common_constant_is_read_alone(key):
    """Python 3.15 loads these by an instruction of their own."""
    namespace = {"table": {key: 2.0}}
    scaled = fad.jit(eval(f"lambda x: x * table[{key!r}]", namespace), backend="numpy")
    for n in range(3):
        namespace["table"][f"other {n}"] = 0.0
        assert scaled(3.0) == 6
    assert scaled.cache_info().traces == 1


@has_lazy_imports
@pytest.mark.parametrize(("keyword", "mode"), [("lazy ", "normal"), ("", "all")])
def test_lazy_imports_that_are_first_used_in_a_trace(tmp_path, keyword, mode):
    (tmp_path / "kit").mkdir()
    files = {
        "kit/__init__.py": "",
        "kit/tools.py": f"{keyword}from rates import RATE\n{keyword}from math import sin\ndef wave(x): return sin(x)",
        "rates.py": "import numpy as np, fad\nRATE = 3.0\nONES = fad.jit(np.cos)(np.zeros(2))",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    script = f"""
        {keyword}import kit.tools, warnings
        {keyword}from scipy.special import erf, eval_legendre
        {keyword}from rates import ONES

        warnings.simplefilter("error", fad.PerformanceWarning)
        loop = lambda x: fad.fori_loop(0, 1, lambda i, x: x * ONES.sum(), x)
        slope = fad.grad(lambda x: loop(x) + kit.tools.RATE * kit.tools.wave(x) + erf(x) + eval_legendre(2, x))
        assert "rates" not in sys.modules
        assert np.isclose(slope(0.0), 2 + 3 + 2 / np.sqrt(np.pi))
        kit.tools.RATE = 5.0
        assert np.isclose(slope(0.0), 2 + 5 + 2 / np.sqrt(np.pi))
        print(slope.cache_info().traces, type(ONES).__name__, sys.get_lazy_imports())
    """
    assert run(tmp_path, script, PYTHON_LAZY_IMPORTS=mode) == f"1 ndarray {mode}"
