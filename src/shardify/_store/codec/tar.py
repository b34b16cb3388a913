"""Writing tar members in the USTAR format, many at a time.

A member is a 512-byte header, and its content padded with zeros to a multiple of 512. Our headers
are copies of one template, in which only these bytes differ:

    0 to 11       the key, in decimal: the 000000000007 of "000000000007.packed"
    124 to 134    the content's size, in octal
    148 to 154    the sum of the header's bytes, in octal, and a zero byte
"""

from collections.abc import Sequence

import numpy as np

from shardify._native.addresses import address_of, copy, load_u8, store_u8
from shardify._native.kernels import inner_kernel, kernel
from shardify._store.codec.members import KEY_DIGITS
from shardify._store.codec.npy import write_decimal
from shardify._store.codec.pieces import Piece, total_sizes

BLOCK = 512
END = bytes(2 * BLOCK)
SIZE_AT, SIZE_DIGITS = 124, 11
_CHECKSUM_AT = 148
_ZEROS = np.zeros(BLOCK, np.uint8)


def stored_size(size: np.ndarray) -> np.ndarray:
    """Return the bytes that a member of this size takes, with its header and padding."""
    return BLOCK + (size + BLOCK - 1) // BLOCK * BLOCK


def _template(extension: str) -> np.ndarray:
    """Return a header whose key and size are zero: a regular file, mode 644, owner 0, mtime 0."""
    name = ("0" * KEY_DIGITS + "." + extension).encode()
    numbers = b"0000644\0" + b"0000000\0" * 2 + b"00000000000\0" * 2 + b" " * 8 + b"0"
    header = (name.ljust(100, b"\0") + numbers).ljust(257, b"\0") + b"ustar\x0000"
    return np.frombuffer(bytearray(header.ljust(BLOCK, b"\0")), np.uint8)


@inner_kernel
def _write_octal(at: int, value: int, digits: int) -> None:
    for place in range(digits):
        store_u8(at + digits - 1 - place, 48 + (value >> 3 * place & 7))


@kernel
def _fill_headers(
    out: np.ndarray, template: np.ndarray, keys: np.ndarray, sizes: np.ndarray
) -> None:
    for i in range(len(keys)):
        at = address_of(out) + i * BLOCK
        copy(at, address_of(template), BLOCK)
        write_decimal(at, keys[i], KEY_DIGITS)
        _write_octal(at + SIZE_AT, sizes[i], SIZE_DIGITS)
        checksum = 0
        for j in range(BLOCK):
            checksum += load_u8(at + j)
        _write_octal(at + _CHECKSUM_AT, checksum, 6)
        store_u8(at + _CHECKSUM_AT + 6, 0)


def member(
    keys: np.ndarray, extension: str, content: Sequence[Piece], present: np.ndarray | None = None
) -> list[Piece]:
    """Return the pieces of one member for each key: header, content and padding.

    Where the mask `present` is False, the pieces are empty, so that key gets no member.
    """
    sizes = total_sizes(content)
    headers = np.empty((len(keys), BLOCK), np.uint8)
    _fill_headers(headers, _template(extension), np.array(keys, np.int64), sizes)
    padding = Piece(_ZEROS, np.zeros(len(keys), np.int64), -sizes % BLOCK)
    pieces = [Piece.of_rows(headers), *content, padding]
    return pieces if present is None else [piece.only(present) for piece in pieces]
