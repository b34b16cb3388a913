import gzip

import h5py
import numpy as np
import pytest
import scipy.io
from cell_inputs import assert_same, counts, read_matrix, source_of

from shardify import InputError

HEADER = "%%MatrixMarket matrix coordinate integer general\n% a comment\n"


def write_folder(folder, matrix, *, prefix="", version=3):
    folder.mkdir(exist_ok=True)
    cells, genes = matrix.shape
    scipy.io.mmwrite(folder / f"{prefix}matrix.mtx", matrix.T, symmetry="general")
    (folder / f"{prefix}barcodes.tsv").write_text("".join(f"C{i}-1\n" for i in range(cells)))
    kinds = ["\tAntibody Capture"] + ["\tGene Expression"] * genes if version == 3 else [""] * genes
    features = "".join(f"E{i}\tS{i}{kinds[i]}\n" for i in range(genes))
    (folder / f"{prefix}{'features' if version == 3 else 'genes'}.tsv").write_text(features)
    for path in list(folder.iterdir()) if version == 3 else ():
        path.with_name(f"{path.name}.gz").write_bytes(gzip.compress(path.read_bytes()))
        path.unlink()
    return folder


@pytest.mark.parametrize(("version", "prefix"), [(2, ""), (3, ""), (3, "GSM1_")])
@pytest.mark.parametrize("memory", [5000, 10**8])
@pytest.mark.slow
def test_a_folder_reads_as_scanpy_reads_it(tmp_path, version, prefix, memory):
    import scanpy as sc

    folder = write_folder(tmp_path / "run", counts(dtype=int), prefix=prefix, version=version)
    source, adata = source_of(folder), sc.read_10x_mtx(folder, prefix=prefix, gex_only=False)
    genes = source.genes()
    assert_same(read_matrix(source, tmp_path / "scratch", memory), adata.X)
    assert list(source.obs().index) == list(adata.obs_names)
    assert list(genes.ids) == list(adata.var.gene_ids)
    assert list(genes.symbols) == list(adata.var_names)
    assert list(genes.var.get("feature_types", [])) == list(adata.var.get("feature_types", []))
    assert source.name == ("GSM1_matrix.mtx.gz" if prefix else "run")
    assert len(source.files()) == 3


def test_real_values_are_parsed_exactly(tmp_path):
    matrix = counts(dtype=float) / 7
    matrix.data[0] = np.nan
    assert_same(read_matrix(source_of(write_folder(tmp_path / "run", matrix)), tmp_path), matrix)


def test_order_spacing_and_line_ends_do_not_matter(tmp_path):
    folder = write_folder(tmp_path / "run", counts(3, 2), version=2)
    text = HEADER + "\n2 3 3\n2\t3\t5\n  1  1  4 \n\n2 3 1"
    (folder / "matrix.mtx").write_bytes(text.replace("\n", "\r\n").encode())
    assert_same(read_matrix(source_of(folder), tmp_path), [[4, 0], [0, 0], [0, 6]])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (HEADER + "2 3 2\n1 1 4\n", "fewer entries than the 2"),
        (HEADER + "2 3 2\n", "cannot be read"),
        (HEADER + "2 3 1\n1 1 4\n2 2 4\n", "more entries than the 1"),
        (HEADER + "2 3 0\n1 1 4\n", "more entries than the 0"),
        (HEADER + "2 3 2\n1 1 4\n2 2", "cannot be read"),
        (HEADER.replace("integer", "real") + "2 3 2\n1 1 4\n2 2", "cannot be read"),
        (HEADER + "2 3 1\n1 1 0.5\n", "cannot be read"),
        (HEADER + "2 3 1\n1 1 4 0\n", "4 numbers on a line"),
        (HEADER + f"2 3 1\n1 1 {2**63}\n", "(values above|cannot be read)"),
        (HEADER + "2 3 1\n0 1 4\n", "entries outside"),
        (HEADER + "2 3 1\n1 4 4\n", "entries outside"),
        (HEADER + "4 3 1\n1 1 4\n", "4 rows and 3 columns, but genes.tsv has 2 names"),
        (HEADER + "2 3\n", "header does not give"),
        (HEADER + f"2 {2**40} 0\n", "two axes of at most"),
        (HEADER.replace("general", "symmetric") + "2 3 0\n", "does not start with"),
        ("", "does not start with"),
    ],
)
def test_a_faulty_matrix_is_refused_with_the_cause(tmp_path, text, cause):
    folder = write_folder(tmp_path / "run", counts(3, 2), version=2)
    (folder / "matrix.mtx").write_text(text)
    with pytest.raises(InputError, match=rf"matrix\.mtx .*{cause}"):
        read_matrix(source_of(folder), tmp_path)


def test_a_missing_list_is_named(tmp_path):
    (write_folder(tmp_path / "run", counts()) / "barcodes.tsv.gz").unlink()
    with pytest.raises(InputError, match=r"needs barcodes\.tsv"):
        source_of(tmp_path / "run")


def test_unsigned_integers_are_read(tmp_path):
    folder = write_folder(tmp_path / "run", counts(3, 2), version=2)
    text = HEADER.replace("integer", "unsigned-integer") + "2 3 1\n2 3 5\n"
    (folder / "matrix.mtx").write_text(text)
    assert_same(read_matrix(source_of(folder), tmp_path), [[0, 0], [0, 0], [0, 5]])


def test_two_lists_of_features_must_agree(tmp_path):
    folder = write_folder(tmp_path / "run", counts(3, 2))
    (folder / "genes.tsv").write_text("E0\nE1\n")
    assert list(source_of(folder).genes().ids) == ["E0", "E1"]
    (folder / "genes.tsv").write_text("E1\nE0\n")
    with pytest.raises(InputError, match=r"both features\.tsv\.gz and genes\.tsv"):
        source_of(folder)


def add_genome(path, genome, matrix):
    with h5py.File(path, "a") as file:
        group = file.create_group(genome)
        for name in ("data", "indices", "indptr"):
            group[name] = getattr(matrix, name)
        group["shape"] = matrix.shape[::-1]
        for name, count in zip(("barcodes", "genes", "gene_names"), (60, 40, 40), strict=True):
            group[name] = np.array([f"{genome}_{name}{i}" for i in range(count)], "S")


@pytest.mark.slow
def test_cell_ranger_2_files_have_a_matrix_for_each_genome(tmp_path):
    import scanpy as sc

    path = tmp_path / "a.h5"
    add_genome(path, "hg19", counts(dtype="i4"))
    assert_same(read_matrix(source_of(path), tmp_path), sc.read_10x_h5(path).X)
    add_genome(path, "mm10", counts(seed=1, dtype="i4"))
    with pytest.raises(InputError, match="--counts: 'hg19', 'mm10'"):
        source_of(path)
    source, adata = source_of(path, counts="mm10"), sc.read_10x_h5(path, genome="mm10")
    assert_same(read_matrix(source, tmp_path), adata.X)
    assert list(source.genes().symbols) == list(adata.var_names)
