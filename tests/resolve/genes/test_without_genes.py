"""Peaks and antibodies are counted where there are no genes, and only there."""

import anndata
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp

from shardify import Dense, HighlyVariable, InputError, Tokens, convert, wds_loader

RNG = np.random.default_rng(0)
COUNTS = RNG.negative_binomial(2, RNG.uniform(0.2, 0.9, 120), (80, 120)).astype(np.float32)
PEAKS = [f"chr1:{500 * k}-{500 * (k + 1)}" for k in range(120)]


def cells(names, x=COUNTS, **var):
    obs = pd.DataFrame({"cell_type": list("ab" * 40)}, [f"c{i}" for i in range(80)])
    return anndata.AnnData(sp.csr_matrix(x[:, : len(names)]), obs, pd.DataFrame(var, names))


def shard(inputs, out, **options):
    return convert(inputs, out, label="cell_type", quiet=True, **options)


def rows(data, key="x", **options):
    batch = next(iter(wds_loader(data, batch_size=256, shuffle=False, **options)))
    return batch[key].numpy()[batch["index"].numpy().argsort()]


def scaled(x, by=None):
    return x / (x if by is None else by).sum(axis=1, keepdims=True) * 1e4


def test_peaks_are_known_in_their_usual_spellings(tmp_path):
    peaks = [
        *("chr1:0-500", "chr1-0-500", "chr1_0_500", "chr1.0.500", "chr1:0:500", "Chr1:1,000-1,500"),
        *("1:0-500", "1-0-500", "X_10_90", "2L:5-505", "GL000194.1-100-600", "GRCh38_chr1:0-500"),
        "chrUn_KI270742v1_10_510",
    ]
    genes = ["CHRNA1", "RP11-34P13.7", "KRTAP5-1", "mir-1302-2", "9-11-2020", "tRNA:Ala-AGC-1-1"]
    genes += [f"GENE{k}" for k in range(10)]
    var = shard(cells(peaks + genes), tmp_path / "out").var
    assert list(var.index[var["is_gene"]]) == genes


@pytest.mark.parametrize(
    "adata",
    [
        cells([*PEAKS[:-1], "LG7-100-600"]),
        cells([f"CD{k}" for k in range(120)], feature_types="Antibody Capture"),
    ],
    ids=["peaks", "antibodies"],
)
def test_a_matrix_without_genes_is_normalised_and_ranked_over_its_features(tmp_path, adata):
    shards = shard(adata, tmp_path / "out")
    assert not shards.var["is_gene"].any()
    for data, like in ((shards, None), (adata, shards)):
        dense = rows(data, like=like, collate=Dense(normalize=1e4))
        np.testing.assert_allclose(dense, scaled(COUNTS), rtol=1e-5)
        top = rows(data, like=like, collate=Tokens(k=5))
        assert np.array_equal(top, np.sort(COUNTS)[:, :-6:-1])
    medians = np.nanmedian(np.where(COUNTS > 0, scaled(COUNTS), np.nan), axis=0)
    np.testing.assert_allclose(shards.gene_statistics()["nonzero_median"], medians, rtol=1e-5)


def test_totals_of_peaks_from_an_earlier_release_are_refused(tmp_path, monkeypatch):
    # Earlier releases did not write this finding.
    monkeypatch.setattr("shardify._resolve.genes.vocabulary.WITHOUT_GENES", "unrelated")
    adata = cells(PEAKS)
    adata.obs["fragments"] = COUNTS.sum(axis=1)
    shards = shard(adata, tmp_path / "out")
    for collate in (Dense(normalize=1e4), Tokens(k=5)):
        with pytest.raises(
            InputError, match="Convert the inputs again, or give the collator depth"
        ):
            wds_loader(shards, collate=collate)
    dense = rows(shards, collate=Dense(normalize=1e4, depth="fragments"))
    np.testing.assert_allclose(dense, scaled(COUNTS), rtol=1e-5)


def test_filters_count_peaks(tmp_path):
    expressed = (COUNTS > 0).sum(axis=1)
    least = int(np.median(expressed))
    obs = shard(cells(PEAKS), tmp_path / "out", min_genes=least).obs
    assert obs["_total_counts"].tolist() == COUNTS.sum(axis=1)[expressed >= least].tolist()


def test_highly_variable_peaks_are_chosen_as_genes_would_be(tmp_path):
    pytest.importorskip("skmisc")
    peaks = shard(cells(PEAKS), tmp_path / "peaks")
    genes = shard(cells([f"GENE{k}" for k in range(120)]), tmp_path / "genes")
    assert np.array_equal(*(rows(shards, genes=HighlyVariable(10)) for shards in (peaks, genes)))


def test_a_multiome_counts_its_genes_unless_only_peaks_are_kept(tmp_path):
    adata = cells([*(f"GENE{k}" for k in range(40)), *PEAKS[:80]])
    whole = shard(adata, tmp_path / "whole")
    dense = Dense(normalize=1e4)
    np.testing.assert_allclose(
        rows(whole, collate=dense), scaled(COUNTS, COUNTS[:, :40]), rtol=1e-5
    )
    assert rows(whole, "genes", collate=Tokens(k=5)).max() < 40

    (tmp_path / "peaks.txt").write_text("\n".join(PEAKS[:80]))
    peaks = shard(adata, tmp_path / "peaks", genes=tmp_path / "peaks.txt")
    np.testing.assert_allclose(rows(peaks, collate=dense), scaled(COUNTS[:, 40:]), rtol=1e-5)
