"""fad.save and fad.load: round trips, old and foreign files, damage, and interrupted runs."""

import collections
import copy
import dataclasses
import enum
import json
import os
import pathlib
import pickle
import signal
import subprocess
import sys

import numpy as np
import pytest
import safetensors
import safetensors.numpy

import fad
from fad import GradBuffer, Mode
from fad.storage.replacing import replacing
from tests.support import subprocesses

DATA = pathlib.Path(__file__).parents[1] / "data"
Pair = collections.namedtuple("Pair", "left right")
Colour = enum.Enum("Colour", "RED GREEN")
posix = pytest.mark.skipif(sys.platform != "linux", reason="uses resource limits")


@dataclasses.dataclass(frozen=True)
class Layer:
    w: np.ndarray
    b: np.ndarray


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


def python(code, *arguments):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)


def write_raw(path, header, data=b""):
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def write_tree(path, description, tensors=None, version="1"):
    text = description if isinstance(description, str) else json.dumps(description)
    safetensors.numpy.save_file(tensors or {}, path, {"fad.version": version, "fad.tree": text})


@pytest.mark.parametrize(
    "tree",
    [
        None,
        np.float32(1.5),
        {"b": 1, "a": [2.0, (), {}], 3: "x\ud800", None: b"\0", (1, ("y", 2.5)): True, "": 10**30},
        [np.inf, -0.0, np.nan, 0.1, Mode.FROZEN, np.dtype("f4"), {1, 2}, pathlib.Path("a/b")],
        {"a.b": np.ones(1), "a": {"b": np.zeros(2)}, "__metadata__": np.array(3), "\ud800": np.bool_(True)},
        collections.OrderedDict(z=np.zeros((0, 3)), a=collections.deque([1, 2], maxlen=5)),
        [np.arange(3).astype(code) for code in "?bhilBHILefd"],
        Pair(np.ones(2), Pair(1, "two")),
    ],
    ids=range(8),
)
def test_round_trip(path, tree):
    fad.save(path, tree)
    assert repr(fad.load(path)) == repr(fad.load(path, like=tree)) == repr(tree)


def test_any_layout_is_saved_by_value_and_loads_fresh(path):
    x = np.arange(24.0).reshape(4, 6)
    tree = [x.T, x[::-1, ::2], np.broadcast_to(x[0], (3, 6)), x.astype(">f8"), x, x]
    fad.save(path, tree)
    loaded = fad.load(path, like=tree)
    np.testing.assert_equal(loaded, tree)
    loaded[-1][...] = 0
    np.testing.assert_equal(
        [loaded[-2], fad.load(path)[-1], safetensors.numpy.load_file(path)["0"]], [x, x, x.T]
    )


def test_like_supplies_classes_and_functions_and_the_file_supplies_values(path):
    def make(number, colour):
        extras = collections.defaultdict(list, {Colour.RED: colour, np.int64(4): number})
        return {"layer": Layer(np.full(2, number), np.zeros(1)), "f": np.tanh, "extras": extras}

    fad.save(path, {**make(2.0, Colour.GREEN), "losses": [3.0, 2.0]})
    loaded = fad.load(path, like={**make(0.0, Colour.RED), "losses": None})
    assert repr(loaded) == repr({**make(2.0, Colour.GREEN), "losses": [3.0, 2.0]})
    with pytest.raises(fad.ArgumentError, match=r"(?s)tanh at \['f'\].*like="):
        fad.load(path)


def test_without_like_a_dataclass_keeps_its_leaves_in_order(path):
    params, opt = Layer(np.ones(2), np.ones(3)), fad.optim.adam(0.5)
    buf = GradBuffer.like(params).zero(set_to_none=True).accumulate(Layer(np.ones(2), None))
    params, state, buf = opt.step(params, opt.init(params), buf)
    fad.save(path, (params, state, buf.accumulate(Layer(np.ones(2), np.ones(3)))))
    params, _, _ = opt.step(*fad.load(path))
    np.testing.assert_allclose([*params.w, *params.b], [0, 0, 0.5, 0.5, 0.5], atol=1e-7)


def test_version_1_still_loads():
    saved = fad.load(DATA / "version1.safetensors")
    params, state, buf = saved["params"], saved["state"], saved["buf"]
    assert saved["other"] == {7: ("text", None), (1, b"k"): [True, -np.inf, 2**70, 3]}
    assert (buf.count, buf.skipped, buf.weight) == (2, 1, 3.5)
    assert buf.grads["fixed"] is None and buf.grads["unused"] is None
    np.testing.assert_allclose(state.moments["layer"].b, [[0.1, -0.3], [0.001, 0.009]])
    more = buf.accumulate({**buf.grads, "layer": params["layer"]._replace(w=np.zeros((2, 2)))}, 3.5).grads
    np.testing.assert_equal(more["layer"], (np.ones((2, 2)), params["layer"].b))
    # With a constant gradient, each of Adam's steps is lr against its sign.
    params, _, _ = fad.optim.adam(0.5).step(params, state, buf)
    np.testing.assert_allclose(fad.tree.ravel(params)[0], [1, 0, 0, 0, 0, 0, 2, 1, 1, 1], atol=1e-6)


def test_version_1_resumes_into_todays_trees_and_its_state_suits_any_rule(tmp_path):
    saved = fad.load(DATA / "version1.safetensors")
    params, opt = saved["params"], fad.optim.adam(0.5)
    assert fad.optim.rmsprop(momentum=0.9).update(params, saved["state"], params)[1].steps[-1] == 2
    like = {**saved, "state": opt.init(params)}
    fad.save(tmp_path / "run", fad.load(DATA / "version1.safetensors", like))
    run = fad.load(tmp_path / "run", like)
    fad.tree.map(np.testing.assert_array_equal, run["state"], type(like["state"])(*saved["state"]))
    params, _, _ = opt.step(run["params"], run["state"], run["buf"], donate=True)
    np.testing.assert_allclose(fad.tree.ravel(params)[0], [1, 0, 0, 0, 0, 0, 2, 1, 1, 1], atol=1e-6)


def test_version_2_still_loads():
    saved = fad.load(DATA / "version2.safetensors")
    params, state, buf = saved["params"], saved["state"], saved["buf"]
    np.testing.assert_equal(
        buf.grads, {"table": np.outer([0, 0.25, 0, 0.75], [1, 1]), "codes": None, "b": [1]}
    )
    with pytest.raises(fad.ArgumentError, match="sgd with momentum"):
        fad.optim.rmsprop().step(params, state, buf)
    params, _, _ = fad.optim.sgd(1.0, momentum=0.5).step(params, state, buf)
    np.testing.assert_equal(
        params, {"table": np.outer([0, -0.25, 0, -2.25], [1, 1]), "codes": [1, 2], "b": [-2.5]}
    )


@pytest.mark.parametrize("rows", [[3, 3], [1, 4], [-1, 0], [1], [[1, 3]], [1.0, 3.0]])
def test_bad_rows_of_a_sparse_leaf_are_damage(tmp_path, rows):
    with safetensors.safe_open(DATA / "version2.safetensors", "numpy") as file:
        metadata = file.metadata()
    tensors = safetensors.numpy.load_file(DATA / "version2.safetensors") | {"buf.table.rows": np.array(rows)}
    safetensors.numpy.save_file(tensors, tmp_path / "run", metadata)
    with pytest.raises(fad.FileFormatError, match=r"not valid at \['buf'\]\['table'\]"):
        fad.load(tmp_path / "run")


def test_loading_what_matches(tmp_path):
    one, two = np.ones(2), np.full(2, 2.0)
    saved = {"body": [one, one], "old": one, "bias": None}
    like = {"head": two, "bias": two, "body": [two, two, {"w": two}]}
    fad.save(tmp_path / "own", saved)
    safetensors.numpy.save_file({"body.0": one, "body.1": one, "old": one}, tmp_path / "other")
    for path in (tmp_path / "own", tmp_path / "other"):
        loaded = fad.load(path, like, strict=False)
        np.testing.assert_equal(loaded, {"head": two, "bias": two, "body": [one, one, {"w": two}]})
        assert not np.shares_memory(loaded["head"], two)
        with pytest.raises(fad.ShapeError, match="old"):
            fad.load(path, {"old": np.ones(3)}, strict=False)


def test_a_file_from_pytorch():
    file = DATA / "torch_state_dict.safetensors"
    weight, bias = np.arange(6, dtype=np.float32).reshape(2, 3), np.array([1.5, -0.25], np.float32)
    others = {"batches": np.array(7), "half": np.array([0.5], np.float16), "mask": np.array([True, False])}
    assert repr(fad.load(file)) == repr(
        dict(sorted({"fc.weight": weight, "fc.bias": bias, **others}.items()))
    )
    like = {"fc": {"weight": 0 * weight, "bias": 0 * bias}, **others}
    np.testing.assert_equal(fad.load(file, like)["fc"], {"weight": weight, "bias": bias})
    with pytest.raises(fad.TreeError, match=r"fc\.bias"):
        fad.load(file, others)
    with pytest.raises(fad.ShapeError, match=r"\['fc'\]\['weight'\]"):
        fad.load(file, {**like, "fc": {"weight": weight.T, "bias": bias}})


W = np.zeros((2, 3), np.float32)


@pytest.mark.parametrize(
    ("saved", "like", "error", "words"),
    [
        (W, W.T, fad.ShapeError, r"float32\[2, 3\].*float32\[3, 2\]"),
        (W, W.astype(float), fad.DTypeError, "float64"),
        ({"a": W}, {"b": W}, fad.TreeError, r"\['a'\].*\['b'\]"),
        ([W], [W, W], fad.TreeError, "list of 1"),
        ([W], (W,), fad.TreeError, "tuple"),
        (None, W, fad.TreeError, "None"),
        (W, GradBuffer.like(W), fad.TreeError, "GradBuffer"),
        (Layer(W, W), Pair(W, W), fad.TreeError, "Layer.*Pair"),
        (np.tanh, np.sin, fad.TreeError, "tanh.*sin"),
        (GradBuffer.like(W), GradBuffer.like(W.T), fad.ShapeError, r"\[3, 2\]"),
        (GradBuffer.like(W), GradBuffer.like([W]), fad.TreeError, "gradient"),
        (GradBuffer.like(W), GradBuffer.like(W, reduction="mean"), fad.TreeError, "'mean'"),
        (fad.optim.adam().init(W), fad.optim.sgd(momentum=0.9).init(W), fad.TreeError, "moments"),
    ],
)
def test_a_mismatch_names_the_leaf(path, saved, like, error, words):
    fad.save(path, {"net": saved})
    with pytest.raises(error, match=rf"(?s)run.safetensors.*\['net'\].*{words}.*test_storage.py"):
        fad.load(path, like={"net": like})


def test_what_cannot_be_saved_leaves_the_earlier_file(path):
    fad.save(path, 1)
    spent, cycle = GradBuffer.like(1.0).accumulate(1.0), []
    spent.take()
    cycle.append(cycle)
    for tree, words in [
        ({"rng": np.random.default_rng()}, r"Generator at \['rng'\]"),
        ({"z": np.ones(2, "m8[s]")}, r"\['z'\].*timedelta"),
        (spent, "spent"),
        (cycle, "contains itself"),
        ("x" * 2**24, "too many parts"),
    ]:
        with pytest.raises(fad.FadError, match=words):
            fad.save(path, tree)
    with pytest.raises(fad.UnsupportedError):
        fad.jit(lambda x: fad.save(path, x))(1.0)
    with pytest.raises(fad.ArgumentError, match="path first"):
        fad.save({"w": W}, path)
    with pytest.raises(fad.ArgumentError, match="regular file"):
        fad.save(path.parent, 1)
    with pytest.raises(FileNotFoundError, match="nowhere"):
        fad.save(path.parent / "nowhere" / "run", 1)
    assert fad.load(path) == 1 and os.listdir(path.parent) == [path.name]


@posix
def test_a_save_keeps_links_and_permissions(path):
    fad.save(path, 1)
    path.chmod(0o640)
    (link := path.with_name("latest")).symlink_to(path)
    fad.save(link, 2)
    assert link.is_symlink() and fad.load(path) == 2 and path.stat().st_mode & 0o777 == 0o640


@posix
def test_a_save_that_fails_or_is_killed_midway_leaves_the_earlier_file(path):
    fad.save(path, "earlier")
    code = """
import resource, signal, sys, numpy as np, fad, safetensors.numpy
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
try:
    fad.save(sys.argv[1], np.ones(100_000))
except OSError as error:
    print(error, flush=True)
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
fad.save(sys.argv[1], np.ones(100_000))
"""
    result = python(code, path)
    assert "is unchanged" in result.stdout and result.returncode == -signal.SIGXFSZ
    assert fad.load(path) == "earlier" and len(os.listdir(path.parent)) == 2
    fad.save(path.with_name("next"), 1)
    assert sorted(os.listdir(path.parent)) == ["next", path.name]


@posix
def test_a_save_leaves_alone_what_may_be_in_use(path):
    remote = path.with_name(".fad-0123456789abcdef.partial")
    remote.mkdir()
    (remote / "owner").write_text("another host\n")
    with replacing(str(path)) as partial:
        pathlib.Path(partial).write_text("in progress")
        fad.save(path, 1)
    assert path.read_text() == "in progress" and remote.exists()
    os.utime(remote, (0, 0))
    fad.save(path, 1)
    assert os.listdir(path.parent) == [path.name]


def test_a_load_that_a_save_overtakes_reads_one_whole_file(path, monkeypatch):
    fad.save(path, {"old": np.ones(9)})
    real = safetensors.safe_open

    def overtaken(*arguments):
        monkeypatch.undo()
        fad.save(path, {"newer": np.arange(3.0)})
        return real(*arguments)

    monkeypatch.setattr(safetensors, "safe_open", overtaken)
    np.testing.assert_equal(fad.load(path), {"newer": np.arange(3.0)})


def test_a_header_may_be_as_long_as_safetensors_allows(path):
    safetensors.numpy.save_file({"w": W}, path, {"notes": "x" * 17_000_000})
    np.testing.assert_equal(fad.load(path), {"w": W})
    with path.open("r+b") as stream:
        stream.write((100_000_008).to_bytes(8, "little"))
        stream.truncate(100_000_016)
    with pytest.raises(fad.FileFormatError, match="has a header of 100,000,008 bytes, and the limit"):
        fad.load(path)


@posix
def test_a_load_without_enough_memory_raises_memory_error(tmp_path):
    def write(name, header, size):
        write_raw(tmp_path / name, header)
        os.truncate(tmp_path / name, (tmp_path / name).stat().st_size + size)

    for name, dtype, width, size in [("1", "F64", 8, 60), ("2", "BF16", 2, 60), ("3", "F64", 8, 200)]:
        size *= 2**20
        write(name, {"w": {"dtype": dtype, "shape": [size // width], "data_offsets": [0, size]}}, size)
    write("4", {str(i): {"dtype": "U8", "shape": [0], "data_offsets": [0, 0]} for i in range(200_000)}, 0)
    code = """
import pathlib, resource, sys, fad, safetensors.numpy
limit = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize() + 100 * 2**20
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
for path in sorted(pathlib.Path(sys.argv[1]).iterdir()):
    try:
        print(fad.load(path)["w"].nbytes // 2**20)
    except fad.OutOfMemoryError:
        print("short")
"""
    result = python(code, tmp_path)
    assert (result.stdout.split(), result.stderr) == (["60", "short", "short", "short"], "")


def test_every_truncation_is_refused(path):
    fad.save(path, {"first": np.ones(2), "second": np.ones(2)})
    whole = path.read_bytes()
    for size in range(len(whole)):
        path.write_bytes(whole[:size])
        words = "truncated.*'second'" if size >= len(whole) - 16 else "truncated"
        with pytest.raises(fad.FileFormatError, match=words):
            fad.load(path)


def test_foreign_and_future_files(path):
    for data, words in [
        (pickle.dumps([1, 2]), "pickle"),
        (b"PK\3\4" + bytes(20), "torch.save"),
        (b"text" * 9, "not a"),
    ]:
        path.write_bytes(data)
        with pytest.raises(fad.FileFormatError, match=words):
            fad.load(path)
    write_tree(path, None, version="3")
    with pytest.raises(fad.FileFormatError, match=r"(?s)version 3.*Upgrade"):
        fad.load(path)
    write_raw(path, {"w": {"dtype": "F8_E4M3", "shape": [1], "data_offsets": [0, 1]}}, b"\0")
    with pytest.raises(fad.DTypeError, match="'w' as F8_E4M3"):
        fad.load(path)


def places(node):
    for key, child in node.items() if isinstance(node, dict) else enumerate(node):
        yield node, key
        if isinstance(child, dict | list):
            yield from places(child)


def test_any_damage_to_the_description_gives_a_fad_error_or_a_tree(path):
    source = DATA / "version1.safetensors"
    with safetensors.safe_open(source, "numpy") as file:
        description = json.loads(file.metadata()["fad.tree"])
    tensors, like, refused = safetensors.numpy.load_file(source), fad.load(source), 0
    for node, key in list(places(description)):
        original = copy.copy(node[key])
        for node[key] in (None, -1, "x", [], {"kind": "set", "items": [{}]}):
            write_tree(path, description, tensors)
            for given in (None, like):
                try:
                    repr(fad.load(path, given))
                except fad.FadError:
                    refused += 1
        node[key] = original
    assert refused > 500  # some changes give another valid tree


@posix
def test_oversized_and_inconsistent_headers_are_refused_under_a_memory_cap(tmp_path):
    entry = lambda shape, end: {"dtype": "F64", "shape": shape, "data_offsets": [0, end]}
    (tmp_path / "length").write_bytes((2**62).to_bytes(8, "little") + b"{}")
    write_raw(tmp_path / "shape", {"w": entry([2**40], 8)}, bytes(8))
    write_raw(tmp_path / "offsets", {"w": entry([2**37], 2**40)}, bytes(8))
    write_raw(tmp_path / "overlap", {"a": entry([1], 8), "b": entry([1], 8)}, bytes(8))
    write_raw(tmp_path / "empty but vast", {"w": entry([0, 2**62, 2**62], 0)})
    write_tree(tmp_path / "deep", "[" * 100_000 + "]" * 100_000)
    write_tree(tmp_path / "wide", "[" + "{}," * 5_000_000 + "{}]")
    write_tree(tmp_path / "long number", "9" * 1_000_000)
    twice = {"kind": "list", "items": [{"kind": "array", "tensor": "w"}] * 10_000}
    write_tree(tmp_path / "one tensor many times", twice, {"w": np.zeros(100_000)})
    code = """
import pathlib, resource, sys, fad, safetensors.numpy
limit = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize() + 200 * 2**20
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
for path in pathlib.Path(sys.argv[1]).iterdir():
    try:
        fad.load(path)
    except fad.FileFormatError:
        print("refused")
"""
    result = python(code, tmp_path)
    assert result.stdout.split() == ["refused"] * 9, result.stderr


TRAINING = """
import sys, numpy as np, fad
def train(first, last, path=None):
    rng = np.random.default_rng(0)
    params = {"w": rng.normal(size=(20, 30)).astype("f4"), "b": np.zeros(30, "f4"), "spare": np.ones(3, "f4")}
    opt = fad.optim.adamw(fad.optim.cosine(0.1, 4))
    run = params, opt.init(params), fad.GradBuffer.like(params, reduction="mean").zero(set_to_none=True)
    params, state, buf = run if path is None else fad.load(path, like=run)
    backward = fad.backward(lambda p, x: np.mean(np.tanh(x @ p["w"] + p["b"]) ** 2), donate=True)
    for i in range(first, last):
        x = np.random.default_rng(i).normal(size=(7, 20)).astype("f4")
        _, buf = backward(buf, params, x, weight=0.1 + i)
        if i % 3 == 2:
            params, state, buf = opt.step(params, state, buf, set_to_none=True)
    return params, state, buf
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc and sparse files")
def test_the_cifar_reader_refuses_an_oversized_file_under_a_memory_cap(tmp_path):
    for name in ("data_batch_1.bin", "test_batch.bin"):
        (tmp_path / name).touch()
        os.truncate(tmp_path / name, 3073 * 10**6)
    script = """
        import pathlib, resource
        from fad.examples.cifar10_data import DataError, read

        size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (size + 2**26, resource.RLIM_INFINITY))
        try:
            read(pathlib.Path(__file__).parent)
        except DataError as error:
            print(error)
    """
    assert "too large" in subprocesses.run(tmp_path, script)


def test_a_run_resumed_mid_window_in_a_new_process_is_the_same_bit_for_bit(path):
    exec(TRAINING, names := {})
    fad.save(path, names["train"](0, 5))
    result = python(TRAINING + "fad.save(sys.argv[1], train(5, 10, sys.argv[1]))", path)
    assert result.returncode == 0, result.stderr
    bits = lambda run: [leaf.tobytes() for leaf in fad.tree.leaves(run)]
    assert bits(fad.load(path)) == bits(names["train"](0, 10))


def test_a_python_number_in_like_matches_a_scalar_of_any_width(tmp_path):
    fad.save(tmp_path / "run", {"best": np.float32(0.5), "epoch": np.uint8(3)})
    loaded = fad.load(tmp_path / "run", like={"best": float("inf"), "epoch": 0})
    assert loaded == {"best": 0.5, "epoch": 3} and type(loaded["best"]) is np.float32
    with pytest.raises(fad.DTypeError, match="best"):
        fad.load(tmp_path / "run", like={"best": 0, "epoch": 0})
