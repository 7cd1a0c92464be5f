"""Records torch_optim.json and torch_state_dict.safetensors. Needs torch and safetensors, and never imports fad."""

import json
import pathlib

import torch
from safetensors.torch import save_file
from torch.optim import lr_scheduler

HERE = pathlib.Path(__file__).parent
START = {"always": [0.5, -1.25, 2.0], "sometimes": [1.5, -0.75]}
STEPS, EVERY = 50, 10
CLASSES = {"sgd": "SGD", "adam": "Adam", "adamw": "AdamW", "rmsprop": "RMSprop"}
CASES = [
    ("sgd", {}),
    ("sgd", {"lr": 0.02, "momentum": 0.9, "weight_decay": 0.1}),
    ("sgd", {"lr": 0.02, "momentum": 0.8, "nesterov": True}),
    ("adam", {}),
    ("adam", {"lr": 0.05, "betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": 0.1, "amsgrad": True}),
    ("adamw", {}),
    ("adamw", {"lr": 0.05, "weight_decay": 0.3}),
    ("rmsprop", {}),
    ("rmsprop", {"lr": 0.01, "alpha": 0.9, "eps": 1e-3, "weight_decay": 0.1, "momentum": 0.7}),
    ("rmsprop", {"lr": 0.01, "momentum": 0.5, "centered": True}),
]
SCHEDULES = {
    "warmup": lambda opt: lr_scheduler.LinearLR(opt, start_factor=1 / 8, total_iters=7),
    "cosine": lambda opt: lr_scheduler.CosineAnnealingLR(opt, T_max=STEPS, eta_min=0.01),
    "every": lambda opt: lr_scheduler.StepLR(opt, step_size=7, gamma=0.5),
    "milestones": lambda opt: lr_scheduler.MultiStepLR(opt, [3, 20, 21]),
}


def loss(params, step):
    """tests/optim/test_optim.py has the same loss in NumPy."""
    value = torch.sum(torch.sin(params["always"] + 0.1 * step) + params["always"] ** 2)
    if step % 3:
        value = value + torch.sum(params["sometimes"] ** 2 * params["always"][:2] ** 2)
    return value


def trajectory(name, options, set_to_none):
    params = {key: torch.tensor(x, dtype=torch.float64, requires_grad=True) for key, x in START.items()}
    for p in params.values():
        p.grad = None if set_to_none else torch.zeros_like(p)
    opt, seen = getattr(torch.optim, CLASSES[name])(params.values(), **options), []
    for step in range(STEPS):
        loss(params, step).backward()
        opt.step()
        opt.zero_grad(set_to_none=set_to_none)
        if (step + 1) % EVERY == 0:
            seen.append(torch.cat(list(params.values())).tolist())
    return seen


def rates(make):
    opt = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.1)
    scheduler, seen = make(opt), []
    for _ in range(STEPS):
        seen.append(scheduler.get_last_lr()[0])
        opt.step()
        scheduler.step()
    return seen


def main():
    runs = [
        {"name": name, "options": options, "set_to_none": flag, "params": trajectory(name, options, flag)}
        for name, options in CASES
        for flag in (False, True)
    ]
    schedules = {name: rates(make) for name, make in SCHEDULES.items()}
    record = {"torch": torch.__version__, "start": START, "runs": runs, "schedules": schedules}
    (HERE / "torch_optim.json").write_text(json.dumps(record) + "\n")
    tensors = {
        "fc.weight": torch.arange(6.0).reshape(2, 3),
        "fc.bias": torch.tensor([1.5, -0.25], dtype=torch.bfloat16),
        "half": torch.tensor([0.5], dtype=torch.float16),
        "mask": torch.tensor([True, False]),
        "batches": torch.tensor(7),
    }
    save_file(tensors, HERE / "torch_state_dict.safetensors", {"format": "pt"})


if __name__ == "__main__":
    main()
