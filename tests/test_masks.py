"""Masked vector loads and stores touch only the lanes that are on, however wide they are."""

import ctypes

import numpy as np
import pytest
from llvmlite import ir
from test_vector_math import run_on_processor

from fad.backends.cpu import jit, llvm


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int8])
@pytest.mark.parametrize(
    ("count", "on"), [(8, [0, 1, 2]), (8, [5, 7]), (11, [0, 10]), (16, [0, 2]), (64, [40])]
)
def test_lanes_that_are_off_are_left_alone(dtype, count, on):
    module, pointer = jit.new_module(), llvm.memory_type(np.dtype(dtype)).as_pointer()
    function = ir.Function(module, ir.FunctionType(llvm.VOID, [llvm.I64, pointer, pointer, pointer]), "move")
    b, (enabled, source, loaded, stored) = ir.IRBuilder(function.append_basic_block()), function.args
    pattern = ir.Constant(ir.VectorType(llvm.I1, count), [lane in on for lane in range(count)])
    mask = b.select(b.icmp_unsigned("<", enabled, llvm.i64(3)), pattern, ir.Constant(pattern.type, None))
    llvm.store_vector(b, llvm.load_vector(b, source, count, mask), loaded)
    llvm.store_vector(b, llvm.load_vector(b, source, count), stored, mask)
    b.ret_void()
    code = jit.compile_module(module)
    move = ctypes.CFUNCTYPE(None, ctypes.c_int64, *[ctypes.c_void_p] * 3)(code.address("move"))
    for switch in (0, 3):
        arrays = np.arange(1, count + 1, dtype=dtype), np.full(count, -1, dtype), np.full(count, -1, dtype)
        move(switch, *(array.ctypes.data for array in arrays))
        is_on = np.isin(np.arange(count), on) & (switch < 3)
        np.testing.assert_array_equal(arrays[1:], [np.where(is_on, arrays[0], off) for off in (0, -1)])


def test_on_avx2():
    run_on_processor("haswell", __file__, "-k", "left_alone")
