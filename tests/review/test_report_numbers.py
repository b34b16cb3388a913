"""The functions that compute the report's numbers, on inputs that are hard to convert."""

import numpy as np
import pandas as pd
import pytest
from builders import make_adata

from shardify import convert
from shardify._review.report.cells import distribution, genomes
from shardify._review.report.origin import overview
from shardify._store.shard_set import catalog_of


def test_a_urls_password_and_signature_stay_out_of_the_page(tmp_path):
    manifest = catalog_of(convert(make_adata(), tmp_path, quiet=True)).manifest
    assert overview(manifest, "https://me:secret@host/sets/pbmc/?key=a/b")["name"] == "pbmc"
    assert overview(manifest, "https://me:secret@host")["name"] == "Shard set"


@pytest.mark.parametrize("seed", range(20))
def test_every_cell_is_in_one_bar_or_is_a_zero(seed):
    rng = np.random.default_rng(seed)
    whole = bool(seed % 4)
    values = rng.lognormal(rng.uniform(-1, 9), rng.uniform(0, 3), rng.integers(1, 300))
    values = np.floor(values) if whole else values - 5
    found = distribution(values, np.array([0, 0, len(values)]), whole=whole)
    assert found["zeros"] == (np.count_nonzero(values == 0) if found["log"] else 0)
    assert (np.diff(found["edges"]) > 0).all() and len(found["counts"]) <= 48
    assert found["medians"] == [None, np.median(values)]


def test_organisms_have_a_genome_each_without_their_scaffolds():
    names = ["chrM", "chrX", "KI270728.1", "chr10"] + ["chr2"] * 200 + ["2L", None]
    var = pd.DataFrame(
        {
            "chromosome": pd.Categorical(names),
            "start": [*range(205), -1],
            "organism": pd.Categorical(["mouse"] * 204 + ["fly"] * 2),
            "is_gene": True,
            "position_bin": 0,
        }
    )
    mouse, fly = genomes(var)
    assert [c["name"] for c in mouse["chromosomes"]] == ["chr2", "chr10", "chrX", "chrM"]
    assert (mouse["other_sequences"], fly["genes"], fly["placed"]) == (1, 2, 1)
