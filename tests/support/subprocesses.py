"""Runs a script in a Python of its own, for tests of what would disturb or kill this one."""

import os
import subprocess
import sys
import textwrap

_IMPORTS = "import os, signal, sys, threading, time\nimport numpy as np\nimport fad\n"


def start(folder, script, **environment):
    path = folder / f"script{len(list(folder.glob('script*.py')))}.py"
    path.write_text(_IMPORTS + textwrap.dedent(script))
    return subprocess.Popen(
        [sys.executable, str(path)],
        env=os.environ | {name: str(value) for name, value in environment.items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process):
    """What the script printed. It must succeed, and a hang counts as a failure."""
    try:
        output, errors = process.communicate(timeout=240)
    finally:
        process.kill()
    assert process.returncode == 0, f"exit status {process.returncode}\n{errors}"
    return output.strip()


def run(folder, script, **environment):
    return finish(start(folder, script, **environment))
