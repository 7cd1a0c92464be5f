"""A short run of random programs, and tests of their generator and judge. docs/testing.md has the long run."""

import importlib
import inspect
import itertools
import pkgutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import Phase, given, note, settings
from hypothesis import strategies as st

import fad
import fad.solvers
from fad.ops.elementwise import ROWS
from fad.tape import Primitive
from fad.transforms import simplify
from tests.fuzz import combined, mixed
from tests.fuzz.cases import KINDS, generate, sample
from tests.fuzz.checks import check, subject
from tests.fuzz.conversions import check_conversions
from tests.fuzz.nests import check_nest
from tests.fuzz.rounding import assert_agree
from tests.fuzz.rows import check_rows
from tests.fuzz.sizes import check_sizes
from tests.fuzz.solvers import check_solvers
from tests.support import subprocesses
from tests.support.cuda import simulator as simulator

NOT_GENERATED = {
    "Watch": "only debug_nans emits it, and it raises at the NaNs that programs are given",
    "Notice": "it computes nothing, and comes with a warning",
    "Push": "the nests of tests/fuzz/nests.py have branches that save, inside loops",
    "Pop": "it comes with Push",
    **dict.fromkeys(["Argument", "Trim", "Take", "Put", "Pack", "Unpack"], "tests/fuzz/sizes.py has them"),
    "Inherited": "it computes nothing, and only a second derivative through eigenvectors emits it",
    **dict.fromkeys(
        ["Recycled", "InPlace"], "they mark where large logits may be stored, and compute nothing"
    ),
    "CoarseContract": "only matmul_precision emits it, and its rounding is not NumPy's",
    **dict.fromkeys(
        ["index_quotient", "index_remainder"], "the nests of tests/fuzz/nests.py index with them"
    ),
    **dict.fromkeys(["GeneralisedEig", "GivenEig"], "the order of a pencil's eigenvalues hangs on rounding"),
    "_Skippable": "it lasts only until it is batched",
    "Missing": "it stands for a derivative that is refused",
    **dict.fromkeys(["Callback", "Flow", "Pullback", "Quadrature", "Root"], "tests/fuzz/solvers.py has them"),
    **dict.fromkeys(
        ["Eigenpairs", "LinearSolve", "LeastSquares"],
        "a solver agrees with SciPy to its tolerance, and not to rounding",
    ),
}
FAMILIES = "polygamma", "erfcx", "bessel", "faddeeva"
DRAWS = {
    "unary": 600,
    "binary": 300,
    "on_integers": 90,
    "special_function": 120,
    "function_from_scipy": 150,
    "composite": 80,
    "linear_algebra": 90,
}


@settings(max_examples=25, phases=[Phase.generate])  # a smaller seed is no simpler program
@given(st.integers(0, 2**32))
def test_every_way_of_running_a_program_agrees(seed):
    case = generate(seed)
    note(f"{case}\nTo shrink it: python -m tests.fuzz {seed}")
    check(case)


@pytest.mark.usefixtures("simulator")
@settings(max_examples=10, phases=[Phase.generate])
@given(st.integers(0, 2**32))
def test_emulated_cuda_kernels_agree(seed):
    case = generate(seed)
    note(f"{case}\nTo shrink it: NUMBA_ENABLE_CUDASIM=1 python -m tests.fuzz {seed} 1 cuda")
    check(case, "cuda")


def _primitives():
    """The names of their classes. A class with subclasses is only a base, apart from Mark."""
    for package in (fad.ops, fad.transforms, fad.numpy, fad.solvers):
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            importlib.import_module(module.name)
    found, pending = set(), [Primitive]
    while pending:
        kind = pending.pop()
        pending += kind.__subclasses__()
        is_base = kind.__subclasses__() and kind.__name__ != "Mark"
        if not is_base and inspect.getmodule(kind).__name__.startswith("fad."):
            found.add(kind.__name__)
    return found


def _family(row):
    """Rows such as polygamma3 are made on first use, for any order."""
    return "".join(itertools.filterfalse(str.isdigit, row)) if row.startswith(FAMILIES) else row


@pytest.mark.parametrize("seed", range(30))
def test_programs_over_rows_agree(seed):
    check_rows(seed)


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(k, marks=pytest.mark.exhaustive) for k in range(2, 60))]
)
def test_nests_around_solvers_agree(seed):
    check_solvers(seed)


@pytest.mark.parametrize("seed", range(20))
def test_nests_of_loops_agree(seed):
    check_nest(seed)


@pytest.mark.usefixtures("simulator")
@pytest.mark.parametrize("seed", range(20, 24))
def test_emulated_nests_agree(seed):
    check_nest(seed, "cuda")


@pytest.mark.parametrize(("seed", "where"), [*enumerate(["numpy"] * 12 + ["cpu"] * 3 + ["cuda"] * 2)])
@pytest.mark.usefixtures("simulator")
def test_sizes_at_run_time_agree(seed, where):
    check_sizes(seed, where)


@pytest.mark.parametrize("seed", range(40))
def test_conversions_agree(seed):
    check_conversions(seed)


@pytest.mark.usefixtures("simulator")
@pytest.mark.parametrize("seed", range(5))
def test_emulated_conversions_agree(seed):
    check_conversions(seed, "cuda")


@pytest.mark.parametrize("seed", range(20))
def test_programs_that_mix_real_and_complex_agree(seed):
    mixed.check(seed, "numpy" if seed % 10 else "cpu")


@pytest.mark.parametrize("seed", range(10))
def test_programs_that_mix_every_subject_agree(seed):
    combined.check(seed)


def test_a_range_of_seeds_outlives_a_crash_a_hang_and_an_error(tmp_path):
    script = f"""
        sys.path.insert(0, {str(Path(__file__).parents[2])!r})
        from tests.fuzz.seeds import check_range

        faults = {{1: os.abort, 3: lambda: time.sleep(60), 4: lambda: 1 / 0}}
        sys.argv[1:] = ["0", "7", "--seconds", "2"]
        try:
            check_range(lambda seed, backend: faults.get(seed, int)())
        except SystemExit as ending:
            print(ending)
    """
    *_, progress, ending = filter(None, subprocesses.run(tmp_path, script).splitlines())
    assert progress.endswith("3 failed, the last 2 passed. The next seed is 7.")
    assert ending == "Failed seeds: 1 3 4"


def test_the_generator_reaches_every_primitive_and_every_row(monkeypatch):
    """Only equations on which a result depends reach the last pass over a tape."""
    missing = (_primitives() | set(map(_family, ROWS))) - set(NOT_GENERATED)
    emit = simplify.Expanding.emit

    def spy(builder, op, inputs):
        missing.difference_update([type(op).__name__, _family(op.name)])
        return emit(builder, op, inputs)

    monkeypatch.setattr(simplify.Expanding, "emit", spy)
    for kind in KINDS:
        with np.errstate(all="ignore"):
            case = sample(kind, DRAWS.get(kind.__name__, 8))
            for function in (case.function(), subject(case)[0]):
                fad.jit(function).trace(tuple(case.arguments()), {})
    fad.jit(mixed.pulled_back(mixed.EVERYTHING)).trace((mixed.Program.of(0).arguments[0],), {})
    assert not missing, sorted(missing)


def _judge(function, wrong, dtype):
    x = np.random.default_rng(0).normal(size=(4, 700)).astype(dtype)
    interpreter = fad.jit(function, backend="numpy")
    interpret = lambda: [interpreter(x)]
    assert_agree("a test", [wrong(x)], interpret(), interpret)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("function", "wrong"),
    [
        (lambda x: np.sum(x * x, 1), lambda x: np.sum(x * x, 1) - np.median(x * x, 1)),
        (lambda x: np.sum(x, 1), lambda x: np.sum(x[:, 1:], 1)),
        (np.tanh, lambda x: np.tanh(x) * (1 + 1000 * np.finfo(x.dtype).eps)),
        (lambda x: np.linalg.inv(x @ x.T), lambda x: np.linalg.inv(x[:, 1:] @ x[:, 1:].T)),
        (lambda x: x * 2, lambda x: np.where(x == x.max(), np.nan, x * 2)),
        (lambda x: np.stack([np.sin(1e30 * x), x]), lambda x: np.stack([np.sin(1e30 * x), -x])),
    ],
    ids=["a like term", "a term", "digits", "through LAPACK", "one NaN", "beside chaos"],
)
def test_the_judge_excuses_no_fault(function, wrong, dtype):
    with pytest.raises(AssertionError, match="is wrong in"):
        _judge(function, wrong, dtype)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("function", "other"),
    [
        (lambda x: np.sum(x * 0 + 0.1), lambda x: np.cumsum(x * 0 + 0.1)[-1]),
        (lambda x: np.cos(1e9 * np.sum(x, 1)), lambda x: np.cos(1e9 * np.cumsum(x, 1)[:, -1])),
        (lambda x: (x + 1000) - 1000, lambda x: x),
    ],
    ids=["like terms in a row", "chaos", "cancellation"],
)
def test_the_judge_excuses_rounding(function, other, dtype):
    _judge(function, other, dtype)
