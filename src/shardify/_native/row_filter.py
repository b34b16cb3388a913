"""Keeping the entries of a row whose keys lie in a range, without a branch for each."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from shardify._native.intrinsics import permute, spread
from shardify._native.kernels import kernel, u64

STEP = 32
"""Entries that are sifted at once. An output needs as many to spare, or room for all the input."""

_LANES = 8
_I32, _I64 = ir.IntType(32), ir.IntType(64)
_INTS, _BYTES = ir.VectorType(_I32, _LANES), ir.VectorType(ir.IntType(8), _LANES)
_SET_BITS = b"".join(
    bytes(bit for bit in range(_LANES) if mask >> bit & 1).ljust(_LANES, b"\0")
    for mask in range(1 << _LANES)
)

Arrays = tuple[np.ndarray, ...]
"""int32 keys, alone or with an int32 that goes with each."""


def _sift_step(typing: Any, arrays: Any, first: Any, low: Any, high: Any, out: Any, at: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def lanes(group: Any, which: int, start: Any) -> Any:
            array = context.make_array(arrays.dtype)(
                context, builder, builder.extract_value(group, which)
            )
            return builder.bitcast(builder.gep(array.data, [start]), _INTS.as_pointer())

        least, most = (spread(builder, bound, _LANES) for bound in args[2:4])
        table = context.insert_unique_const(
            builder.module, "set_bits", cgutils.make_bytearray(_SET_BITS)
        )
        # All loads come first. One that follows a store to a place not yet known has to wait.
        sifted, count = [], args[5]
        for offset in range(0, STEP, _LANES):
            start = builder.add(args[1], _I64(offset))
            loaded = [
                builder.load(lanes(args[0], which, start), align=1) for which in range(len(arrays))
            ]
            inside = builder.and_(
                builder.icmp_signed(">", loaded[0], least),
                builder.icmp_signed("<=", loaded[0], most),
            )
            mask = builder.zext(builder.bitcast(inside, ir.IntType(_LANES)), _I64)
            entry = builder.gep(builder.bitcast(table, _BYTES.as_pointer()), [mask])
            places = builder.zext(builder.load(entry, align=1), _INTS)
            sifted.append((count, [permute(context, builder, one, places) for one in loaded]))
            count = builder.add(count, builder.ctpop(mask))
        for start, loaded in sifted:
            for which, vector in enumerate(loaded):
                builder.store(vector, lanes(args[4], which, start), align=1)
        return count

    return types.int64(arrays, types.int64, types.int32, types.int32, out, types.int64), generate


_step: Any = intrinsic(_sift_step)


@kernel
def sift(arrays: Arrays, size: int, low: int, high: int, out: Arrays, count: int, most: int) -> int:
    """Append to `out[:count]` those of the first `size` entries with `low < key <= high`, in order.

    Returns the new count. It may stop once that is `most`. `out` may be `arrays`, or start before.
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
