"""The maps, flags and panels that the vocabulary hands to the writer."""

import json
import logging
import warnings

import anndata
import numpy as np
import pandas as pd
import pytest
from gene_sources import human

from shardify import Field, Schema, ShardifyWarning, Source
from shardify._resolve.genes.vocabulary import resolve_genes
from shardify._resolve.options import GeneOptions
from shardify._resolve.outcome import GENE, MITOCHONDRIAL
from shardify._sources.base import Genes
from shardify._sources.discover import discover
from shardify._sources.options import ReadOptions

pytestmark = pytest.mark.filterwarnings("error")


class GeneSource(Source):
    def __init__(self, ids, symbols=None, *, name="a.h5ad", organism=None, layers=None, **var):
        self._name, self.calls = name, 0
        self._genes = Genes(
            var=pd.DataFrame(var, index=pd.Index(list(ids), dtype=str)),
            ids=np.array(list(ids), object),
            symbols=None if symbols is None else np.array(list(symbols), object),
            organism=organism,
            values="counts",
            matrix="X",
            columns=layers or {},
        )

    @property
    def name(self):
        return self._name

    def fields(self):
        return [Field(name, "sparse", "float32") for name in ("x", *self._genes.columns)]

    def obs(self):
        return pd.DataFrame()

    def read(self, start, stop, workspace):
        return iter(())

    def genes(self):
        self.calls += 1
        return self._genes


def resolve(*sources, after=None, like=None, **options):
    """The vocabulary of these sources: new, appended `after` another, or `like` it."""
    earlier = after or like
    schema = earlier and Schema((), (), (), "counts", earlier.var, {}, {})
    organisms = [None] * len(sources)
    options |= {"like": "model/"} if like else {}
    return resolve_genes(sources, organisms, GeneOptions(**options), schema, frozen=bool(like))


def targets(vocabulary, source=0, field="x"):
    return vocabulary.maps[source][field].targets.tolist()


def real(shared_data, *files):
    return discover(
        [shared_data / "h5ad" / f"{name}.h5ad" for name in files], ReadOptions()
    ).sources


@pytest.mark.parametrize(
    "name", ["mouse_cellxgene", "cas_no_obs", "small_perturbations", "soma_empty_cells", "scp1884"]
)
@pytest.mark.slow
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


@pytest.mark.slow
def test_real_files_of_ids_and_of_symbols_meet_through_the_symbols(shared_data):
    with pytest.warns(ShardifyWarning, match="each name several genes"):
        vocabulary = resolve(*real(shared_data, "zheng68k", "cas_no_obs"))
    own = anndata.read_h5ad(shared_data / "h5ad/zheng68k.h5ad").var_names
    assert vocabulary.var["symbol"].iloc[targets(vocabulary)].tolist() == list(own)
    assert vocabulary.panels[:, vocabulary.var.index.get_loc("ENSG00000188976")].all()


@pytest.mark.parametrize("seed", range(25))
@pytest.mark.slow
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


def test_a_feature_with_a_blank_id_goes_by_its_name():
    source = GeneSource("ABC")
    source._genes.ids[:2] = None, ""
    assert list(resolve(source).var.index) == ["A", "B", "C"]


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


@pytest.mark.parametrize("organism", ["homo_sapiens", "mus_musculus"])
@pytest.mark.slow
def test_mitochondrial_genes_are_known_from_ids_alone_and_from_symbols_alone(shared_data, organism):
    table = pd.read_csv(shared_data / f"genes/gene_coordinates_{organism}.csv.gz")
    table = table.drop_duplicates("gene_name")
    for column in ("gene_id", "gene_name"):
        vocabulary = resolve(GeneSource(table[column]))
        assert vocabulary.var["mito"].tolist() == (table["chrom"] == "chrM").tolist()
        assert vocabulary.knows_mito == (True,)
    assert resolve(GeneSource(["A", "MTOR", "MT1A"])).knows_mito == (False,)


def test_a_gene_that_is_left_out_still_counts_towards_the_totals():
    sources = GeneSource(["A", "B", "MT-ND1"]), GeneSource(["A", "B"])
    columns = resolve(*sources, genes="intersection").maps[0]["x"]
    assert (columns.targets[2], columns.flags[2]) == (-1, GENE | MITOCHONDRIAL)


def test_a_layer_with_its_own_columns_gets_its_own_map():
    layers = {"spliced": np.array(["C", "A", "Z"], object)}
    with pytest.warns(ShardifyWarning, match="left out of 'spliced'"):
        vocabulary = resolve(GeneSource("ABC", layers=layers))
    assert targets(vocabulary, field="spliced") == [2, 0, -1]


@pytest.mark.parametrize("which", ["intersection", 0.5, "a file that has since gone.txt"])
def test_appending_to_a_fixed_vocabulary_adds_no_gene(which):
    old = resolve(GeneSource("ABC"))
    new = resolve(GeneSource("DCBA"), after=old, genes=which)
    pd.testing.assert_frame_equal(new.var, old.var)
    assert targets(new) == [-1, 2, 1, 0]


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


def test_sources_without_genes_have_no_vocabulary_or_no_maps():
    images = GeneSource("")
    images.genes = lambda: None
    assert resolve(images) is None
    mixed = resolve(images, GeneSource("AB"))
    assert (mixed.maps[0], mixed.values, mixed.matrices) == ({}, (None, "counts"), (None, "X"))
    assert mixed.panels[list(mixed.source_panels)].tolist() == [[False, False], [True, True]]


def test_a_listed_gene_that_no_input_has_keeps_its_place_unmeasured(tmp_path):
    source = GeneSource(human([1, 2, 4]), ["A", "B", "MT-ND1"])
    (path := tmp_path / "genes").write_text("B\nZ\nA\n")
    with pytest.warns(ShardifyWarning, match="1 of the 3 genes of .*genes is in no input.*'Z'"):
        vocabulary = resolve(source, genes=str(path))
    assert list(vocabulary.var.index) == ["B", "Z", "A"]
    assert vocabulary.maps[0]["x"].targets.tolist() == [2, 0, -1]
    assert vocabulary.panels.tolist() == [[True, False, True]]
    assert vocabulary.knows_mito == (True,)


def test_an_annotation_tells_symbols_and_mitochondrial_genes_even_for_dropped_genes(tmp_path):
    ids = ["ENSSSCG00000000001", "ENSSSCG00000000002"]
    (path := tmp_path / "pig.csv").write_text(
        f"gene_id,gene_name,chrom,start,end,strand\n{ids[0]},RPL3,5,1,11,+\n{ids[1]},ND1,MT,2,12,+\n"
    )
    sources = GeneSource(ids), GeneSource(ids[:1])
    vocabulary = resolve(*sources, gene_positions=path, genes="intersection")
    assert vocabulary.var[["symbol", "ribo"]].values.tolist() == [["RPL3", True]]
    assert vocabulary.maps[0]["x"].flags.tolist() == [GENE, GENE | MITOCHONDRIAL]
    assert vocabulary.knows_mito == (True, False)
