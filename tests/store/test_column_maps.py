"""The kernel that moves sparse rows to a mix's columns, against a product of matrices."""

import numpy as np
import pytest
import scipy.sparse as sp
from batches import raise_damaged

from shardify import DamageError
from shardify._schema.fields import Field
from shardify._store.codec import row_codec
from shardify._store.codec.column_maps import ColumnMaps, SampleMaps
from shardify._store.codec.decode import SLACK, SampleBuffer
from shardify._store.codec.members import MemberSlots

STORED, WIDTH = 150, 200
FIELD = Field("x", "sparse", stem="x")


def maps_of_every_kind(rng):
    rising = np.sort(rng.permutation(WIDTH)[:STORED])
    # Each gene is in the band of the set that added it. Up to 9 bands are filtered, and 10 sorted.
    bands = [rng.permutation(STORED) % count for count in (2, 3, 9, 10)]
    added = [rising[np.argsort(np.argsort(band, kind="stable"))] for band in bands]
    kinds = [np.arange(STORED), rising, *added, rng.permutation(WIDTH)[:STORED]]
    dropping = [np.where(rng.random(STORED) < 0.3, -1, own) for own in kinds]
    return [*kinds, *dropping, np.full(STORED, -1), rng.integers(-1, 70, STORED)]


def buffer_of(dense, maps):
    """The rows as packed samples."""
    data = np.zeros(row_codec.most_bytes(len(dense), dense.size) + SLACK, np.uint8)
    buffer = SampleBuffer(data, len(dense), MemberSlots([FIELD]), raise_damaged, maps)
    buffer.found[:], at = (-1, 0), data.ctypes.data
    for found, row in zip(buffer.found, dense.astype(np.float32), strict=True):
        columns = np.flatnonzero(row).astype(np.int32)
        end = row_codec.encode_row(at, columns, row[columns], row_codec.U16)
        found[0], at = (at - data.ctypes.data, end - at), end
    return buffer


@pytest.mark.parametrize(("dtype", "sort"), [("f4", True), ("f4", False), ("i8", True)])
def test_rows_are_mapped_summed_and_sorted(dtype, sort):
    rng = np.random.default_rng(0)
    maps = maps_of_every_kind(rng)
    for used in (len(maps), len(maps) - 1, 7):
        dense = rng.integers(1, 9, (80, STORED)) * (rng.random((80, STORED)) < rng.random((80, 1)))
        dense[::9] = 0
        numbers, picks = rng.integers(used, size=80), rng.permutation(80)
        buffer = buffer_of(dense, SampleMaps(ColumnMaps.of(maps[:used]), numbers))
        indptr, indices, values, width = buffer.sparse(FIELD, picks, WIDTH, dtype, sort=sort)
        found = sp.csr_array((values, indices, indptr), (80, width))
        ones = np.eye(WIDTH + 1)[:, :WIDTH]  # Row -1 is all zeros.
        expected = [dense[pick] @ ones[maps[numbers[pick]]] for pick in picks]
        assert np.array_equal(found.toarray(), expected)
        assert found.nnz == np.count_nonzero(expected)
        assert found.has_sorted_indices or not sort


@pytest.mark.parametrize("narrow", [[0, 1, 2], [1, 2, 4]], ids=["unmoved", "moved"])
def test_a_forged_column_that_only_a_wider_set_has_is_damage(narrow):
    maps = ColumnMaps.of([np.array(narrow), np.where(np.arange(STORED) < 5, np.arange(STORED), -1)])
    dense = np.zeros((1, STORED))
    dense[0, [0, 2, 3, STORED - 1]] = 1
    buffer = buffer_of(dense, SampleMaps(maps, np.zeros(1, np.int64)))
    with pytest.raises(DamageError, match="sample 0"):
        buffer.sparse(FIELD, np.arange(1), 5)
