"""Programs that convert between dtypes, over lengths with odd tails and through strides, with exact results.

They stress masked loads and stores. `python -m tests.fuzz.conversions FIRST COUNT [BACKEND]` checks a range of seeds.
"""

import random

import numpy as np

import fad
from tests.fuzz.seeds import check_range
from tests.fuzz.statements import DTYPES
from tests.support.guard_bytes import guarded

# Whole vectors of any width, and then a tail of none, one, two or all but one of the lanes.
LENGTHS = [n + tail for n in (4, 8, 16, 24, 32, 64, 128, 1000, 1024) for tail in (-1, 0, 1, 1, 1, 2)]
_STEPS = [1, 1, 1, 1, -1, 2, -2, 3, 4, 5]
_VALUES = [
    "X",
    "X",
    "X",
    "X + Y",
    "X * Y",
    "np.maximum(X, Y)",
    "np.where(Y > 3, X, Y)",
    "X > Y",
    "np.clip(X, 1, 9)",
]


def _span(choose, count, extent):
    step = choose.choice([s for s in _STEPS if (count - 1) * abs(s) < extent])
    reach = (count - 1) * abs(step)
    low = choose.choice([0, extent - 1 - reach, choose.randrange(extent - reach)])
    return f"{low}:{low + reach + 1}:{step}" if step > 0 else f"{low + reach}:{low - 1 if low else ''}:{step}"


def _statement(choose, dtypes, extent, k):
    count = choose.choice([n for n in LENGTHS if n <= extent])
    target, *sources = choose.sample(range(len(dtypes)), 3)
    x, y = (f"a{source}[..., {_span(choose, count, extent)}]" for source in sources)
    value, dtype = choose.choice(_VALUES).replace("X", x).replace("Y", y), choose.choice(DTYPES)
    if "float" in dtypes[sources[0]] + dtypes[sources[1]] or "uint64" in (dtypes[s] for s in sources):
        value = f"np.minimum(abs({value}), 99)"  # a float that is out of range has no defined integer
    place = f"a{target}[..., {_span(choose, count, extent)}]"
    forms = [
        *[f"{place} = {value}"] * 4,
        *[f"r{k} = ({value}).astype('{dtype}')"] * 2,
        f"r{k} = np.concatenate([({value}).astype('{dtype}'), {x}.astype('bool').astype('{dtype}')], -1)",
        f"r{k} = np.maximum.accumulate(({value}).astype('{dtype}'), -1)[..., ::-1]",
        f"{place} = np.where({y} > 3, ({value}).astype('{dtypes[target]}'), {place})",
    ]
    return choose.choice(forms)


def check_conversions(seed, backend="cpu"):
    choose = random.Random(seed)
    dtypes = [choose.choice(DTYPES) for _ in range(5)]
    shape = (*choose.choice([(), (), (2,), (7,)]), choose.choice(LENGTHS[6:]) * choose.choice([1, 1, 2, 5]))
    lines = [_statement(choose, dtypes, shape[-1], k) for k in range(6)]
    results = [line.split()[0] for line in lines if line[0] == "r"]
    source = "\n    ".join(["def f(a0, a1, a2, a3, a4):", *lines, f"return [{', '.join(results)}]"])
    exec(source, names := {"np": np})

    def run(function):
        numbers = np.random.default_rng(seed)
        arguments = [numbers.integers(0, 2 if d == "bool" else 100, shape).astype(d) for d in dtypes]
        return [*function(*arguments), *arguments]

    with guarded():
        actual = run(fad.jit(names["f"], backend=backend))
    for a, b in zip(actual, run(names["f"]), strict=True):
        np.testing.assert_array_equal(a, b, f"seed {seed}, {dtypes} of {shape}\n{source}", strict=True)


if __name__ == "__main__":
    check_range(check_conversions)
