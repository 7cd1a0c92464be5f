"""NumPy's functions written in primitives. Importing this fills the tracer's tables. Private."""

from fad.numpy.arrays import (  # noqa: F401
    callbacks,
    creation,
    grids,
    indexing,
    joining,
    matrices,
    padding,
    rearranging,
    selection,
    sets,
    shapes,
    sorting,
)
from fad.numpy.linalg import eigenvalues, einsum, norms, products, solvers  # noqa: F401
from fad.numpy.maths import (  # noqa: F401
    calculus,
    complex,
    fourier,
    histograms,
    nan_reductions,
    pointwise,
    polynomials,
    quantiles,
    reductions,
    statistics,
    ufunc_methods,
    ufuncs,
)
from fad.numpy.protocol import array_api, attributes, operators, shortcuts  # noqa: F401
from fad.numpy.protocol.callees import lookup as lookup
