import json
import warnings

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from builders import run_cli
from cell_inputs import annotated, assert_same, written
from scipy import sparse

from shardify import InputError, ShardifyWarning, convert, preview
from shardify._sources.cells import matrix_choice

COUNTS = (np.arange(240).reshape(60, 4) * 7 % 11).astype(np.float32)
LOGGED = np.log1p(COUNTS)
KEPT = ~np.isin(np.arange(60), [21, 22, 59])[:, None]


def stored_zeros(values):
    matrix = sparse.csr_matrix(np.ones_like(values))
    matrix.data[:] = values.ravel()
    return matrix


FORMS = [sparse.csr_matrix, sparse.csc_matrix, np.asarray, stored_zeros]


def converted(item, tmp_path, **options):
    """The stored matrix, and all warnings as one text."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ShardifyWarning)
        convert(item, tmp_path / "out", no_label=True, **options)
    run_cli("export", tmp_path / "out", tmp_path / "back.h5ad")
    reported = "\n".join(str(w.message) for w in caught if w.category is ShardifyWarning)
    return ad.read_h5ad(tmp_path / "back.h5ad").X, reported


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("key", ["layers/counts", "raw.X"])
@pytest.mark.slow
def test_counts_that_lack_cells_give_way_to_counts_that_have_all(tmp_path, form, key):
    adata = annotated(form(COUNTS))
    if key == "raw.X":
        adata.raw = annotated(form(COUNTS * KEPT))
    else:
        adata.layers["counts"] = form(COUNTS * KEPT)
    adata.write_h5ad(tmp_path / "a.h5ad")
    matrix, reported = converted(tmp_path / "a.h5ad", tmp_path)
    assert_same(matrix, COUNTS)
    assert f"3 of 60 cells have values in X but none in {key}, so X is taken" in reported


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize(("x", "asked"), [(LOGGED, None), (COUNTS, "counts")])
@pytest.mark.slow
def test_cells_that_stay_empty_get_one_warning(tmp_path, monkeypatch, form, large, x, asked):
    if large:
        monkeypatch.setattr(matrix_choice, "_READ_WHOLE", 0)
    path = written(tmp_path / "a.h5ad", form(x), layers={"counts": form(COUNTS * KEPT)})
    matrix, reported = converted(path, tmp_path, counts=asked)
    assert_same(matrix, COUNTS * KEPT)
    assert reported.count("a.h5ad, 3 of 60 cells have values in X but none in layers/counts") == 1


def test_cells_that_really_are_empty_change_nothing(tmp_path):
    counts = COUNTS * KEPT
    scaled = (counts - counts.mean(0)) / counts.std(0)
    matrix, reported = converted(annotated(scaled, layers={"counts": counts}), tmp_path)
    assert_same(matrix, counts)
    assert reported == ""


def test_a_cell_without_any_of_a_subset_of_genes_does_not_change_the_matrix(tmp_path):
    subset = (COUNTS * KEPT)[:, :2]
    adata = annotated(np.log1p(subset), layers={"counts": subset})
    adata.raw = annotated(COUNTS)
    matrix, reported = converted(adata, tmp_path)
    assert_same(matrix, subset)
    assert "3 of 60 cells have values in raw.X" in reported


@pytest.mark.parametrize("x", [*(form(0 * COUNTS) for form in FORMS), np.nan * COUNTS])
@pytest.mark.slow
def test_a_placeholder_x_is_an_error_that_names_the_layer(tmp_path, monkeypatch, x):
    monkeypatch.setattr(matrix_choice, "_READ_WHOLE", 0)
    path = written(tmp_path / "a.h5ad", x, layers={"RNA_data": LOGGED})
    with pytest.raises(InputError, match=r"a\.h5ad has no values in X.*--counts: 'RNA_data'"):
        convert(path, tmp_path / "out", no_label=True)
    assert_same(converted(path, tmp_path, counts="RNA_data")[0], LOGGED)


def test_a_placeholder_counts_layer_gives_way_even_to_other_values(tmp_path):
    matrix, reported = converted(annotated(LOGGED, layers={"counts": 0 * COUNTS}), tmp_path)
    assert_same(matrix, LOGGED)
    assert "none in layers/counts, so X is taken" in reported


def test_an_input_without_any_value_gets_a_warning(tmp_path):
    assert "every cell is empty" in converted(annotated(0 * COUNTS), tmp_path)[1]


def test_masked_values_are_refused(tmp_path):
    with pytest.raises(InputError, match="masked values in X"):
        convert(annotated(np.ma.masked_equal(COUNTS, 7)), tmp_path / "out", no_label=True)


def test_genes_that_a_layer_loses_to_raw_are_named(tmp_path):
    adata = annotated(LOGGED, layers={"spliced": COUNTS})
    adata.raw = annotated(COUNTS, var=pd.DataFrame(index=[*adata.var_names[:3], "other"]))
    reported = converted(adata, tmp_path, layer="spliced")[1]
    assert f"layer 'spliced' loses the genes that raw.X lacks: '{adata.var_names[3]}'" in reported


def test_the_summaries_list_what_is_not_stored(tmp_path):
    layers = dict.fromkeys(["counts", "spliced", "unspliced"], COUNTS)
    obsm = dict.fromkeys(["X_pca", "X_umap"], LOGGED)
    path, out = written(tmp_path / "a.h5ad", LOGGED, layers=layers, obsm=obsm), tmp_path / "out"
    flags = ["--no-label", "--layer", "spliced", "--obsm", "X_pca"]
    for words in (["inspect", path, *flags], [path, out, *flags], ["inspect", out]):
        text = run_cli(*words).out
        assert "layers    not stored: 'unspliced' (" in text
        assert "obsm      not stored: 'X_umap' (" in text
    convert(
        annotated(2 * COUNTS, layers=layers, obsm=obsm | {"more": LOGGED}),
        out,
        append=True,
        layer=["spliced"],
        counts="X",
    )
    listed = json.loads(run_cli("inspect", out, "--json").out)["not_stored"]
    assert listed == {"layers": ["counts", "unspliced"], "obsm": ["X_umap", "more"]}
    assert preview(annotated(), no_label=True)["not_stored"] == {"layers": [], "obsm": []}


@pytest.mark.slow
def test_a_missing_chunk_of_an_obsm_array_gets_a_warning(tmp_path):
    adata = annotated(COUNTS, obsm={"X_pca": LOGGED})
    adata.obsm["table"] = pd.DataFrame({"CD4": 0.0}, adata.obs_names)
    adata.write_zarr(path := tmp_path / "a.zarr")
    chunks = [file for file in (path / "obsm/X_pca").rglob("*[0-9]") if file.is_file()]
    chunks[0].unlink()
    reported = converted(path, tmp_path, obsm=["X_pca", "table"])[1]
    assert "chunk files of obsm 'X_pca' are missing" in reported


def test_one_emptied_cell_does_not_change_the_matrix(tmp_path):
    corrected = COUNTS * (np.arange(60) != 7)[:, None]
    adata = annotated(sparse.csr_matrix(COUNTS + 1))
    adata.layers["counts"] = sparse.csr_matrix(corrected)
    stored, reported = converted(adata, tmp_path)
    assert np.array_equal(stored.toarray(), corrected)
    assert "1 of 60 cells has values in X but none in layers/counts" in reported


@pytest.mark.parametrize("form", FORMS[:3])
def test_a_layer_that_an_outer_join_left_without_some_genes_gets_a_warning(tmp_path, form):
    counts = COUNTS * [1, 0, 0, 1]
    adata = annotated(form(LOGGED), layers={"counts": form(counts)})
    matrix, reported = converted(adata, tmp_path)
    assert_same(matrix, counts)
    assert "at least 2 genes with values in X are zero in layers/counts" in reported
    assert f"{adata.var_names[1]!r}, {adata.var_names[2]!r}." in reported


@pytest.mark.parametrize(
    ("x", "asked"), [(LOGGED * [1, 0, 0, 1], None), (LOGGED + 0.1, None), (LOGGED, "counts")]
)
def test_genes_that_are_silent_imputed_or_asked_for_get_no_warning(tmp_path, x, asked):
    adata = annotated(x, layers={"counts": COUNTS * [1, 0, 0, 1]})
    assert "outer join" not in converted(adata, tmp_path, counts=asked)[1]
