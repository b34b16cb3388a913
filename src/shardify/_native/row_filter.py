"""Keeping the entries of a row whose keys lie in a range, without a branch for each entry.

Eight keys are compared at once, which gives a mask of eight bits. A table lists the set bits of
every mask, and one permutation by that list moves the kept entries to the front. For 2 < key <= 7:

    keys      5 0 9 3 7 1 8 2
    mask      1 0 0 1 1 0 0 0    the table gives the lanes 0, 3, 4
    stored    5 3 7 . . . . .    the count grows by 3, so the next store overwrites the rest
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from shardify._native.addresses import I8, I32, I64
from shardify._native.intrinsics import permute, spread
from shardify._native.kernels import kernel, u64

STEP = 32
"""Entries filtered at once. An output needs this many spare entries, or room for all the input."""

_LANES = 8
_INTS, _BYTES = ir.VectorType(I32, _LANES), ir.VectorType(I8, _LANES)
_SET_BITS = b"".join(
    bytes(bit for bit in range(_LANES) if mask >> bit & 1).ljust(_LANES, b"\0")
    for mask in range(1 << _LANES)
)

Arrays = tuple[np.ndarray, ...]
"""One or two int32 arrays: the keys, and optionally a value for each key."""


def _sift_step(typing: Any, arrays: Any, first: Any, low: Any, high: Any, out: Any, at: Any) -> Any:
    """Filter `STEP` entries from `first` on into `out[at:]`, and return the new count."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def lanes(group: Any, which: int, start: Any) -> Any:
            array = context.make_array(arrays.dtype)(
                context, builder, builder.extract_value(group, which)
            )
            return builder.bitcast(builder.gep(array.data, [start]), _INTS.as_pointer())

        lows, highs = (spread(builder, bound, _LANES) for bound in args[2:4])
        table = context.insert_unique_const(
            builder.module, "set_bits", cgutils.make_bytearray(_SET_BITS)
        )
        # Emit all loads first: a load after a store whose address is not yet known would stall.
        kept, count = [], args[5]
        for offset in range(0, STEP, _LANES):
            start = builder.add(args[1], I64(offset))
            loaded = [
                builder.load(lanes(args[0], which, start), align=1) for which in range(len(arrays))
            ]
            inside = builder.and_(
                builder.icmp_signed(">", loaded[0], lows),
                builder.icmp_signed("<=", loaded[0], highs),
            )
            mask = builder.zext(builder.bitcast(inside, ir.IntType(_LANES)), I64)
            entry = builder.gep(builder.bitcast(table, _BYTES.as_pointer()), [mask])
            places = builder.zext(builder.load(entry, align=1), _INTS)
            kept.append((count, [permute(context, builder, one, places) for one in loaded]))
            count = builder.add(count, builder.ctpop(mask))
        for start, loaded in kept:
            for which, vector in enumerate(loaded):
                builder.store(vector, lanes(args[4], which, start), align=1)
        return count

    return types.int64(arrays, types.int64, types.int32, types.int32, out, types.int64), generate


_step: Any = intrinsic(_sift_step)


@kernel
def sift(arrays: Arrays, size: int, low: int, high: int, out: Arrays, count: int, most: int) -> int:
    """Append the entries with `low < key <= high` to `out[:count]`, and return the new count.

    It reads the first `size` entries in order, and may stop early once the count reaches `most`.
    `out` may overlap `arrays`, if it does not start after them.
    """
    whole = size & -STEP
    for first in range(0, whole, STEP):
        if count >= most:
            return count
        count = _step(arrays, first, low, high, out, count)
    for j in range(u64(whole), u64(size)):
        key = arrays[0][j]
        out[-1][u64(count)], out[0][u64(count)] = arrays[-1][j], key
        count += (low < key) & (key <= high)
    return count
