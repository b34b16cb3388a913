import shutil

import anndata as ad
import pytest
import zarr
from cell_inputs import annotated, assert_same, counts, read_matrix, source_of

from shardify import InputError, ShardifyWarning, preview

pytestmark = pytest.mark.filterwarnings("ignore")


def write_store(path, version, matrix, **settings):
    root = zarr.open_group(path, mode="w", zarr_format=version)
    adata = annotated(matrix)
    for name in ("obs", "var"):
        ad.io.write_elem(root, name, getattr(adata, name))
    ad.io.write_elem(root, "X", matrix, dataset_kwargs=settings)
    return path


@pytest.mark.parametrize(
    ("version", "form", "settings"),
    [
        (2, "tocsr", {"chunks": (100,)}),
        (2, "toarray", {"chunks": (16, 16)}),
        (3, "tocsc", {"chunks": (100,)}),
        (3, "tocsr", {"chunks": (50,), "shards": (200,)}),
    ],
)
@pytest.mark.slow
def test_stores_are_read_as_folders_and_zipped_either_way(tmp_path, version, form, settings):
    path = write_store(tmp_path / "a.zarr", version, getattr(counts(), form)(), **settings)
    flat = shutil.make_archive(tmp_path / "flat.zarr", "zip", path)
    nested = shutil.make_archive(tmp_path / "nested", "zip", tmp_path, "a.zarr")
    for item in (path, flat, nested):
        source = source_of(item)
        assert_same(read_matrix(source, tmp_path / "scratch", 6000), counts())
        with source.open() as container:
            assert not container.lacks_chunks("X")


@pytest.mark.slow
def test_a_lost_chunk_file_is_reported_and_a_damaged_one_refused(tmp_path):
    path = write_store(tmp_path / "a.zarr", 2, counts(), chunks=(100,))
    assert path / "X/data/1" in source_of(path).files()
    (path / "X/indices/1").unlink()
    with pytest.warns(ShardifyWarning, match=r"chunk files .* in a\.zarr are missing"):
        preview(path, no_label=True)
    (path / "X/data/1").write_bytes(b"damage" * 9)
    with pytest.raises(InputError, match=r"a\.zarr cannot be read"):
        source_of(path)


def test_a_lost_chunk_file_of_a_dense_matrix_is_reported(tmp_path):
    path = write_store(tmp_path / "a.zarr", 3, counts().toarray(), chunks=(16, 16))
    (path / "X/c/1/2").unlink()
    with pytest.warns(ShardifyWarning, match=r"chunk files .* in a\.zarr are missing"):
        preview(path, no_label=True)


def test_a_store_of_mudata_is_read_one_modality_at_a_time(tmp_path):
    mudata = pytest.importorskip("mudata")
    mudata.MuData({"rna": annotated(counts())}).write_zarr(tmp_path / "a.zarr")
    with pytest.raises(InputError, match=r"a\.zarr is MuData\. Save it as \.h5mu"):
        source_of(tmp_path / "a.zarr")
    assert_same(read_matrix(source_of(tmp_path / "a.zarr/mod/rna"), tmp_path), counts())
