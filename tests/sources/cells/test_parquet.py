"""Cells in parquet, compared with the matrices that pyarrow was given."""

import datetime
import logging
import multiprocessing
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from decimal import Decimal

import anndata as ad
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from builders import run_cli
from cell_inputs import assert_same, counts, read_fields, source_of
from scipy import sparse

import shardify
from shardify import InputError, Workspace

GENES = [f"ENSG{i:011d}" for i in range(40)]
MATRIX = counts(60, 40)
KINDS = ["a"] * 20 + ["b"] * 20 + ["c"] * 20


def write(path, columns, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path, **options)
    return path


def as_lists(matrix, numbers, marker=False):
    rows = [matrix[i] for i in range(matrix.shape[0])]
    return (
        [[1] * marker + np.asarray(numbers)[row.indices].tolist() for row in rows],
        [[-2.0] * marker + row.data.tolist() for row in rows],
    )


def tahoe(root, matrix=MATRIX, edit=None):
    """Two files, and a gene table whose rows are not in the order of their tokens."""
    tokens = np.random.default_rng(0).permutation(40) + 3
    write(root / "metadata/gene_metadata.parquet", {"ensembl_id": GENES, "token_id": tokens})
    write(root / "metadata/sample_metadata.parquet", {"sample": ["s"], "doses": [[0.5, 5.0]]})
    genes, values = as_lists(matrix, tokens, marker=True)
    if edit:
        edit(genes, values)
    table = {
        "genes": genes,
        "expressions": pa.array(values, pa.list_(pa.float32())),
        "BARCODE_SUB_LIB_ID": [f"cell{i}" for i in range(60)],
        "kind": KINDS,
    }
    for number, rows in enumerate([slice(0, 45), slice(45, 60)]):
        part = {name: column[rows] for name, column in table.items()}
        write(root / f"data/train-{number}.parquet", part, row_group_size=10)
    return root


def in_input_order(shards):
    """The matrix and the obs of a shard set."""
    order = np.lexsort((shards.obs["_row"], shards.obs["_source"].astype(str)))
    return np.stack([shards[row]["x"] for row in order]), shards.obs.iloc[order]


def convert(inputs, out, **options):
    return shardify.convert(str(inputs), out, **{"label": "kind", **options})


def tars(folder):
    return [path.read_bytes() for path in sorted(folder.rglob("*.tar"))]


@pytest.mark.parametrize(
    ("given", "cells"),
    [("", 60), ("data", 60), ("data/*.parquet", 60), ("*/*", 60), ("data/train-0.parquet", 45)],
)
@pytest.mark.slow
def test_tahoe_needs_no_option_but_the_label(tmp_path, caplog, given, cells):
    caplog.set_level(logging.INFO, "shardify")
    shards = convert(tahoe(tmp_path / "tahoe") / given, tmp_path / "out")
    x, obs = in_input_order(shards)
    assert_same(x, MATRIX[:cells])
    assert obs.index.tolist() == [f"cell{i}" for i in range(cells)]
    assert obs["kind"].tolist() == KINDS[:cells]
    assert (shards.var.index.tolist(), shards.splits) == (GENES, ("train",))
    assert caplog.text.count("Dropping the marker") == 1


def test_tables_alone_are_an_error(tmp_path):
    for given in ("metadata", "metadata/gene_metadata.parquet"):
        with pytest.raises(InputError):
            convert(tahoe(tmp_path / "tahoe") / given, tmp_path / "out")


@pytest.mark.slow
def test_the_screen_gives_the_same_cells_as_its_h5ad(tmp_path, shared_data):
    screen = [sys.executable, shared_data.parent / "tools/screen.py", tmp_path / "screen", "150"]
    subprocess.run([*screen, "--plates", "1", "--h5ad"], check=True)
    ours = convert(tmp_path / "screen/data", tmp_path / "out", label="drug")
    theirs = ad.read_h5ad(next(tmp_path.glob("screen/h5ad/*")))
    x, obs = in_input_order(ours)
    assert_same(x, theirs.X)
    assert ours.var.index.tolist() == theirs.var.index.tolist()
    pd.testing.assert_frame_equal(obs[theirs.obs.columns].astype(str), theirs.obs.astype(str),
                                  check_index_type=False)  # fmt: skip


@pytest.mark.slow
def test_orion_has_no_marker_so_gene_1_is_kept(tmp_path, caplog):
    caplog.set_level(logging.INFO, "shardify")
    symbols = [f"G{i}" for i in range(40)]
    table = {"gene_name": symbols, "ensembl_id": GENES, "gene_token_id": range(40)}
    write(tmp_path / "orion/metadata/gene_metadata.parquet", table)
    matrix = MATRIX.tolil()
    matrix[0, :2] = [0, -2]
    genes, values = as_lists(matrix.tocsr(), range(40))
    cells = {"gene_token_id": genes, "gene_expression": values, "kind": KINDS, "guides": genes}
    write(tmp_path / "orion/data/batch1.parquet", cells | {"n": [2**60 + 1, None] * 30})
    with pytest.warns(shardify.ShardifyWarning, match="no counts"):
        shards = convert(tmp_path / "orion", tmp_path / "out")
    x, obs = in_input_order(shards)
    assert_same(x, matrix)
    assert (shards.var.index.tolist(), shards.var["gene_name"].tolist()) == (GENES, symbols)
    assert obs["n"].iloc[0] == 2**60 + 1
    assert "marker" not in caplog.text.replace(str(tmp_path), "")
    assert "not stored in obs: 'guides'" in caplog.text


def sctab(root, codes):
    dense = np.log1p(MATRIX.toarray())
    root.mkdir()
    pd.DataFrame({"feature_id": GENES, "length": 7}).to_parquet(root / "var.parquet")
    (root / "categorical_lookup").mkdir()
    lookup = pd.DataFrame({"label": ["c", "a", "b"]}, index=[2, 0, 1])
    lookup.to_parquet(root / "categorical_lookup/kind.parquet")
    np.save(root / "class_weights.npy", np.ones(3))
    for split, rows in (("train", slice(0, 50)), ("val", slice(50, 60))):
        write(root / split / "part.0.parquet", {"X": list(dense[rows]), "kind": codes[rows]})
    return dense


@pytest.mark.filterwarnings("ignore:Found no counts")
@pytest.mark.parametrize("given", ["", "*/*.parquet"])
def test_sctab_has_dense_cells_named_labels_and_splits(tmp_path, given):
    dense = sctab(tmp_path / "sctab", np.repeat([0, 1, 2], 20))
    shards = convert(tmp_path / "sctab" / given, tmp_path / "out")
    x, obs = in_input_order(shards)
    assert_same(x, dense)
    assert (obs["kind"].tolist(), shards.var.index.tolist()) == (KINDS, GENES)
    assert obs["_split"].tolist() == ["train"] * 50 + ["val"] * 10


@pytest.mark.filterwarnings("ignore:Found no counts")
def test_a_label_that_the_lookup_lacks_is_an_error(tmp_path):
    sctab(tmp_path / "sctab", np.repeat([0, 1, 3], 20))
    with pytest.raises(InputError, match=r"kind\.parquet has no name for 3"):
        convert(tmp_path / "sctab", tmp_path / "out")


@pytest.mark.parametrize(
    ("text", "first"),
    [
        ("\n".join(GENES), 0),
        ("\n".join(f"{gene}\tG{i}\tGene Expression" for i, gene in enumerate(GENES)), 0),
        (pd.DataFrame({"length": 7}, index=GENES).to_csv(), 0),
        (pd.DataFrame({"Ensembl ID": GENES}).to_csv(), 0),
        (pd.DataFrame({"ids": range(5, 45), "what": GENES}).to_csv(index=False, sep=";"), 5),
        (pd.DataFrame(GENES).to_csv(index=False), 0),
        (pd.DataFrame({"mine": GENES}).to_csv(index=False), 0),
        (pd.DataFrame({"token_id": range(40), "ids": range(5, 45), "id": GENES}).to_csv(), 5),
    ],
    ids=["list", "features", "row names", "row numbers", "numbered", "0", "header", "two numbers"],
)
@pytest.mark.slow
def test_other_columns_and_gene_tables_are_named_by_options(tmp_path, text, first):
    (tmp_path / "genes.csv").write_text(text)
    genes, values = as_lists(MATRIX, range(first, first + 40))
    cells = {
        "ids": pa.array(genes, pa.large_list(pa.uint16())),
        "umis": pa.array(values, pa.large_list(pa.float64())).cast(pa.large_list(pa.int32())),
        "filename": ["origin.h5ad"] * 60,
        "kind": KINDS,
    }
    path = write(tmp_path / "cells.parquet", cells)
    shards = convert(
        path, tmp_path / "out", counts="umis", indices="ids", var=str(tmp_path / "genes.csv")
    )
    assert_same(in_input_order(shards)[0], MATRIX)
    assert shards.var.index.tolist() == GENES


@pytest.mark.parametrize("dense", [False, True])
@pytest.mark.slow
def test_any_range_of_rows_reads_the_same_with_any_memory(tmp_path, dense):
    rng = np.random.default_rng(0)
    matrix = sparse.vstack([sparse.csr_matrix((9, 40)), MATRIX], "csr", np.float32)
    write(tmp_path / "var.parquet", {"feature_id": GENES})
    genes, values = as_lists(matrix, range(40))
    fixed = pa.FixedSizeListArray.from_arrays(matrix.toarray().ravel(), 40)
    cells = {"X": fixed} if dense else {"genes": genes, "expressions": values}
    source = source_of(write(tmp_path / "cells.parquet", cells, row_group_size=8))
    for _ in range(30):
        start, stop = sorted(rng.choice(70, 2, replace=False))
        workspace = Workspace(int(10 ** rng.uniform(2, 6)), tmp_path)
        assert_same(read_fields(source, workspace, start, stop)["x"], matrix[start:stop])


@pytest.mark.slow
def test_row_groups_that_where_rules_out_are_not_read(tmp_path):
    matrix = sparse.vstack([counts(3000, 400, density=0.3)] * 2, "csr")
    write(tmp_path / "var.parquet", {"feature_id": [f"ENSG{i:011d}" for i in range(400)]})
    columns = {
        "genes": pa.ListArray.from_arrays(matrix.indptr, matrix.indices),
        "expressions": pa.ListArray.from_arrays(matrix.indptr, matrix.data),
        "kind": np.repeat(["a", "b", "a"], 2000),
    }
    path = write(tmp_path / "cells.parquet", columns, row_group_size=2000)
    chunk = pq.read_metadata(path).row_group(1).column(0)
    with path.open("r+b") as file:
        file.seek(chunk.dictionary_page_offset)
        file.write(b"\xff" * chunk.total_compressed_size)
    shards = convert(path, tmp_path / "out", where="kind == 'a'")
    assert_same(in_input_order(shards)[0], matrix[np.r_[:2000, 4000:6000]])
    with pytest.raises(InputError, match=r"cells\.parquet cannot be read"):
        convert(path, tmp_path / "all")


def test_one_huge_row_group_is_never_held_whole(tmp_path):
    rng = np.random.default_rng(0)
    write(tmp_path / "var.parquet", {"feature_id": [f"ENSG{i:011d}" for i in range(1000)]})
    cells = pa.FixedSizeListArray.from_arrays(rng.random(4_000_000), 1000)
    path = write(tmp_path / "cells.parquet", {"X": cells}, use_dictionary=False)
    source, before = source_of(path), pa.total_allocated_bytes()
    held = [pa.total_allocated_bytes() for _ in source.read(0, 4000, Workspace(10**7, tmp_path))]
    assert max(held) - before < 10**7 < path.stat().st_size / 3


def replace_entry(place, number, value):
    def edit(genes, values):
        genes[50][place], values[50][place] = number, value

    return edit


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (replace_entry(1, 43, 1), "gene number 43 .*gene_metadata.parquet lacks"),
        (replace_entry(1, 2**40 + 5, 1), f"gene number {2**40 + 5}"),
        (replace_entry(1, -1, 1), "gene number -1"),
        (replace_entry(0, 2, -2), "gene number 2"),
        (replace_entry(0, 1, 7), "gene number 1"),
        (replace_entry(1, 1, -2), "gene number 1"),
        (replace_entry(1, 5, None), "nulls in 'expressions'"),
        (lambda genes, values: genes.__setitem__(50, None), "nulls in 'genes'"),
        (lambda genes, values: values[50].pop(), "differ in length"),
    ],
)
def test_a_bad_cell_is_one_clear_error(tmp_path, edit, message):
    with pytest.raises(InputError, match=f"train-1.parquet .*{message}"):
        convert(tahoe(tmp_path / "tahoe", edit=edit), tmp_path / "out")
    assert not list(tmp_path.glob("out/*"))


def test_wrong_options_and_tables_are_clear_errors(tmp_path):
    root = tahoe(tmp_path / "tahoe")
    twice = write(tmp_path / "twice.parquet", {"ensembl_id": GENES, "token_id": [3] * 40})
    dense = write(tmp_path / "far/away/dense.parquet", {"v": [[1.0, 2.0]], "kind": ["a"]})
    for given, words, message in [
        (root, ["--counts", "expression"], "Did you mean 'expressions'?"),
        (root, ["--counts", "genes", "--indices", "expressions"], "must be integers"),
        (root, ["--var", tmp_path / "absent.csv"], "absent.csv is not a file"),
        (root, ["--var", twice], "repeats 3"),
        (dense, [], "--counts"),
        (dense, ["--counts", "v"], "Give one with --var"),
        (dense, ["--counts", "v", "--var", twice], "a list of 2 values in 'v'"),
    ]:
        ran = run_cli(given, tmp_path / "out", "--label", "kind", *words)
        assert ran.status
        assert message in ran.err


def test_files_without_cells_or_without_values_convert(tmp_path):
    root = tahoe(tmp_path / "tahoe", matrix=sparse.csr_matrix((60, 40)))
    pq.write_table(pq.read_table(root / "data/train-0.parquet")[:0], root / "data/none.parquet")
    with pytest.warns(shardify.ShardifyWarning, match="every cell is empty"):
        assert_same(in_input_order(convert(root, tmp_path / "out"))[0], np.zeros((60, 40)))


def test_an_index_that_pandas_saved_names_the_cells(tmp_path):
    write(tmp_path / "var.parquet", {"feature_id": GENES})
    obs = pd.DataFrame({"cell_barcode": ["AC", "AC"], "ok": [True, None]}, index=["p", "q"])
    obs.assign(X=list(MATRIX[:2].toarray())).to_parquet(tmp_path / "cells.parquet")
    ours = source_of(tmp_path / "cells.parquet").obs()
    assert (ours.index.tolist(), ours.index.name, list(ours)) == (["p", "q"], None, list(obs))
    assert ours["ok"].dtype == "boolean"


def test_a_truncated_file_is_an_error_unless_it_is_skipped(tmp_path):
    path = tahoe(tmp_path / "tahoe") / "data/train-1.parquet"
    path.write_bytes(path.read_bytes()[:-50])
    for given in (tmp_path / "tahoe", path):
        with pytest.raises(InputError, match=r"train-1\.parquet cannot be read"):
            convert(given, tmp_path / "out")
    with pytest.warns(shardify.ShardifyWarning, match="unreadable"):
        assert len(convert(tmp_path / "tahoe", tmp_path / "out", skip_bad=True)) == 45


def test_lists_and_folders_of_files_are_still_files(tmp_path):
    names = [f"{i}.jpg" for i in range(9)]
    for name in names:
        (tmp_path / name).write_bytes(name.encode())
    write(tmp_path / "embeddings.parquet", {"X": [[1.0]] * 9})
    table = {"path": [f"../{name}" for name in names], "label": range(9)}
    path = write(tmp_path / "metadata/list.parquet", table)
    assert source_of(path).fields()[0].name == "image"
    assert source_of(tmp_path).fields()[0].kind == "bytes"


def test_files_that_share_a_gene_table_share_its_genes_until_it_changes(tmp_path):
    root = tahoe(tmp_path / "tahoe")
    first, second = (source_of(path) for path in sorted(root.glob("data/*")))
    assert first.genes() is second.genes()
    renamed = [f"GENE{i}" for i in range(40)]
    write(root / "metadata/gene_metadata.parquet", {"gene": renamed, "token_id": range(3, 43)})
    assert convert(root, tmp_path / "out").var.index.tolist() == renamed


@pytest.mark.slow
def test_a_job_array_and_an_append_give_the_same_cells(tmp_path):
    root = tahoe(tmp_path / "tahoe")
    convert(root, tmp_path / "whole", val=0.2)
    assert not run_cli("plan", root, tmp_path / "job", "--label", "kind", "--val", 0.2).status
    for step in ("encode", "write"):
        assert not run_cli("task", tmp_path / "job", step).status
    assert not run_cli("finish", tmp_path / "job").status
    assert tars(tmp_path / "job") == tars(tmp_path / "whole") != []

    convert(root / "data/train-0.parquet", tmp_path / "out")
    shards = shardify.convert(root / "data/train-1.parquet", tmp_path / "out", append=True)
    assert_same(in_input_order(shards)[0], MATRIX)


@pytest.mark.slow
def test_other_processes_give_the_same_bytes(tmp_path):
    root = tahoe(tmp_path / "tahoe")
    convert(root, tmp_path / "threads")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        convert(root, tmp_path / "processes", executor=pool)
    assert tars(tmp_path / "processes") == tars(tmp_path / "threads") != []


@pytest.mark.parametrize(
    ("header", "line"),
    [
        ("symbol\n", "G{0}"),
        ("x\n", "G{0}"),
        ("", "G{0}"),
        ("", "{0},G{0}"),
        ("", "G{0}\tG{0}\tGene Expression"),
    ],
)
@pytest.mark.slow
def test_a_table_of_symbols_never_shifts_the_genes(tmp_path, header, line):
    (tmp_path / "genes.csv").write_text(header + "\n".join(map(line.format, range(40))))
    genes, values = as_lists(MATRIX, range(40))
    path = write(tmp_path / "cells.parquet", {"ids": genes, "umis": values, "kind": KINDS})
    shards = convert(
        path, tmp_path / "out", counts="umis", indices="ids", var=str(tmp_path / "genes.csv")
    )
    assert shards.var.index.tolist() == [f"G{i}" for i in range(40)]
    assert_same(in_input_order(shards)[0], MATRIX)


SYMBOLS = ["MARCHF1", "BID", "CD8A", "LYZ"]


def read_with_genes(tmp_path, name, genes):
    """The counts by gene of one cell, which has a 5 for the number 1 and a 7 for the number 2."""
    path = tmp_path / name
    path.write_text(genes) if isinstance(genes, str) else genes.to_parquet(path)
    cells = write(tmp_path / "cells.parquet", {"ids": [[1, 2]], "umis": [[5, 7]]})
    source = source_of(cells, counts="umis", indices="ids", var=str(path))
    row = sparse.csr_matrix(read_fields(source, Workspace(10**6, tmp_path))["x"])
    return dict(zip(source.genes().ids[row.indices], row.data, strict=True))


@pytest.mark.parametrize(
    "genes",
    [
        *("\n".join([header, *SYMBOLS]) for header in ("hgnc_symbol", "Gene list", "V1", "index")),
        "\n".join(SYMBOLS),
        "".join(f"{symbol}\t{number}\n" for number, symbol in enumerate(SYMBOLS)),
        pd.DataFrame(zip(SYMBOLS, "abcd", strict=True)).to_csv(index=False),
        pd.Series(SYMBOLS).to_csv(),
        "\n".join(['"x"', *(f'"{number}" "{symbol}"' for number, symbol in enumerate(SYMBOLS))]),
        pd.DataFrame({"gene": SYMBOLS[1:]}, pd.RangeIndex(1, 4, name="token_id")),
    ],
)
def test_a_header_or_an_index_never_shifts_the_genes(tmp_path, genes):
    assert read_with_genes(tmp_path, "genes", genes) == {"BID": 5, "CD8A": 7}


@pytest.mark.parametrize(
    ("name", "genes", "message"),
    [
        ("g.parquet", pd.DataFrame({"gene": SYMBOLS}).sort_values("gene"), "genes 1, 2, 3, "),
        ("g.csv", "place,gene\n1,A\n2,B\n3,C\n", "in 'place'.* call that column 'ids'"),
        ("g.tsv", "2\tA\n0\tB\n1\tC\n", "numbers its genes 2, 0, 1"),
        ("g.csv", "A,a\nB,b\nC,c\nD,d\n", "may be a header or a gene"),
        ("g.json", '{\n"A": 0,\n"B": 1,\n"C": 2\n}', "is JSON"),
    ],
)
def test_a_gene_table_that_could_mean_other_genes_is_refused(tmp_path, name, genes, message):
    with pytest.raises(InputError, match=f"{name} .*{message}"):
        read_with_genes(tmp_path, name, genes)


@pytest.mark.parametrize(
    ("index", "names", "columns"),
    [
        (pd.RangeIndex(10, 14, 2), ["10", "12"], []),
        (pd.MultiIndex.from_arrays([["s", "s"], ["p", "q"]], names=["a", "b"]), ["0", "1"], "ab"),
    ],
)
def test_no_part_of_a_saved_index_is_lost(tmp_path, index, names, columns):
    write(tmp_path / "var.parquet", {"feature_id": GENES})
    pd.DataFrame({"X": list(MATRIX[:2].toarray())}, index).to_parquet(tmp_path / "cells.parquet")
    obs = source_of(tmp_path / "cells.parquet").obs()
    assert (obs.index.tolist(), list(obs)) == (names, list(columns))


def test_the_types_that_databases_write_become_plain_columns(tmp_path):
    write(tmp_path / "var.parquet", {"feature_id": GENES})
    columns = {
        "X": list(MATRIX[:2].toarray()),
        "kind": [Decimal(7), Decimal(2**60 + 1)],
        "dose": [Decimal("0.05"), None],
        "time": [datetime.time(9, 30), None],
        "hash": pa.array([2**63 + 1, None], pa.uint64()),
        "donor": pa.array([bytes(range(16)), None], pa.uuid()),
    }
    obs = in_input_order(convert(write(tmp_path / "a.parquet", columns), tmp_path / "out"))[1]
    assert obs["kind"].tolist() == [7, 2**60 + 1]
    assert obs[["dose", "time", "hash"]].iloc[0].tolist() == [0.05, "09:30:00", 2**63 + 1]
    assert obs["donor"].iloc[0] == "00010203-0405-0607-0809-0a0b0c0d0e0f"
    assert obs[["dose", "time", "hash", "donor"]].iloc[1].isna().all()
