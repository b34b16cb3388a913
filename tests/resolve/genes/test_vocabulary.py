import io
import json
import logging
import warnings

import anndata
import numpy as np
import pandas as pd
import pytest
from gene_sources import (
    GeneSource,
    cells,
    columns_of,
    converted,
    human,
    mouse,
    resolve,
)

from shardify import InputError, ShardifyWarning
from shardify._resolve.genes.vocabulary import resolve_genes
from shardify._resolve.options import GeneOptions
from shardify._resolve.outcome import GENE, MITOCHONDRIAL
from shardify._sources.discover import discover
from shardify._sources.options import ReadOptions
from shardify._tables.frames import read_frame, write_frame

pytestmark = pytest.mark.filterwarnings("error")


def names(prefix, numbers):
    return [f"{prefix}{number}" for number in numbers]


def targets(vocabulary, source=0, field="x"):
    return vocabulary.maps[source][field].targets.tolist()


def real(shared_data, *files):
    return discover(
        [shared_data / "h5ad" / f"{name}.h5ad" for name in files], ReadOptions()
    ).sources


@pytest.mark.parametrize(
    "name", ["mouse_cellxgene", "cas_no_obs", "small_perturbations", "soma_empty_cells", "scp1884"]
)
def test_one_real_input_keeps_its_order_and_its_var(shared_data, name):
    with warnings.catch_warnings(action="ignore"):
        own = anndata.read_h5ad(shared_data / "h5ad" / f"{name}.h5ad").var
    vocabulary = resolve(*real(shared_data, name))
    var = vocabulary.var
    assert targets(vocabulary) == list(range(len(own)))
    pd.testing.assert_frame_equal(
        var[own.columns].reset_index(drop=True), own.reset_index(drop=True), check_column_type=False
    )
    assert list(var.get("_name", var.index)) == list(own.index)
    assert vocabulary.panels.all()
    json.dumps(vocabulary.findings)


def test_real_files_of_ids_and_of_symbols_meet_through_the_symbols(shared_data):
    with pytest.warns(ShardifyWarning, match="each name several genes"):
        vocabulary = resolve(*real(shared_data, "zheng68k", "cas_no_obs"))
    own = anndata.read_h5ad(shared_data / "h5ad/zheng68k.h5ad").var_names
    assert vocabulary.var["symbol"].iloc[targets(vocabulary)].tolist() == list(own)
    assert vocabulary.panels[:, vocabulary.var.index.get_loc("ENSG00000188976")].all()


@pytest.mark.parametrize("seed", range(25))
def test_every_column_goes_to_its_own_gene_under_any_selection(seed):
    rng = np.random.default_rng(seed)
    lists = [human([*range(10), *rng.integers(10, 40, rng.integers(30))]) for _ in range(4)]
    lists = [rng.permutation(ids).tolist() for ids in lists]
    lists.append(lists[0])
    sources = [GeneSource([f"{i}.{rng.integers(1, 3)}" for i in ids]) for ids in lists]
    which, least = [(None, 1), ("intersection", 5), (0.6, 3), ("40%", 2), (1, 5)][seed % 5]
    with warnings.catch_warnings(action="ignore", category=ShardifyWarning):
        vocabulary = resolve(*sources, genes=which)

    seen = dict.fromkeys(gene for ids in lists for gene in ids)
    expected = [gene for gene in seen if sum(gene in ids for ids in lists) >= least]
    assert list(vocabulary.var.index) == expected
    for k, ids in enumerate(lists):
        assert targets(vocabulary, k) == [expected.index(i) if i in expected else -1 for i in ids]
        assert (vocabulary.maps[k]["x"].flags == GENE).all()
        panel = vocabulary.panels[vocabulary.source_panels[k]]
        assert panel.tolist() == [gene in ids for gene in expected]
    assert vocabulary.maps[0]["x"] is vocabulary.maps[4]["x"]
    assert len(np.unique(vocabulary.panels, axis=0)) == len(vocabulary.panels)
    assert {source.calls for source in sources} == {1}


def test_duplicates_are_summed_and_reported_once():
    ids = ["ENSG00000002586.20", "Tex19.1", "Tex19.2", "ENSG00000002586.20_PAR_Y", "Tex19.1"]
    with pytest.warns(ShardifyWarning, match="2 genes have several columns") as caught:
        vocabulary = resolve(*(GeneSource(ids, name=f"{k}.h5ad") for k in range(30)))
    assert len(caught) == 1
    assert targets(vocabulary) == [0, 1, 2, 0, 1]
    assert vocabulary.findings["genes_summed"]["examples"] == ["ENSG00000002586", "Tex19.1"]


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
def test_a_poor_overlap_stops_the_run_with_examples_from_both_sides(tmp_path, other):
    sources = cells(human(range(30))), cells(other)
    with pytest.raises(
        InputError, match=rf"AnnData 2 has '{other[0]}'.*AnnData 1 has 'ENSG.*--genes"
    ):
        converted(tmp_path, *sources)
    assert len(converted(tmp_path, *sources, genes="union").var) > 40


def test_small_panels_need_only_overlap_the_whole_transcriptome():
    sources = [GeneSource(human(range(*span))) for span in ((0, 5), (5, 10), (0, 500))]
    assert resolve(*sources).panels.sum(axis=1).tolist() == [5, 5, 500]


def test_stated_organisms_share_a_vocabulary_and_intersect_apart():
    sources = [GeneSource(ids) for ids in (human(range(4)), mouse(range(3)), human(range(1, 5)))]
    options = GeneOptions(genes="intersection")
    var = resolve_genes(sources, ["NCBITaxon:9606", "mouse", None], options, None, frozen=False).var
    assert list(var.index) == [*human(range(1, 4)), *mouse(range(3))]
    assert var["organism"].tolist() == ["Homo sapiens"] * 3 + ["Mus musculus"] * 3


def test_an_input_of_symbols_is_of_the_organism_that_most_of_them_match(tmp_path):
    known = cells(human(range(3)), "ABC", organism="human")
    var = converted(tmp_path, known, cells(mouse([1]), organism="mouse"), cells("ABZ")).var
    assert var.loc["Z", "organism"] == "Homo sapiens"


def test_a_feature_with_a_blank_id_goes_by_its_name():
    source = GeneSource("ABC")
    source._genes.ids[:2] = None, ""
    assert list(resolve(source).var.index) == ["A", "B", "C"]


def test_one_symbol_in_two_organisms_is_two_genes(tmp_path):
    sources = [cells(["C3", "F8"], organism=name) for name in ("Homo sapiens", "Mus musculus")]
    first = converted(tmp_path, *sources)
    assert list(first.var.index) == ["C3", "F8", "C3 (Mus musculus)", "F8 (Mus musculus)"]
    later = cells(["C3", "F8"], organism="Mus musculus")
    assert columns_of(converted(tmp_path, later, append=True)) == [0, 1, 2, 3, 2, 3]


def test_antibodies_peaks_and_spike_ins_are_columns_but_not_genes(caplog):
    ids = ["CD4", "MT-CO1", "CD4", "ERCC-00002", "chr1:1000-2000", "ERCC1"]
    types = ["Gene Expression"] * 2 + ["Antibody Capture"] + ["Gene Expression"] * 3
    source = GeneSource(ids, feature_types=types)
    with caplog.at_level(logging.INFO, "shardify"):
        vocabulary = resolve(source)
    assert vocabulary.var.index[2] == "CD4 (Antibody Capture)"
    assert vocabulary.var["is_gene"].tolist() == [True, True, False, False, False, True]
    assert vocabulary.maps[0]["x"].flags.tolist() == [GENE, GENE | MITOCHONDRIAL, 0, 0, 0, GENE]
    assert "Antibody Capture (1), spike-in (1), Peaks (1)" in caplog.text
    assert targets(resolve(source, after=vocabulary)) == list(range(6))


def test_biotypes_are_genes(tmp_path):
    source = cells("ABC", feature_type=["protein_coding", "lncRNA", None])
    assert converted(tmp_path, source).var["is_gene"].all()


@pytest.mark.parametrize("organism", ["homo_sapiens", "mus_musculus"])
def test_mitochondrial_genes_are_known_from_ids_alone_and_from_symbols_alone(shared_data, organism):
    table = pd.read_csv(shared_data / f"genes/gene_coordinates_{organism}.csv.gz")
    table = table.drop_duplicates("gene_name")
    for column in ("gene_id", "gene_name"):
        vocabulary = resolve(GeneSource(table[column]))
        assert vocabulary.var["mito"].tolist() == (table["chrom"] == "chrM").tolist()
        assert vocabulary.knows_mito == (True,)
    assert resolve(GeneSource(["A", "MTOR", "MT1A"])).knows_mito == (False,)


def test_ribosomal_and_haemoglobin_flags_leave_out_genes_with_similar_names(tmp_path):
    ribo, hb = ["RPL13A", "Rps4x", "RPLP0", "RPSA"], ["HBB", "HBA1", "Hbb-bs", "Hba-a1"]
    var = converted(
        tmp_path, cells([*ribo, *hb, "RPS6KA1", "RPL13AP5", "HBEGF", "HBP1", "HBS1L"])
    ).var
    assert (list(var.index[var["ribo"]]), list(var.index[var["hb"]])) == (ribo, hb)


def test_a_gene_that_is_left_out_still_counts_towards_the_totals():
    sources = GeneSource(["A", "B", "MT-ND1"]), GeneSource(["A", "B"])
    columns = resolve(*sources, genes="intersection").maps[0]["x"]
    assert (columns.targets[2], columns.flags[2]) == (-1, GENE | MITOCHONDRIAL)


def test_an_inputs_column_of_one_of_our_names_is_kept_under_another(tmp_path, caplog):
    source = cells("AB", symbol=["A", "B"], mito=[0.5, 0.1], position_bin=[7, 8])
    with caplog.at_level(logging.INFO, "shardify"):
        var = converted(tmp_path, source).var
    assert list(var.columns[:3]) == ["symbol", "mito_input", "position_bin_input"]
    assert (var["mito_input"].tolist(), var["mito"].tolist()) == ([0.5, 0.1], [False, False])
    assert "'mito_input'" in caplog.text


def test_each_var_column_comes_from_the_first_input_that_has_it():
    first = GeneSource("AB", length=[1, 2])
    second = GeneSource("BCA", length=[20, 30, 10], kind=pd.Categorical(list("bca")))
    var = resolve(first, second, GeneSource("ABD")).var
    assert var["length"].tolist() == [1, 2, 30, pd.NA]
    assert var["kind"].tolist()[:3] == ["a", "b", "c"]
    file = io.BytesIO()
    write_frame(var, file)
    assert read_frame(file)["length"].equals(var["length"])


def test_a_layer_with_its_own_columns_gets_its_own_map():
    layers = {"spliced": np.array(["C", "A", "Z"], object)}
    with pytest.warns(ShardifyWarning, match="left out of 'spliced'"):
        vocabulary = resolve(GeneSource("ABC", layers=layers))
    assert targets(vocabulary, field="spliced") == [2, 0, -1]


def test_appending_keeps_old_rows_and_puts_new_genes_after_them():
    old = resolve(GeneSource(human([3, 1, 2]), "CAB", length=[3, 1, 2]))
    source = GeneSource(human([4, 2, 1]), ["D", "B2", "A"], length=[4, 9, 9])
    new = resolve(source, after=old)
    pd.testing.assert_frame_equal(new.var.iloc[:3], old.var)
    assert new.var.loc[human([4])[0], ["length", "symbol"]].tolist() == [4, "D"]
    assert targets(new) == [3, 2, 1]
    assert new.panels.tolist() == [[False, True, True, True]]


@pytest.mark.parametrize("which", ["intersection", 0.5, "a file that has since gone.txt"])
def test_appending_to_a_fixed_vocabulary_adds_no_gene(which):
    old = resolve(GeneSource("ABC"))
    new = resolve(GeneSource("DCBA"), after=old, genes=which)
    pd.testing.assert_frame_equal(new.var, old.var)
    assert targets(new) == [-1, 2, 1, 0]


def test_appending_unrelated_genes_is_refused(tmp_path):
    converted(tmp_path, cells("ABC"))
    with pytest.raises(InputError, match="of the shard set"):
        converted(tmp_path, cells("XYZ"), append=True)


def test_like_aligns_by_id_or_by_symbol_and_reports_what_is_missing():
    model = resolve(GeneSource(human(range(4)), "ABCD"))
    for source in (GeneSource(human([2, 9, 0, 1])), GeneSource("CXAB")):
        with pytest.warns(ShardifyWarning, match="1 of the 4 genes of model/ is in no input"):
            aligned = resolve(source, like=model)
        assert aligned.var is model.var
        assert targets(aligned) == [2, -1, 0, 1]
        assert aligned.panels.tolist() == [[True, True, True, False]]
    by_symbol = resolve(GeneSource("AB"))
    assert targets(resolve(GeneSource(human([5, 6]), "BA"), like=by_symbol)) == [1, 0]


def test_like_refuses_another_organism_even_with_the_same_symbols(tmp_path):
    model = converted(tmp_path / "model", cells(human(range(4)), "ABCD"))
    with pytest.raises(InputError, match="only 0 are among the 4"):
        converted(tmp_path, cells(mouse(range(4)), "ABCD", organism="mouse"), like=model.path)


def test_sources_without_genes_have_no_vocabulary_or_no_maps():
    images = GeneSource("")
    images.genes = lambda: None
    assert resolve(images) is None
    mixed = resolve(images, GeneSource("AB"))
    assert (mixed.maps[0], mixed.values, mixed.matrices) == ({}, (None, "counts"), (None, "X"))
    assert mixed.panels[list(mixed.source_panels)].tolist() == [[False, False], [True, True]]


@pytest.mark.parametrize("which", ["0", "2000", "nan", "intersect", "missing.txt"])
def test_a_value_of_genes_that_is_no_keyword_share_or_file_is_refused(tmp_path, which):
    with pytest.raises(InputError, match="is not a file, 'union', 'intersection', or a share"):
        converted(tmp_path, cells("AB"), genes=which)
