"""Archives, count tables and aligners' mtx files give the cells that were written into them."""

import gzip
import io
import logging
import multiprocessing
import tarfile
import zipfile
from concurrent.futures import ProcessPoolExecutor

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scipy.io
from aligner_outputs import BARCODES, run, save
from builders import run_cli
from cell_inputs import assert_same, read_matrix, source_of
from scipy import sparse
from servers import Proxy, from_folder

from shardify import InputError, ShardifyWarning, convert, open_shards
from shardify._sources.discover import discover
from shardify._sources.options import ReadOptions

CELLS, GENES = BARCODES[:6], [f"ENSG{i:011d}" for i in range(4)]
COUNTS = np.arange(24).reshape(6, 4) * 7 % 11
TABLE = pd.DataFrame(COUNTS, CELLS, GENES)
NUMBERED = pd.DataFrame(
    np.arange(144).reshape(12, 12) % 5, np.arange(1, 13) * 5 % 13 + 900, BARCODES[:12]
)
"""Genes with Entrez ids, by cells."""


def mtx(matrix):
    stream = io.BytesIO()
    scipy.io.mmwrite(stream, sparse.coo_matrix(matrix), symmetry="general")
    return stream.getvalue()


def packed(name, content):
    content = "\n".join(content) + "\n" if isinstance(content, list) else content
    content = content.encode() if isinstance(content, str) else content
    return gzip.compress(content) if name.endswith(".gz") and ".tar" not in name else content


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(packed(name, content))
    return folder


def triple(pattern, counts=COUNTS):
    return {
        f"{pattern.format('matrix')}.mtx.gz": mtx(counts.T),
        f"{pattern.format('barcodes')}.tsv.gz": CELLS,
        f"{pattern.format('features')}.tsv.gz": GENES,
    }


def archive(path, files):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as out:
            for name, content in files.items():
                out.writestr(name, packed(name, content))
        return path
    with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w") as out:
        for name, content in files.items():
            member, data = tarfile.TarInfo(name), packed(name, content)
            member.size = len(data)
            out.addfile(member, io.BytesIO(data))
    return path


def cells_of(shards):
    """The cells in the order of their inputs."""
    rows = np.array([sample["x"] for sample in shards.__getitems__(range(len(shards)))])
    data = ad.AnnData(rows, shards.obs.reset_index(drop=True).rename(index=str), shards.var)
    data.obs_names = shards.obs.index
    return data[np.lexsort((data.obs["_row"], data.obs["_source"].astype(str)))]


def converted(path, tmp_path, **options):
    return cells_of(convert(path, tmp_path / "out", no_label=True, overwrite=True, **options))


def assert_counts(data, counts=COUNTS):
    assert_same(data.X, counts)
    assert (list(data.obs_names), list(data.var_names)) == (CELLS, GENES)


LAYOUTS = {
    "suffix": triple("GSM1_{}_T_cells"),
    "transposed": triple("{}", COUNTS.T),
    "series": {"GSM1_a.mtx": mtx(COUNTS.T), "GSM1_a_barcodes.txt": CELLS, "GSE1_genes.txt": GENES},
    "bustools": {
        "cells_x_genes.mtx": mtx(COUNTS),
        "cells_x_genes.barcodes.txt": CELLS,
        "cells_x_genes.genes.txt": GENES,
        "cells_x_genes.genes.names.txt": list("abcd"),
    },
    "alevin": {
        "alevin/quants_mat.mtx": mtx(COUNTS),
        "alevin/quants_mat_rows.txt": CELLS,
        "alevin/quants_mat_cols.txt": GENES,
    },
    "parse": {
        "count_matrix.mtx": mtx(COUNTS),
        "cell_metadata.csv": ["bc_wells,sample,reads", *(f"{cell},NA,7" for cell in CELLS)],
        "all_genes.csv": ["gene_id,gene_name,genome", *(f"{g},S{g[-1]},hg38" for g in GENES)],
    },
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.slow
def test_each_layout_of_an_mtx_gives_its_cells_and_states_its_orientation(tmp_path, caplog, layout):
    with caplog.at_level(logging.INFO, "shardify"):
        data = converted(write(tmp_path / "in", LAYOUTS[layout]), tmp_path)
    assert_counts(data)
    cells_in = "columns" if layout in ("suffix", "series") else "rows"
    assert f"the cells are the {cells_in}" in caplog.text
    if layout == "parse":
        assert (set(data.obs["sample"]), data.obs["reads"].sum()) == ({"NA"}, 42)


def test_samples_share_only_a_list_of_genes_that_has_no_matrix_of_its_own(tmp_path):
    folder = write(tmp_path / "in", triple("GSM1_a_{}") | triple("GSM2_b_{}", COUNTS + 1))
    (folder / "GSM2_b_features.tsv.gz").unlink()
    with pytest.raises(InputError, match=r"needs GSM2_b_features\.tsv"):
        converted(folder, tmp_path)
    (folder / "GSM1_a_features.tsv.gz").rename(folder / "GSE1_features.tsv.gz")
    assert_same(converted(folder, tmp_path).X, np.vstack([COUNTS, COUNTS + 1]))


def test_a_square_mtx_of_no_known_tool_needs_the_flag(tmp_path):
    files = {"a.mtx": mtx(COUNTS[:4]), "a_cells.txt": CELLS[:4], "a_genes.txt": GENES}
    folder = write(tmp_path / "in", files)
    with pytest.raises(InputError, match="--cells-in rows or --cells-in columns"):
        converted(folder, tmp_path)
    assert_same(converted(folder, tmp_path, cells_in="rows").X, COUNTS[:4])
    assert_same(converted(folder, tmp_path, cells_in="columns").X, COUNTS[:4].T)
    with pytest.raises(InputError, match="so its cells are its columns"):
        converted(write(tmp_path / "other", triple("{}")), tmp_path, cells_in="rows")


@pytest.mark.parametrize("layout", ["files", "columns", "usa"])
@pytest.mark.slow
def test_spliced_and_unspliced_counts_become_layers(tmp_path, layout):
    kinds = {"spliced": COUNTS, "unspliced": COUNTS[::-1], "ambiguous": COUNTS % 2}
    files = {"barcodes.tsv": CELLS, "features.tsv": GENES}
    if layout == "files":
        files |= {f"{kind}.mtx": mtx(counts.T) for kind, counts in kinds.items()}
    elif layout == "columns":
        files["matrix.mtx"] = ["%%MatrixMarket matrix coordinate integer general", "4 6 24"] + [
            " ".join(map(str, [gene + 1, cell + 1, *(k[cell, gene] for k in kinds.values())]))
            for cell, gene in np.ndindex(6, 4)
        ]
    else:
        files = {
            "quants_mat.mtx": mtx(np.hstack(list(kinds.values()))),
            "quants_mat_rows.txt": CELLS,
            "quants_mat_cols.txt": [gene + end for end in ("", "-U", "-A") for gene in GENES],
        }
    folder = write(tmp_path / "in", files)
    data, expected = converted(folder, tmp_path), COUNTS + (layout == "usa") * kinds["ambiguous"]
    assert_counts(data, expected)
    assert data.obs["_n_genes"].tolist() == np.count_nonzero(expected, axis=1).tolist()
    for kind, counts in kinds.items():
        assert_same(read_matrix(source_of(folder, counts=kind), tmp_path), counts)


@pytest.mark.parametrize("sums", [False, True])
def test_the_matrices_of_kb_are_one_input(tmp_path, caplog, sums):
    kinds = {"mature": COUNTS, "nascent": COUNTS[::-1], "ambiguous": COUNTS % 2 / 2}
    exonic = COUNTS + kinds["ambiguous"]
    if sums:
        kinds |= {"cell": exonic, "nucleus": COUNTS + 1, "total": COUNTS + 2}
    files = LAYOUTS["bustools"] | {f"cells_x_genes.{k}.mtx": mtx(v) for k, v in kinds.items()}
    del files["cells_x_genes.mtx"]
    folder = write(tmp_path / "in", files)
    with caplog.at_level(logging.INFO, "shardify"):
        source = source_of(folder, counts="X")
    assert "X holds the mature and ambiguous counts" in caplog.text
    assert_same(read_matrix(source, tmp_path / "scratch", 500), exonic)
    for kind, counts in kinds.items():
        assert_same(read_matrix(source_of(folder, counts=kind), tmp_path), counts)

    (folder / "cells_x_genes.mature.mtx").unlink()
    with pytest.raises(InputError, match=r"hold the same cells\. Give the one to convert"):
        source_of(folder)
    alone = source_of(folder / "cells_x_genes.nascent.mtx", counts="X")
    assert_same(read_matrix(alone, tmp_path), kinds["nascent"])


def test_real_files_read_as_scipy_and_pandas_read_them(tmp_path, shared_data):
    folder = shared_data / "other"
    expected = scipy.io.mmread(folder / "bustools/genes.mtx").toarray()
    assert_same(read_matrix(source_of(folder / "bustools"), tmp_path), expected)
    table = pd.read_csv(folder / "scprep_counts.tsv", sep="\t", index_col=0)
    source = source_of(folder / "scprep_counts.tsv")
    assert_same(read_matrix(source, tmp_path), table.to_numpy())
    assert (list(source.obs().index), list(source.genes().ids)) == (list(table.index), list(table))


TEXTS = {
    "a.csv.gz": TABLE.T.to_csv(),
    "rows.tsv": TABLE.to_csv(sep="\t", index_label="barcode"),
    "from_r.txt": TABLE.T.to_csv(sep=" ", index_label=False, quoting=2),
    "totals.csv": pd.concat([TABLE, TABLE.sum().to_frame("Total").T]).to_csv(),
    "short_header.tsv": TABLE.T.to_csv(sep="\t", index_label=False),
    "excel.csv": "\ufeffsep=;\r\nCounts;;\r\n\r\n"
    + TABLE.T.astype(float).to_csv(sep=";", decimal=",", lineterminator=";;\r\n"),
    "annotated.tsv": "# featureCounts\n"
    + TABLE.T.assign(symbol="a b", Length=9)[["symbol", "Length", *CELLS]].to_csv(sep="\t"),
}


@pytest.mark.parametrize("name", TEXTS)
@pytest.mark.slow
def test_a_table_gives_its_cells_however_it_was_saved(tmp_path, name):
    assert_counts(converted(write(tmp_path / "in", {name: TEXTS[name]}), tmp_path))


@pytest.mark.parametrize("transposed", [False, True])
def test_a_table_larger_than_memory_reads_as_pandas_reads_it(tmp_path, monkeypatch, transposed):
    monkeypatch.setattr("shardify._sources.cells.formats.count_table._BLOCK_CHARACTERS", 2000)
    table = run(cells=250, genes=60).to_df().astype(object)
    table.iloc[-1, -1] = 1 / 3
    (table.T if transposed else table).to_csv(tmp_path / "a.csv")
    source = source_of(tmp_path / "a.csv")
    assert source.genes().values == "other"
    assert_same(read_matrix(source, tmp_path / "scratch", 20_000), table.to_numpy(float))


def test_a_table_whose_names_do_not_tell_needs_the_flag(tmp_path):
    pd.DataFrame(COUNTS, list("abcdef"), list("wxyz")).to_csv(path := tmp_path / "a.csv")
    with pytest.raises(InputError, match="--cells-in rows or --cells-in columns"):
        converted(path, tmp_path)
    assert_same(converted(path, tmp_path, cells_in="rows").X, COUNTS)
    assert_same(converted(path, tmp_path, cells_in="columns").X, COUNTS.T)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (TABLE.to_csv()[:-5], "has 3 columns on line 7, but its header has 5"),
        (TABLE.to_csv().replace(",7,", ",NA,", 1), f"'NA' on line 2, in column '{GENES[1]}'"),
        (TABLE.to_csv().replace(",7,", ",,", 1), "'' on line 2"),
        (TABLE.to_csv().replace(",7,", ",7,7,", 1), "6 columns on line 2"),
        (TABLE.assign(kind="B").to_csv(), "'B' on line 2, in column 'kind'"),
        (TABLE.assign(Total=9).to_csv(), "a column 'Total'"),
        (TABLE.assign(Total=9).iloc[:, ::-1].to_csv(), "a column 'Total'"),
        (TABLE.assign(cluster=3).to_csv(), "a column 'cluster'.* Move it to the left"),
        (TABLE.assign(Cluster=3).iloc[:, ::-1].T.to_csv(), "a row 'Cluster'"),
        (TABLE.to_csv(sep=";").replace(";7;", ";1.200;"), "thousands or decimals"),
        (TABLE.to_csv(header=False), "has no header"),
        (NUMBERED.to_csv(header=False), "has no header"),
        (NUMBERED.to_csv(index_label="locus"), "'locus' whose numbers hardly repeat"),
        (NUMBERED.rename_axis("locus").reset_index().to_csv(), "'locus' whose numbers hardly"),
        (TABLE.assign(no_feature=9).T.to_csv(), "summary rows such as 'no_feature'"),
        (TABLE.assign(N_unmapped=9).to_csv(), "summary columns such as 'N_unmapped'"),
    ],
)
def test_a_faulty_table_is_refused_with_the_cause(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        converted(write(tmp_path, {"a.csv": text}) / "a.csv", tmp_path)
    assert not (tmp_path / "out/manifest.json").exists()


def test_a_damaged_table_in_a_folder_is_an_error_alone_or_among_others(tmp_path):
    folder = write(tmp_path / "in", {"a.csv.gz": TABLE.to_csv()})
    (folder / "a.csv.gz").write_bytes((folder / "a.csv.gz").read_bytes()[:-9])
    for others in ({}, {"b.csv": TABLE.to_csv()}):
        with pytest.raises(InputError, match=r"a\.csv\.gz is a damaged gzip"):
            converted(write(folder, others), tmp_path)


def test_lists_and_folders_of_files_are_not_taken_for_counts(tmp_path):
    write(tmp_path, {f"in/{name}/0.csv": TABLE.to_csv() for name in "ab"})
    write(tmp_path, {"list.csv": ["name,x,y", "in/a/0.csv,1,2", "in/b/0.csv,3,4"]})
    for path in ("in", "list.csv"):
        assert len(convert(tmp_path / path, tmp_path / "out", no_label=True, overwrite=True)) == 2
    assert len(converted(tmp_path / "in", tmp_path, from_="table")) == 12


@pytest.mark.filterwarnings("ignore:Found no counts")
def test_what_a_table_holds_decides_whether_it_is_metadata(tmp_path):
    rng = np.random.default_rng(0)
    genes, wells = [f"ENSG{i:011d}" for i in range(12)], [f"A{i}" for i in range(12)]

    def table(rows, columns, scale=1):
        return pd.DataFrame(
            rng.poisson(2, (len(rows), len(columns))) * scale, rows, columns
        ).to_csv()

    counts = {
        "GSM1_primary.csv": table(genes, CELLS),
        "GSM2_metastasis.csv.gz": table(genes, BARCODES[10:20], 0.37),
        "GSM3_PCa1.csv": table(genes, wells),
        "GSM4_annotated.csv": table(BARCODES[20:30], genes, 0.37),
        "GSM5_cluster3.csv": table([f"locus{i}" for i in range(12)], BARCODES[30:40]),
    }
    metadata = {
        "GSM1_cellmetadata.csv": table(CELLS, ["reads", "plate"]),
        "GSM1_luminal_meta.csv": table(wells, list("abcdefghijkl")),
        "GSM1_pca.csv": table(CELLS, [f"PC_{i}" for i in range(100)], -0.37),
        "GSM1_umap.csv": table(["UMAP_1", "UMAP_2"], CELLS, 0.37),
        "GSM1_cluster_markers.csv": table(genes, ["p_val", "rank"]),
        "GSM1_pca_loadings.csv": table(genes, [f"PC_{i}" for i in range(100)], -0.37),
        "GSM1_annotation.csv": table(CELLS, ["CD4", "CD8A"]),
    }
    path = archive(tmp_path / "GSE1_RAW.tar", counts | metadata)
    for forced in (None, "table"):
        with (
            pytest.warns(ShardifyWarning, match="is named like metadata, but"),
            pytest.warns(ShardifyWarning, match="Passing over 7 files.* unpack the archive"),
        ):
            found = discover([path], ReadOptions(from_=forced)).sources
        assert [source.name for source in found] == list(counts)


def test_new_layouts_beside_released_ones_are_passed_over_unless_asked_for(tmp_path):
    files = triple("Gene/{}") | LAYOUTS["alevin"] | {"counts.csv": (TABLE + 1).to_csv()}
    folder = write(tmp_path / "in", files)
    with pytest.warns(ShardifyWarning, match=r"quants_mat\.mtx.*counts\.csv"):
        assert_counts(converted(folder, tmp_path))
    assert_counts(converted(folder, tmp_path, from_="table"), COUNTS + 1)


@pytest.mark.parametrize("name", ["GSE1_RAW.tar", "study.tar.gz", "study.zip"])
@pytest.mark.slow
def test_an_archive_gives_its_members_under_their_names(tmp_path, name):
    files = triple("GSM1_{}") | triple("../../GSM2_{}", COUNTS + 1)
    files |= triple(f"{tmp_path}/GSM3_{{}}", COUNTS + 2)
    path = archive(tmp_path / "in" / name, files)
    for given in (path, path.parent):
        data = converted(given, tmp_path, tmp=tmp_path / "a/b")
        assert_same(data.X, np.vstack([COUNTS, COUNTS + 1, COUNTS + 2]))
        assert set(data.obs["_source"]) == {f"GSM{i}_matrix.mtx.gz" for i in (1, 2, 3)}
    assert [*tmp_path.rglob("GSM*")] == []


@pytest.mark.slow
def test_archives_may_hold_hdf5_files_and_other_archives(tmp_path):
    runs = [run(seed)[:40] for seed in range(3)]
    inner = {"outs/a.h5": save(tmp_path / "a.h5", runs[0]).read_bytes()}
    files = {
        "GSM1.tar.gz": archive(tmp_path / "inner.tar.gz", inner).read_bytes(),
        "GSM2.h5ad.gz": save(tmp_path / "b.h5ad", runs[1]).read_bytes(),
        "GSM3_counts.csv.gz": runs[2].to_df().T.to_csv(),
    }
    path = archive(tmp_path / "GSE1_RAW.tar", files)
    with pytest.warns(ShardifyWarning, match=r"in \S*GSE1_RAW\.tar that .*GSM3_counts.*--from"):
        convert(path, tmp_path / "out", no_label=True)
    data = cells_of(convert(path, tmp_path / "out", from_="table", append=True))
    assert_same(data.X, sparse.vstack([runs[i].X for i in (1, 2, 0)]))
    with pytest.raises(InputError, match="is already in"):
        convert(path, tmp_path / "out", from_="table", append=True)


@pytest.mark.slow
def test_a_job_array_unpacks_an_archive_again_and_sees_a_change(tmp_path):
    from shardify._sources.archives import remove_copies

    path, out = archive(tmp_path / "GSE1_RAW.tar", triple("GSM1_{}")), tmp_path / "out"
    run_cli("plan", path, out, "--no-label")
    for step in (*(("task", out, p) for p in ("prepare", "encode", "write")), ("finish", out)):
        remove_copies()  # As if each step were a process of its own.
        run_cli(*step)
    assert_counts(cells_of(open_shards(out)))
    run_cli("plan", path, out, "--no-label", "--overwrite")
    archive(path, triple("GSM1_{}", COUNTS + 1))
    assert "has changed" in run_cli("task", out, "encode").err


@pytest.mark.parametrize("name", ["GSE1_RAW.tar", "study.zip"])
@pytest.mark.parametrize("kept", [0, 600, 3072, -1])
def test_a_damaged_archive_is_refused_and_leaves_nothing(tmp_path, name, kept):
    path = archive(tmp_path / name, triple("GSM1_{}") | triple("GSM2_{}"))
    data = path.read_bytes()
    path.write_bytes(data[:700] + b"x" * 400 + data[1100:] if kept < 0 else data[:-99][:kept])
    with pytest.raises(InputError, match=f"{name} .*damaged"):
        converted(path, tmp_path, tmp=tmp_path / "tmp")
    assert [*tmp_path.glob("tmp/*"), *tmp_path.glob("out/manifest.json")] == []


@pytest.mark.parametrize(("suffix", "kind"), [(".tar", "tar"), (".tar.gz", "tar"), (".zip", "zip")])
def test_an_archive_without_a_suffix_is_told_which_it_needs(tmp_path, suffix, kind):
    path = archive(tmp_path / f"a{suffix}", triple("GSM1_{}"))
    for name, forced in (("download", None), ("index.html?acc=GSE1&format=file", "mtx")):
        path = path.rename(tmp_path / name)
        with pytest.raises(InputError, match=rf"is a {kind} archive.* ends in \.{kind}"):
            source_of(path, from_=forced)
    assert_same(read_matrix(source_of(path.rename(f"{path}.{kind}")), tmp_path), COUNTS)


def test_a_link_in_a_tar_never_leads_to_a_file_on_disk(tmp_path):
    files = triple("GSM1_{}")
    outside = write(tmp_path, {"genes.tsv": files.pop("GSM1_features.tsv.gz")}) / "genes.tsv"
    with tarfile.open(path := archive(tmp_path / "GSE1_RAW.tar", files), "a") as out:
        link = tarfile.TarInfo("GSM1_features.tsv")
        link.type, link.linkname = tarfile.SYMTYPE, str(outside)
        out.addfile(link)
    with pytest.raises(InputError, match="to a file that it does not hold"):
        converted(path, tmp_path)


@pytest.mark.slow
def test_worker_processes_unpack_an_archive_under_tmp_and_remove_it(tmp_path):
    path, tmp = archive(tmp_path / "study.zip", LAYOUTS["alevin"]), tmp_path / "tmp"
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        assert_counts(converted(path, tmp_path, executor=executor, tmp=tmp))
        assert len([*tmp.rglob("quants_mat.mtx")]) == 1
    assert [*tmp.iterdir()] == []


def test_an_archive_of_a_soma_store_is_to_be_unpacked(shared_data):
    with pytest.raises(InputError, match=r"holds a SOMA store\. Unpack it"):
        source_of(shared_data / "other/soma_pbmc_small.tar.gz")


@pytest.mark.slow
def test_archives_and_tables_are_read_at_a_url(tmp_path):
    files = {"counts.csv.gz": TABLE.to_csv()}
    archive(write(tmp_path / "in", files) / "GSE1_RAW.tar", LAYOUTS["parse"])
    with Proxy(from_folder(tmp_path / "in")) as server:
        for name in ("GSE1_RAW.tar", "counts.csv.gz"):
            assert_counts(converted(f"{server.url}/{name}", tmp_path))


def test_lengths_and_summary_rows_are_not_taken_for_counts(tmp_path):
    table = TABLE.T.copy()
    table.insert(0, "gene_length", 1500)
    table.to_csv(tmp_path / "counts.csv")
    assert (
        convert(tmp_path / "counts.csv", tmp_path / "a", no_label=True).obs.index.tolist() == CELLS
    )
    table.loc["__no_feature"] = 9
    table.to_csv(tmp_path / "htseq.csv")
    with pytest.raises(InputError, match="summary rows such as '__no_feature'"):
        convert(tmp_path / "htseq.csv", tmp_path / "b", no_label=True)


@pytest.mark.parametrize("corner", ["Cell_Index", "Unnamed: 0", "sample_id"])
def test_numbers_that_name_or_describe_cells_are_no_genes(tmp_path, corner):
    """BD Rhapsody names its cells by numbers, under `Cell_Index`."""
    table = TABLE.assign(batch=1, nUMI=900)[["batch", "nUMI", *GENES]].set_axis(range(70, 76))
    table.to_csv(tmp_path / "a.csv", index_label=corner)
    source = source_of(tmp_path / "a.csv")
    assert_same(read_matrix(source, tmp_path), COUNTS)
    assert (source.obs().index[0], list(source.obs())) == ("70", ["batch", "nUMI"])


@pytest.mark.parametrize("corner", ["ID_REF", "NCBI", "Row.names", "V1", "tracking_id"])
def test_numbers_that_name_genes_are_no_cell(tmp_path, corner):
    NUMBERED.to_csv(tmp_path / "a.csv", index_label=corner)
    source = source_of(tmp_path / "a.csv")
    assert_same(read_matrix(source, tmp_path), NUMBERED.to_numpy().T)
    assert list(source.genes().ids) == list(NUMBERED.index.astype(str))


def test_a_highly_expressed_first_gene_is_no_id(tmp_path):
    table = pd.DataFrame({"ACTB": np.arange(12) * 31, "CD4": 1, "CD8A": 0}, BARCODES[:12])
    table.to_csv(tmp_path / "a.csv")
    assert_same(read_matrix(source_of(tmp_path / "a.csv"), tmp_path), table.to_numpy())


@pytest.mark.parametrize(("corner", "cells"), [("ensembl_gene_id", 3), ("locus", 12)])
def test_a_header_may_number_the_cells(tmp_path, corner, cells):
    table = pd.DataFrame(NUMBERED.to_numpy()[:4, :cells], GENES, range(1, cells + 1))
    table.to_csv(tmp_path / "a.csv", index_label=corner)
    assert_same(read_matrix(source_of(tmp_path / "a.csv"), tmp_path), table.to_numpy().T)


@pytest.mark.parametrize(
    ("name", "text", "columns"),
    [
        ("barcodes.tsv", ['"x"', *CELLS], []),
        ("barcodes.tsv", ['"x"', *(f'"{i}" "{cell}"' for i, cell in enumerate(CELLS, 1))], []),
        ("barcodes.csv", pd.Series(CELLS).to_csv(), []),
        ("cell_metadata.tsv", pd.DataFrame({"kind": "B"}, CELLS).to_csv(sep="\t"), ["kind"]),
        ("cell_metadata.csv", pd.DataFrame({"x": 0.5, "y": 2}, CELLS).to_csv(), ["x", "y"]),
    ],
)
def test_the_lists_of_an_mtx_may_be_saved_by_r_or_pandas(tmp_path, name, text, columns):
    genes = ["gene_id\tgene_name", *(f"{gene}\tS{gene[-1]}" for gene in GENES)]
    source = source_of(
        write(tmp_path, {"matrix.mtx": mtx(COUNTS.T), "genes.tsv": genes, name: text})
    )
    assert (list(source.obs().index), list(source.obs())) == (CELLS, columns)
    assert (list(source.genes().ids), source.genes().symbols[0]) == (GENES, "S0")


def test_a_list_of_the_wrong_length_is_named(tmp_path):
    folder = write(tmp_path / "in", triple("{}") | {"barcodes.tsv.gz": ["my cells", *CELLS]})
    with pytest.raises(InputError, match=r"has 6 cells, but barcodes\.tsv\.gz has 7 names"):
        converted(folder, tmp_path)
