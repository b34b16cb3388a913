"""Many small h5ad files share work, and must convert as each would alone."""

import anndata as ad
import h5py
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import shardify
from shardify import InputError, ShardifyWarning
from shardify._sources import discover
from shardify._sources.hdf5 import guard
from shardify._sources.hdf5.text_heap import stored_texts
from shardify._sources.options import ReadOptions

GENES = [f"ENSG{i:011d}" for i in range(30)]


@pytest.fixture(autouse=True)
def few_are_many(monkeypatch):
    monkeypatch.setattr(discover, "_MANY_FILES", 2)


def sample(number, genes=GENES):
    rng = np.random.default_rng(number)
    cells = 10 + number
    names = ["".join(letters) for letters in rng.choice(list("ACGT"), (cells, 16))]
    obs = pd.DataFrame({"kind": rng.choice(["a", "b"], cells)}, index=names)
    var = pd.DataFrame({"gene_symbols": [f"G{int(gene[4:])}" for gene in genes]}, index=genes)
    return ad.AnnData(sparse.csr_matrix(rng.poisson(2, (cells, len(genes))), dtype="f4"), obs, var)


def write_all(folder, samples):
    folder.mkdir()
    for number, adata in enumerate(samples):
        adata.write_h5ad(folder / f"{number}.h5ad", compression="gzip" if number % 2 else None)
    return sorted(folder.iterdir())


@pytest.mark.slow
def test_each_file_keeps_its_own_genes_and_the_bytes_are_the_same(tmp_path, monkeypatch):
    swapped = [*GENES[:-2], GENES[-1], GENES[-2]]
    samples = [sample(n, genes) for n, genes in enumerate([GENES, GENES, swapped, GENES[5:]] * 2)]
    samples[4].X = samples[4].X.tocsc()
    samples[5].raw = sample(5, swapped)
    write_all(tmp_path / "in", samples)
    shards = shardify.convert(tmp_path / "in", tmp_path / "many", label="kind")
    for row, (source, number) in enumerate(shards.obs[["_source", "_row"]].to_numpy()):
        adata = samples[int(source[0])]
        counts = (adata.raw.to_adata() if adata.raw else adata).to_df().iloc[number]
        assert shards[row]["x"].tolist() == counts.reindex(shards.var.index, fill_value=0).tolist()

    monkeypatch.setattr(discover, "_MANY_FILES", 100)
    shardify.convert(tmp_path / "in", tmp_path / "few", label="kind")
    many, few = (
        [path.read_bytes() for path in sorted((tmp_path / name).rglob("*")) if path.is_file()]
        for name in ("many", "few")
    )
    assert many == few


@pytest.mark.slow
def test_damaged_files_are_named_and_the_files_after_them_are_read(tmp_path, monkeypatch):
    monkeypatch.setattr(guard, "CPU_SECONDS", 0.3)
    paths = write_all(tmp_path / "in", map(sample, range(8)))
    content = paths[0].read_bytes()
    heap = content.index(b"GCOL")
    paths[0].write_bytes(content[: heap + 16] + bytes(64) + content[heap + 80 :])
    paths[3].write_bytes(paths[3].read_bytes()[:5000])
    with pytest.warns(ShardifyWarning, match=r"0\.h5ad is damaged: the HDF5 library hangs"):
        shards = shardify.convert(tmp_path / "in", tmp_path / "out", label="kind", skip_bad=True)
    assert set(shards.obs["_source"]) == {f"{n}.h5ad" for n in (1, 2, 4, 5, 6, 7)}


def test_files_with_only_obsm_convert(tmp_path):
    samples = [ad.AnnData(obs=sample(n).obs, obsm={"e": np.full((10 + n, 2), n)}) for n in range(3)]
    write_all(tmp_path / "in", samples)
    shards = shardify.convert(tmp_path / "in", tmp_path / "out", label="kind", obsm="e")
    numbers = [int(name[0]) for name in shards.obs["_source"]]
    assert [shards[row]["e"].tolist() for row in range(33)] == [[n, n] for n in numbers]


def test_a_subset_of_another_file_is_still_found(tmp_path):
    write_all(tmp_path / "in", [sample(0), sample(20), sample(20)[:12].copy()])
    with pytest.raises(InputError, match=r"1\.h5ad holds all 12 cells of .*2\.h5ad"):
        shardify.convert(tmp_path / "in", tmp_path / "out", label="kind")


def test_changed_and_linked_files_are_read_anew(tmp_path):
    paths = write_all(tmp_path / "in", map(sample, range(3)))
    sample(2, GENES[::-1]).write_h5ad(other := tmp_path / "other.h5")
    with h5py.File(paths[2], "a") as file:
        del file["var"]
        file["var"] = h5py.ExternalLink(str(other), "var")
    first, second, linked = discover.discover(paths, ReadOptions()).sources
    assert first.genes() is second.genes()
    assert linked.linked_files() == [str(other)]
    sample(7, GENES[::-1]).write_h5ad(paths[1])
    assert (list(second.genes().ids), len(second.obs())) == (GENES[::-1], 17)


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_stored_texts_are_those_that_were_written(tmp_path, compression):
    rng = np.random.default_rng(0)
    columns = [
        ["é" * rng.integers(20) + "x" * rng.integers(2) for _ in range(n)] for n in (7, 9000)
    ]
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for number, texts in enumerate(columns):
            data = np.array(texts, h5py.string_dtype())
            file.create_dataset(str(number), data=data, compression=compression)
    with h5py.File(tmp_path / "a.h5") as file:
        for number, texts in enumerate(columns):
            assert stored_texts(file[str(number)]) == b"".join(
                len(text).to_bytes(8, "little") + text + bytes(-len(text) % 8)
                for text in map(str.encode, texts)
            )
