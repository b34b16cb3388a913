"""CPU operations that numba does not offer. LLVM provides them on every target.

`shuffle`, `spread` and `permute` run at compile time, and emit IR for other intrinsics. A *lane* is
one element of a vector. The other functions are called from kernels.

A *streaming* store writes a whole cache line straight to memory. It is faster for output that will
not be read soon, since it neither loads the line first nor evicts anything from the cache.
"""

from collections.abc import Iterable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from shardify._native.addresses import I8, I32, I64, int64_intrinsic, pointer
from shardify._native.numba_internals import target_features

LINE = 64
"""The bytes of a cache line."""

_PERMUTES = {
    "<32 x i8>": {"+avx2": "llvm.x86.avx2.pshuf.b"},
    "<16 x i8>": {"+ssse3": "llvm.x86.ssse3.pshuf.b.128", "+neon": "llvm.aarch64.neon.tbl1.v16i8"},
    "<8 x i32>": {"+avx2": "llvm.x86.avx2.permd"},
}
_PERMUTE_GROUP = 16


def shuffle(builder: Any, first: Any, second: Any, lanes: Iterable[int]) -> Any:
    """Emit `concatenate([first, second])[lanes]`, for lanes that are known at compile time."""
    lanes = list(lanes)
    return builder.shuffle_vector(first, second, ir.VectorType(I32, len(lanes))(lanes))


def spread(builder: Any, value: Any, lanes: int) -> Any:
    """Emit a vector with `value` in every lane."""
    first = builder.insert_element(ir.VectorType(value.type, lanes)(None), value, I32(0))
    return shuffle(builder, first, first, [0] * lanes)


def permute(context: Any, builder: Any, vector: Any, places: Any) -> Any:
    """Emit `vector[places]`, for places that are known only at run time.

    Each group of 16 lanes is indexed on its own. It takes one instruction if the CPU has one.
    """
    present, count = target_features(context), vector.type.count
    for feature, name in _PERMUTES[str(vector.type)].items():
        if feature in present:
            kind = ir.FunctionType(vector.type, [vector.type] * 2)
            function = cgutils.get_or_insert_function(builder.module, kind, name)
            return builder.call(function, [vector, places])
    if count > _PERMUTE_GROUP:
        low, high = (
            permute(context, builder, *(shuffle(builder, v, v, half) for v in (vector, places)))
            for half in (range(count // 2), range(count // 2, count))
        )
        return shuffle(builder, low, high, range(count))
    result = vector.type(None)
    for lane in map(I32, range(count)):
        item = builder.extract_element(vector, builder.extract_element(places, lane))
        result = builder.insert_element(result, item, lane)
    return result


def _trailing_zeros(typing: Any, word: Any) -> Any:
    """Return the position of the lowest set bit."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.cttz(args[0], cgutils.false_bit)

    return word(word), generate


trailing_zeros: Any = intrinsic(_trailing_zeros)


@int64_intrinsic(types.int64)
def count_ones(builder: Any, word: Any) -> Any:
    """Return the number of set bits."""
    return builder.ctpop(word)


def _stream(builder: Any, target: Any, line: Any) -> None:
    store = builder.store(line, pointer(builder, target, line.type), align=LINE)
    store.set_metadata("nontemporal", builder.module.add_metadata([I32(1)]))


@int64_intrinsic(types.void)
def stream_line(builder: Any, target: Any, source: Any) -> None:
    """Copy one cache line with a streaming store. `target` must be a multiple of `LINE`."""
    line = builder.load(pointer(builder, source, ir.VectorType(I8, LINE)), align=1)
    _stream(builder, target, line)


@int64_intrinsic(types.void)
def stream_widened(builder: Any, target: Any, source: Any) -> None:
    """Like `stream_line`, but widen eight int32 at `source` to a line of int64."""
    narrow = builder.load(pointer(builder, source, ir.VectorType(I32, LINE // 8)), align=1)
    _stream(builder, target, builder.sext(narrow, ir.VectorType(I64, LINE // 8)))


@int64_intrinsic(types.void)
def fence(builder: Any) -> None:
    """Make streamed lines visible to other threads."""
    builder.fence("seq_cst")
