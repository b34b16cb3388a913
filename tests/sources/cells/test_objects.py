import pickle

import anndata as ad
import pytest
from cell_inputs import annotated, assert_same, counts, read_matrix, source_of

from shardify._sources.discover import describe


@pytest.mark.parametrize("form", ["tocsr", "tocsc", "toarray"])
@pytest.mark.parametrize("backed", [None, "r", "r+"])
@pytest.mark.slow
def test_objects_and_their_views_are_read_backed_or_not(tmp_path, form, backed):
    adata = annotated(getattr(counts(), form)(), uns={"organism": "Homo sapiens"})
    adata.raw = annotated(getattr(counts(genes=50), form)())
    adata.write_h5ad(tmp_path / "a.h5ad")
    adata = ad.read_h5ad(tmp_path / "a.h5ad", backed=backed)
    adata.obs["added"] = range(60)
    for item, rows in ((adata, slice(None)), (adata[10:30], slice(10, 30))):
        for name, matrix in (("X", counts()), ("raw", counts(genes=50))):
            source = source_of(item, counts=name)
            assert_same(read_matrix(source, tmp_path), matrix[rows])
            assert list(source.obs().added) == list(range(60))[rows]
            assert source.genes().organism == "Homo sapiens"
    adata.file.close()


def test_an_object_is_left_as_it_was_and_can_be_sent_to_a_worker(tmp_path):
    adata = annotated()
    source = source_of(adata)
    source.obs().insert(0, "ours", 1)
    assert adata.obs.empty
    assert describe(source) is None
    assert_same(read_matrix(pickle.loads(pickle.dumps(source)), tmp_path), counts())
