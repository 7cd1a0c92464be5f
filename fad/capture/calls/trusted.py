"""The functions of Python, NumPy and SciPy that are known to read nothing but the values of their arguments.

A call of any other holds for one call of the compiled function only.
"""

from __future__ import annotations

import inspect
import types
from collections.abc import Iterable
from typing import Any

import numpy as np

from fad.capture.state import origins
from fad.capture.state.origins import Origin, module_name, names

# ---- The standard library. A method is listed as `Class.method`, or by its class alone.

_WHOLE_MODULES = names(
    "bisect collections collections.abc collections_abc contextlib enum fractions heapq itertools numbers optree "
    "py_warnings pytest re struct textwrap warnings"
)
_STANDARD = {
    "abc": names("abstractmethod ABCMeta.__instancecheck__ ABCMeta.__subclasscheck__"),
    "builtins": names(
        "__build_class__ __import__ abs all any ascii bin chr format hash hex iter len max min oct ord pow repr "
        "round sorted sum NoneType bool bytearray bytes classmethod complex dict dict_items dict_keys dict_values "
        "enumerate filter float frozenset generator int list map mappingproxy memoryview method odict_items "
        "odict_keys odict_values property.__new__ range reversed set slice staticmethod str tuple zip function.__get__ "
        "property.deleter property.getter property.setter "
        "function.__repr__ object.__eq__ object.__format__ object.__hash__ object.__init_subclass__ object.__ne__ "
        "object.__new__ object.__repr__ object.__str__ type.__or__ type.__repr__ type.__ror__ type.mro"
    ),
    "copy": names("copy deepcopy replace"),
    "dataclasses": names("field fields is_dataclass"),
    "decimal": names("Decimal"),
    "functools": names(
        "KeyWrapper cache cmp_to_key lru_cache partial partialmethod reduce update_wrapper wraps "
        "singledispatchmethod.__get__ _ge_from_gt _ge_from_le _ge_from_lt _gt_from_ge _gt_from_le _gt_from_lt "
        "_le_from_ge _le_from_gt _le_from_lt _lt_from_ge _lt_from_gt _lt_from_le"
    ),
    "inspect": names(
        "BoundArguments Parameter Signature.bind Signature.bind_partial Signature.replace cleandoc isbuiltin isclass "
        "iscoroutinefunction isfunction isgenerator isgeneratorfunction ismethod ismodule isroutine"
    ),
    "operator": names(
        "abs add and_ attrgetter concat contains countOf delitem eq floordiv ge getitem gt iadd iand iconcat "
        "ifloordiv ilshift imatmul imod imul index indexOf inv invert ior ipow irshift is_ is_none is_not "
        "is_not_none isub itemgetter itruediv ixor le length_hint lshift lt matmul methodcaller mod mul ne neg not_ "
        "or_ pos pow rshift setitem sub truediv truth xor"
    ),
    "string": names("Template capwords"),
    "types": names("GenericAlias SimpleNamespace UnionType"),
    "typing": names(
        "Generic NewType TypeVar Union _BaseGenericAlias _GenericAlias _SpecialForm _SpecialGenericAlias "
        "_UnionGenericAlias _idfunc _tp_cache assert_type cast get_args get_origin"
    ),
}


def _definition(function: Any) -> tuple[Any, str]:
    """The function or class that holds a callable's code, and the callable's qualified name there."""
    kind = type(function)
    if kind is types.MethodType:
        return _definition(function.__func__)
    if kind is types.FunctionType:
        return function, function.__code__.co_qualname
    if issubclass(kind, type):
        return function, f"{function.__name__}.__new__"
    if kind in (types.MethodWrapperType, types.MethodDescriptorType, types.WrapperDescriptorType):
        return function.__objclass__, f"{function.__objclass__.__name__}.{function.__name__}"
    if kind is not types.BuiltinFunctionType:
        return kind, f"{kind.__name__}.__call__"
    bound, name = function.__self__, function.__name__
    if bound is None or issubclass(type(bound), types.ModuleType):
        return function, function.__qualname__
    classes = (*(bound.__mro__ if issubclass(type(bound), type) else ()), *type(bound).__mro__)
    owner = next((base for base in classes if name in vars(base)), type(bound))
    return owner, f"{owner.__name__}.{name}"


def is_standard(function: Any) -> bool:
    """Whether a callable of the standard library is on the list."""
    definer, name = _definition(function)
    if definer is function and isinstance(definer, type) and origins.of(definer) is not Origin.STRUCTURAL:
        return True  # a record of the user's or of SciPy's, such as a TypedDict
    module, outermost = module_name(definer).lstrip("_"), name.partition(".")[0]
    if module.partition(".")[0] in _WHOLE_MODULES or module.startswith("namedtuple_"):
        return True
    if isinstance(definer, type) and (issubclass(definer, BaseException) or outermost.endswith("iterator")):
        return True
    listed = _STANDARD.get(module, frozenset())
    return name in listed or outermost in listed


# ---- NumPy and SciPy

# What NumPy has written in Python is listed by its module, and the rest by name.
_NUMPY_MODULES = tuple(
    f"numpy.{module}"
    for module in names(
        "_array_api_info _core._asarray _core._dtype _core._internal _core._methods _core.defchararray "
        "_core.einsumfunc _core.fromnumeric _core.function_base _core.getlimits _core.multiarray _core.numeric "
        "_core.shape_base _core.strings _globals _utils char dtypes exceptions fft lib._array_utils lib._arraypad "
        "lib._arraysetops lib._arrayterator lib._function_base lib._histograms lib._index_tricks lib._nanfunctions "
        "lib._polynomial lib._scimath lib._shape_base lib._stride_tricks lib._twodim_base lib._type_check "
        "lib._ufunclike lib._version lib.mixins lib.recfunctions linalg ma matrixlib polynomial strings"
    )
)
_NUMPY_NAMES = names(
    "__array_namespace_info__ _array_converter _monotonicity _place _unique_hash "
    "arange array asanyarray asarray ascontiguousarray "
    "asfortranarray bincount broadcast c_einsum correlate correlate2 count_nonzero datetime_data dtype empty errstate "
    "finfo flagsobj flatiter format_float_positional format_float_scientific from_dlpack frombuffer fromiter "
    "frompyfunc fromstring iinfo interp interp_complex matrix ndarray ndenumerate ndindex nditer nested_iters "
    "normalize_axis_index poly1d promote_types recarray ufunc vectorize zeros"
)
_PURE_SCIPY = names(
    "_lib _external constants differentiate fft fftpack integrate interpolate linalg ndimage optimize signal "
    "sparse spatial special stats"
)
# The parts of those packages and classes that use files, settings or random numbers.
_IMPURE_MODULES = ("scipy.stats._qmc", "scipy.stats._sam", "scipy.stats._unuran")
_IMPURE_NAMES = names(
    "check_random_state dump get_workers geterr load_npz rand random resample rvs sample samples save_npz "
    "set_default_printstyle set_global_backend seterr tofile"
)
_RANDOM_PARAMETERS = names("rng seed random_state")
_CLOCK = frozenset({"now", "today", b"now", b"today"})


def _is_numpys(function: Any) -> bool:
    if type(function) is type(np.sum):
        function = inspect.unwrap(function, stop=inspect.isfunction)
        if not inspect.isfunction(function):
            return True
    definer, name = _definition(function)
    if isinstance(definer, type) and issubclass(definer, np.generic | np.dtype):
        return True
    return module_name(definer).startswith(_NUMPY_MODULES) or name.partition(".")[0] in _NUMPY_NAMES


def is_pure(function: Any) -> bool:
    """Whether a function of NumPy or SciPy is known to depend on nothing but its arguments."""
    module = module_name(function)
    top, _, rest = module.partition(".")
    if top == "numpy":
        is_listed = not module.startswith("numpy.random") and (
            _is_numpys(function) or module_name(_definition(function)[0]) == "builtins"
        )
    elif top == "scipy":
        is_listed = rest.partition(".")[0] in _PURE_SCIPY and not module.startswith(_IMPURE_MODULES)
    else:
        is_listed = top in ("math", "cmath", "statistics")
    if not is_listed or getattr(function, "__name__", "") in _IMPURE_NAMES:
        return False
    code = getattr(inspect.unwrap(getattr(function, "__func__", function)), "__code__", None)
    return not code or _RANDOM_PARAMETERS.isdisjoint(
        code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    )


def names_the_time(arguments: Iterable[Any]) -> bool:
    """Whether one of these is a word for which NumPy reads the clock, wherever it takes a date."""
    return any(isinstance(item, str | bytes) and item.strip().lower() in _CLOCK for item in arguments)
