"""Finding each sample's members in the bytes that were read, and checking them on the way.

The result is `found[sample, slot] = (start, size)`, with `(-1, 0)` for a member that the sample
lacks. A *slot* is the number that `MemberSlots` gives to a wanted name, and the name of slot `i` is
`text[edges[i] : edges[i + 1]]`. For example, with the slots `x/row`, `genes.npy` and `counts.npy`,
a packed cell may give `[(526, 19), (-1, 0), (-1, 0)]`.

The bytes may be damaged or forged, so every length in them is checked before it is used.
"""

import numpy as np

from shardify._native.addresses import address_of, load_u8, load_u32
from shardify._native.crc import crc_at
from shardify._native.kernels import inner_kernel, kernel
from shardify._store.codec.members import KEY_DIGITS
from shardify._store.codec.tar import BLOCK, SIZE_AT, SIZE_DIGITS

CLASS_BYTES = 4
"""The size of the class code at the start of a packed sample."""

ROW, CRC_BEFORE, CRC_AFTER, IS_PACKED = range(4)
"""The columns of `expected` in `scan_samples`: what the index says about each sample.

The two CRCs are the running checksum of the shard, just before and just after the sample.
"""


@inner_kernel
def _slot_of(name: int, length: int, text: np.ndarray, edges: np.ndarray) -> int:
    """Return the slot of the name at the address `name`, or -1 if it is not wanted."""
    for slot in range(len(edges) - 1):
        if edges[slot + 1] - edges[slot] == length:
            j = 0
            while j < length and load_u8(name + j) == text[edges[slot] + j]:
                j += 1
            if j == length:
                return slot
    return -1


@inner_kernel
def _parse_number(at: int, digits: int, base: int) -> int:
    """Parse ASCII digits at an address. Return -1 if a byte is no digit."""
    value = 0
    for j in range(digits):
        digit = load_u8(at + j) - 48
        if not 0 <= digit < base:
            return -1
        value = value * base + digit
    return value


@inner_kernel
def _find_sections(
    base: int, at: int, end: int, text: np.ndarray, edges: np.ndarray, found: np.ndarray, i: int
) -> bool:
    """Record the sections of packed sample `i`. Return False unless they fill `at:end` exactly.

    A section is a uint8 name length, the name, a uint32 content size, and the content.
    """
    at += CLASS_BYTES
    while at < end:
        length = load_u8(base + at)
        start = at + 1 + length + 4
        if start > end:
            return False
        size = load_u32(base + start - 4)
        slot = _slot_of(base + at + 1, length, text, edges)
        if slot >= 0:
            found[i, slot, 0], found[i, slot, 1] = start, size
        at = start + size
    return at == end


@inner_kernel
def _clear(found: np.ndarray, i: int) -> None:
    for slot in range(found.shape[1]):
        found[i, slot, 0], found[i, slot, 1] = -1, 0


@kernel
def scan_records(
    buffer: np.ndarray,
    starts: np.ndarray,
    sizes: np.ndarray,
    text: np.ndarray,
    edges: np.ndarray,
    found: np.ndarray,
) -> int:
    """Scan packed samples that have no tar headers. Return the first malformed one, or -1."""
    for i in range(len(starts)):
        _clear(found, i)
        end = starts[i] + sizes[i]
        if not _find_sections(address_of(buffer), starts[i], end, text, edges, found, i):
            return i
    return -1


@inner_kernel
def scan_samples(
    crc_function: int,
    base: int,
    sizes: np.ndarray,
    expected: np.ndarray,
    text: np.ndarray,
    edges: np.ndarray,
    found: np.ndarray,
) -> int:
    """Scan samples that lie end to end from the address `base`. Return the first bad one, or -1.

    A sample must have the expected checksum, and each of its members must have its row as the key.
    """
    end = 0
    for i in range(len(expected)):
        at, end = end, end + sizes[i]
        if (
            crc_at(crc_function, expected[i, CRC_BEFORE], base + at, end - at)
            != expected[i, CRC_AFTER]
        ):
            return i
        _clear(found, i)
        while at < end:
            if at + BLOCK > end or _parse_number(base + at, KEY_DIGITS, 10) != expected[i, ROW]:
                return i
            start, size = at + BLOCK, _parse_number(base + at + SIZE_AT, SIZE_DIGITS, 8)
            if size < 0 or start + size > end:
                return i
            if expected[i, IS_PACKED]:
                if not _find_sections(base, start, start + size, text, edges, found, i):
                    return i
            else:
                name, length = base + at + KEY_DIGITS + 1, 0
                while KEY_DIGITS + 1 + length < 100 and load_u8(name + length):
                    length += 1
                slot = _slot_of(name, length, text, edges)
                if slot >= 0:
                    found[i, slot, 0], found[i, slot, 1] = start, size
            at = start + (size + BLOCK - 1) // BLOCK * BLOCK
    return -1
