"""The GradBench tool, through its protocol: against GradBench's own outputs, its constants, and mathematics."""

import io
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from scipy.sparse import csr_array
from scipy.spatial.transform import Rotation
from scipy.special import softmax

import fad
from bench.gradbench.compare import agree
from bench.gradbench.evals import EVALS, ba, ht
from bench.gradbench.protocol import serve
from tests.backends.cpu.test_vector_math import run_on_processor

pytestmark = pytest.mark.filterwarnings(
    "error::fad.PerformanceWarning"
)  # a new trace would be timed as a run

WITH_DATA = "ba", "det", "gmm", "ht", "kmeans", "llsq", "lse", "lstm", "ode"
MODE_PAIRS = "ff", "fr", "rf", "rr"


def talk(*messages):
    answers = io.StringIO()
    serve([json.dumps({"id": k, **message}) for k, message in enumerate(messages)], answers)
    return [json.loads(line) for line in answers.getvalue().splitlines()]


def request(module, function, given):
    return {"kind": "evaluate", "module": module, "function": function, "input": given}


def output(module, function, given):
    (answer,) = talk(request(module, function, given))
    assert answer["success"], answer["error"]
    return answer["output"]


def assert_matches(found, expected, tolerance=1e-9):
    if isinstance(expected, dict):
        assert found.keys() == expected.keys()
        for key in expected:
            assert_matches(found[key], expected[key], tolerance)
        return
    found, expected = np.asarray(found), np.asarray(expected)
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    allowed = tolerance * np.linalg.norm(expected) if expected.dtype.kind == "f" else 0
    assert np.linalg.norm(found - expected) <= allowed


def recorded(module):
    folder = os.environ.get("FAD_TEST_DATA")
    if not folder:
        pytest.skip("FAD_TEST_DATA does not name the folder that holds GradBench's outputs in gradbench/")
    return [
        json.loads(line) for line in Path(folder, "gradbench", f"{module}.jsonl").read_text().splitlines()
    ]


def slopes(f, x, h=1e-6):
    """Central differences, with one column for each element of x."""
    return np.stack([(f(x + step) - f(x - step)) / (2 * h) for step in h * np.eye(len(x))], axis=-1)


# ---- GradBench's own answers


@pytest.mark.parametrize("module", WITH_DATA)
def test_outputs_are_gradbench_s(module):
    cases = recorded(module)
    assert {case["function"] for case in cases} == set(EVALS[module])
    for before, case in zip([None, *cases], cases, strict=False):
        found, expected = output(module, case["function"], case["input"]), case["output"]
        if (module, case["function"]) == ("ode", "gradient") and len(expected) > 4:
            # The recorded gradient is the exact solution's, which RK4 follows only up to the fourth power of t.
            # The last y is a constant times the product of x, so the recorded primal gives RK4's own gradient.
            assert_matches(found, expected, 1e-7)
            assert before["input"] == case["input"]
            expected = before["output"][-1] / np.array(case["input"]["x"])
        assert_matches(found, expected)


@pytest.mark.parametrize("modes", MODE_PAIRS)
def test_particle(modes):
    assert_matches(output("particle", modes, {"w": 0.0}), 0.2071918746486116)


@pytest.mark.parametrize("modes", MODE_PAIRS)
def test_saddle(modes):
    assert_matches(output("saddle", modes, {"start": [1.0, 1.0]}), [8.246324826140356e-06] * 4)


# ---- What those answers leave open


def test_det_at_a_size_that_could_not_be_unrolled():
    ell = 9
    matrix = np.random.default_rng(0).random((ell, ell))
    found = output("det", "gradient", {"A": matrix.ravel().tolist(), "ell": ell})
    assert_matches(found, np.linalg.det(matrix) * np.linalg.inv(matrix).T.ravel())


def test_ba_s_whole_jacobian_where_nothing_repeats():
    rng, (n, m, p) = np.random.default_rng(0), (3, 4, 7)
    cameras, points = rng.normal(size=(n, 11)) / 4, rng.normal(size=(m, 3)) + [0, 0, 9]
    cameras[1, :3] = 0  # the other branch of the rotation
    weights, features, seen = rng.random(p), rng.random((p, 2)), np.arange(p)[:, None] % [n, m]

    def errors(flat):
        cameras, points, w = np.split(flat, [11 * n, 11 * n + 3 * m])
        cam, x = cameras.reshape(n, 11)[seen[:, 0]], points.reshape(m, 3)[seen[:, 1]]
        y = Rotation.from_rotvec(cam[:, :3]).apply(x - cam[:, 3:6])
        u = y[:, :2] / y[:, 2:]
        rho = np.sum(u**2, axis=1, keepdims=True)
        image = cam[:, 6:7] * (1 + cam[:, 9:10] * rho + cam[:, 10:] * rho**2) * u + cam[:, 7:9]
        return np.concatenate([(w[:, None] * (image - features)).ravel(), 1 - w**2])

    found = fad.jit(ba.jacobian)(cameras, points, weights, features, seen)
    matrix = csr_array((found["vals"], found["cols"], found["rows"]))
    assert_matches(matrix.toarray(), slopes(errors, np.r_[cameras.ravel(), points.ravel(), weights]), 1e-7)


def test_ba_s_jacobian_at_a_size_that_takes_threads():
    camera = np.random.default_rng(0).normal(size=11) / 4
    given = {"n": 49, "m": 7776, "p": 31843, "cam": camera, "x": [1, 2, 9], "w": 0.4, "feat": [0.2, 0.8]}
    block = slopes(
        lambda z: ba.reprojection_error(z[:11], z[11:14], z[14], np.array([0.2, 0.8])),
        np.r_[camera, 1, 2, 9, 0.4],
    )
    found = fad.jit(ba.jacobian)(*ba.arguments(given))["vals"][: 30 * given["p"]]
    np.testing.assert_allclose(found, np.tile(block.ravel(), given["p"]), 1e-6, 1e-8)


def test_llvm_does_not_abort_on_the_masked_loads_of_avx2():
    run_on_processor("haswell", __file__, "-k", "size_that_takes_threads")


def test_ht_s_simple_variant_mirrored_and_unrotated():
    rng, vertices = np.random.default_rng(0), 9
    model = {
        "parents": [-1] + [0 if j % 4 == 1 else j - 1 for j in range(1, 22)],
        "base_relatives": (np.eye(4) + rng.normal(size=(22, 4, 4)) / 9).tolist(),
        "inverse_base_absolutes": (np.eye(4) + rng.normal(size=(22, 4, 4)) / 9).tolist(),
        "base_positions": np.c_[rng.normal(size=(vertices, 3)), np.ones(vertices)].tolist(),
        "weights": rng.random((vertices, 22)).tolist(),
        "triangles": [[0, 1, 2]],
        "is_mirrored": True,
    }
    data = {"model": model, "correspondences": [8, 0, 3, 3], "points": rng.normal(size=(4, 3)).tolist()}
    for theta in (rng.normal(size=26), np.r_[0, 0, 0, rng.normal(size=23)]):
        given = {"theta": theta.tolist(), "us": [], "data": data}
        _, *rest = ht.arguments(given)
        plain = lambda theta, rest=rest: ht.errors(theta, *rest)
        assert_matches(output("ht", "jacobian", given), slopes(plain, theta), 1e-7)


# ---- The protocol


def test_a_whole_run_of_hello_in_a_process_of_its_own():
    command, pipe = [sys.executable, "-m", "bench.gradbench"], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, cwd=Path(__file__).parents[2]) as tool:

        def ask(**message):
            print(json.dumps(message), file=tool.stdin, flush=True)
            return json.loads(tool.stdout.readline())

        assert ask(id=0, kind="start", eval="hello") == {"id": 0, "tool": "fad"}
        assert ask(id=1, kind="define", module="hello") == {"id": 1, "success": True}
        x = 1
        for k, (function, expected) in enumerate(
            [("square", 1), ("double", 2), ("square", 4), ("double", 8)]
        ):
            answer = ask(id=2 + 2 * k, **request("hello", function, x))
            assert (answer["id"], answer["success"], answer["output"]) == (2 + 2 * k, True, expected)
            assert ask(id=3 + 2 * k, kind="analysis", of=2 + 2 * k, valid=True) == {"id": 3 + 2 * k}
            x = answer["output"]
        tool.stdin.close()
        assert (tool.stdout.read(), tool.wait()) == ("", 0)


def test_all_twelve_evals_can_be_defined():
    names = *WITH_DATA, "hello", "particle", "saddle"
    answers = talk(*({"kind": "define", "module": name} for name in names))
    assert [answer["success"] for answer in answers] == [True] * 12


def test_compiling_is_reported_apart_and_both_limits_are_met():
    limits = {"min_runs": 3, "min_seconds": 0}, {"min_runs": 0, "min_seconds": 0.01}
    counted, timed = talk(*(request("lse", "primal", {"x": [1, 2], **limit}) for limit in limits))
    assert [timing["name"] for timing in counted["timings"]] == ["compile"] + ["evaluate"] * 3
    runs = [timing["nanoseconds"] for timing in timed["timings"][1:]]
    assert sum(runs[:-1]) < 10**7 <= sum(runs)


def test_each_input_gets_its_own_answer():
    for x in ([1.0, 2.0], [5.0, 3.0], [1.0, 2.0, 900.0]):
        assert_matches(output("lse", "gradient", {"x": x}), softmax(x))


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ({"kind": "define", "module": "fft"}, "there is no eval 'fft'"),
        (request("lse", "hessian", {"x": [1.0]}), "lse has no function 'hessian'"),
        (request("lse", "primal", {}), "KeyError: 'x'"),
        (request("hello", "square", 1e200), "not JSON compliant"),
    ],
)
def test_a_failure_is_answered_and_the_tool_goes_on(message, cause):
    failed, following = talk(message, request("hello", "square", 3))
    assert (failed["id"], failed["success"]) == (0, False)
    assert cause in failed["error"]
    assert following["output"] == 9


def test_the_comparison_accepts_only_answers_that_agree():
    right = {"large": np.array([1e9, 0.0]), "small": np.array([1.0])}
    assert agree(right | {"small": np.array([1 + 1e-12])}, right)
    for wrong in ([1 + 1e-8], [0.0], [np.nan], [1.0, 1.0]):
        assert not agree(right | {"small": np.array(wrong)}, right)
