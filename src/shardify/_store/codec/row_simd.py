"""The inner steps of `row_codec.decode_row`: 32 codes at once, in hand-written vector operations.

For each code, in a *lane* of its own, `unpack_lanes` and `sum_gaps` do what this loop would:

    gap, count = code >> bits, (code & top) + 1           # top = 2**bits - 1
    if gap >= long_gap: gap = 256 * (gap - long_gap) + next(gap_extras)
    if count > top: count = next(count_extras)
    column += 1 + gap                                     # This line is `sum_gaps`.

A number that takes an extra byte is said to *escape*. Both `next` and `+=` depend on the lanes
before, so LLVM does not vectorise the loop. Here both become prefix sums: of the escapes, which
tells each lane where its extra byte is, and of the gaps. Each is a long chain of dependent
instructions. They are separate calls so that a CPU can overlap those of neighbouring codes.

The functions run at compile time, and emit portable LLVM IR. They keep to the 16-lane halves of a
vector where they can, because moving bytes between the halves is slow.
"""

from collections.abc import Iterable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from shardify._native.addresses import I8, I16, I32, I64, pointer
from shardify._native.intrinsics import permute, shuffle, spread

LANES = 32
"""How many bytes `unpack_lanes` may read at each address, and how many entries it writes."""

GAP_ESCAPES = 4
"""The four highest gaps of a code are escapes, which stand for 0, 256, 512 or 768 plus an extra."""

_HALF = LANES // 2
_BYTES, _INTS = ir.VectorType(I8, LANES), ir.VectorType(I32, LANES)
_SHORTS = ir.VectorType(I16, _HALF)


def _load(builder: Any, address: Any, count: int) -> Any:
    return builder.load(pointer(builder, address, ir.VectorType(I8, count)), align=1)


def _escapes_before(builder: Any, gaps: Any, counts: Any) -> list[Any]:
    """Count, for each lane, the escaping gaps and counts before it in its half.

    Both sums are below 16, so they are computed together, in the two nibbles of a byte.
    """

    def moved(vector: Any, step: int) -> Any:
        lanes = (i - step if i % _HALF >= step else LANES for i in range(LANES))
        return shuffle(builder, vector, _BYTES(None), lanes)

    ones = builder.select(gaps, _BYTES(1), _BYTES(None))
    sums = moved(builder.or_(ones, builder.select(counts, _BYTES(16), _BYTES(None))), 1)
    for step in (1, 2, 4, 8):
        sums = builder.add(sums, moved(sums, step))
    return [builder.and_(sums, _BYTES(15)), builder.lshr(sums, _BYTES(4))]


def _low_bytes(
    context: Any, builder: Any, own: Any, escapes: Any, places: Any, address: Any
) -> tuple[Any, Any]:
    """Put the extra bytes at `address` in the escaping lanes of `own`. Also return their end."""
    mask = builder.zext(builder.bitcast(escapes, ir.IntType(LANES)), I64)
    middle = builder.add(address, builder.ctpop(builder.and_(mask, I64((1 << _HALF) - 1))))
    first, second = (_load(builder, at, _HALF) for at in (address, middle))
    extras = shuffle(builder, first, second, range(LANES))
    low = builder.select(escapes, permute(context, builder, extras, places), own)
    return low, builder.add(address, builder.ctpop(mask))


def _running_sums(builder: Any, low: Any, high: Any) -> Any:
    """Return the 16-bit prefix sums of `gap + 1`, given each gap's low and high byte."""

    def plus(sums: Any, source: Any, lanes: Iterable[int]) -> Any:
        return builder.add(sums, shuffle(builder, source, _SHORTS(None), lanes))

    # The first vector has quarters 0 and 2 of the lanes, and the second 1 and 3.
    pair = []
    for first in (0, 8):
        lanes = (first + i // _HALF * _HALF + i % _HALF // 2 + i % 2 * LANES for i in range(LANES))
        sums = builder.add(builder.bitcast(shuffle(builder, low, high, lanes), _SHORTS), _SHORTS(1))
        for step in (1, 2, 4):
            # Each lane adds the last lane of the block before its own, in blocks that double.
            lasts = (i // step * step - 1 if i // step % 2 else _HALF for i in range(_HALF))
            sums = plus(sums, sums, lasts)
        pair.append(sums)
    pair[1] = plus(pair[1], pair[0], [7] * 8 + [15] * 8)
    pair = [plus(sums, pair[1], [_HALF] * 8 + [7] * 8) for sums in pair]
    return shuffle(builder, pair[0], pair[1], (at + i for at in (0, 16, 8, 24) for i in range(8)))


def _store(context: Any, builder: Any, kind: Any, array: Any, first: Any, numbers: Any) -> None:
    """Convert int32 lanes to the array's type, and store them from `array[first]` on."""
    result = ir.VectorType(context.get_data_type(kind.dtype), LANES)
    if isinstance(kind.dtype, types.Float):
        numbers = builder.sitofp(numbers, result)
    elif result != _INTS:
        numbers = (builder.zext if kind.dtype.bitwidth > 32 else builder.trunc)(numbers, result)
    target = builder.gep(context.make_array(kind)(context, builder, array).data, [first])
    builder.store(numbers, builder.bitcast(target, result.as_pointer()), align=1)


def _gap_places(context: Any, builder: Any, kind: Any, columns: Any, first: Any) -> list[Any]:
    """Return where the low and the high bytes of the gaps wait: in their own columns' memory."""
    start = builder.gep(context.make_array(kind)(context, builder, columns).data, [first])
    low = builder.bitcast(start, _BYTES.as_pointer())
    return [low, builder.gep(low, [I32(1)])]


def _unpack_lanes(
    typing: Any,
    columns: Any,
    values: Any,
    first: Any,
    live: Any,
    codes: Any,
    bits: Any,
    extras: Any,
) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def bytes_of(number: Any) -> Any:
            return spread(builder, builder.trunc(number, I8), LANES)

        start, count_bits = args[2], args[5]
        gap_at, count_at = (builder.extract_value(args[6], i) for i in range(2))
        alive = builder.icmp_signed("<", _BYTES(list(range(LANES))), bytes_of(args[3]))
        code = _load(builder, builder.add(args[4], start), LANES)
        code = builder.select(alive, code, _BYTES(None))

        top = builder.sub(builder.shl(I64(1), count_bits), I64(1))
        long_gap = bytes_of(builder.sub(builder.lshr(I64(256), count_bits), I64(GAP_ESCAPES)))
        gaps, counts = builder.lshr(code, bytes_of(count_bits)), builder.and_(code, bytes_of(top))
        long = builder.icmp_unsigned(">=", gaps, long_gap)
        # Without count bits, no count escapes.
        large = builder.icmp_unsigned("==", counts, bytes_of(builder.or_(top, I64(1))))
        places = _escapes_before(builder, long, large)

        low, gap_at = _low_bytes(context, builder, gaps, long, places[0], gap_at)
        high = builder.select(long, builder.sub(gaps, long_gap), _BYTES(None))
        low_place, high_place = _gap_places(context, builder, columns, args[0], start)
        builder.store(low, low_place, align=1)
        builder.store(high, high_place, align=1)

        counts = builder.add(counts, _BYTES(1))
        counts, count_at = _low_bytes(context, builder, counts, large, places[1], count_at)
        _store(context, builder, values, args[1], start, builder.zext(counts, _INTS))
        return context.make_tuple(builder, pair, [gap_at, count_at])

    pair = types.UniTuple(types.int64, 2)
    return pair(columns, values, *[types.int64] * 4, pair), generate


def _sum_gaps(typing: Any, columns: Any, first: Any, before: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        places = _gap_places(context, builder, columns, args[0], args[1])
        sums = _running_sums(builder, *(builder.load(place, align=1) for place in places))
        offset = spread(builder, builder.trunc(args[2], I32), LANES)
        placed = builder.add(builder.zext(sums, _INTS), offset)
        _store(context, builder, columns, args[0], args[1], placed)
        total = builder.extract_element(sums, I32(LANES - 1))
        return builder.add(args[2], builder.zext(total, I64))

    return types.int64(columns, types.int64, types.int64), generate


unpack_lanes: Any = intrinsic(_unpack_lanes)
"""`(columns, values, first, live, codes, bits, extras)`: decode the codes from `first` on.

It writes their values, and leaves their gaps in `columns` for `sum_gaps`. Only the first `live`
lanes get meaningful results. `extras` holds the addresses of the next extra bytes of the gaps and
of the counts, and it returns those for the next call.
"""

sum_gaps: Any = intrinsic(_sum_gaps)
"""`(columns, first, before)`: turn the gaps from `first` on into the columns after `before`.

It returns the last lane's column.
"""
