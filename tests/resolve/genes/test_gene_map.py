"""`--gene-map`: synonyms and orthologs meet, and their counts are summed."""

import anndata
import numpy as np
import pandas as pd
import pytest

import shardify
from shardify import InputError, ShardifyWarning

pytestmark = pytest.mark.filterwarnings("ignore:.*(which are summed|not measured in every)")

H1, H2, H3 = (f"ENSG{n:011}" for n in (1, 2, 3))
M1, M2, M3 = (f"ENSMUSG{n:011}" for n in (1, 2, 3))


def cell(counts, **var):
    obs = pd.DataFrame(index=[f"cell{sum(counts.values())}"])
    return anndata.AnnData(np.array([[*counts.values()]], "f4"), obs, pd.DataFrame(var, [*counts]))


@pytest.fixture
def convert(tmp_path):
    def run(inputs, table=None, **options):
        """Return each cell's counts by gene."""
        if table is not None:
            (tmp_path / "map.csv").write_text(table)
            options["gene_map"] = tmp_path / "map.csv"
        shards = shardify.convert(inputs, tmp_path / "out", no_label=True, quiet=True, **options)
        (batch,) = shardify.wds_loader(shards, shuffle=False, batch_size=9)
        rows = batch["x"][batch["index"].argsort()].tolist()
        return [{g: n for g, n in zip(shards.var.index, row, strict=True) if n} for row in rows]

    return run


@pytest.mark.parametrize(
    "table",
    ["A,B\nD,B\n", "new;old\nB;A\nB;D\n;C\n", "alias\tsymbol\nA\tB\nD\tB\nD\tB\nZ\tX\nZ\tY\n"],
)
def test_genes_that_meet_are_summed(convert, table):
    inputs = [cell({"A": 1, "B": 2, "C": 4}), cell({"C": 8, "D": 16})]
    assert convert(inputs, table) == [{"B": 3, "C": 4}, {"B": 16, "C": 8}]


def test_each_gene_is_mapped_once(convert):
    assert convert(cell({"A": 1, "B": 2}), "A,B\nB,C\n") == [{"B": 1, "C": 2}]


def test_orthologs_meet_by_id_whatever_the_version(convert):
    inputs = [cell({f"{M1}.4": 1, M2: 2, M3: 4}), cell({H1: 8, H2: 16, H3: 32})]
    found = convert(inputs, f"{M1},{H1}.9\n{M2}.1,{H2}\n", genes="intersection")
    assert found == [{H1: 1, H2: 2}, {H1: 8, H2: 16}]


def test_orthologs_meet_by_symbol_though_both_have_ids(convert):
    mouse = cell({M1: 1, M2: 2}, gene_name=["Cd4", "C3"])
    human = cell({H1: 4, H2: 8}, gene_name=["CD4", "C3"])
    assert convert([mouse, human], "Cd4,CD4\nC3,C3\n") == [{H1: 1, "C3": 2}, {H1: 4, "C3": 8}]


def test_an_id_in_a_var_column_is_mapped(convert):
    inputs = [cell({"Cd4": 1, "C3": 2}, gene_ids=[M1, M2]), cell({H1: 4, H2: 8})]
    assert convert(inputs, f"{M1},{H1}\n{M2},{H2}\n") == [{H1: 1, H2: 2}, {H1: 4, H2: 8}]


def test_a_new_symbol_leaves_a_gene_its_id(convert):
    inputs = [cell({H1: 1, H2: 2}, gene_name=["MARCH1", "CD4"]), cell({"MARCHF1": 4, "CD4": 8})]
    assert convert(inputs, "MARCH1,MARCHF1\nCD4,CD4\n") == [{H1: 1, H2: 2}, {H1: 4, H2: 8}]


def test_a_gene_with_two_new_ids_is_refused(convert):
    with pytest.raises(InputError, match="several new ids for 'A'"):
        convert(cell({"A": 1}), "A,B\nA,C\n")


def test_a_map_of_no_gene_is_reported(convert):
    with pytest.warns(ShardifyWarning, match="maps 0 of the inputs' 1 gene"):
        convert(cell({"A": 1}), "B,A\n")


def test_an_append_inherits_the_map_even_when_it_has_gone(convert, tmp_path):
    convert(cell({"Cd4": 1, "Cd8a": 2}, gene_ids=[M1, M2]), "Cd4,CD4\nCd8a,CD8A\nCd3e,CD3E\n")
    convert(cell({H1: 4, H2: 8}, gene_name=["CD4", "CD8A"]), append=True)
    (tmp_path / "map.csv").unlink()
    found = convert(cell({"Cd4": 16, "Cd3e": 32}), append=True)
    assert found == [{"CD4": 1, "CD8A": 2}, {"CD4": 4, "CD8A": 8}, {"CD4": 16, "CD3E": 32}]


def test_inspect_counts_the_mapped_genes(tmp_path):
    (path := tmp_path / "map.csv").write_text("A,B\n")
    found = shardify.preview(cell({"A": 1, "C": 2}), gene_map=path, no_label=True)
    assert found["gene_map"] == {"file": str(path), "mapped": 1, "genes": 2}


@pytest.mark.parametrize("blank", ["-", ".", "N/A", "#N/A", "NULL"])
def test_a_placeholder_is_not_a_new_id(convert, blank):
    table = f"old,new\nA,{blank}\nB,{blank}\nC,920.0\n"
    assert convert(cell({"A": 1, "B": 2, "C": 4}), table) == [{"A": 1, "B": 2, "920": 4}]


def test_a_mitochondrial_gene_stays_one_under_its_new_id(convert):
    inputs = [cell({"MT-CO1": 1, "ACTB": 9}), cell({"MT-CO1": 8, "ACTB": 4})]
    kept = convert(inputs, "old,new\nMT-CO1,4512\n", max_mito=0.2)
    assert kept == [{"4512": 1, "ACTB": 9}]
