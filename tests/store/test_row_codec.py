import struct

import numpy as np
import pytest
from builders import ROOT
from format_reader import decode_row as plain_decode

from shardify._store.codec import row_codec
from shardify._store.codec.row_codec import DTYPES, MAX_WIDTH, SHARED
from shardify._store.codec.row_simd import LANES


def encode(columns, values, dtype="uint32"):
    columns, values = np.array(columns, np.int32), np.array(values, np.float64)
    out = np.empty(row_codec.most_bytes(1, len(columns)), np.uint8)
    end = row_codec.encode_row(out.ctypes.data, columns, values, DTYPES.index(dtype))
    assert end - out.ctypes.data <= len(out)
    return out[: end - out.ctypes.data].tobytes()


def decode(row, width=MAX_WIDTH, room=None):
    buffer = np.frombuffer(row + b"\xff" * LANES, np.uint8)
    values = np.empty((len(row) if room is None else room) + LANES)
    columns = np.empty(len(values), np.int32)
    n = row_codec.decode_row(buffer.ctypes.data, len(row), columns.ctypes.data, values, width)
    return None if n < 0 else (columns[:n].tolist(), values[:n].tolist())


def round_trip(columns, values, dtype="uint32"):
    row = encode(columns, values, dtype)
    expected = np.asarray(columns).tolist(), np.asarray(values).tolist()
    assert decode(row) == expected
    assert tuple(array.tolist() for array in plain_decode(row)) == expected
    return row


# Rows of these gaps and counts give each number of bits to their counts.
USUAL = {0: (200, 5000), 1: (100, 1), 2: (50, 3), 3: (20, 7), 4: (3, 15)}


def with_one_changed(bits, which, number):
    for n in (1, 2, LANES - 1, LANES, LANES + 1, 2 * LANES + 3):
        for place in range(n):
            row = np.repeat(np.array(USUAL[bits])[:, None], n, axis=1)
            row[which, place] = number
            yield n, np.cumsum(row[0] + 1) - 1, row[1]


@pytest.mark.parametrize("bits", USUAL)
@pytest.mark.slow
def test_a_gap_survives_on_both_sides_of_every_limit_and_at_every_place(bits):
    escape = (256 >> bits) - 4
    limits = [escape, 256, 512, 1024, 1024 + escape, 2048, 65536, MAX_WIDTH - 20_000]
    for gap in {limit + step for limit in limits for step in (-1, 0, 1)}:
        for n, columns, values in with_one_changed(bits, 0, gap):
            assert round_trip(columns, values)[14] == bits or n <= 2 or bits == 0


@pytest.mark.parametrize("bits", USUAL)
@pytest.mark.slow
def test_a_count_survives_on_both_sides_of_every_limit_and_at_every_place(bits):
    limits = [2**bits + 1, 256, 512, 65536, 2**24, 2**32 - 2]
    for count in {limit + step for limit in limits for step in (-1, 0, 1)}:
        for _, columns, values in with_one_changed(bits, 1, count):
            round_trip(columns, values)


@pytest.mark.parametrize("n", [0, 2**16 - 2, 2**16 - 1, 2**16])
def test_rows_survive_at_the_most_that_the_header_can_number(n):
    for step, count in ((1, 1), (255, 200)):
        columns, values = np.arange(n) * step, np.full(n, count)
        columns[-1:], values[-1:] = MAX_WIDTH - 1, 999
        row = round_trip(columns, values)
        assert (row[12] == SHARED) == (0 < n < 2**16) and row[13] == (n >= 2**16)


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ([1, 65535], "uint16"),
        ([-32768, 32767], "int16"),
        ([1, 65536, 2**32 - 1], "uint32"),
        ([-1, 32768, -(2**31), 2**31 - 1], "int32"),
        ([0.5, -3e38, np.inf], "float32"),
        ([-1, 2**32 + 1], "int64"),
        ([0.1, 1e300], "float64"),
    ],
)
def test_values_get_the_narrowest_type_that_holds_them(values, dtype):
    values = np.array(values, dtype).astype(np.float64)
    whole = bool((np.abs(values) < 2**62).all() and (values == np.floor(values)).all())
    with np.errstate(over="ignore"):
        single = bool((values.astype(np.float32) == values).all())
    needs = row_codec.needs_of(values.min(), values.max(), whole, single)
    assert DTYPES[row_codec.narrowest(needs)] == dtype
    round_trip(range(len(values)), values, dtype)


def test_random_rows_survive_and_small_counts_take_a_byte_with_their_columns():
    rng = np.random.default_rng(0)
    for _ in range(300):
        n = rng.integers(200)
        columns = np.cumsum(rng.geometric(rng.choice([0.9, 0.05, 0.003]), n)) - 1
        round_trip(columns, rng.geometric(rng.choice([0.5, 0.05, 0.0001]), n))
    assert len(encode(range(0, 3000, 3), np.ones(1000))) == row_codec.HEADER + 1000


def test_a_malformed_row_is_refused():
    row = encode([3, 2000, 4000, 4001], [1, 2, 999, 1])
    assert struct.unpack_from("<I4H", row) == (4, 2, 2, 1, 1)
    gap_patches, count_patch = row_codec.HEADER + 4 + 2, len(row) - 4

    def changed(at, form, value):
        return row[:at] + struct.pack(form, value) + row[at + struct.calcsize(form) :]

    assert decode(row, width=4002) and decode(row, room=4)
    assert decode(row, width=4001) is decode(row, room=3) is None
    for bad in (
        *(row[:size] for size in range(len(row))),
        row + b"\0",
        changed(12, "B", 8),
        changed(13, "B", 2),
        changed(12, "B", 1),
        changed(13, "B", 1),
        changed(14, "B", 0),
        changed(14, "B", 5),
        changed(15, "B", 1),
        changed(row_codec.HEADER, "B", 0xFC),
        changed(row_codec.HEADER, "B", 0x0F),
        changed(row_codec.HEADER + 1, "B", 0),
        changed(gap_patches + 4, "<H", 1),
        changed(gap_patches + 4, "<H", 4),
        changed(count_patch, "<H", 4),
    ):
        assert decode(bad) is None


def test_the_documents_example_is_what_we_write():
    example = (ROOT / "docs/format.md").read_text("utf-8").split("1, 2 and 999:")[1].split("```")[1]
    written = "".join(line[:40] for line in example.splitlines()[1:])
    assert encode([3, 4, 2000], [1, 2, 999]) == bytes.fromhex(written)
