"""Records torch's gradients of the complex operations: python -m tests.data.record_complex"""

import json
import pathlib

import torch

from tests.support.operators.complex import BESIDE_TORCH, arguments_for

lines = []
for name, (function, *_) in BESIDE_TORCH.items():
    leaves = [torch.tensor(x, requires_grad=True) for x in arguments_for(name)]
    gradients = torch.autograd.grad(abs(function(torch, *leaves) + 1).sum(), leaves)
    pairs = [[[round(z.real, 12), round(z.imag, 12)] for z in g.ravel().tolist()] for g in gradients]
    lines.append(f"{json.dumps(name)}: {json.dumps(pairs)}")
pathlib.Path(__file__).with_name("torch_complex.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
