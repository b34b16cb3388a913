"""Finding the entries of a row that carry a flag, without a branch for each."""

import numpy as np

from shardify._collate.dtypes import i64, u64
from shardify._collate.intrinsics import LINE, count_ones, equal_bytes, trailing_zeros
from shardify._schema.kernels import kernel

SLACK = LINE
"""Room that `collect` needs in its arrays, beyond the number of flags."""


@kernel
def collect(
    flags: np.ndarray, size: int, flag: int, out: np.ndarray, count: int, enough: int
) -> int:
    """Append to `out[:count]` each place in the uint8 `flags[:size]` that holds `flag`.

    Returns the new count. It may stop once that is `enough`.
    """
    for start in range(0, size, LINE):
        if count >= enough:
            break
        word, place = equal_bytes(flags, start, flag), u64(count)
        if size - start < LINE:
            word &= (u64(1) << u64(size - start)) - u64(1)
        count += i64(count_ones(word))
        # Writing eight at a time, wanted or not, makes the loop's length predictable.
        while word:
            for _ in range(8):
                out[place] = u64(start) + trailing_zeros(word)
                word &= word - u64(1)
                place += u64(1)
    return count
