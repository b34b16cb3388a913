import struct

import numpy as np
import pytest
from builders import ROOT
from format_reader import decode_row as plain_decode

from shardify._store import row_codec
from shardify._store.native import LANES
from shardify._store.row_codec import DTYPES, MAX_WIDTH, NIBBLES


def encode(columns, values, dtype="uint32"):
    columns, values = np.array(columns, np.int32), np.array(values, np.float64)
    out = np.empty(row_codec.most_bytes(1, len(columns)), np.uint8)
    end = row_codec.encode_row(out.ctypes.data, columns, values, len(columns), DTYPES.index(dtype))
    assert end - out.ctypes.data <= len(out)
    return out[: end - out.ctypes.data].tobytes()


def decode(row, width=MAX_WIDTH, room=None):
    buffer = np.frombuffer(row + b"\xff" * LANES, np.uint8)
    values = np.empty(len(row) if room is None else room)
    columns = np.empty(len(values) + LANES, np.int32)
    n = row_codec.decode_row(buffer.ctypes.data, len(row), columns.ctypes.data, values, width)
    return None if n < 0 else (columns[:n].tolist(), values[:n].tolist())


def round_trip(columns, values, dtype="uint32"):
    row = encode(columns, values, dtype)
    expected = np.asarray(columns).tolist(), np.asarray(values).tolist()
    assert decode(row) == expected
    assert tuple(array.tolist() for array in plain_decode(row)) == expected
    return row


@pytest.mark.parametrize("gap", [255, 256, 257, 511, 512, 65535, 65536, MAX_WIDTH // 2 - 50])
def test_a_long_gap_survives_at_every_place_in_a_row(gap):
    for n in (1, 2, LANES - 1, LANES, LANES + 1, 2 * LANES + 3):
        for place in range(n):
            gaps = np.zeros(n, np.int64)
            gaps[place : place + 2] = gap
            round_trip(np.cumsum(gaps + 1) - 1, np.ones(n))


@pytest.mark.parametrize("value", [15, 16, 17, 32, 33, 65535, 65536, 2**20, 2**20 + 1, 2**32 - 1])
def test_a_large_count_survives_at_every_place_in_a_row(value):
    for n in (1, 2, 7, 8):
        for place in range(n):
            round_trip(range(n), [value if i == place else 16 - i for i in range(n)])


@pytest.mark.parametrize("n", [0, 2**16 - 1, 2**16, 2**16 + 1])
def test_rows_survive_at_the_most_that_patches_can_number(n):
    columns, values = np.arange(n), np.ones(n)
    columns[-1:], values[-1:] = MAX_WIDTH - 1, 99
    row = round_trip(columns, values)
    assert (row[12] == NIBBLES) == (row[13] == 0) == (n <= 2**16)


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


def test_random_rows_survive_and_small_counts_take_a_byte_and_a_half():
    rng = np.random.default_rng(0)
    for _ in range(300):
        n = rng.integers(200)
        columns = np.cumsum(rng.geometric(rng.choice([0.9, 0.05, 0.003]), n)) - 1
        round_trip(columns, rng.geometric(rng.choice([0.5, 0.05, 0.0001]), n))
    assert len(encode(range(0, 3000, 3), np.ones(1000))) == row_codec.HEADER + 1500


def test_a_malformed_row_is_refused():
    row = encode([3, 400, 900], [1, 2, 99])
    gap_patches, value_patch = row_codec.HEADER + 3, len(row) - 4

    def changed(at, form, value):
        return row[:at] + struct.pack(form, value) + row[at + struct.calcsize(form) :]

    assert decode(row, width=901) and decode(row, room=3)
    assert decode(row, width=900) is decode(row, room=2) is None
    for bad in (
        *(row[:size] for size in range(len(row))),
        row + b"\0",
        changed(12, "B", 8),
        changed(13, "B", 2),
        changed(15, "B", 1),
        changed(gap_patches + 4, "<H", 0),
        changed(gap_patches + 4, "<H", 3),
        changed(value_patch, "<H", 3),
    ):
        assert decode(bad) is None


def test_the_documents_example_is_what_we_write():
    example = (ROOT / "docs/format.md").read_text("utf-8").split("1, 2 and 99:")[1].split("```")[1]
    written = "".join(line[:40] for line in example.splitlines()[1:])
    assert encode([3, 4, 400], [1, 2, 99]) == bytes.fromhex(written)
