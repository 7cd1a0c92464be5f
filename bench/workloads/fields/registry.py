"""The table of programs, and the rule by which their sizes scale."""

import numpy as np

PROGRAMS = {}


def program(make):
    """Register `make(rng, size)`, where `size(n)` is the full size `n` at the scale asked for."""

    def at_scale(scale=1.0):
        return make(np.random.default_rng(0), lambda n: max(6, round(n * scale)))

    PROGRAMS[make.__name__] = at_scale
    return make
