import numpy as np
import pytest
from obs_sources import (
    Rows,
    cells,
    class_names,
    provenance,
    samples,
    sized,
    split_names,
    table,
)

from shardify import InputError, ShardifyWarning, preview


def test_where_keeps_what_pandas_keeps_and_leaves_no_empty_class_or_code(convert):
    source = samples(cell_type=list("abcabc"), age=[1, 50, 2, 60, 70, 3], site=list("xxyxxy"))
    shards = convert(source, where="age > 10")
    assert shards.obs.index.tolist() == source.frame.query("age > 10").index.tolist()
    assert shards.obs["_row"].tolist() == [1, 3, 4]
    assert shards.schema.classes == shards.schema.encoders["cell_type"].values == ("a", "b")
    assert provenance(shards)["dropped"] == {"where": 3}


def test_where_names_an_input_that_lacks_its_column(convert):
    sources = samples(cell_type=["a"], age=[1]), samples("b", cell_type=["a"])
    with pytest.raises(InputError, match=r"b has no obs column 'age', which --where"):
        convert(*sources, where="age > 0")


def test_where_on_a_measured_column_names_the_option_for_it(convert):
    with pytest.raises(InputError, match="use --min-genes"):
        convert(samples(cell_type=["a"]), where="_n_genes > 0")


def test_each_matrix_filter_counts_what_the_ones_before_it_left(convert):
    # The last gene is mitochondrial.
    matrix = [[0, 0, 5], [1, 0, 8], [7, 0, 3], [6, 0, 4], [15, 5, 0]]
    source = cells(matrix, cell_type=list("aaaaa"))
    shards = convert(source, min_genes=2, min_counts=10, max_mito=0.3)
    assert provenance(shards)["dropped"] == {"min_genes": 1, "min_counts": 1, "max_mito": 1}
    assert shards.obs["_total_counts"].to_dict() == {"c2": 10, "c4": 20}


def test_class_filters_and_splits_follow_the_matrix_filters(convert):
    rows = np.arange(52)
    source = cells(np.outer(rows * (rows % 2), [1, 0, 0]), cell_type=sized(a=40, b=12))
    shards = convert(source, min_genes=1, min_class_size=10, max_per_class=20, val=0.25)
    assert class_names(shards) == ["a"] * 20
    assert split_names(shards).count("val") == 5
    dropped = {"min_genes": 26, "min_class_size": 6, "max_per_class": 0}
    assert provenance(shards)["dropped"] == dropped


def test_class_filters_save_temporary_space_unless_they_must_wait_for_the_matrix(convert):
    source, options = (
        cells(cell_type=sized(a=900, b=200)),
        {"min_class_size": 300, "max_per_class": 400},
    )
    assert preview(source, **options)["samples"] == len(convert(source, **options)) == 400
    everything, filtered, waiting = (
        preview(source, **given)["estimate"]["spill"]
        for given in ({}, options, {**options, "min_genes": 1})
    )
    assert waiting == everything
    assert filtered == pytest.approx(everything * 400 / 1100, rel=0.01)


def test_class_filters_leave_samples_without_a_label(convert):
    source = samples(cell_type=sized(a=9, b=2, unknown=7))
    shards = convert(source, min_class_size=8, max_per_class=3)
    assert class_names(shards) == ["a"] * 3 + [None] * 7


def test_max_per_class_draws_from_all_inputs_by_the_seed(convert):
    sources = [samples(name, cell_type=["a"] * 500) for name in "xy"]
    first, again, other = (convert(*sources, max_per_class=200, seed=s).obs for s in (0, 0, 1))
    assert first.equals(again)
    assert not first.equals(other)
    assert 75 < (first["_source"] == "x").sum() < 125


def test_keeping_nothing_is_an_error_that_names_the_filters(convert):
    with pytest.raises(InputError, match="--where dropped 1, --min-class-size dropped 1"):
        convert(samples(cell_type=["a", "b"]), where="cell_type == 'a'", min_class_size=2)


def test_matrix_filters_are_refused_for_other_samples(convert):
    with pytest.raises(InputError, match="--min-counts filters cells"):
        convert(Rows(table(cell_type=["a"])), min_counts=1)


def test_max_mito_names_the_inputs_without_a_mitochondrial_gene(convert):
    without = cells(genes=("CD4", "CD8A"), cell_type=["a"])
    with pytest.raises(InputError, match="would drop nothing"):
        convert(without, max_mito=0.2)
    with pytest.warns(ShardifyWarning, match="'AnnData 2' is known to be mitochondrial"):
        convert(cells(cell_type=["a"]), without, max_mito=0.2)


def test_thresholds_for_counts_warn_on_other_values(convert):
    with pytest.warns(ShardifyWarning, match="not counts.* --min-counts and --max-mito"):
        convert(cells([[4.5, 3.5, 0.5]], n=[1]), no_label=True, min_counts=5, max_mito=0.2)
