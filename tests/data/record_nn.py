"""Records torch_nn.json: torch's results and gradients for support/nn_cases.py. Needs torch, and never imports fad."""

import json
import pathlib
import runpy
import types

import numpy as np
import torch
from torch.nn import functional

HERE = pathlib.Path(__file__).parent


def batch_norm(x, mean, var, *others):
    """torch updates the running statistics in place."""
    return functional.batch_norm(x, mean, var, *others), (mean, var)


def main():
    cases = runpy.run_path(str(HERE.parent / "support" / "nn_cases.py"))
    layers = types.SimpleNamespace(**vars(functional) | {"batch_norm": batch_norm})
    lines = [f'"version": "{torch.__version__}"']
    for name, (function, inputs) in cases["CASES"].items():
        tensors = [torch.tensor(x, requires_grad=True) for x in inputs]
        result = function(layers, lambda values: torch.tensor(np.array(values)), *tensors)
        y, statistics = result if isinstance(result, tuple) else (result, ())
        gradients = torch.autograd.grad(y, tensors, torch.tensor(cases["cotangent"](y.shape)))
        lines.append(f'"{name}": {json.dumps([x.tolist() for x in (y, *statistics, *gradients)])}')
    (HERE / "torch_nn.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
