"""The primitives, each an object that carries all of its rules. Private."""

from fad.ops import special as special
from fad.ops import table as table
from fad.ops.complex import table as complex_table  # noqa: F401
from fad.ops.contract import contract as contract
from fad.ops.contract import matrix_product as matrix_product
from fad.ops.elementwise import cast as cast
from fad.ops.elementwise import plus as plus
from fad.ops.elementwise import where as where
from fad.ops.gather import gather as gather
from fad.ops.gather import scatter as scatter
from fad.ops.movement import broadcast as broadcast
from fad.ops.movement import iota as iota
from fad.ops.movement import move_axis as move_axis
from fad.ops.movement import reshape as reshape
from fad.ops.movement import transpose as transpose
from fad.ops.reduce import reduce as reduce
from fad.ops.window import concatenate as concatenate
from fad.ops.window import update as update
from fad.ops.window import window as window
