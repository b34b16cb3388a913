"""Variable genes and token medians from a chosen part of the cells."""

import copy
import pickle

import anndata as ad
import numpy as np
import pytest
import scanpy as sc
import scipy.sparse as sp
from builders import make_adata
from loader_cases import epoch_of, gathered, saved

from shardify import (
    HighlyVariable,
    InputError,
    Schema,
    ShardifyWarning,
    Tokens,
    convert,
    open_shards,
    wds_loader,
)

pytestmark = pytest.mark.filterwarnings("error::shardify.ShardifyWarning")

HELD_OUT = "donor 3"


@pytest.fixture(scope="module")
def adata():
    """The held-out donor has ten genes of its own, which would be the most variable."""
    adata, rng = make_adata((400, 150, 50), genes=300), np.random.default_rng(1)
    values = rng.poisson(rng.gamma(0.7, rng.uniform(0.3, 6, 300), adata.shape))
    held_out = (adata.obs["donor_id"] == HELD_OUT).to_numpy()
    values[:, :10] = np.outer(held_out & (rng.random(600) < 0.3), rng.integers(20, 60, 10))
    adata.X = sp.csr_matrix(values.astype(np.float32))
    return adata


@pytest.fixture(scope="module")
def path(adata, tmp_path_factory):
    """In two parts, with a val split."""
    folder = tmp_path_factory.mktemp("folds")
    convert(adata[:350].copy(), folder, val_where="donor_id == 'donor 0'", quiet=True)
    convert(adata[350:].copy(), folder, append=True, quiet=True)
    return folder


@pytest.fixture
def shards(path):
    return open_shards(path)


@pytest.fixture
def train(adata):
    return adata.obs["donor_id"] != HELD_OUT


def scanpy_genes(adata, n, batch=None):
    found = sc.pp.highly_variable_genes(
        adata.copy(), flavor="seurat_v3", n_top_genes=n, batch_key=batch, inplace=False
    )
    return adata.var_names[found["highly_variable"].reindex(adata.var_names)].tolist()


@pytest.mark.parametrize("batch", [None, "cell_type"])
@pytest.mark.parametrize("form", ["expression", "series", "array", "list"])
@pytest.mark.slow
def test_both_loaders_get_the_genes_that_scanpy_finds_in_those_cells(
    adata, shards, train, form, batch
):
    forms = {"series": train, "array": train.to_numpy(), "list": train.tolist()}
    genes = HighlyVariable(40, batch, where=forms.get(form, f"donor_id != '{HELD_OUT}'"))
    expected = scanpy_genes(adata[train], 40, batch)
    assert expected != scanpy_genes(adata, 40, batch)
    for where in train, ~train:
        loader = wds_loader(shards, split="all", where=where, genes=genes, shuffle=False)
        assert loader.var.index.tolist() == expected
        assert np.array_equal(gathered(loader, "x"), adata[where, expected].X.toarray())


def test_statistics_are_those_of_just_the_chosen_cells(adata, shards):
    for seed in range(3):
        mask = np.random.default_rng(seed).random(len(adata)) < 0.3
        statistics, values = shards.gene_statistics(where=mask), adata[mask].to_df().astype(float)
        scaled = values.div(values.sum(axis=1), axis=0) * 1e4
        assert (statistics["n_measured"] == mask.sum()).all()
        np.testing.assert_allclose(statistics["mean"], values.mean())
        np.testing.assert_allclose(statistics["variance"], values.var())
        np.testing.assert_allclose(statistics["nonzero_median"], scaled[values > 0].median(), 1e-6)


def test_a_folds_tokens_are_those_of_a_set_that_holds_only_its_cells(
    adata, shards, train, tmp_path
):
    alone = convert(adata[train].copy(), tmp_path, quiet=True)
    expected = wds_loader(alone, shuffle=False, collate=Tokens(k=20, medians=True))
    tokens = Tokens(k=20, medians=shards.gene_statistics(where=train)["nonzero_median"])
    loader = wds_loader(shards, split="all", where=train, shuffle=False, collate=tokens)
    assert np.array_equal(gathered(loader, "genes"), gathered(expected, "genes"))


def test_medians_of_cells_that_express_few_genes_need_no_warning(adata, tmp_path):
    values = adata.X.toarray()
    values[:50, 60:] = 0
    shards = convert(ad.AnnData(values, adata.obs, adata.var), tmp_path, quiet=True)
    tokens = Tokens(k=20, medians=shards.gene_statistics(where="_row < 50")["nonzero_median"])
    assert gathered(wds_loader(shards, collate=tokens), "genes").max() < 60


def test_they_never_replace_the_training_splits_statistics(shards, train, tmp_path):
    shards.gene_statistics(where=train)
    assert shards.schema.statistics is None
    whole = shards.gene_statistics()
    assert not shards.gene_statistics("cell_type", where=train)["mean"].equals(whole["mean"])
    shards.schema.save(tmp_path / "schema")
    assert shards.gene_statistics().equals(whole)
    assert Schema.load(tmp_path / "schema").statistics["mean"].tolist() == whole["mean"].tolist()
    assert shards.gene_statistics(where="_split == 'train'").equals(whole)


def test_the_loaders_of_a_fold_share_the_passes(shards, train, caplog):
    with caplog.at_level("INFO", "shardify"):
        for where in train, ~train:
            wds_loader(shards, split="all", where=where, genes=HighlyVariable(9, where=train))
    assert caplog.text.count("Computing gene statistics") == 1


def test_the_default_stays_and_a_filtered_loader_warns_of_it(shards, train):
    default = wds_loader(shards, genes=HighlyVariable(40)).var.index
    with pytest.warns(ShardifyWarning, match="HighlyVariable has none"):
        assert wds_loader(shards, where=train, genes=HighlyVariable(40)).var.index.equals(default)
    with pytest.warns(ShardifyWarning, match=r"medians=True.*gene_statistics\(where="):
        wds_loader(shards, where=train, collate=Tokens.geneformer(length=20))
    explicit = HighlyVariable(40, where="_split == 'train'")
    assert wds_loader(shards, where=train, genes=explicit).var.index.equals(default)


def test_a_mask_that_reaches_into_a_held_out_split_gets_a_warning(shards, train):
    with pytest.warns(ShardifyWarning, match="150 cells of the held-out split 'val'"):
        wds_loader(shards, where=train, genes=HighlyVariable(9, where=train))


def test_a_state_resumes_only_with_the_same_genes(shards, train):
    def build(where):
        return wds_loader(shards, split="all", genes=HighlyVariable(40, where=where))

    loader = build(train)
    batches = iter(loader)
    next(batches)
    state, resumed = saved(loader), build(f"donor_id != '{HELD_OUT}'")
    resumed.load_state_dict(state)
    assert epoch_of(resumed) == epoch_of(batches)
    with pytest.raises(InputError, match="other genes"):
        build(~train).load_state_dict(state)


def test_a_query_gets_the_genes_of_the_models_cells(adata, shards, train):
    query, genes = adata[~train].copy(), HighlyVariable(40, where=train)
    loader = wds_loader(query, like=shards, genes=genes)
    assert loader.var.index.tolist() == scanpy_genes(adata[train], 40)
    shards.gene_statistics()
    with pytest.raises(InputError, match="a schema has none"):
        wds_loader(query, like=shards.schema, genes=genes)


def test_it_is_a_value_that_keeps_its_own_mask():
    mask = np.arange(2000) % 2 == 0
    genes = HighlyVariable(5, where=mask)
    assert {genes} == {pickle.loads(pickle.dumps(genes)), HighlyVariable(5, where=mask.tolist())}
    before = copy.deepcopy(genes)
    mask[1000] = False
    assert before == genes != HighlyVariable(5, where=mask)


def test_a_pickle_from_before_where_existed_still_works(shards):
    old = HighlyVariable(40)
    del vars(old)["where"]
    loaded = pickle.loads(pickle.dumps(old))
    assert loaded == HighlyVariable(40) and repr(loaded) == "HighlyVariable(n=40, batch=None)"
    assert len(wds_loader(shards, genes=loaded).var) == 40


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("age > 900", "No cell satisfies"),
        ("agee > 3", "Did you mean 'age'"),
        ([1, 2, 3], "a boolean for each of the 600 rows"),
        (np.ones(7, bool), "a boolean for each of the 600 rows"),
    ],
    ids=str,
)
def test_a_wrong_choice_of_cells_is_refused(shards, where, message):
    with pytest.raises(InputError, match=message):
        shards.gene_statistics(where=where)
    with pytest.raises(InputError, match=message):
        wds_loader(shards, genes=HighlyVariable(5, where=where))


def test_a_state_is_refused_once_an_append_has_changed_the_variable_genes(tmp_path):
    convert(make_adata((60, 40), genes=200), tmp_path, quiet=True)
    before = wds_loader(tmp_path, batch_size=8, genes=HighlyVariable(20))
    batches = iter(before)
    next(batches)
    state = before.state_dict()
    wds_loader(tmp_path, batch_size=8, genes=HighlyVariable(20)).load_state_dict(state)

    convert(
        make_adata((90, 90), genes=200, seed=1, prefix="new"), tmp_path, append=True, quiet=True
    )
    with pytest.raises(InputError, match="other genes"):
        wds_loader(tmp_path, batch_size=8, genes=HighlyVariable(20)).load_state_dict(state)
    after = wds_loader(tmp_path, batch_size=8, genes=before.var.index)
    after.load_state_dict(state)
    assert next(iter(after))["x"].equal(next(batches)["x"])
