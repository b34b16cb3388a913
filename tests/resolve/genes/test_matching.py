"""Genes meet by their stable ids, wherever the inputs keep them."""

import itertools

import anndata
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp

from shardify import InputError, ShardifyWarning, Tokens, convert, wds_loader

pytestmark = pytest.mark.filterwarnings("ignore::shardify.ShardifyWarning")

COUNTS = np.arange(1, 25, dtype=np.float32).reshape(6, 4)
IDS = ["ENSG00000145416", "ENSG00000010610", "ENSG00000153563", "ENSG00000156738"]
SYMBOLS = ["MARCHF1", "CD4", "CD8A", "MS4A1"]
OLD_SYMBOLS = ["MARCH1", *SYMBOLS[1:]]
OTHER_ID = "ENSG00000285053"
ENTREZ = ["55016", "920", "925", "931"]

SPELLINGS = {
    "ids in the index": (IDS, {}),
    "ids and old symbols": (IDS, {"gene_name": OLD_SYMBOLS}),
    "new symbols": (SYMBOLS, {"gene_ids": IDS}),
    "old symbols": (OLD_SYMBOLS, {"gene_ids": [f"{id_}.7" for id_ in IDS]}),
    "outer join": (
        OLD_SYMBOLS,
        {"gene_ids-0": ["nan", *IDS[1:]], "gene_ids-1": [*IDS[:2], "nan", "nan"]},
    ),
    "two genomes": ([f"GRCh38_{id_}" for id_ in IDS], {}),
    "two genomes in a column": (
        [f"GRCh38_{symbol}" for symbol in SYMBOLS],
        {"gene_ids": [f"GRCh38_{id_}" for id_ in IDS]},
    ),
    "row numbers": (list("0257"), {"Accession": IDS}),
}
LEFT = ["ids in the index", "old symbols"]


def cells(index, *, name="a", x=COUNTS, reverse=False, **var):
    obs = pd.DataFrame({"cell_type": list("ab" * 3)}, [f"{name}{i}" for i in range(6)])
    adata = anndata.AnnData(sp.csr_matrix(x), obs, pd.DataFrame(var, list(index)))
    return adata[:, ::-1].copy() if reverse else adata


def spelled(spelling, **options):
    index, var = SPELLINGS[spelling]
    return cells(index, **options, **var)


def shard(inputs, out, **options):
    return convert(inputs, out, label="cell_type", quiet=True, **options)


def rows(data, key="x", **options):
    batch = next(iter(wds_loader(data, batch_size=64, shuffle=False, **options)))
    return batch[key].numpy()[batch["index"].numpy().argsort()]


@pytest.mark.parametrize(("first", "second"), list(itertools.product(LEFT, SPELLINGS)))
@pytest.mark.slow
def test_any_two_spellings_of_the_same_genes_meet(tmp_path, first, second):
    shards = shard([spelled(second, reverse=True), spelled(first, name="b")], tmp_path / "out")
    assert len(shards.var) == 4
    assert np.array_equal(rows(shards, genes=IDS), np.vstack([COUNTS, COUNTS]))


@pytest.mark.parametrize("stored", LEFT)
@pytest.mark.slow
def test_like_append_and_queries_meet_a_shard_set_by_id(tmp_path, stored):
    model = shard(spelled(stored), tmp_path / "model")
    var = model.var
    for spelling in SPELLINGS:
        assert np.array_equal(rows(spelled(spelling, reverse=True), like=model), COUNTS)
    later = spelled("new symbols", name="b", x=COUNTS + 1, reverse=True)
    assert np.array_equal(
        rows(shard(later, tmp_path / "like", like=tmp_path / "model")), COUNTS + 1
    )
    grown = shard(later, tmp_path / "model", append=True)
    pd.testing.assert_frame_equal(grown.var, var)
    assert np.array_equal(rows(grown), np.vstack([COUNTS, COUNTS + 1]))


@pytest.mark.slow
def test_inputs_of_symbols_keep_their_var_and_are_found_by_id(tmp_path):
    shards = shard([spelled("new symbols"), spelled("old symbols", name="b")], tmp_path / "out")
    assert list(shards.var.index) == SYMBOLS
    assert list(shards.var) == ["gene_ids", "symbol", "is_gene", "mito", "ribo", "hb"]
    vocabulary = {"<pad>": 0, "MARCHF1": 9} | {f"{id_}.3": k for k, id_ in enumerate(IDS, 1)}
    medians = dict(zip(IDS, [1, 10, 100, 1000], strict=True))
    tokens = Tokens(k=4, vocabulary=vocabulary, medians=medians)
    assert (rows(shards, "genes", collate=tokens) == [1, 2, 3, 4]).all()


def test_a_file_of_ids_selects_from_inputs_of_symbols(tmp_path):
    (tmp_path / "genes.txt").write_text("\n".join(IDS[::-1]))
    shards = shard(spelled("old symbols"), tmp_path / "out", genes=tmp_path / "genes.txt")
    assert list(shards.var.index) == IDS[::-1]
    assert np.array_equal(rows(shards), COUNTS[:, ::-1])


def test_one_symbol_with_two_ids_is_two_genes(tmp_path):
    other = cells(SYMBOLS, name="b", gene_ids=[OTHER_ID, *IDS[1:]])
    together = shard([spelled("new symbols"), other], tmp_path / "together")
    shard(spelled("new symbols"), tmp_path / "appended")
    appended = shard(other, tmp_path / "appended", append=True)
    expected = np.kron(np.eye(2), COUNTS[:, :1])
    for shards in (together, appended):
        assert len(shards.var) == 5
        assert np.array_equal(rows(shards, genes=[IDS[0], OTHER_ID]), expected)
    with pytest.raises(InputError, match="'MARCHF1' is the symbol of several genes"):
        wds_loader(together, genes=["MARCHF1"])


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
@pytest.mark.parametrize("indexed_by_id", [True, False])
@pytest.mark.slow
def test_bare_symbols_join_either_spelling_in_any_order(tmp_path, order, indexed_by_id):
    inputs = [
        cells(IDS, name=name, gene_name=symbols)
        if indexed_by_id
        else cells(symbols, name=name, gene_ids=IDS)
        for name, symbols in (("a", OLD_SYMBOLS), ("b", SYMBOLS))
    ]
    inputs.append(cells(SYMBOLS, name="c", reverse=True))
    shards = shard([inputs[k] for k in order], tmp_path / "out")
    assert len(shards.var) == 4
    assert np.array_equal(rows(shards, genes=IDS), np.vstack([COUNTS] * 3))


@pytest.mark.parametrize(
    "numbers", [("0257", "0257"), ("3579", "3579"), ("3579", "1248"), ("0123", "0257")]
)
@pytest.mark.slow
def test_leftover_row_numbers_give_way_to_symbols(tmp_path, numbers):
    first = cells(numbers[0], gene_name=SYMBOLS)
    second = cells(numbers[1], name="b", x=COUNTS[:, ::-1], gene_name=SYMBOLS[::-1])
    shards = shard([first, second], tmp_path / "out")
    assert list(shards.var.index) == SYMBOLS
    assert np.array_equal(rows(shards), np.vstack([COUNTS, COUNTS]))
    assert np.array_equal(rows(second, like=shard(first, tmp_path / "model")), COUNTS)


def test_entrez_ids_outrank_a_renamed_symbol(tmp_path):
    inputs = [cells(ENTREZ, symbol=SYMBOLS), cells(ENTREZ, name="b", symbol=OLD_SYMBOLS)]
    assert list(shard(inputs, tmp_path / "out").var.index) == ENTREZ


def test_columns_that_share_an_id_stay_apart_and_meet_by_name(tmp_path):
    names, ids = ["CD99", "CD99-1", "CD4", "CD8A"], [IDS[0], f"{IDS[0]}_PAR_Y", *IDS[1:3]]
    model = shard(cells(names, gene_ids=ids), tmp_path / "out")
    assert list(model.var.index) == names
    with pytest.warns(ShardifyWarning, match="1 id belongs to several columns"):
        assert np.array_equal(rows(cells(names, gene_ids=ids, reverse=True), like=model), COUNTS)


def test_ids_of_related_genes_are_not_a_features_own(tmp_path):
    types = ["Gene Expression", "nan", "Gene Expression", "Antibody_Capture"]
    var = {"human_ortholog": IDS[::-1], "gene_ids": [None, *IDS[1:3], IDS[1]]}
    first = cells([*SYMBOLS[:3], "CD4_TotalSeqB"], **var, **{"feature_types-0": types})
    shards = shard([first, cells(IDS, name="b")], tmp_path / "out")
    assert list(shards.var.index) == ["MARCHF1", *IDS[1:3], "CD4_TotalSeqB", IDS[0], IDS[3]]
    assert shards.var["is_gene"].tolist() == [True, True, True, False, True, True]


def test_only_some_inputs_need_the_column_of_gene_ids(tmp_path):
    out, first = tmp_path / "out", cells(OLD_SYMBOLS, mine=IDS)
    shard([first, cells(IDS, name="b", reverse=True)], out, gene_ids="mine")
    shards = shard(cells(OLD_SYMBOLS, name="c", x=COUNTS + 1, reverse=True), out, append=True)
    assert list(shards.var.index) == IDS
    assert np.array_equal(rows(shards), np.vstack([COUNTS, COUNTS, COUNTS + 1]))
    with pytest.raises(InputError, match=r"no var column 'mien'.*'mine'"):
        shard(first, tmp_path / "typo", gene_ids="mien")


def test_no_other_column_overrules_gene_ids(tmp_path):
    inputs = [cells(IDS, name=k, mine=s) for k, s in (("a", SYMBOLS), ("b", OLD_SYMBOLS))]
    assert list(shard(inputs, tmp_path / "out", gene_ids="mine").var.index) == [*SYMBOLS, "MARCH1"]


def test_raw_genes_are_named_by_their_index_column(tmp_path):
    adata = cells(SYMBOLS, x=np.log1p(COUNTS))
    adata.raw = cells("0123", _index=SYMBOLS)
    shards = shard(adata, tmp_path / "out")
    assert list(shards.var.index) == SYMBOLS
    assert np.array_equal(rows(shards), COUNTS)


def test_a_column_of_another_species_ids_does_not_part_equal_names(tmp_path):
    mouse = [f"ENSMUSG{number:011}" for number in range(4)]
    inputs = [cells(SYMBOLS, gene_ids=mouse), cells(SYMBOLS, name="b", human_id=IDS, reverse=True)]
    shards = convert(inputs, tmp_path / "both", quiet=True)
    (batch,) = wds_loader(shards, shuffle=False)
    assert np.array_equal(batch["x"], np.vstack([COUNTS, COUNTS]))

    human = convert(cells(IDS, gene_name=SYMBOLS), tmp_path / "human", quiet=True)
    (batch,) = wds_loader(cells(SYMBOLS, gene_ids=mouse, reverse=True), like=human)
    assert np.array_equal(batch["x"], COUNTS)


def test_matching_by_small_numbers_alone_is_a_warning(tmp_path):
    inputs = [cells("1357", name=name, my_names=SYMBOLS) for name in "ab"]
    with pytest.warns(ShardifyWarning, match="look like row numbers.*--gene-ids"):
        convert(inputs, tmp_path / "out", quiet=True)
