"""The collators behind the real converter and loader, against scanpy."""

import re
import runpy
import sys
from functools import partial
from pathlib import Path

import anndata as ad
import numpy as np
import pytest
import scanpy as sc
import torch

from shardify import Dense, InputError, ShardifyWarning, Sparse, Tokens, convert, wds_loader

MOUSE, POSITIONS = "h5ad/mouse_cellxgene.h5ad", "genes/gene_coordinates_mus_musculus.csv.gz"


@pytest.fixture(scope="module")
def mouse(shared_data):
    return ad.read_h5ad(shared_data / MOUSE)


@pytest.fixture(scope="module")
def shards(shared_data, tmp_path_factory):
    out = tmp_path_factory.mktemp("mouse") / "out"
    positions = shared_data / POSITIONS
    return convert(shared_data / MOUSE, out, label="cell_type", gene_positions=positions)


def columns_in(adata, shards):
    return [adata.var["ensembl_id"].tolist().index(gene) for gene in shards.var.index]


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Dense, Sparse])
@pytest.mark.parametrize(("dtype", "rtol"), [(torch.float32, 1e-6), (torch.bfloat16, 2**-8)])
def test_normalised_and_logged_genes_equal_scanpys(mouse, shards, kind, dtype, rtol):
    want = mouse.copy()
    sc.pp.normalize_total(want, target_sum=1e4)
    sc.pp.log1p(want)
    want = want[:, np.random.default_rng(0).permutation(want.n_vars)[:200]]
    collate = kind(normalize=1e4, log1p=True, dtype=dtype)
    for batch in wds_loader(shards, genes=want.var["ensembl_id"].tolist(), collate=collate):
        assert batch["x"].dtype == dtype
        got = batch["x"].to_dense().float()
        np.testing.assert_allclose(got, want.X[batch["index"].numpy()].toarray(), rtol=rtol)


@pytest.mark.slow
def test_top_genes_along_the_genome_carry_their_counts_and_position_bins(mouse, shards):
    counts, var = mouse.X.toarray()[:, columns_in(mouse, shards)], shards.var
    order = var["genomic_order"].replace(-1, len(var)).to_numpy()
    batch = next(iter(wds_loader(shards, collate=Tokens(k=30, order="genome"))))
    for i, cell in enumerate(counts[batch["index"]]):
        top = np.argsort(-cell, kind="stable")[: min(30, np.count_nonzero(cell))]
        top, real = sorted(top, key=lambda gene: (order[gene], gene)), batch["mask"][i]
        assert batch["genes"][i, real].tolist() == top
        assert batch["x"][i, real].tolist() == cell[top].tolist()
        assert batch["positions"][i, real].tolist() == var["position_bin"].iloc[top].tolist()
        assert batch["depth"][i] == cell.sum()


def test_geneformer_ranks_by_the_training_splits_medians(mouse, shards):
    scaled = sc.pp.normalize_total(mouse, target_sum=1e4, inplace=False)["X"].toarray()
    scaled = scaled[:, columns_in(mouse, shards)]
    scores = scaled / np.ma.median(np.ma.masked_equal(scaled, 0), axis=0).filled(1)
    batch = next(iter(wds_loader(shards, collate=Tokens.geneformer(length=20))))
    for cell, genes, real in zip(
        scores[batch["index"]], batch["genes"], batch["mask"], strict=True
    ):
        np.testing.assert_allclose(cell[genes[real]], -np.sort(-cell)[: real.sum()], rtol=1e-4)


@pytest.mark.slow
def test_random_tokens_are_the_same_after_a_resume_and_new_in_the_next_epoch(shards):
    def loader():
        return wds_loader(shards, collate=Tokens.scdataloader(how="random expr", max_len=20))

    def by_cell(batches):
        index, genes = (torch.cat([b[key] for b in batches]) for key in ("index", "genes"))
        return genes[index.argsort()]

    unbroken, broken, resumed = loader(), loader(), loader()
    first, second = by_cell(list(unbroken)), by_cell(list(unbroken))
    head = next(iter(broken))
    resumed.load_state_dict(broken.state_dict())
    assert torch.equal(by_cell([head, *resumed]), first)
    assert (first != second).any(dim=1).all()


@pytest.mark.slow
def test_genes_that_a_file_lacks_are_masked_and_never_drawn_as_zeros(mouse, tmp_path):
    inputs = [mouse[:100].copy(), mouse[100:200, :800].copy()]
    shards = convert(inputs, tmp_path / "out", label="cell_type")
    in_second = shards.var.index.isin(inputs[1].var["ensembl_id"])
    measured = torch.from_numpy((np.arange(200) < 100)[:, None] | in_second)
    with pytest.warns(ShardifyWarning, match="322 of the 1,122 genes"):
        batch = next(iter(wds_loader(shards)))
    assert torch.equal(batch["measured"], measured[batch["index"]])
    batch = next(iter(wds_loader(shards, collate=Tokens(k=300, fill=True))))
    assert measured[batch["index"]].gather(1, batch["genes"]).all()


def test_scaled_values_are_not_normalised_again(shared_data, tmp_path):
    shards = convert(shared_data / "h5ad/soma_csc.h5ad", tmp_path / "o", label="groups", counts="X")
    with pytest.raises(InputError, match="not counts"):
        wds_loader(shards, collate=Dense(normalize=1e4))


@pytest.mark.slow
def test_the_transformer_example_learns_mouse_cell_types(shared_data, monkeypatch, capsys, request):
    # torch's threads spin while they wait, which is very slow beside other test processes.
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)
    example = Path(__file__).parents[2] / "examples" / "train_transformer.py"
    files = [str(shared_data / name) for name in (MOUSE, POSITIONS)]
    monkeypatch.setattr(sys, "argv", [example.name, *files, "--epochs", "4"])
    runpy.run_path(str(example), run_name="__main__")
    epochs = re.findall(r"loss (\S+), val accuracy (\S+)", capsys.readouterr().out)
    (first_loss, _), *_, (last_loss, accuracy) = np.array(epochs, float)
    assert last_loss < first_loss / 2
    assert accuracy > 0.4
