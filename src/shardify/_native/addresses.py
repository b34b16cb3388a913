"""Raw memory access and calls of C functions, for kernels. An address is a plain integer.

Tar members are not aligned, and numba can only index arrays. So kernels work on addresses:

    at = address_of(buffer) + 3
    n = load_u32(at)    # the uint32 in buffer[3:7]

Nothing here checks bounds. A C function is called through its address too, which the kernel takes
as an argument. The address differs between processes, so it cannot be part of cached code.
"""

import ctypes
from collections.abc import Callable
from functools import wraps
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))


def c_function(library: str | None, name: str) -> int:
    """Return the address of a function in a shared library (None: the C library), or else 0."""
    try:
        return ctypes.cast(getattr(ctypes.CDLL(library), name), ctypes.c_void_p).value or 0
    except (OSError, AttributeError, TypeError):
        return 0


def int64_intrinsic(result: Any) -> Callable[[Callable[..., Any]], Any]:
    """Turn `emit(builder, *arguments)`, which emits LLVM IR, into a function for kernels.

    Kernels call it without `builder`. Its arguments are int64, and it returns the type `result`.
    """

    def decorate(emit: Callable[..., Any]) -> Any:
        @wraps(emit)
        def resolve(_: Any, *given: Any) -> Any:
            signature = result(*[types.int64] * len(given))
            return signature, lambda context, builder, _, args: emit(builder, *args)

        return intrinsic(resolve)

    return decorate


def pointer(builder: Any, address: Any, element: Any) -> Any:
    return builder.inttoptr(address, element.as_pointer())


def _loader(stored: Any, result: Any) -> Any:
    def load(typing: Any, address: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            value = builder.load(pointer(builder, args[0], context.get_value_type(stored)), align=1)
            return context.cast(builder, value, stored, result)

        return result(types.int64), generate

    return intrinsic(load)


def _storer(stored: Any) -> Any:
    def store(typing: Any, address: Any, value: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            item = context.cast(builder, args[1], value, stored)
            builder.store(item, pointer(builder, args[0], item.type), align=1)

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
        return builder.ptrtoint(context.make_array(array)(context, builder, args[0]).data, I64)

    return types.int64(array), generate


def _view(typing: Any, address: Any, count: Any, dtype: Any) -> Any:
    """Return an array over raw memory. LLVM vectorises stores to an array, but not to addresses."""
    kind = types.Array(dtype.instance_type, 1, "C")

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        array = context.make_array(kind)(context, builder)
        element = context.get_data_type(kind.dtype)
        size = I64(context.get_abi_sizeof(element))
        data = pointer(builder, args[0], element)
        context.populate_array(
            array, data=data, shape=[args[1]], strides=[size], itemsize=size, meminfo=None
        )
        return array._getvalue()  # Numba's guide to extensions documents this method.

    return kind(types.int64, types.int64, dtype), generate


address_of: Any = intrinsic(_address_of)
view: Any = intrinsic(_view)


@int64_intrinsic(types.void)
def copy(builder: Any, target: Any, source: Any, size: Any) -> None:
    cgutils.raw_memcpy(builder, pointer(builder, target, I8), pointer(builder, source, I8), size, 1)


@int64_intrinsic(types.void)
def prefetch(builder: Any, address: Any) -> None:
    """Ask the CPU to load a cache line. Any address is safe, since this never faults."""
    line = pointer(builder, address, I8)
    kind = ir.FunctionType(ir.VoidType(), [line.type, I32, I32, I32])
    function = builder.module.declare_intrinsic("llvm.prefetch", [line.type], kind)
    builder.call(function, [line, I32(0), I32(3), I32(1)])  # Read, high locality, data cache.


@int64_intrinsic(types.int64)
def atomic_add(builder: Any, address: Any, amount: Any) -> Any:
    """Add to an int64 that other threads add to as well, and return its old value."""
    return builder.atomic_rmw("add", pointer(builder, address, I64), amount, "monotonic")


def _call(builder: Any, function: Any, result: Any, *args: Any) -> Any:
    callee = pointer(builder, function, ir.FunctionType(result, [arg.type for arg in args]))
    return builder.call(callee, args)


@int64_intrinsic(types.int64)
def call_open(builder: Any, function: Any, path: Any, flags: Any) -> Any:
    return builder.sext(_call(builder, function, I32, path, builder.trunc(flags, I32)), I64)


@int64_intrinsic(types.int64)
def call_lseek(builder: Any, function: Any, fd: Any, offset: Any, whence: Any) -> Any:
    return _call(builder, function, I64, builder.trunc(fd, I32), offset, builder.trunc(whence, I32))


@int64_intrinsic(types.void)
def call_close(builder: Any, function: Any, fd: Any) -> None:
    _call(builder, function, I32, builder.trunc(fd, I32))


@int64_intrinsic(types.int64)
def call_fcntl(builder: Any, function: Any, fd: Any, command: Any, argument: Any) -> Any:
    # Some systems pass a variadic argument differently, so the function must be declared as it is.
    callee = pointer(builder, function, ir.FunctionType(I32, [I32, I32], var_arg=True))
    arguments = [builder.trunc(number, I32) for number in (fd, command, argument)]
    return builder.sext(builder.call(callee, arguments), I64)


@int64_intrinsic(types.int64)
def call_pread(builder: Any, function: Any, fd: Any, target: Any, size: Any, offset: Any) -> Any:
    return _call(builder, function, I64, builder.trunc(fd, I32), target, size, offset)


@int64_intrinsic(types.void)
def call_fadvise(builder: Any, function: Any, fd: Any, offset: Any, size: Any, advice: Any) -> None:
    _call(builder, function, I32, builder.trunc(fd, I32), offset, size, builder.trunc(advice, I32))


@int64_intrinsic(types.int64)
def call_crc(builder: Any, function: Any, crc: Any, address: Any, size: Any) -> Any:
    return builder.zext(_call(builder, function, I32, builder.trunc(crc, I32), address, size), I64)
