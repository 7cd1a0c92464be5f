"""What fad.to_torch adds to torch's own cost for a custom function: `python -m bench.studies.bridge`."""

import functools
import time
import timeit

import torch

import fad


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, cotangent):
        return 2 * ctx.saved_tensors[0] * cotangent


def both_sweeps(f, x, cotangent):
    f(x).backward(cotangent)


def main():
    x, cotangent = torch.ones(8, requires_grad=True), torch.ones(8)
    functions = {"a custom function": Square.apply, "fad.to_torch": fad.to_torch(lambda x: x * x)}
    least = dict.fromkeys(functions, float("inf"))
    for _ in range(20):  # they take turns
        for name, f in functions.items():
            call = functools.partial(both_sweeps, f, x, cotangent)
            least[name] = min(least[name], timeit.timeit(call, timer=time.process_time, number=200) / 200)
    for name, seconds in least.items():
        print(f"{name}: {seconds * 1e6:.1f} us forward and backward")


if __name__ == "__main__":
    main()
