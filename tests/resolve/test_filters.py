import numpy as np
import pytest
from obs_sources import Cells, Rows, cells, class_names, measures, resolve, resolver, sized, table

from shardify._core.errors import InputError, ShardifyWarning


def test_where_keeps_what_pandas_keeps_and_leaves_no_empty_class_or_code():
    source = cells(cell_type=list("abcabc"), age=[1, 50, 2, 60, 70, 3], site=list("xxyxxy"))
    outcome = resolve(source, where="age > 10")
    assert outcome.obs.index.tolist() == source.frame.query("age > 10").index.tolist()
    assert outcome.obs["_row"].tolist() == outcome.assignment.rows.tolist() == [1, 3, 4]
    assert outcome.schema.classes == outcome.schema.encoders["cell_type"].values == ("a", "b")
    assert outcome.assignment.dropped == {"where": 3}


def test_where_names_a_file_that_lacks_its_column():
    sources = cells(cell_type=["a"], age=[1]), cells("b.h5ad", cell_type=["a"])
    with pytest.raises(InputError, match=r"b\.h5ad has no obs column 'age', which --where"):
        resolver(*sources, where="age > 0")


def test_where_on_a_measured_column_names_the_option_for_it():
    with pytest.raises(InputError, match="use --min-genes"):
        resolver(cells(cell_type=["a"]), where="_n_genes > 0")


def test_each_matrix_filter_counts_what_the_ones_before_it_left():
    resolving = resolver(cells(cell_type=list("aaaaa")), min_genes=2, min_counts=10, max_mito=0.3)
    measured = measures(
        resolving,
        genes=np.array([1, 2, 2, 2, 2], np.int32),
        total=np.array([5.0, 9, 10, 10, 20]),
        mito=np.array([5.0, 9, 3, 4, 0]),
    )
    outcome = resolving.finish(measured)
    assert outcome.assignment.dropped == {"min_genes": 1, "min_counts": 1, "max_mito": 1}
    assert outcome.obs["_total_counts"].to_dict() == {"c2": 10, "c4": 20}


def test_class_filters_and_splits_follow_the_matrix_filters():
    source = cells(cell_type=sized(a=40, b=12))
    resolving = resolver(source, min_genes=1, min_class_size=10, max_per_class=20, val=0.25)
    assert len(resolving.candidates().rows) == 52
    outcome = resolving.finish(measures(resolving, genes=np.arange(52, dtype=np.int32) % 2))
    assert class_names(outcome) == ["a"] * 20
    assert (outcome.obs["_split"] == "val").sum() == 5
    assert outcome.assignment.dropped == {"min_genes": 26, "min_class_size": 6, "max_per_class": 0}


def test_without_matrix_filters_the_candidates_are_final():
    resolving = resolver(cells(cell_type=sized(a=9, b=2)), min_class_size=3, max_per_class=4)
    assert len(resolving.candidates().rows) == 4
    assert resolving.finish(measures(resolving)).assignment is resolving.candidates()


def test_class_filters_leave_samples_without_a_label():
    source = cells(cell_type=sized(a=9, b=2, unknown=7))
    outcome = resolve(source, min_class_size=8, max_per_class=3)
    assert class_names(outcome) == ["a"] * 3 + [None] * 7


def test_max_per_class_draws_from_all_inputs_by_the_seed():
    sources = [cells(name, cell_type=["a"] * 500) for name in "xy"]
    first, again, other = (resolve(*sources, max_per_class=200, seed=s).obs for s in (0, 0, 1))
    assert first.equals(again)
    assert not first.equals(other)
    assert 75 < (first["_source"] == "x").sum() < 125


def test_keeping_nothing_is_an_error_that_names_the_filters():
    with pytest.raises(InputError, match="--where dropped 1, --min-class-size dropped 1"):
        resolve(cells(cell_type=["a", "b"]), where="cell_type == 'a'", min_class_size=2)


def test_matrix_filters_are_refused_for_other_samples():
    with pytest.raises(InputError, match="--min-counts filters cells"):
        resolver(Rows(table(cell_type=["a"])), min_counts=1)


def test_max_mito_says_where_it_knows_no_mitochondrial_gene():
    blind = Cells(table(cell_type=["a"]), "blind.h5ad", symbols=("CD4", "CD8A"))
    with pytest.raises(InputError, match="would drop nothing"):
        resolver(blind, max_mito=0.2)
    with pytest.warns(ShardifyWarning, match=r"'blind\.h5ad' is known to be mitochondrial"):
        resolver(cells(cell_type=["a"]), blind, max_mito=0.2)
