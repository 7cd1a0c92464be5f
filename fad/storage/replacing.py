"""Replacing a file atomically, by way of a hidden folder that a later save removes if this one is killed."""

from __future__ import annotations

import contextlib
import os
import platform
import re
import secrets
import shutil
import stat
import sys
import time
from collections.abc import Iterator
from typing import IO

from fad.errors import ArgumentError

_WORKSPACE = re.compile(r"\.fad-[0-9a-f]{16}\.partial")
_OWNER = "owner"  # a file that the saving process keeps locked, and that holds its host's name
_PATIENCE = 3600  # seconds. On some network file systems, a lock does not reach other hosts


def _sync(path: str, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _lock(stream: IO[bytes], waits: bool) -> None:
    if sys.platform != "win32":  # where a file cannot be deleted while it is open
        import fcntl

        fcntl.flock(stream, fcntl.LOCK_EX | (0 if waits else fcntl.LOCK_NB))


def _remove_if_abandoned(workspace: str) -> None:
    owner, found = os.path.join(workspace, _OWNER), os.lstat(workspace)
    if not stat.S_ISDIR(found.st_mode):
        return
    with open(owner, "r+b") as stream:
        _lock(stream, waits=False)
        is_local = stream.read(1024) == os.fsencode(platform.node()) + b"\n"
    if is_local or time.time() - found.st_mtime > _PATIENCE:
        os.unlink(owner)
        shutil.rmtree(workspace)


def _sweep(folder: str) -> None:
    with contextlib.suppress(OSError):
        for name in filter(_WORKSPACE.fullmatch, os.listdir(folder)):
            with contextlib.suppress(OSError):  # it is in use, or is another user's
                _remove_if_abandoned(os.path.join(folder, name))


@contextlib.contextmanager
def replacing(path: str) -> Iterator[str]:
    """A path to write to, which then takes the place of the given one. It has a folder to itself."""
    target = os.path.realpath(path)
    folder, exists = os.path.dirname(target), os.path.exists(target)
    if exists and not os.path.isfile(target):
        raise ArgumentError(f"{path} is not a regular file, so it cannot be replaced.", "Give a file's path.")
    _sweep(folder)
    workspace = os.path.join(folder, f".fad-{secrets.token_hex(8)}.partial")
    try:
        os.mkdir(workspace)
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None
    try:
        with open(os.path.join(workspace, _OWNER), "xb", buffering=0) as owner:
            with contextlib.suppress(OSError):  # where there are no locks, nothing is swept either
                _lock(owner, waits=True)
                owner.write(os.fsencode(platform.node()) + b"\n")
            permissions = stat.S_IMODE(os.stat(target if exists else owner.fileno()).st_mode)
            partial = os.path.join(workspace, "data")
            yield partial
            _sync(partial, os.O_RDWR)
            os.chmod(partial, permissions)
            os.replace(partial, target)
    finally:
        shutil.rmtree(workspace, ignore_errors=True)
    with contextlib.suppress(OSError):  # not every system can open a folder
        _sync(folder, os.O_RDONLY)
