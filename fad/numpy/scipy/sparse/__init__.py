"""scipy.sparse with traced entries. SciPy itself works out each pattern, once, while the function is traced."""

from fad.numpy.scipy.sparse import arithmetic, assembly, structure  # noqa: F401
