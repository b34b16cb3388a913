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

_I8, _I32, _I64 = (ir.IntType(bits) for bits in (8, 32, 64))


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


def _claim(typing: Any, address: Any, amount: Any) -> Any:
    """Add to an int64 that other threads add to, and return what it was."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.atomic_rmw("add", _pointer(builder, args[0], _I64), args[1], "monotonic")

    return types.int64(types.int64, types.int64), generate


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


address_of: Any = intrinsic(_address_of)
view: Any = intrinsic(_view)
copy: Any = intrinsic(_copy)
prefetch: Any = intrinsic(_prefetch)
claim: Any = intrinsic(_claim)
call_pread: Any = intrinsic(_call_pread)
call_fadvise: Any = intrinsic(_call_fadvise)
call_crc: Any = intrinsic(_call_crc)
