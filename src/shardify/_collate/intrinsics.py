"""Processor operations that numba has no words for. LLVM provides them on every target."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

LINE = 64
"""Bytes that `stream_line` copies and `equal_bytes` compares: a cache line."""

_BYTES = ir.VectorType(ir.IntType(8), LINE)


def _line(context: Any, builder: Any, kind: Any, array: Any, index: Any) -> Any:
    data = context.make_array(kind)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [index]), _BYTES.as_pointer())


@intrinsic
def _equal_bytes(_: Any, flags: Any, index: Any, byte: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        line = builder.load(_line(context, builder, flags, *arguments[:2]), align=1)
        first = builder.insert_element(_BYTES(None), arguments[2], ir.IntType(32)(0))
        spread = builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), LINE)(None))
        return builder.bitcast(builder.icmp_unsigned("==", line, spread), ir.IntType(LINE))

    return types.uint64(flags, index, types.uint8), generate


@intrinsic
def _count_ones(_: Any, word: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.ctpop(arguments[0])

    return word(word), generate


@intrinsic
def _trailing_zeros(_: Any, word: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], cgutils.false_bit)

    return word(word), generate


@intrinsic
def _stream_line(_: Any, target: Any, source: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        to, source = (
            _line(context, builder, signature.args[k], arguments[k], arguments[2]) for k in (0, 1)
        )
        store = builder.store(builder.load(source, align=1), to, align=LINE)
        store.set_metadata("nontemporal", builder.module.add_metadata([ir.IntType(32)(1)]))
        return context.get_dummy_value()

    return types.void(target, source, index), generate


@intrinsic
def _fence(_: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.fence("seq_cst")
        return context.get_dummy_value()

    return types.void(), generate


equal_bytes: Any = _equal_bytes
"""`(flags, index, byte)`: a uint64 whose bit `k` says whether `flags[index + k] == byte`."""

count_ones: Any = _count_ones
"""`(word)`: the number of set bits."""

trailing_zeros: Any = _trailing_zeros
"""`(word)`: the position of the lowest set bit."""

stream_line: Any = _stream_line
"""`(target, source, index)`: copy the line at `index`, aligned in `target`, past the cache."""

fence: Any = _fence
"""`()`: make streamed lines visible to other threads."""
