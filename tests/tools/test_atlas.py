import runpy
from pathlib import Path

import anndata as ad
import numpy as np
import pytest

ATLAS = Path(__file__).resolve().parents[2] / "tools" / "atlas.py"
write_atlas = runpy.run_path(str(ATLAS))["write_atlas"]


@pytest.mark.slow
def test_the_atlas_has_imbalanced_types_ordered_donors_and_droplet_like_counts(tmp_path):
    adata = ad.read_h5ad(write_atlas(tmp_path / "atlas.h5ad", 700, classes=12))

    assert adata.shape == (700, 60_000)
    assert adata.var_names.str.fullmatch(r"ENSG\d{11}").all()
    sizes = adata.obs["cell_type"].value_counts()
    assert set(sizes.index) == {f"type {i}" for i in range(12)}
    assert sizes["type 0"] > 10 * sizes["type 11"] > 0
    assert adata.obs["donor_id"].cat.codes.is_monotonic_increasing
    assert adata.X.format == "csr" and adata.X.has_canonical_format
    assert 1_500 < adata.X.nnz / 700 < 1_900
    assert np.median(adata.X.data) == 1 and not (adata.X.data % 1).any()

    first, second = (adata[adata.obs["cell_type"] == f"type {i}"].X.mean(0).A1 for i in (0, 1))
    assert ((first > 0.5) & (second < 0.1)).sum() > 100
    assert [path.name for path in tmp_path.iterdir()] == ["atlas.h5ad"]


def test_the_seed_changes_the_cells_and_the_layout_does_not(tmp_path):
    def matrix(**options):
        return ad.read_h5ad(write_atlas(tmp_path / "a.h5ad", 600, genes=300, **options)).X

    rows, columns = matrix(), matrix(csc=True, gzip=True)
    assert columns.format == "csc"
    assert (rows != columns).nnz == 0
    assert (rows != matrix(seed=1)).nnz > 0
