import json
import logging
import warnings

import anndata
import numpy as np
import pandas as pd
import pytest
from obs_sources import Cells, Rows, cells, class_names, measures, resolve, resolver, sized, table

from shardify._core.errors import InputError, ShardifyWarning
from shardify._schema.classes import SPLITS
from shardify._sources.discover import discover
from shardify._sources.options import ReadOptions

OURS = ["_source", "_row", "_split", "_label", "_total_counts", "_n_genes"]


def test_obs_holds_the_inputs_columns_and_then_ours():
    first, second = cells(cell_type=["b", "a"], n=[1, 2]), cells("b.h5ad", cell_type=["a"])
    outcome = resolve(first, second)
    obs = outcome.obs
    assert obs.columns.tolist() == ["cell_type", "n", *OURS]
    assert obs.index.tolist() == ["c0", "c1", "c0"]
    assert obs["_source"].tolist() == ["a.h5ad", "a.h5ad", "b.h5ad"]
    assert obs["_row"].tolist() == [0, 1, 0]
    assert obs["_label"].dtype == np.int32
    assert tuple(obs["_split"].cat.categories) == outcome.schema.encoders["_split"].values == SPLITS
    assert first.frame.columns.tolist() == ["cell_type", "n"]


def test_other_samples_have_no_genes_and_no_depth():
    outcome = resolve(Rows(table(cell_type=["a"])))
    assert outcome.obs.columns.tolist() == ["cell_type", *OURS[:4]]
    assert (outcome.schema.var, outcome.schema.values, len(outcome.panels)) == (None, None, 0)


def test_an_export_converts_again_and_may_keep_its_splits(caplog):
    caplog.set_level(logging.INFO, "shardify")
    exported = resolve(cells(cell_type=["a"] * 10), val=0.3).obs
    obs = resolve(Cells(exported[::-1], "export.h5ad"), split_column="_split").obs
    assert obs.columns.tolist() == ["cell_type", *OURS]
    assert obs["_split"].tolist() == exported["_split"].tolist()[::-1]
    assert (set(obs["_source"]), obs["_row"].tolist()) == ({"export.h5ad"}, list(range(10)))
    assert "are replaced" in caplog.text


@pytest.mark.parametrize("matrix", [{}, {"min_genes": 1}])
def test_each_remark_is_made_once(matrix, caplog, recwarn):
    caplog.set_level(logging.INFO, "shardify")
    warnings.simplefilter("always")
    source = cells(cell_type=sized(a=9, A=9, b=1, unknown=2), donor=["x", "y", "z"] * 7)
    outcome = resolve(source, val=0.2, min_class_size=2, **matrix)
    said = [*caplog.messages, *(str(warning.message) for warning in recwarn)]
    assert len(recwarn) == 2
    assert len(said) == len(set(said))
    assert json.loads(json.dumps(outcome.findings))["unlabelled"] == 2


def test_cells_and_other_samples_do_not_mix():
    with pytest.raises(InputError, match=r"a\.h5ad holds cells, and rows does not"):
        resolver(cells(cell_type=["a"]), Rows(table(cell_type=["a"])))


def test_a_logged_file_among_raw_ones_is_refused_at_once():
    logged = Cells(table(cell_type=["a"]), "logged.h5ad", values="other")
    with pytest.raises(InputError, match=r"logged\.h5ad \(X\) holds values that are not counts"):
        resolver(logged, cells(cell_type=["a"]))
    with pytest.raises(InputError, match="the shard set holds counts"):
        resolver(logged, existing=resolve(cells(cell_type=["a"])))


def test_values_are_judged_again_once_all_are_seen():
    sources = cells(cell_type=["a"]), cells("b.h5ad", cell_type=["b"])
    resolving = resolver(*sources)
    with pytest.raises(InputError, match=r"b\.h5ad \(X\) holds values that are not counts"):
        resolving.finish(measures(resolving, values=("counts", "other")))
    resolving = resolver(*sources, where="cell_type == 'b'")
    with pytest.warns(ShardifyWarning, match="looked like counts"):
        outcome = resolving.finish(measures(resolving, values=("counts", "other")))
    assert outcome.schema.values == "other"


def test_a_dry_run_lists_the_problems_of_every_file_and_goes_on():
    sources = [
        cells(cell_type=sized(a=6, b=4), age=range(10)),
        cells("b.h5ad", kind=["a"]),
        Cells(table(age=[1]), "c.h5ad", values="other"),
    ]
    problems = []
    resolving = resolver(*sources, problems=problems, where="age > 1", val=0.25, min_genes=5)
    outcome = resolving.preview()
    assert sorted(problem[:30] for problem in problems) == [
        "b.h5ad has no obs column 'age'",
        "b.h5ad has no obs column 'cell",
        "c.h5ad (X) holds values that a",
        "c.h5ad has no obs column 'cell",
    ]
    assert outcome.schema.classes == ("a", "b")
    assert outcome.obs["_split"].value_counts()["val"] == 3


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
@pytest.mark.filterwarnings("ignore::shardify._core.errors.ShardifyWarning")
def test_a_dry_run_records_the_error_that_a_run_raises(options):
    source, problems = cells(n=[1, 1, 2, 2]), []
    with pytest.raises(InputError) as error:
        resolve(source, **options)
    resolver(source, problems=problems, **options).preview()
    assert problems == [str(error.value)]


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
def test_real_files_get_their_own_cell_types_with_no_option(shared_data, name, column):
    path = shared_data / "h5ad" / f"{name}.h5ad"
    outcome = resolver(*discover([path], ReadOptions()).sources).preview()
    expected = anndata.read_h5ad(path, backed="r").obs[column].astype(str)
    assert pd.Series(class_names(outcome)).fillna("unknown").tolist() == expected.tolist()
