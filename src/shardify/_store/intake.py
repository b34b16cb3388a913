"""Tar bytes to kept members, a piece at a time and without the GIL.

A piece is read, checked and copied while it is in the processor's own cache. Only the content of
the wanted members is kept, so headers, padding and other fields cost no memory. A sample that is
larger than a piece gains nothing by that, and is read straight to a place of its own.
"""

import numpy as np

from shardify._native.addresses import address_of, claim, copy
from shardify._native.intrinsics import LINE, fence, stream_line
from shardify._native.kernels import inner_kernel, kernel
from shardify._store.codec.scan import scan_samples
from shardify._store.storage import read_ranges

PIECE_BYTES = 256 << 10


@kernel
def take_in(
    functions: tuple[int, int],
    fds: np.ndarray,
    offsets: np.ndarray,
    sizes: np.ndarray,
    places: np.ndarray,
    raw: np.ndarray,
    table: np.ndarray,
    text: np.ndarray,
    edges: np.ndarray,
    found: np.ndarray,
    buffer: np.ndarray,
    used: np.ndarray,
) -> tuple[int, int]:
    """Keep samples' members in `buffer`, each in whole lines, and point `found` there.

    Returns how many samples are kept, and the first bad one, or -1 if none was seen.

    Args:
        functions: The addresses of `pread` and of the CRC.
        fds: For each sample. If there are none, the samples lie end to end in `raw`. Otherwise
            `raw` has room for a piece. It has a line to spare.
        places: Where in `buffer` each sample that is larger than a piece goes.
        used: Holds the place of the first free line in `buffer`, which other threads fill too.
    """
    first, passed = 0, 0
    while first < len(sizes):
        last, size = first + 1, sizes[first]
        while last < len(sizes) and size + sizes[last] <= PIECE_BYTES:
            last, size = last + 1, size + sizes[last]
        own, members, large = slice(first, last), found[first:last], size > PIECE_BYTES
        piece = buffer[places[first] :] if large else raw[0 if len(fds) else passed :]
        if len(fds):
            if read_ranges(functions[0], fds[own], offsets[own], sizes[own], piece) < last - first:
                return first, -1
        elif large:
            copy(address_of(piece), address_of(raw) + passed, size)
        base = address_of(piece)
        bad = scan_samples(functions[1], base, sizes[own], table[own], text, edges, members)
        if bad >= 0:
            return first, first + bad
        if large:
            for slot in range(found.shape[1]):
                found[first, slot, 0] += places[first] * (found[first, slot, 0] >= 0)
        else:
            _keep(base, members, address_of(buffer), address_of(used))
        first, passed = last, passed + size
    return first, -1


@inner_kernel
def _keep(origin: int, found: np.ndarray, target: int, used: int) -> None:
    size = 0
    for i in range(len(found)):
        for slot in range(found.shape[1]):
            size += found[i, slot, 1] + LINE - 1 & -LINE
    at = claim(used, size)
    for i in range(len(found)):
        for slot in range(found.shape[1]):
            start = found[i, slot, 0]
            if start >= 0:
                found[i, slot, 0] = at
                # Nothing will read it for a while, so it goes past the cache.
                for line in range(start, start + found[i, slot, 1], LINE):
                    stream_line(target + at, origin + line)
                    at += LINE
    fence()
