"""The disk cache may be damaged, full, shared or out of date, and results stay right."""

import errno
import os
import stat
import sys
import tempfile

import numba
import numpy as np
import pytest

import fad
from fad.runtime import disk, runners
from tests.support.subprocesses import finish, start

on_posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX permissions")


@pytest.fixture
def cache(tmp_path, monkeypatch):
    runners.fixed_code()
    monkeypatch.setenv("FAD_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def is_loaded(factor=2.0):
    """Whether a new compiled function finds its program on disk. Either way it must be right."""
    scaled = fad.jit(lambda x, factor: x * factor, static_argnums=1)
    assert scaled(np.arange(3.0), factor).tolist() == [0, factor, 2 * factor]
    info = scaled.cache_info()
    assert info.compiles + info.disk_hits == 1
    return bool(info.disk_hits)


def test_a_program_is_compiled_once(cache):
    assert [is_loaded(), is_loaded(), is_loaded(3.0)] == [False, True, False]
    with fad.options(disk_cache=False):
        assert not is_loaded() and not is_loaded(4.0)
    assert len(list(cache.iterdir())) == 2


def test_programs_that_differ_in_large_constants_share_code_but_not_data(cache):
    for n in (2, 3):
        assert (
            fad.jit(lambda x, n: x + np.array([*range(0, 20 * n, n)]), static_argnums=1)(1, n)[-1]
            == 19 * n + 1
        )


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: data[::-1],
        lambda data: data[:-1] + b"?",
    ],
    ids=["empty", "truncated", "garbage", "one byte"],
)
def test_a_damaged_entry_is_replaced(cache, damage):
    is_loaded()
    (entry,) = cache.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [is_loaded(), is_loaded()] == [False, True]


def test_an_entry_under_another_name_is_ignored(cache):
    is_loaded(2.0)
    (first,) = cache.iterdir()
    is_loaded(3.0)
    (second,) = set(cache.iterdir()) - {first}
    second.write_bytes(first.read_bytes())
    assert not is_loaded(3.0)


@on_posix
@pytest.mark.parametrize("make", [os.mkdir, getattr(os, "mkfifo", None)], ids=["folder", "pipe"])
def test_an_entry_that_is_no_file_is_ignored(cache, make):
    is_loaded()
    (entry,) = cache.iterdir()
    entry.unlink()
    make(entry)
    assert not is_loaded()


@pytest.mark.parametrize(
    ("module", "name", "code"), [(tempfile, "mkstemp", errno.EROFS), (os, "replace", errno.ENOSPC)]
)
def test_a_read_only_or_full_folder(cache, monkeypatch, module, name, code):
    def fail(*arguments):
        raise OSError(code, os.strerror(code))

    is_loaded()
    monkeypatch.setattr(module, name, fail)
    assert [is_loaded(), is_loaded(3.0), is_loaded(3.0)] == [True, False, False]
    assert len(list(cache.iterdir())) == 1


def test_a_folder_that_cannot_be_made(cache):
    cache.write_text("a file is in the way")
    assert [is_loaded(), is_loaded()] == [False, False]


@on_posix
def test_entries_are_private(cache):
    is_loaded()
    (entry,) = cache.iterdir()
    assert [stat.S_IMODE(path.stat().st_mode) for path in (cache, entry)] == [0o700, 0o600]
    entry.chmod(0o666)
    assert not is_loaded()


@on_posix
def test_another_users_entry_is_ignored(cache, monkeypatch):
    is_loaded()
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert not is_loaded()


def test_an_upgrade_compiles_again(cache, monkeypatch, tmp_path):
    monkeypatch.setattr(disk, "_toolchain", disk._toolchain.__wrapped__)
    source = tmp_path / "fad" / "runtime" / "disk.py"
    source.parent.mkdir(parents=True)
    monkeypatch.setattr(disk, "__file__", str(source))
    source.write_text("old")
    assert [is_loaded(), is_loaded()] == [False, True]
    source.write_text("new")
    assert not is_loaded()
    monkeypatch.setattr(numba, "__version__", "99.0")
    assert not is_loaded()


def test_the_entries_used_longest_ago_go_first(cache, monkeypatch):
    monkeypatch.setattr(disk, "MAX_BYTES", 100_000)
    disk.write("in use", b"kept")
    (cache / "notes.txt").write_text("not fad's")
    for k in range(300):
        disk.write(str(k), bytes(1000))
        os.utime(disk._path(str(k)), (k, k))
    disk.trim(cache)
    assert sum(path.stat().st_size for path in cache.glob("*.fad")) <= 100_000
    assert disk.read("in use") == b"kept" and disk.read("299") and not disk.read("0")
    assert (cache / "notes.txt").exists()


def test_large_entries_cannot_outgrow_the_bound(cache, monkeypatch):
    monkeypatch.setattr(disk, "MAX_BYTES", 100_000)
    for k in range(20):
        disk.write(str(k), bytes(30_000))
        assert sum(path.stat().st_size for path in cache.iterdir()) <= 100_000


def test_several_processes_at_once(cache, tmp_path):
    script = """
        slope = fad.grad(lambda x: np.sum(np.sin(x) ** 2))
        for x in (np.arange(3.0), np.linspace(0, 1, 100_000)):
            np.testing.assert_allclose(slope(x), np.sin(2 * x), atol=1e-14)
        print(slope.cache_info().disk_hits)
    """
    for process in [start(tmp_path, script) for _ in range(2)]:
        finish(process)
    assert finish(start(tmp_path, script)) == "2"
    assert len(list(cache.iterdir())) == 3  # with the caller
