import shutil

import anndata
import numpy as np
import pandas as pd
import pytest
from gene_sources import cells, converted, findings_of, human, mouse

from shardify import InputError, ShardifyWarning

pytestmark = pytest.mark.filterwarnings("error")


def annotation(path, *rows):
    columns = ["gene_id", "gene_name", "chrom", "start"]
    table = pd.DataFrame(rows, columns=columns)
    table.assign(end=table["start"] + 10, strand="+").to_csv(path, index=False)
    return path


@pytest.mark.slow
def test_bins_of_a_real_file_equal_a_plain_pandas_computation(tmp_path, shared_data):
    file = shared_data / "h5ad/mouse_cellxgene.h5ad"
    path = shared_data / "genes/gene_coordinates_mus_musculus.csv.gz"
    var = converted(tmp_path, file, gene_positions=path).var

    table = pd.read_csv(path)
    table.index = [name.partition(".")[0] for name in table["gene_id"]]
    ids = anndata.read_h5ad(file).var["ensembl_id"]
    genes = table.loc[ids[ids.isin(table.index)]].sort_values(["chrom", "start"])
    opens = (genes["chrom"] != genes["chrom"].shift()) | (genes["start"].diff() > 10_000)
    ours = var.loc[genes.index]
    assert ours["position_bin"].tolist() == (opens.cumsum() - 1).tolist()
    assert ours["genomic_order"].tolist() == list(range(len(genes)))
    columns = ["start", "end", "strand"]
    assert (
        ours[["chromosome", *columns]].values.tolist() == genes[["chrom", *columns]].values.tolist()
    )
    assert (var.drop(genes.index)["position_bin"] == -1).all()


@pytest.mark.slow
def test_real_symbols_find_the_table_of_their_own_organism(tmp_path, shared_data):
    paths = [
        shared_data / f"genes/gene_coordinates_{name}.csv.gz"
        for name in ("mus_musculus", "homo_sapiens")
    ]
    file = shared_data / "h5ad/zheng68k.h5ad"
    with (
        pytest.warns(ShardifyWarning, match="disagree on"),
        pytest.warns(ShardifyWarning, match="mus_musculus.csv.gz gives none"),
    ):
        var = converted(tmp_path, file, counts="X", gene_positions=paths).var
    unique = pd.read_csv(paths[1]).drop_duplicates("gene_name", keep=False).set_index("gene_name")
    assert var["start"].tolist() == unique["start"].reindex(var.index, fill_value=-1).tolist()


def test_ids_come_first_then_symbols_and_nothing_is_guessed(tmp_path):
    ids = human(range(9))
    rows = [(ids[0], "OLD", "1", 5), (ids[5], "A", "2", 6), (ids[6], "B", "3", 7)]
    rows += [(ids[7], "CD99", "X", 8), (ids[8], "CD99", "Y", 8)]
    source = cells(ids[:4], ["A", "B", "CD99", "D"])
    shards = converted(tmp_path, source, gene_positions=annotation(tmp_path / "a.csv", *rows))
    var = shards.var
    assert var["chromosome"].tolist()[:2] == ["1", "3"]
    assert var[["chromosome", "strand"]].iloc[2:].isna().all(axis=None)
    assert (var[["start", "end", "genomic_order", "position_bin"]].iloc[2:] == -1).all(axis=None)
    assert findings_of(shards)["positions"] == {"genes": 4, "placed": 2, "by_id": 1, "by_symbol": 1}


def test_a_bin_opens_only_past_the_tolerance_and_never_spans_organisms(tmp_path):
    starts = [201, 0, 100]
    paths = [
        annotation(tmp_path / name, *((i, "", "1", s) for i, s in zip(ids, starts, strict=True)))
        for name, ids in (("mouse.csv", mouse(range(3))), ("human.csv", human(range(3))))
    ]
    var = converted(
        tmp_path,
        cells([*mouse(range(3)), *human(range(3))]),
        gene_positions=paths,
        position_tolerance=100,
    ).var
    assert var["position_bin"].tolist() == [3, 2, 2, 1, 0, 0]
    assert var["genomic_order"].tolist() == [5, 3, 4, 2, 0, 1]


def test_an_annotation_of_another_organism_is_refused_despite_equal_symbols(tmp_path):
    path = annotation(tmp_path / "mouse.csv", (mouse([1])[0], "C3", "17", 5))
    with pytest.raises(InputError, match=r"mouse.csv gives none .*'ENSMUSG.*'ENSG"):
        converted(tmp_path, cells(human([1]), ["C3"]), gene_positions=path)


def test_positions_in_var_are_used_by_themselves(tmp_path):
    own = {"chromosome_name": [2.0, 1.0, np.nan], "start_position": [11, 21, np.nan]}
    var = converted(tmp_path, cells("ABC", **own, strand=[1, -1, 0])).var
    assert var["start"].tolist() == [10, 20, -1]
    assert var["genomic_order"].tolist() == [1, 0, -1]
    assert var[["chromosome", "strand"]].values.tolist()[:2] == [["2", "+"], ["1", "-"]]
    assert var["strand_input"].tolist() == [1, -1, 0]


def test_a_stored_var_converts_again_to_itself(tmp_path):
    var = converted(tmp_path / "first", cells("ABC", chrom=["1", "1", None], start=[7, 5, -1])).var
    pd.testing.assert_frame_equal(converted(tmp_path, cells(var.index, **var)).var, var)


@pytest.mark.slow
def test_appending_keeps_old_positions_and_orders_new_genes_among_them(tmp_path):
    first = annotation(tmp_path / "a.csv", ("A", "", "1", 10), ("B", "", "1", 30))
    second = annotation(tmp_path / "b.csv", ("A", "", "9", 99), ("C", "", "1", 20))
    converted(tmp_path, cells("AB"), gene_positions=first)
    shutil.copytree(tmp_path / "out", tmp_path / "copy/out")
    with pytest.warns(ShardifyWarning, match="differ from the stored ones for 1 gene, such as 'A'"):
        var = converted(tmp_path, cells("CAB"), append=True, gene_positions=second).var
    assert (var["start"].tolist(), var["genomic_order"].tolist()) == ([10, 30, 20], [0, 2, 1])
    var = converted(tmp_path / "copy", cells("CAB"), append=True).var
    assert var["genomic_order"].tolist() == [0, 1, -1]


def test_appending_can_bring_the_first_positions(tmp_path):
    converted(tmp_path, cells("AB", start=["early", "late"]))
    path = annotation(tmp_path / "a.csv", ("A", "", "1", 10), ("B", "", "1", 30))
    var = converted(tmp_path, cells("ABC"), append=True, gene_positions=path).var
    assert var["start"].tolist() == [10, 30, -1]
    assert var["start_input"].tolist()[:2] == ["early", "late"]
