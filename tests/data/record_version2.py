"""Wrote version2.safetensors, which every release must go on reading. Never write that file again."""

import pathlib

import numpy as np

import fad


def main():
    path = pathlib.Path(__file__).with_name("version2.safetensors")
    assert not path.exists()
    params = {"table": np.zeros((4, 2), np.float32), "codes": np.int8([1, 2]), "b": np.zeros(1)}
    mode = lambda path: fad.Mode.FROZEN if path == ("codes",) else fad.Mode.ACCUMULATE
    buf = fad.GradBuffer.like(params, reduction="mean", mode=mode, sparse=lambda path: path == ("table",))
    gradient = lambda row: {"table": np.eye(4)[:, [row, row]], "codes": None, "b": np.ones(1)}
    opt = fad.optim.sgd(1.0, momentum=0.5)
    params, state, buf = opt.step(params, opt.init(params), buf.accumulate(gradient(3)))
    buf = buf.accumulate(gradient(3), 3).accumulate(gradient(1))
    fad.save(path, {"params": params, "state": state, "buf": buf})


if __name__ == "__main__":
    main()
