"""The tape: fad's typed, pure program in single assignment. Private."""

from fad.tape.builder import Builder as Builder
from fad.tape.builder import building as building
from fad.tape.builder import current as current
from fad.tape.builder import emit as emit
from fad.tape.builder import inline as inline
from fad.tape.builder import subtape as subtape
from fad.tape.dtypes import BOOL as BOOL
from fad.tape.dtypes import FLOAT as FLOAT
from fad.tape.dtypes import INDEX as INDEX
from fad.tape.primitive import Batched as Batched
from fad.tape.primitive import Duals as Duals
from fad.tape.primitive import Maybe as Maybe
from fad.tape.primitive import Primitive as Primitive
from fad.tape.primitive import Sweep as Sweep
from fad.tape.sizes import full as full
from fad.tape.types import DYNAMIC as DYNAMIC
from fad.tape.types import Atom as Atom
from fad.tape.types import Const as Const
from fad.tape.types import Equation as Equation
from fad.tape.types import Shape as Shape
from fad.tape.types import Tape as Tape
from fad.tape.types import Type as Type
from fad.tape.types import Var as Var
from fad.tape.types import constant as constant
