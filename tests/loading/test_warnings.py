"""A loader warns or raises where it leaves samples out, gives only zeros or ignores an argument."""

import re
import warnings

import numpy as np
import pytest
from builders import make_adata
from loader_cases import gathered

from shardify import (
    Dense,
    InputError,
    Schedule,
    ShardifyWarning,
    Sparse,
    Tokens,
    convert,
    wds_loader,
)

pytestmark = pytest.mark.filterwarnings("error::shardify.ShardifyWarning")

ONLY_IN_FULL = [f"ENSG{i:011d}" for i in range(70, 80)]


def quietly(function, *args, **kwargs):
    with warnings.catch_warnings(action="ignore", category=ShardifyWarning):
        return function(*args, **kwargs)


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    """60 cells of which 5 have no donor, and then 30 without the column or the last ten genes."""
    folder = tmp_path_factory.mktemp("inputs")
    full, partial = make_adata((40, 20), genes=80), make_adata((20, 10), genes=70, prefix="other")
    full.obs.iloc[:5, full.obs.columns.get_loc("donor_id")] = np.nan
    del partial.obs["donor_id"]
    for name, adata in {"full": full, "partial": partial}.items():
        adata.obsm["X_pca"] = adata.X[:, :2].toarray()
        adata.write_h5ad(folder / f"{name}.h5ad")
    inputs = [folder / "full.h5ad", folder / "partial.h5ad"]
    return quietly(convert, inputs, folder / "out", obsm="X_pca", quiet=True)


MASKED = Dense(measured=True)


@pytest.mark.parametrize("columns", ["donor_id", ["cell_type", "donor_id"]], ids=str)
@pytest.mark.parametrize("ratios", [None, Schedule({0: "natural", 3: "balanced"})], ids=str)
@pytest.mark.slow
def test_balance_by_warns_which_samples_it_never_draws(shards, columns, ratios):
    arguments = {"balance_by": columns, "ratios": ratios, "collate": MASKED}
    with pytest.warns(
        ShardifyWarning, match="35 of 90 samples.*every sample of .*partial"
    ) as caught:
        wds_loader(shards, **arguments)
    (message,) = (str(warning.message) for warning in caught)
    assert "full" not in message
    remedy = re.search('where="(.*)"', message)[1]
    assert set(gathered(wds_loader(shards, where=remedy, **arguments))) <= set(range(5, 60))


def test_natural_ratios_draw_them_and_need_no_warning(shards):
    loader = wds_loader(shards, balance_by="donor_id", ratios="natural", collate=MASKED)
    assert sorted(gathered(loader)) == list(range(90))


def test_balancing_by_a_column_with_no_known_value_is_an_error(shards):
    with pytest.raises(InputError, match="known value of 'donor_id'"):
        wds_loader(shards, balance_by="donor_id", where=np.arange(90) >= 60)


def test_cells_in_no_batch_of_the_gene_ranking_get_a_warning(shards):
    with pytest.warns(ShardifyWarning) as caught:
        shards.gene_statistics("donor_id")
    assert "35 of 90 cells have no known 'donor_id'" in str(caught[0].message)


@pytest.mark.parametrize(
    "collate", [Dense(), Sparse(measured=False), Tokens(k=3)], ids=["dense", "sparse", "tokens"]
)
def test_cells_with_none_of_the_loaded_genes_are_an_error(shards, collate, tmp_path):
    query, arguments = make_adata(genes=70), {"genes": ONLY_IN_FULL, "collate": collate}
    converted = quietly(convert, query, tmp_path, like=shards, quiet=True)
    for cells, others in [
        (query, {"like": shards.schema}),
        (converted, {}),
        (shards, {"where": np.arange(90) >= 60}),
    ]:
        with pytest.raises(InputError, match="measured none of the 10 genes being loaded"):
            quietly(wds_loader, cells, **arguments, **others)


def test_a_query_with_no_gene_of_the_vocabulary_is_an_error(shards):
    tokens = Tokens(k=3, vocabulary=ONLY_IN_FULL)
    with pytest.raises(InputError, match="only padding"):
        quietly(wds_loader, make_adata(genes=70), like=shards, collate=tokens)
    with pytest.warns(ShardifyWarning, match="Some inputs.*only padding"):
        wds_loader(shards, collate=tokens)


def test_one_input_with_none_of_the_loaded_genes_gets_a_warning_if_it_is_drawn(shards):
    with pytest.warns(ShardifyWarning, match="30 of 90 cells come from inputs that measured none"):
        wds_loader(shards, genes=ONLY_IN_FULL, collate=MASKED)
    wds_loader(shards, genes=ONLY_IN_FULL, collate=MASKED, where=np.arange(90) < 60)


def test_a_querys_unseen_categories_get_a_warning(shards):
    with pytest.warns(ShardifyWarning, match="'donor_id' values 'donor 4'"):
        wds_loader(make_adata((9, 9), genes=80, donors=5), like=shards, obs="donor_id")


def test_arguments_without_effect_get_a_warning(shards):
    with pytest.warns(ShardifyWarning, match="genes= has no effect"):
        wds_loader(shards, fields="X_pca", genes=ONLY_IN_FULL)
    for place in shards, shards.path:
        with pytest.warns(ShardifyWarning, match="storage_options has no effect"):
            wds_loader(place, storage_options={"anon": True}, collate=MASKED)
    with pytest.warns(ShardifyWarning, match="changed 'index'"):
        list(wds_loader(shards, fields="X_pca", sample_transform=lambda s: s | {"index": 0}))
    list(wds_loader(shards, fields="X_pca", sample_transform=lambda s: s | {"index": +s["index"]}))


@pytest.mark.parametrize(
    ("decode", "message"),
    [("rgb8", "is for images"), (True, "decode=True is for"), (["pil", "rgb8"], "only 'pil'")],
    ids=str,
)
def test_a_decoder_that_fits_no_field_gets_a_warning(tmp_path, decode, message):
    shards = convert([{"sound.wav": b"RIFF", "label": "a"}], tmp_path, quiet=True)
    with pytest.warns(ShardifyWarning) as caught:
        wds_loader(shards, decode=decode)
    assert message in str(caught[0].message)
