import logging

import h5py
import numpy as np
import pandas as pd
import pytest
from cell_inputs import annotated, assert_same, counts, read_matrix, source_of, written
from scipy import sparse

from shardify import InputError, ShardifyWarning, preview

LOGGED = counts().log1p()


def with_raw(adata, matrix):
    adata.raw = annotated(matrix)
    return adata


def genes_of(index, asked=None, **columns):
    var = pd.DataFrame(columns, index=index)
    return source_of(annotated(counts(5, len(var)), var=var), gene_ids=asked).genes()


@pytest.mark.parametrize(
    ("x", "raw", "layer", "expected"),
    [
        (counts(), counts(), counts(), "layers/counts"),
        (counts(), counts(), LOGGED, "raw.X"),
        (counts(), LOGGED, LOGGED, "X"),
        (LOGGED, LOGGED, LOGGED, "X"),
    ],
)
def test_the_first_matrix_that_holds_counts_is_taken(x, raw, layer, expected):
    adata = with_raw(annotated(x, layers={"counts": layer}), raw)
    assert source_of(adata).genes().matrix == expected


def test_raw_brings_its_own_genes_and_layers_keep_theirs(tmp_path):
    wide = counts(genes=55, seed=3)
    with_raw(annotated(LOGGED, layers={"spliced": counts()}), wide).write_h5ad(tmp_path / "a.h5ad")
    source = source_of(tmp_path / "a.h5ad", layer="spliced")
    genes = source.genes()
    assert (len(genes.ids), len(genes.var), len(genes.columns["spliced"])) == (55, 55, 40)
    assert_same(read_matrix(source, tmp_path), wide)


def test_without_x_counts_are_found_or_the_layers_are_listed(tmp_path):
    adata = annotated(layers={"counts": counts(), "spliced": counts()})
    del adata.X
    adata.write_h5ad(tmp_path / "a.h5ad")
    assert source_of(tmp_path / "a.h5ad").genes().matrix == "layers/counts"
    del adata.layers["counts"]
    with pytest.raises(InputError, match=r"has no X\. .*--counts: 'spliced'"):
        source_of(adata)


@pytest.mark.parametrize("form", [sparse.csr_matrix, np.asarray])
def test_counts_are_judged_from_all_over_the_matrix(form):
    values = np.ones((2000, 100), np.float32)
    values[1200:1400] = 0.5
    assert source_of(annotated(form(values))).genes().values == "other"


@pytest.mark.slow
def test_choices_are_reported_once_for_all_files(tmp_path, caplog):
    for name in "abcd":
        written(tmp_path / f"{name}.h5ad", LOGGED, layers={"umis": counts()})
    with pytest.warns(ShardifyWarning, match="no counts .* in all 4 inputs.*'umis'") as caught:
        preview(tmp_path, no_label=True)
    assert len(caught) == 1
    with caplog.at_level(logging.INFO, "shardify"):
        preview(tmp_path, no_label=True, counts="umis")
    assert caplog.messages == ["Taking counts from layers/umis of all 4 inputs."]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"counts": "splced"}, "no matrix 'splced'. Did you mean 'spliced'"),
        ({"counts": "raw"}, "no matrix 'raw'"),
        ({"layer": "splced"}, "no layer 'splced'. Did you mean 'spliced'"),
        ({"obsm": "x_pca"}, "no obsm entry 'x_pca'. Did you mean 'X_pca'"),
        ({"obsm": "peaks"}, "'peaks' that is not dense"),
        ({"obsm": "words"}, "'words' that is not all numbers"),
        ({"layer": "x"}, "two fields named 'x'"),
    ],
)
def test_what_is_asked_for_must_be_there(tmp_path, options, message):
    obsm = {"X_pca": np.ones((60, 2)), "peaks": counts(), "words": np.full((60, 2), "a")}
    path = written(tmp_path / "a.h5ad", layers={"spliced": counts()}, obsm=obsm)
    with pytest.raises(InputError, match=message):
        source_of(path, **options)


def test_nothing_is_read_that_is_not_needed(tmp_path):
    path = written(tmp_path / "a.h5ad")
    with h5py.File(path, "a") as file:
        for name in ("obsp/graph", "layers/other", "uns/notes", "obsm/X_pca", "varm/loadings"):
            dataset = file.create_dataset(name, (60, 40), "f4", chunks=(60, 40), compression=1)
            dataset.id.write_direct_chunk((0, 0), b"not gzip")
    source = source_of(path)
    assert_same(read_matrix(source, tmp_path), counts())
    assert len(source.genes().ids) == 40


@pytest.mark.parametrize("column", ["ensembl_id", "feature_id", "gene_ids", "Gene ID"])
@pytest.mark.parametrize("index", [["0", "1"], ["1", "2"], ["4", "17"]])
def test_ids_come_from_the_obvious_column_where_the_index_is_numbers(column, index):
    genes = genes_of(index, **{column: ["E1.2", "E2"], "gene_name": ["A", None]})
    assert (list(genes.ids), list(genes.symbols)) == (["E1.2", "E2"], ["A", "E2"])


def test_symbols_replace_row_numbers_but_not_entrez_ids():
    assert list(genes_of(["0", "1"], symbol=["A", "B"]).ids) == ["A", "B"]
    assert list(genes_of(["7157", "672"], symbol=["A", "B"]).ids) == ["7157", "672"]


def test_a_named_id_column_leaves_the_index_as_symbols_and_for_its_blanks():
    genes = genes_of(["TP53", "GFP"], "mine", mine=pd.Categorical(["ENSG00000141510", None]))
    assert (list(genes.ids), list(genes.symbols)) == (["ENSG00000141510", "GFP"], ["TP53", "GFP"])
    assert genes_of(["ENSG00000141510"]).symbols is None


def test_genes_that_are_only_numbered_get_a_warning_and_nameless_ones_an_error():
    with pytest.warns(ShardifyWarning, match="only numbered"):
        preview(annotated(counts(5, 2), var=pd.DataFrame(index=["0", "1"])), no_label=True)
    with pytest.raises(InputError, match="1 gene with no id"):
        genes_of(["A", ""])
