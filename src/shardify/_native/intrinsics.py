"""Processor operations that numba has no words for. LLVM provides them on every target."""

from collections.abc import Iterable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

LINE = 64
"""Bytes that `stream_line` copies: a cache line."""

_I32 = ir.IntType(32)
_BYTES = ir.VectorType(ir.IntType(8), LINE)
_PERMUTES = {
    "<32 x i8>": {"+avx2": "llvm.x86.avx2.pshuf.b"},
    "<16 x i8>": {"+ssse3": "llvm.x86.ssse3.pshuf.b.128", "+neon": "llvm.aarch64.neon.tbl1.v16i8"},
    "<8 x i32>": {"+avx2": "llvm.x86.avx2.permd"},
}
_MOST_PERMUTED = 16


def shuffle(builder: Any, first: Any, second: Any, lanes: Iterable[int]) -> Any:
    """IR for these lanes of two vectors laid end to end."""
    lanes = list(lanes)
    return builder.shuffle_vector(first, second, ir.VectorType(_I32, len(lanes))(lanes))


def spread(builder: Any, value: Any, lanes: int) -> Any:
    """IR for a vector with `value` in every lane."""
    first = builder.insert_element(ir.VectorType(value.type, lanes)(None), value, _I32(0))
    return shuffle(builder, first, first, [0] * lanes)


def permute(context: Any, builder: Any, vector: Any, places: Any) -> Any:
    """IR for `vector[places]`, within each 16 lanes: one instruction, where there is one."""
    triple, _, features = context.codegen().magic_tuple()
    present, count = features.split(","), vector.type.count
    present += ["+neon"] * triple.startswith(("aarch64", "arm64"))
    for feature, name in _PERMUTES[str(vector.type)].items():
        if feature in present:
            kind = ir.FunctionType(vector.type, [vector.type] * 2)
            function = cgutils.get_or_insert_function(builder.module, kind, name)
            return builder.call(function, [vector, places])
    if count > _MOST_PERMUTED:
        low, high = (
            permute(context, builder, *(shuffle(builder, v, v, half) for v in (vector, places)))
            for half in (range(count // 2), range(count // 2, count))
        )
        return shuffle(builder, low, high, range(count))
    result = vector.type(None)
    for lane in map(_I32, range(count)):
        item = builder.extract_element(vector, builder.extract_element(places, lane))
        result = builder.insert_element(result, item, lane)
    return result


@intrinsic
def _trailing_zeros(_: Any, word: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], cgutils.false_bit)

    return word(word), generate


def _stream(context: Any, builder: Any, target: Any, line: Any) -> Any:
    store = builder.store(line, builder.inttoptr(target, line.type.as_pointer()), align=LINE)
    store.set_metadata("nontemporal", builder.module.add_metadata([_I32(1)]))
    return context.get_dummy_value()


@intrinsic
def _stream_line(_: Any, target: Any, source: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        line = builder.load(builder.inttoptr(arguments[1], _BYTES.as_pointer()), align=1)
        return _stream(context, builder, arguments[0], line)

    return types.void(types.int64, types.int64), generate


@intrinsic
def _stream_widened(_: Any, target: Any, source: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        narrow, wide = (ir.VectorType(ir.IntType(bits), LINE // 8) for bits in (32, 64))
        half = builder.load(builder.inttoptr(arguments[1], narrow.as_pointer()), align=1)
        return _stream(context, builder, arguments[0], builder.sext(half, wide))

    return types.void(types.int64, types.int64), generate


@intrinsic
def _fence(_: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.fence("seq_cst")
        return context.get_dummy_value()

    return types.void(), generate


trailing_zeros: Any = _trailing_zeros
"""`(word)`: the position of the lowest set bit."""

stream_line: Any = _stream_line
"""`(target, source)`: copy a line between addresses, past the cache. `target` is aligned."""

stream_widened: Any = _stream_widened
"""`(target, source)`: the same for a line of int64, from half a line of int32."""

fence: Any = _fence
"""`()`: make streamed lines visible to other threads."""
