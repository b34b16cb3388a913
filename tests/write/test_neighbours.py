"""`--obsp`, against the AnnData subset to the cells that were kept."""

import anndata
import numpy as np
import pandas as pd
import pytest
from builders import run_cli
from scipy import sparse

import shardify
from shardify import InputError
from shardify._sources.cells import transpose

FORMS = {"csr": sparse.csr_matrix, "csc": sparse.csc_matrix, "dense": lambda graph: graph}


def cells(seed, count=60, form="csr"):
    rng = np.random.default_rng(seed)
    obs = pd.DataFrame({"cell_type": rng.choice(["B", "T"], count), "age": rng.random(count)})
    obs.index = [f"{seed}-{row}" for row in range(count)]
    counts = sparse.csr_matrix(rng.poisson(2, (count, 8)).astype("f4"))
    adata = anndata.AnnData(counts, obs, pd.DataFrame(index=list("ABCDEFGH")))
    for key, density in (("knn", 0.2), ("Sparse one", 0.02)):
        graph = rng.random((count, count)) * (rng.random((count, count)) < density)
        adata.obsp[key] = FORMS[form](graph.astype("f4"))
    return adata


def assert_graph(shards, inputs, key="knn"):
    subsets = [adata[adata.obs_names.isin(shards.obs.index)] for adata in inputs]
    expected = sparse.block_diag([sparse.csr_array(subset.obsp[key]) for subset in subsets]).tocsr()
    assert expected.shape[0] == len(shards)
    assert expected.nnz
    names = [f"{key}_rows", f"{key}_weights"]
    for batch in shardify.wds_loader(shards, split="all", shuffle=False, fields=names):
        for at, row in enumerate(batch["index"].tolist()):
            rows, weights = (batch[n][at][batch[f"{n}_mask"][at]].tolist() for n in names)
            assert (rows, weights) == (expected[[row]].indices.tolist(), list(expected[[row]].data))


@pytest.mark.slow
@pytest.mark.parametrize("encoding", ["plain", "packed"])
def test_neighbours_are_renumbered_after_every_filter(encoding, tmp_path):
    inputs = [cells(seed, form=form) for seed, form in enumerate(FORMS)]
    inputs[0].write_h5ad(tmp_path / "a.h5ad")
    inputs[1].write_h5ad(tmp_path / "b.h5ad")
    shards = shardify.convert(
        [tmp_path / "a.h5ad", tmp_path / "b.h5ad", inputs[2]],
        tmp_path / "out",
        obsp=["knn", "Sparse one"],
        where="age > 0.1",
        min_counts=13,
        max_per_class=50,
        val=0.2,
        encoding=encoding,
        shard_size="20KB",
    )
    assert len(shards) == 100
    assert_graph(shards, inputs)
    assert_graph(shards, inputs, "Sparse one")
    assert not run_cli("verify", tmp_path / "out").status


def test_an_append_inherits_the_graph_and_offsets_its_rows(tmp_path):
    inputs = [cells(0), cells(1)]
    shardify.convert(inputs[0], tmp_path, obsp="knn", min_counts=14)
    shards = shardify.convert(inputs[1], tmp_path, append=True)
    assert_graph(shards, inputs)
    assert not any(field.optional for field in shards.fields)
    with pytest.raises(InputError, match="already in"):
        shardify.convert(inputs[0], tmp_path, append=True)


@pytest.mark.slow
def test_a_job_array_stores_the_graph_and_repairs_its_file(tmp_path, monkeypatch):
    monkeypatch.setattr(transpose, "_SORT_IN_MEMORY", 1)
    adata, out = cells(0, form="csc"), tmp_path / "out"
    adata.write_h5ad(tmp_path / "a.h5ad")
    run_cli("plan", tmp_path / "a.h5ad", out, "--obsp", "knn", "--min-counts", 14)
    for step in ("prepare", "encode", "layout"):
        assert not run_cli("task", out, step).status
    (saved,) = out.rglob("neighbours-0.bin")
    saved.write_bytes(saved.read_bytes()[::-1])
    assert "lost or altered" in run_cli("task", out, "write").err
    for index in (0, 1):
        assert not run_cli("task", out, "write", "--index", index, "--of", 2).status
    assert not run_cli("finish", out).status
    assert_graph(shardify.open_shards(out), [adata])


def test_export_gives_the_graph_back(tmp_path):
    adata = cells(0)
    shards = shardify.convert(adata, tmp_path / "out", obsp="knn", min_counts=14)
    assert not run_cli("export", tmp_path / "out", tmp_path / "back.h5ad").status
    graph = anndata.read_h5ad(tmp_path / "back.h5ad").obsp["knn"]
    assert np.array_equal(graph.toarray(), adata[shards.obs.index].obsp["knn"].toarray())


def test_a_stored_zero_is_a_neighbour(tmp_path):
    adata = cells(0, 3)
    adata.obsp["knn"] = sparse.csr_matrix(([0.0, 2.0], [2, 1], [0, 2, 2, 2]), (3, 3))
    shards = shardify.convert(adata, tmp_path, obsp="knn")
    (batch,) = shardify.wds_loader(shards, shuffle=False, fields=["knn_rows", "knn_weights"])
    first = batch["index"].argmin()
    assert batch["knn_rows"][first].tolist() == [1, 2]
    assert batch["knn_weights"][first].tolist() == [2, 0]


def test_a_missing_or_damaged_graph_is_refused(tmp_path):
    adata = cells(0)
    assert "Did you mean 'knn'?" in shardify.preview(adata, obsp="kn")["problems"][0]
    adata.obsp["knn"].indices[5] = 60
    with pytest.raises(InputError, match="obsp/knn names a cell that it lacks"):
        shardify.convert(adata, tmp_path / "out", obsp="knn")
    assert not (tmp_path / "out").exists()
