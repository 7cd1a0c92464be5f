"""scipy.special on tracers. Importing each module registers its functions."""

from fad.numpy.scipy.special import (  # noqa: F401
    basic,
    bessel,
    elliptic,
    exponential,
    holomorphic,
    hypergeometric,
    incomplete,
    orthogonal,
    zeta,
)
