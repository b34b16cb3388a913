"""The inner steps of `row_codec.encode_row`: finding and storing the numbers that escape a code.

Both work on `GROUP` int16 numbers at an address, without a branch for each. With a threshold of 4:

    numbers   1 5 2 300 1 4
    mask      0 1 0 1   0 1    from `mask_at_least`, with the first number in the lowest bit
    stored    5 44 4           the low bytes, from `store_low_bytes`

The functions run at compile time, and emit portable LLVM IR.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from shardify._native.addresses import I8, I16, I64, int64_intrinsic, pointer
from shardify._native.intrinsics import permute, shuffle, spread

GROUP = 32

_LANES = 8
_BYTES = ir.VectorType(I8, 2 * _LANES)
_LOW_BYTES = b"".join(
    bytes(2 * lane for lane in range(_LANES) if mask >> lane & 1).ljust(2 * _LANES, b"\0")
    for mask in range(1 << _LANES)
)
"""For each mask of eight numbers, the places of the low bytes of those that it selects."""


@int64_intrinsic(types.int64)
def mask_at_least(builder: Any, numbers: Any, threshold: Any) -> Any:
    loaded = builder.load(pointer(builder, numbers, ir.VectorType(I16, GROUP)), align=1)
    below = spread(builder, builder.trunc(builder.sub(threshold, I64(1)), I16), GROUP)
    mask = builder.bitcast(builder.icmp_signed(">", loaded, below), ir.IntType(GROUP))
    return builder.zext(mask, I64)


def _store_low_bytes(typing: Any, at: Any, numbers: Any, mask: Any) -> Any:
    """Store the selected numbers' low bytes. Return their end, after which 8 bytes are garbage."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        table = cgutils.make_bytearray(_LOW_BYTES)
        table = context.insert_unique_const(builder.module, "low_bytes", table)
        table, end = builder.bitcast(table, _BYTES.as_pointer()), args[0]
        for first in range(0, GROUP, _LANES):
            own = builder.and_(builder.lshr(args[2], I64(first)), I64((1 << _LANES) - 1))
            source = pointer(builder, builder.add(args[1], I64(2 * first)), _BYTES)
            places = builder.load(builder.gep(table, [own]), align=1)
            moved = permute(context, builder, builder.load(source, align=1), places)
            low = shuffle(builder, moved, moved, range(_LANES))
            builder.store(low, pointer(builder, end, low.type), align=1)
            end = builder.add(end, builder.ctpop(own))
        return end

    return types.int64(types.int64, types.int64, types.int64), generate


store_low_bytes: Any = intrinsic(_store_low_bytes)
