"""What kernels need beyond numba: unaligned access by address, and calls into C libraries.

A C function is called through its address, which a kernel takes as an argument. That keeps the
kernel cacheable, and lets a whole list of reads or checksums run without the GIL.
"""

import ctypes
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

_I8, _I16, _I32, _I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))

LANES = 16
"""How many bytes `add_up_gaps` reads, and how many values it writes."""


def c_function(library: str | None, name: str) -> int:
    """The address of a function in a shared library (None: the C library), or 0 without it."""
    try:
        return ctypes.cast(getattr(ctypes.CDLL(library), name), ctypes.c_void_p).value or 0
    except (OSError, AttributeError, TypeError):
        return 0


def _pointer(builder: Any, address: Any, element: Any) -> Any:
    return builder.inttoptr(address, element.as_pointer())


def _loader(stored: Any, result: Any) -> Any:
    def load(typing: Any, address: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            value = builder.load(
                _pointer(builder, args[0], context.get_value_type(stored)), align=1
            )
            return context.cast(builder, value, stored, result)

        return result(types.int64), generate

    return intrinsic(load)


def _storer(stored: Any) -> Any:
    def store(typing: Any, address: Any, value: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            item = context.cast(builder, args[1], value, stored)
            builder.store(item, _pointer(builder, args[0], item.type), align=1)

        return types.void(types.int64, value), generate

    return intrinsic(store)


load_u8 = _loader(types.uint8, types.int64)
load_u16 = _loader(types.uint16, types.int64)
load_i16 = _loader(types.int16, types.int64)
load_u32 = _loader(types.uint32, types.int64)
load_i32 = _loader(types.int32, types.int64)
load_i64 = _loader(types.int64, types.int64)
load_f32 = _loader(types.float32, types.float32)
load_f64 = _loader(types.float64, types.float64)
store_u8 = _storer(types.uint8)
store_16 = _storer(types.int16)
store_32 = _storer(types.int32)
store_64 = _storer(types.int64)
store_f32 = _storer(types.float32)
store_f64 = _storer(types.float64)


def _address_of(typing: Any, array: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.ptrtoint(context.make_array(array)(context, builder, args[0]).data, _I64)

    return types.int64(array), generate


def _view(typing: Any, address: Any, count: Any, dtype: Any) -> Any:
    """An array over raw memory. LLVM vectorises a loop that writes only if it goes through one."""
    kind = types.Array(dtype.instance_type, 1, "C")

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        array = context.make_array(kind)(context, builder)
        element = context.get_data_type(kind.dtype)
        size = _I64(context.get_abi_sizeof(element))
        data = _pointer(builder, args[0], element)
        context.populate_array(
            array, data=data, shape=[args[1]], strides=[size], itemsize=size, meminfo=None
        )
        return array._getvalue()

    return kind(types.int64, types.int64, dtype), generate


def _copy(typing: Any, target: Any, source: Any, size: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        to, origin = (_pointer(builder, address, _I8) for address in args[:2])
        cgutils.raw_memcpy(builder, to, origin, args[2], 1)

    return types.void(types.int64, types.int64, types.int64), generate


def _prefetch(typing: Any, address: Any) -> Any:
    """Ask for a cache line. Any address will do, since this never faults."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = _pointer(builder, args[0], _I8)
        kind = ir.FunctionType(ir.VoidType(), [pointer.type, _I32, _I32, _I32])
        function = builder.module.declare_intrinsic("llvm.prefetch", [pointer.type], kind)
        builder.call(function, [pointer, _I32(0), _I32(3), _I32(1)])

    return types.void(types.int64), generate


def _lowest_bit(typing: Any, word: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.cttz(args[0], ir.Constant(ir.IntType(1), 0))

    return types.int64(types.int64), generate


def _call_pread(typing: Any, function: Any, fd: Any, target: Any, size: Any, offset: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        callee = _pointer(builder, args[0], ir.FunctionType(_I64, [_I32, _I64, _I64, _I64]))
        return builder.call(callee, [builder.trunc(args[1], _I32), *args[2:]])

    return types.int64(*[types.int64] * 5), generate


def _call_fadvise(typing: Any, function: Any, fd: Any, offset: Any, size: Any, advice: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        callee = _pointer(builder, args[0], ir.FunctionType(_I32, [_I32, _I64, _I64, _I32]))
        builder.call(
            callee, [builder.trunc(args[1], _I32), *args[2:4], builder.trunc(args[4], _I32)]
        )

    return types.void(*[types.int64] * 5), generate


def _call_crc(typing: Any, function: Any, crc: Any, address: Any, size: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        callee = _pointer(builder, args[0], ir.FunctionType(_I32, [_I32, _I64, _I64]))
        return builder.zext(builder.call(callee, [builder.trunc(args[1], _I32), *args[2:]]), _I64)

    return types.int64(*[types.int64] * 4), generate


def _add_up_gaps(typing: Any, target: Any, source: Any, before: Any) -> Any:
    """Write 16 int32: `before` plus the running sum of `byte + 1`. Return the last of them.

    LLVM does not vectorise a running sum by itself. This is portable IR, not one CPU's code.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        narrow, wide = ir.VectorType(_I16, LANES), ir.VectorType(_I32, LANES)
        gaps = builder.load(_pointer(builder, args[1], ir.VectorType(_I8, LANES)), align=1)
        sums = builder.add(builder.zext(gaps, narrow), ir.Constant(narrow, [1] * LANES))
        for step in (1, 2, 4, 8):
            # Each lane adds the last lane of the block before its own, in blocks that double.
            lanes = [i // step * step - 1 if i // step % 2 else LANES for i in range(LANES)]
            moved = builder.shuffle_vector(
                sums, ir.Constant(narrow, None), ir.Constant(wide, lanes)
            )
            sums = builder.add(sums, moved)
        first = builder.insert_element(
            ir.Constant(wide, None), builder.trunc(args[2], _I32), _I32(0)
        )
        everywhere = builder.shuffle_vector(first, first, ir.Constant(wide, [0] * LANES))
        columns = builder.add(builder.zext(sums, wide), everywhere)
        builder.store(columns, _pointer(builder, args[0], wide), align=1)
        return builder.add(
            args[2], builder.zext(builder.extract_element(sums, _I32(LANES - 1)), _I64)
        )

    return types.int64(types.int64, types.int64, types.int64), generate


def _spread_nibbles(typing: Any, values: Any, first: Any, source: Any) -> Any:
    """Write 16 values from `first` on: each nibble of 8 bytes plus one, low nibbles first."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        half, wide = ir.VectorType(_I8, LANES // 2), ir.VectorType(_I32, LANES)
        pairs = builder.load(_pointer(builder, args[2], half), align=1)
        low = builder.and_(pairs, ir.Constant(half, [15] * half.count))
        high = builder.lshr(pairs, ir.Constant(half, [4] * half.count))
        turns = ir.Constant(wide, [i // 2 + i % 2 * half.count for i in range(LANES)])
        nibbles = builder.zext(builder.shuffle_vector(low, high, turns), wide)
        counts = builder.add(nibbles, ir.Constant(wide, [1] * LANES))
        result = ir.VectorType(context.get_data_type(values.dtype), LANES)
        if isinstance(values.dtype, types.Float):
            counts = builder.sitofp(counts, result)
        elif result != wide:
            counts = (builder.zext if values.dtype.bitwidth > 32 else builder.trunc)(counts, result)
        data = context.make_array(values)(context, builder, args[0]).data
        target = builder.bitcast(builder.gep(data, [args[1]]), result.as_pointer())
        builder.store(counts, target, align=1)

    return types.void(values, types.int64, types.int64), generate


address_of: Any = intrinsic(_address_of)
view: Any = intrinsic(_view)
copy: Any = intrinsic(_copy)
prefetch: Any = intrinsic(_prefetch)
lowest_bit: Any = intrinsic(_lowest_bit)
call_pread: Any = intrinsic(_call_pread)
call_fadvise: Any = intrinsic(_call_fadvise)
call_crc: Any = intrinsic(_call_crc)
spread_nibbles: Any = intrinsic(_spread_nibbles)
add_up_gaps: Any = intrinsic(_add_up_gaps)
