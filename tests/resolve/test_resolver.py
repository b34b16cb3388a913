import logging
import warnings
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import pytest
from obs_sources import (
    Rows,
    cells,
    class_names,
    findings,
    samples,
    sized,
    table,
)

from shardify import InputError, ShardifyWarning, preview

SPLITS = ("train", "val", "test", "gap")
OURS = ["_source", "_row", "_split", "_label", "_total_counts", "_n_genes"]


def test_obs_holds_the_inputs_columns_and_then_ours(convert):
    first, second = cells(cell_type=["b", "a"], n=[1, 2]), cells(cell_type=["a"])
    shards = convert(first, second)
    obs = shards.obs
    assert obs.columns.tolist() == ["cell_type", "n", *OURS]
    assert obs.index.tolist() == ["c0", "c1", "c0"]
    assert obs["_source"].tolist() == ["AnnData 1", "AnnData 1", "AnnData 2"]
    assert obs["_row"].tolist() == [0, 1, 0]
    assert obs["_label"].dtype == np.int32
    assert tuple(obs["_split"].cat.categories) == shards.schema.encoders["_split"].values == SPLITS
    assert first.obs.columns.tolist() == ["cell_type", "n"]


def test_other_samples_have_no_genes_and_no_depth(convert):
    shards = convert(Rows(table(cell_type=["a"])))
    assert shards.obs.columns.tolist() == ["cell_type", *OURS[:4]]
    assert (shards.schema.var, shards.schema.values) == (None, None)
    assert not list(Path(shards.path).rglob("*panels*"))


def test_an_export_converts_again_and_may_keep_its_splits(convert, caplog):
    caplog.set_level(logging.INFO, "shardify")
    exported = convert(cells(cell_type=["a"] * 10), val=0.3).obs
    obs = convert(cells(**exported[::-1].assign(_source="first")), split_column="_split").obs
    assert obs.columns.tolist() == ["cell_type", *OURS]
    assert obs["_split"].tolist() == exported["_split"].tolist()[::-1]
    assert (set(obs["_source"]), obs["_row"].tolist()) == ({"AnnData"}, list(range(10)))
    assert "are replaced" in caplog.text


@pytest.mark.parametrize("matrix", [{}, {"min_genes": 1}])
def test_each_message_is_shown_once(convert, matrix, caplog, recwarn):
    caplog.set_level(logging.INFO, "shardify")
    warnings.simplefilter("always")
    source = cells(cell_type=sized(a=9, A=9, b=1, unknown=2), donor=["x", "y", "z"] * 7)
    shards = convert(source, val=0.2, min_class_size=2, **matrix)
    messages = [*caplog.messages, *(str(warning.message) for warning in recwarn)]
    assert len(recwarn) == 2
    assert len(messages) == len(set(messages))
    assert findings(shards)["unlabelled"] == 2


def test_cells_and_other_samples_do_not_mix(convert):
    with pytest.raises(InputError, match="AnnData holds cells, and rows does not"):
        convert(cells(cell_type=["a"]), Rows(table(cell_type=["a"])))


def test_a_logged_input_among_raw_ones_is_refused_before_it_is_read(convert):
    logged, raw = cells([[0.5, 1.5, 2.5]], cell_type=["a"]), cells(cell_type=["a"])
    (problem,) = preview([logged, raw])["problems"]
    assert problem.startswith("AnnData 1 (X) holds values that are not counts")
    with pytest.raises(InputError, match="the shard set holds counts"):
        convert(logged, append_to=convert(raw))


@pytest.mark.slow
def test_values_are_judged_again_once_all_are_seen(convert):
    # The one fraction lies between the parts of the matrix that a dry run samples.
    matrix, genes = np.ones((400, 1000)), [f"gene{i}" for i in range(1000)]
    matrix[19, 0] = 0.5
    sources = [cells(genes=genes, cell_type=["a"]), cells(matrix, genes, cell_type=["b"] * 400)]
    assert preview(sources)["problems"] == []
    with pytest.raises(InputError, match=r"AnnData 2 \(X\) holds values that are not counts"):
        convert(*sources, encoding="packed")
    with pytest.warns(ShardifyWarning, match="looked like counts"):
        shards = convert(*sources, where="cell_type == 'b'", encoding="packed")
    assert shards.schema.values == "other"


def test_a_dry_run_lists_the_problems_of_every_input_and_goes_on():
    sources = [
        cells(cell_type=sized(a=6, b=4), age=range(10)),
        cells(kind=["a"]),
        cells([[0.5, 1.5, 2.5]], age=[1]),
    ]
    found = preview(sources, where="age > 1", val=0.25, min_genes=5)
    assert sorted(problem[:33] for problem in found["problems"]) == [
        "AnnData 2 has no obs column 'age'",
        "AnnData 2 has no obs column 'cell",
        "AnnData 3 (X) holds values that a",
        "AnnData 3 has no obs column 'cell",
    ]
    assert [entry["name"] for entry in found["classes"]] == ["a", "b"]
    assert found["splits"]["val"] == 3


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"label": "absent"},
        {"label": "n", "where": "n >"},
        {"label": "n", "where": "n > 9"},
        {"label": "n", "val": 9},
        {"label": "n", "labels": "absent.csv"},
        {"label": "n", "rename_labels": "absent.csv"},
        {"label": "n", "hierarchy": "n=absent.csv"},
        {"label": "n", "split_column": "absent"},
    ],
)
@pytest.mark.filterwarnings("ignore::shardify.ShardifyWarning")
def test_a_dry_run_records_the_error_that_a_run_raises(convert, options):
    source = samples(n=[1, 1, 2, 2])
    with pytest.raises(InputError) as error:
        convert(source, **options)
    assert preview(source, **options)["problems"] == [str(error.value)]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "column"),
    [
        ("mouse_cellxgene", "cell_type"),
        ("scp1884", "Celltype"),
        ("zheng68k", "celltype"),
        ("example_invalid_CL", "cell_type_ontology_term_id"),
    ],
)
def test_real_files_get_their_own_cell_types_with_no_option(convert, shared_data, name, column):
    path = shared_data / "h5ad" / f"{name}.h5ad"
    shards = convert(path, encoding="packed")
    expected = anndata.read_h5ad(path, backed="r").obs[column].astype(str)
    assert pd.Series(class_names(shards)).fillna("unknown").tolist() == expected.tolist()
