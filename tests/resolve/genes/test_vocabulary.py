import logging
import warnings

import numpy as np
import pandas as pd
import pytest
from gene_sources import cells, columns_of, converted, human, measured_in, mouse

from shardify import InputError, ShardifyWarning, wds_loader

pytestmark = pytest.mark.filterwarnings("error")


def names(prefix, numbers):
    return [f"{prefix}{number}" for number in numbers]


def test_two_ids_with_one_symbol_stay_two_genes_and_the_bare_symbol_joins_neither(tmp_path):
    with_ids = cells(human(range(4)), ["CD99", "CD99", "A", "B"])
    with pytest.warns(ShardifyWarning, match="'CD99'"):
        shards = converted(tmp_path, cells(["B", "CD99", "A"]), with_ids)
    assert list(shards.var.index) == [*human([3]), "CD99", *human([2, 0, 1])]
    assert columns_of(shards) == [0, 1, 2, 3, 4, 2, 0]


@pytest.mark.parametrize(
    "other",
    [names("GENE", range(20)), mouse(range(20)), [*names("GENE", range(11)), *human(range(9))]],
    ids=["symbols", "mouse", "symbols, of which many are ids"],
)
@pytest.mark.slow
def test_a_poor_overlap_stops_the_run_with_examples_from_both_sides(tmp_path, other):
    sources = cells(human(range(30))), cells(other)
    with pytest.raises(
        InputError, match=rf"AnnData 2 has '{other[0]}'.*AnnData 1 has 'ENSG.*--genes"
    ):
        converted(tmp_path, *sources)
    assert len(converted(tmp_path, *sources, genes="union").var) > 40


def test_small_panels_need_only_overlap_the_whole_transcriptome(tmp_path):
    sources = [cells(human(range(*span)))[:1].copy() for span in ((0, 5), (5, 10), (0, 500))]
    assert np.sum(measured_in(converted(tmp_path, *sources)), axis=1).tolist() == [5, 5, 500]


def test_stated_organisms_share_a_vocabulary_and_intersect_apart(tmp_path):
    sources = [cells(ids) for ids in (human(range(4)), mouse(range(3)), human(range(1, 5)))]
    sources[0].obs["organism"], sources[1].obs["organism"] = "NCBITaxon:9606", "mouse"
    var = converted(tmp_path, *sources, genes="intersection").var
    assert list(var.index) == [*human(range(1, 4)), *mouse(range(3))]
    assert var["organism"].tolist() == ["Homo sapiens"] * 3 + ["Mus musculus"] * 3


def test_an_input_of_symbols_is_of_the_organism_that_most_of_them_match(tmp_path):
    known = cells(human(range(3)), "ABC", organism="human")
    var = converted(tmp_path, known, cells(mouse([1]), organism="mouse"), cells("ABZ")).var
    assert var.loc["Z", "organism"] == "Homo sapiens"


def test_one_symbol_in_two_organisms_is_two_genes(tmp_path):
    sources = [cells(["C3", "F8"], organism=name) for name in ("Homo sapiens", "Mus musculus")]
    first = converted(tmp_path, *sources)
    assert list(first.var.index) == ["C3", "F8", "C3 (Mus musculus)", "F8 (Mus musculus)"]
    later = cells(["C3", "F8"], organism="Mus musculus")
    assert columns_of(converted(tmp_path, later, append=True)) == [0, 1, 2, 3, 2, 3]


def test_biotypes_are_genes(tmp_path):
    source = cells("ABC", feature_type=["protein_coding", "lncRNA", None])
    assert converted(tmp_path, source).var["is_gene"].all()


def test_ribosomal_and_haemoglobin_flags_leave_out_genes_with_similar_names(tmp_path):
    ribo, hb = ["RPL13A", "Rps4x", "RPLP0", "RPSA"], ["HBB", "HBA1", "Hbb-bs", "Hba-a1"]
    var = converted(
        tmp_path, cells([*ribo, *hb, "RPS6KA1", "RPL13AP5", "HBEGF", "HBP1", "HBS1L"])
    ).var
    assert (list(var.index[var["ribo"]]), list(var.index[var["hb"]])) == (ribo, hb)


def test_an_inputs_column_of_one_of_our_names_is_kept_under_another(tmp_path, caplog):
    source = cells("AB", symbol=["A", "B"], mito=[0.5, 0.1], position_bin=[7, 8])
    with caplog.at_level(logging.INFO, "shardify"):
        var = converted(tmp_path, source).var
    assert list(var.columns[:3]) == ["symbol", "mito_input", "position_bin_input"]
    assert (var["mito_input"].tolist(), var["mito"].tolist()) == ([0.5, 0.1], [False, False])
    assert "'mito_input'" in caplog.text


def test_each_var_column_comes_from_the_first_input_that_has_it(tmp_path):
    first = cells("AB", length=[1, 2])
    second = cells("BCA", length=[20, 30, 10], kind=pd.Categorical(list("bca")))
    var = converted(tmp_path, first, second, cells("ABD")).var
    assert var["length"].tolist() == [1, 2, 30, pd.NA]
    assert var["kind"].tolist()[:3] == ["a", "b", "c"]
    assert var["length"].dtype == "Int64"


def test_appending_keeps_old_rows_and_puts_new_genes_after_them(tmp_path):
    old = converted(tmp_path, cells(human([3, 1, 2]), "CAB", length=[3, 1, 2]))
    source = cells(human([4, 2, 1]), ["D", "B2", "A"], length=[4, 9, 9])
    new = converted(tmp_path, source, append=True)
    pd.testing.assert_frame_equal(new.var.iloc[:3], old.var)
    assert new.var.loc[human([4])[0], ["length", "symbol"]].tolist() == [4, "D"]
    assert columns_of(new) == [0, 1, 2, 3, 2, 1]
    assert measured_in(new)[3:] == [[False, True, True, True]] * 3


def test_appending_unrelated_genes_is_refused(tmp_path):
    converted(tmp_path, cells("ABC"))
    with pytest.raises(InputError, match="of the shard set"):
        converted(tmp_path, cells("XYZ"), append=True)


def test_like_refuses_another_organism_even_with_the_same_symbols(tmp_path):
    model = converted(tmp_path / "model", cells(human(range(4)), "ABCD"))
    with pytest.raises(InputError, match="only 0 are among the 4"):
        converted(tmp_path, cells(mouse(range(4)), "ABCD", organism="mouse"), like=model.path)


@pytest.mark.parametrize("which", ["0", "2000", "nan", "intersect", "missing.txt"])
def test_a_value_of_genes_that_is_no_keyword_share_or_file_is_refused(tmp_path, which):
    with pytest.raises(InputError, match="is not a file, 'union', 'intersection', or a share"):
        converted(tmp_path, cells("AB"), genes=which)


@pytest.mark.parametrize("how", ["append", "merge", "list"])
def test_an_id_that_was_matched_by_symbol_finds_its_gene_under_a_new_symbol(tmp_path, how):
    warnings.filterwarnings("ignore", ".* not measured")
    symbols, with_ids = cells(["CD4", "MARCH1", "CD8A"]), cells(human([1, 2]), ["CD4", "MARCH1"])
    if how == "list":
        (tmp_path / "genes.txt").write_text("CD4\nMARCH1\nCD8A\n")
        converted(tmp_path, symbols, with_ids, genes=tmp_path / "genes.txt")
    elif how == "merge":
        converted(tmp_path, converted(tmp_path, symbols), with_ids, overwrite=True)
    else:
        converted(tmp_path, symbols)
        converted(tmp_path, with_ids, append=True)
    for names in (["MARCHF1", "CD8A"], ["MARCHF1", "LEU2"]):
        shards = converted(tmp_path, cells(human([2, 3]), names), append=True)
    assert shards.var.index.tolist() == ["CD4", "MARCH1", "CD8A"]
    assert columns_of(shards) == [0, 1, 2, 0, 1, 1, 2, 1, 2]
    assert wds_loader(shards, genes=human([3, 1])).var.index.tolist() == ["CD8A", "CD4"]


def test_a_symbol_that_was_matched_to_two_ids_takes_neither(tmp_path):
    converted(tmp_path, cells(["CD4", "CD99"]))
    inputs = [cells(human([1, number]), ["CD4", "CD99"]) for number in (2, 3)]
    ids = converted(tmp_path, *inputs, append=True).var["_gene_id"]
    assert ids.dropna().to_dict() == {"CD4": human([1])[0]}
