import h5py
import numpy as np
import pytest
from cell_inputs import annotated, counts, read_matrix, source_of, written

from shardify import InputError


@pytest.mark.parametrize("share", [0, 0.001, 0.3, 0.99])
def test_a_truncated_file_is_refused_by_name(tmp_path, share):
    path = written(tmp_path / "cut.h5ad")
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(InputError, match=r"cut\.h5ad cannot be read .* damaged or incomplete"):
        source_of(path)


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.slow
def test_a_flipped_byte_in_a_compressed_chunk_is_refused_by_name(tmp_path, seed):
    path, rng = tmp_path / "a.h5ad", np.random.default_rng(seed)
    annotated().write_h5ad(path, compression="gzip")
    with h5py.File(path) as file:
        chunk = file["X/indices"].id.get_chunk_info(0)
    content = bytearray(path.read_bytes())
    content[chunk.byte_offset + rng.integers(chunk.size)] ^= 0xFF
    path.write_bytes(content)
    with pytest.raises(InputError, match=r"a\.h5ad cannot be read"):
        read_matrix(source_of(path), tmp_path)


def test_a_matrix_that_cannot_be_opened_is_not_passed_over_for_another(tmp_path):
    path = written(tmp_path / "a.h5ad", layers={"counts": counts()})
    with h5py.File(path) as file:
        header = h5py.h5o.get_info(file["layers/counts"].id).addr
    with path.open("r+b") as file:
        file.seek(header)
        file.write(b"\xff" * 8)
    with pytest.raises(InputError, match=r"a\.h5ad cannot be read"):
        source_of(path)


def test_a_file_that_goes_away_is_named(tmp_path):
    source = source_of(written(tmp_path / "a.h5ad"))
    (tmp_path / "a.h5ad").unlink()
    with pytest.raises(InputError, match=r"a\.h5ad cannot be read"):
        source.obs()
