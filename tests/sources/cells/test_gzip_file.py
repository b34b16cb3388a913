import gzip
import json

import numpy as np
import pytest
from aligner_outputs import gzipped, run, save
from cell_inputs import assert_same, read_matrix, source_of

import shardify
from shardify._sources.discover import describe, revive
from shardify._sources.hdf5 import gzip_file


@pytest.mark.parametrize("size", [0, 64_000, 100_003])
def test_any_range_reads_as_in_the_unpacked_file(tmp_path, monkeypatch, size):
    monkeypatch.setattr(gzip_file, "_PAGE", 1000)
    monkeypatch.setattr(gzip_file, "_STATES_PER_FILE", 8)
    rng = np.random.default_rng(0)
    content = rng.integers(0, 9, size // 2, np.uint8).tobytes().ljust(size, b"\0")
    members = [content[:5000], b"", content[5000:7777], content[7777:]]
    (tmp_path / "a.gz").write_bytes(b"".join(map(gzip.compress, members)) + bytes(20))
    with gzip_file.SeekableGzip(tmp_path / "a.gz") as file:
        assert file.seek(0, 2) == size
        for start, length in rng.integers(0, (size + 10, 3000), (200, 2)).tolist():
            file.seek(start)
            assert file.read(length) == content[start : start + length]


@pytest.mark.parametrize("name", ["a.h5ad", "a.h5"])
def test_a_gzipped_file_is_read_in_place_by_any_process(tmp_path, name):
    gzipped(save(tmp_path / "in" / name, run()))
    source = revive(json.loads(json.dumps(describe(source_of(tmp_path / "in")))))
    assert_same(read_matrix(source, tmp_path), run().X)
    assert list(source.obs().index) == list(run().obs_names)


def test_a_folder_gives_gzipped_files_unless_their_plain_copy_is_there(tmp_path):
    gzipped(save(tmp_path / "in/a.h5ad", run()[:6]), keep=True)
    gzipped(save(tmp_path / "in/b.h5ad", run(1)[:6]))
    gzipped(save(tmp_path / "in/c_matrix.mtx", run(2)[:6]), keep=True)
    shards = shardify.convert(tmp_path / "in", tmp_path / "out", no_label=True)
    sizes = shards.obs["_source"].value_counts().to_dict()
    assert sizes == {"a.h5ad": 6, "b.h5ad.gz": 6, "c_matrix.mtx": 6}


@pytest.mark.parametrize("end", [b"", bytes(8)])
def test_a_short_or_altered_file_is_refused(tmp_path, end):
    path = gzipped(save(tmp_path / "a.h5ad", run()))
    path.write_bytes(path.read_bytes()[:-8] + end)
    with pytest.raises(shardify.InputError, match=r"a\.h5ad\.gz cannot be read"):
        source_of(path)
