"""`wds_loader(adata, like=...)`."""

import pickle

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from builders import make_adata
from loader_cases import assert_resumes_from_every_step, epoch_of, gathered, saved

from shardify import (
    Dense,
    HighlyVariable,
    InputError,
    ShardifyWarning,
    Sparse,
    Tokens,
    convert,
    open_shards,
    wds_loader,
)

pytestmark = pytest.mark.filterwarnings("ignore::shardify.ShardifyWarning")

SMALL = {"batch_size": 8, "shuffle_buffer": 16}


def with_extras(adata):
    adata.layers["spliced"] = adata.X.ceil().minimum(2)
    adata.obsm["X_pca"] = adata.X[:, :2].toarray()
    return adata


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    adata, folder = (
        with_extras(make_adata((60, 30, 10), genes=80)),
        tmp_path_factory.mktemp("model"),
    )
    return convert(adata, folder, layer="spliced", obsm="X_pca", quiet=True)


@pytest.fixture
def new():
    """It has a fourth class and a fifth donor, lacks ten genes, and has ten more, reversed."""
    adata = make_adata((20, 10, 5, 5), genes=90, donors=5, seed=1)
    return with_extras(adata[:, :9:-1].copy())


def aligned(adata, model):
    return adata.to_df().reindex(columns=model.var.index)


def test_cells_come_in_order_on_the_models_genes_and_codes(model, new):
    with pytest.warns(ShardifyWarning) as caught:
        loader = wds_loader(new, like=model, obs="donor_id", **SMALL)
    messages = " ".join(str(warning.message) for warning in caught)
    assert "'type 3'" in messages and "10 of the 80 genes" in messages
    assert gathered(loader).tolist() == list(range(40))
    assert np.array_equal(gathered(loader, "x"), aligned(new, model).fillna(0))
    assert np.array_equal(gathered(loader, "measured"), aligned(new, model).notna())
    assert np.array_equal(gathered(loader, "label"), new.obs["cell_type"].cat.codes.replace(3, -1))
    donors = np.concatenate([batch["obs"]["donor_id"] for batch in loader])
    assert np.array_equal(donors, new.obs["donor_id"].cat.codes.replace(4, -1))


@pytest.mark.parametrize(
    "arguments",
    [
        {"collate": Dense(normalize=1e4, log1p=True), "obs": ["donor_id", "age"]},
        {"collate": Sparse(normalize=10, depth="age"), "genes": ["ENSG00000000050"]},
        {"collate": Tokens(k=5, bins=4, zeros=2), "fields": ["x", "spliced", "X_pca"]},
    ],
    ids=lambda arguments: type(arguments["collate"]).__name__,
)
@pytest.mark.slow
def test_batches_equal_those_of_converting_with_like(model, new, tmp_path, arguments):
    shards = convert(new, tmp_path, like=model, layer="spliced", obsm="X_pca", quiet=True)
    expected = epoch_of(wds_loader(shards, shuffle=False, **SMALL, **arguments))
    assert epoch_of(wds_loader(new, like=model, **SMALL, **arguments)) == expected


FORMS = {"csr": sp.csr_matrix, "csc": sp.csc_matrix, "array": sp.csr_array, "dense": np.asarray}


@pytest.mark.parametrize("place", ["memory", "view", "backed", "backed view"])
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.slow
def test_any_matrix_serves_and_is_left_as_it_was(model, new, tmp_path, form, place):
    rows = np.arange(3, 40, 2) if "view" in place else slice(None)
    expected = aligned(new, model).fillna(0).iloc[rows]
    new.X = FORMS[form](new.X.toarray())
    if "backed" in place:
        new.write_h5ad(tmp_path / "new.h5ad")
        new = ad.read_h5ad(tmp_path / "new.h5ad", backed="r")
    adata = new[rows] if "view" in place else new
    before = type(adata.X), adata.is_view, list(adata.obs)
    assert np.array_equal(gathered(wds_loader(adata, like=model, **SMALL), "x"), expected)
    assert (type(adata.X), adata.is_view, list(adata.obs)) == before


def test_a_large_csc_matrix_is_transposed_once(model):
    transposed = []

    class Counted(sp.csc_matrix):
        def tocsr(self, copy=False):
            transposed.append(self)
            return super().tocsr(copy)

    adata = make_adata((30_000,), genes=80)
    adata.X = Counted(values := adata.X.toarray() + 1)
    assert np.array_equal(gathered(wds_loader(adata, like=model), "x"), values)
    assert len(transposed) == 1


def test_counts_are_found_as_the_converter_finds_them_or_named(model, new):
    counts = aligned(new, model).fillna(0)
    new.layers["counts"], new.layers["doubled"], new.X = new.X, new.X * 2, new.X.log1p()
    assert np.array_equal(gathered(wds_loader(new, like=model), "x"), counts)
    assert np.array_equal(gathered(wds_loader(new, like=model, layer="doubled"), "x"), 2 * counts)
    with pytest.raises(InputError, match="counts"):
        wds_loader(new, like=model, layer="X")


def test_a_fraction_that_a_first_look_misses_is_an_error_at_its_row(model):
    adata = make_adata((8_000,), genes=80)
    adata.X.data[adata.X.indptr[300]] = 0.5
    with pytest.raises(InputError, match=r"Row 300 .* not counts"):
        list(wds_loader(adata, like=model))


def test_cells_without_the_label_column_are_unlabelled(model, new):
    new.obs = pd.DataFrame(index=new.obs_names)
    assert set(gathered(wds_loader(new, like=model), "label")) == {-1}


def test_a_saved_schema_brings_the_models_variable_genes(model, new, tmp_path):
    shards, genes = open_shards(model.path), HighlyVariable(12)
    shards.schema.save(tmp_path / "bare")
    names = wds_loader(shards, genes=genes).var.index
    shards.schema.save(tmp_path / "full")
    for like in (tmp_path / "full", shards.schema, shards, shards.path):
        loader = wds_loader(new, like=like, genes=genes)
        assert np.array_equal(gathered(loader, "x"), aligned(new, model).fillna(0)[names])
    with pytest.raises(InputError, match="shardify stats"):
        wds_loader(new, like=tmp_path / "bare", genes=genes)


def test_a_launchers_ranks_do_not_split_it(model, new, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert gathered(wds_loader(new, like=model, **SMALL)).tolist() == list(range(40))


@pytest.mark.slow
def test_workers_and_pickled_copies_give_the_same_batches(model, new):
    new.X = new.X.tocsc()
    loader = wds_loader(new, like=model, **SMALL)
    copy = pickle.loads(pickle.dumps(loader.dataset))
    assert epoch_of(copy) == epoch_of(loader)
    assert epoch_of(wds_loader(new, like=model, num_workers=2, **SMALL)) == epoch_of(loader)


def test_it_resumes_on_the_same_cells_only(model, new):
    assert_resumes_from_every_step(lambda: wds_loader(new, like=model, batch_size=16), epochs=1)
    state = saved(wds_loader(new, like=model))
    new.obs_names = "other-" + new.obs_names
    with pytest.raises(InputError, match="This state was saved from other"):
        wds_loader(new, like=model).load_state_dict(state)


def test_a_poor_overlap_of_genes_is_an_error(model, new):
    new.var_names = [f"Gene{i}" for i in range(new.n_vars)]
    with pytest.raises(InputError, match="Gene0"):
        wds_loader(new, like=model)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"like": None}, "Pass like="),
        ({"layer": "splice"}, "Did you mean 'spliced'"),
        ({"obs": "donor"}, "Did you mean 'donor_id'"),
        ({"shuffle": True}, "not an AnnData"),
        ({"where": "age > 3"}, "not an AnnData"),
        ({"ratios": "balanced"}, "takes no ratios"),
    ],
    ids=str,
)
def test_wrong_arguments_are_refused(model, new, arguments, message):
    with pytest.raises(InputError, match=message):
        wds_loader(new, **{"like": model} | arguments)


def test_a_text_column_that_the_model_cannot_code_is_warned_of(model, new):
    new.obs["plate"] = ["p2", "p1"] * (len(new) // 2)
    with pytest.warns(ShardifyWarning, match="no encoder for 'plate', so"):
        loader = wds_loader(new, like=model, obs=["plate", "donor_id", "age"], **SMALL)
    assert next(iter(loader))["obs"]["plate"].tolist() == [1, 0] * 4
