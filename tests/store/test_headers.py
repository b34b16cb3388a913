import io
import tarfile

import numpy as np
import pytest

from shardify._store.codec import npy, tar
from shardify._store.codec.pieces import Piece, join

SHAPES = [(), (0,), (7,), (10, 0), (3, 100), (2, 1, 4), (1,) * 6, (1,) * 12]


def parse(member, dtype, axes):
    starts, shapes = np.zeros(1, np.int64), np.zeros((1, axes), np.int64)
    buffer, sizes = np.frombuffer(bytearray(member), np.uint8), np.array([len(member)])
    prefix = npy.header_prefix(dtype, axes)
    bad = npy.parse_headers(buffer, starts, sizes, prefix, dtype.itemsize, shapes)
    return None if bad >= 0 else (starts[0], tuple(shapes[0]))


@pytest.mark.parametrize("name", ["bool", "uint8", "int16", "float16", "float64", "complex128"])
def test_numpy_reads_our_npy_headers_and_so_do_we(name):
    for shape in SHAPES:
        array = np.arange(np.prod(shape, dtype=int)).reshape(shape).astype(name)
        header = npy.headers(array.dtype, np.array([shape], np.int64)).buffer.tobytes()
        member = header + array.tobytes()
        np.testing.assert_array_equal(np.load(io.BytesIO(member)), array, strict=True)
        assert len(header) % 64 == 0
        assert parse(member, array.dtype, len(shape)) == (len(header), shape)
        assert parse(member + b"\0", array.dtype, len(shape)) is None
        assert parse(member[:-1], array.dtype, len(shape)) is None
        assert parse(member, np.dtype("uint16"), len(shape)) is None


@pytest.mark.parametrize("axes", range(1, 33))
def test_the_longest_axes_fit_a_header(axes):
    shape = (10**10 - 1,) * axes
    stream = io.BytesIO(npy.headers(np.dtype("complex128"), np.array([shape])).buffer.tobytes())
    np.lib.format.read_magic(stream)
    assert np.lib.format.read_array_header_1_0(stream) == (shape, False, np.dtype("complex128"))


@pytest.mark.parametrize("extension", ["cls", "größe.npy", "e" * 87])
def test_our_members_are_what_tarfile_writes(extension):
    keys = np.array([0, 9, 10, 123456, 10**12 - 1])
    contents = [bytes([size % 251]) * size for size in (0, 1, 511, 512, 513)]
    ours = join(tar.member(keys, extension, [Piece.of_bytes(contents)]))

    stream = io.BytesIO(ours.buffer.tobytes() + tar.END)
    with tarfile.open(fileobj=stream, encoding="utf-8") as archive:
        for member, key, content in zip(archive, keys, contents, strict=True):
            assert member.name == f"{key:012d}.{extension}"
            assert (member.isfile(), member.mode, member.mtime, member.uid) == (True, 0o644, 0, 0)
            assert archive.extractfile(member).read() == content
            theirs = member.tobuf(tarfile.USTAR_FORMAT, "utf-8")
            header = ours.buffer[member.offset : member.offset_data].tobytes()
            assert (header[:148], header[156:265]) == (theirs[:148], theirs[156:265])
    assert ours.sizes.tolist() == tar.stored_size(np.array(list(map(len, contents)))).tolist()


def test_a_piece_outside_its_buffer_is_never_copied():
    with pytest.raises(ValueError, match="outside"):
        join([Piece(np.zeros(4, np.uint8), np.array([2]), np.array([3]))])
