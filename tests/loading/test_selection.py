"""Splits, `where=`, `balance_by=`, `subset=`, and ratios that name classes in other ways."""

from collections import Counter

import anndata as ad
import numpy as np
import pytest
from builders import make_adata
from loader_cases import gathered, in_two_parts, ranks

from shardify import InputError, Nested, ShardifyWarning, Subtree, convert, wds_loader

pytestmark = pytest.mark.filterwarnings("ignore:.*split-by:shardify.ShardifyWarning")


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    return in_two_parts(tmp_path_factory.mktemp("shards"))


@pytest.mark.parametrize("split", ["train", "val", "all"])
@pytest.mark.slow
def test_unshuffled_samples_come_in_the_inputs_order_or_class_by_class(shards, split):
    rows = np.flatnonzero((shards.obs["_split"] == split) | (split == "all"))
    arguments = {"split": split, "batch_size": 7, "shuffle_buffer": 20}
    assert gathered(wds_loader(shards, shuffle=False, **arguments)).tolist() == rows.tolist()
    stored = gathered(wds_loader(shards, shuffle="stored", **arguments))
    assert sorted(stored) == rows.tolist()
    assert np.count_nonzero(np.diff(shards.labels[stored])) < 12


def test_a_mask_is_taken_as_it_was_when_the_loader_was_built(shards):
    mask = np.arange(len(shards)) < 50
    loader = wds_loader(shards, split="all", where=mask)
    state = loader.state_dict()
    mask[:] = True
    loader.load_state_dict(state | {"parts": state["parts"][:1]})
    assert sorted(gathered(loader)) == list(range(50))


def test_folds_share_out_the_split(shards):
    fold = np.arange(len(shards)) % 3
    held = [gathered(wds_loader(shards, split="all", where=fold == k)) for k in range(3)]
    assert sorted(np.concatenate(held)) == list(range(len(shards)))


@pytest.mark.parametrize("columns", [["donor_id"], ["cell_type", "donor_id"]])
def test_balance_by_gives_each_value_the_same_share_of_every_batch(shards, columns):
    for loader in ranks(shards, 2, balance_by=columns, batch_size=18, epoch_size=360):
        for batch in loader:
            obs = shards.obs.iloc[batch["index"].numpy()]
            assert set(obs[columns].value_counts()) == {18 // 3 ** len(columns)}
            assert batch["label"].tolist() == shards.labels[batch["index"].numpy()].tolist()
            assert set(obs["_split"]) == {"train"}


def test_nested_ratios_are_equal_over_the_first_column_and_then_inside_it(shards):
    loader = wds_loader(
        shards,
        balance_by=["cell_type", "donor_id"],
        where="cell_type == 'type 0' or cell_type == 'type 1' and donor_id == 'a'",
        ratios=Nested(),
        epoch_size=60,
    )
    obs = shards.obs.iloc[gathered(loader)]
    drawn = Counter(zip(obs["cell_type"], obs["donor_id"], strict=True))
    assert drawn == {("type 1", "a"): 30} | {("type 0", donor): 10 for donor in "abc"}
    assert loader.summary()["draws"].to_dict() == drawn


def test_class_weights_are_for_the_batchs_label_whatever_is_balanced(shards):
    sizes = shards.obs.query("_split == 'train'")["donor_id"].value_counts()
    loader = wds_loader(shards, balance_by="donor_id")
    train = shards.obs.query("_split == 'train'")
    shares = np.bincount(train["_label"], 1 / sizes[train["donor_id"]].to_numpy() / 3)
    assert loader.class_weights().numpy() == pytest.approx(1 / (3 * shares))


@pytest.mark.parametrize("others", [{}, {"where": "age > 30"}], ids=str)
@pytest.mark.parametrize("subset", [0.25, 6])
@pytest.mark.slow
def test_a_subset_is_the_same_in_every_epoch_and_order(shards, subset, others):
    whole = np.bincount(gathered(wds_loader(shards, **others), "label"))
    loader = wds_loader(shards, subset=subset, **others)
    rows = sorted(gathered(loader))
    assert np.bincount(shards.labels[rows]) == pytest.approx(
        whole * subset if subset < 1 else [6, 6, 6], abs=0.5
    )
    assert sorted(gathered(loader)) == rows
    assert gathered(wds_loader(shards, subset=subset, shuffle=False, **others)).tolist() == rows
    assert sorted(gathered(wds_loader(shards, subset=subset, seed=1, **others))) != rows


def test_unlabelled_samples_come_only_with_a_warning(tmp_path):
    adata = make_adata((20, 10, 10))
    adata.obs["cell_type"] = adata.obs["cell_type"].cat.rename_categories({"type 2": "unknown"})
    shards = convert(adata, tmp_path, quiet=True)
    for arguments in ({}, {"balance_by": "donor_id"}):
        with pytest.warns(ShardifyWarning, match="ignore_index=-1"):
            assert -1 in gathered(wds_loader(shards, **arguments), "label")
    for arguments in ({"ratios": "balanced"}, {"balance_by": "donor_id", "where": "_label >= 0"}):
        assert -1 not in gathered(wds_loader(shards, **arguments), "label")


@pytest.fixture(scope="module")
def brain(shared_data, tmp_path_factory):
    path = shared_data / "h5ad" / "mouse_cellxgene.h5ad"
    return convert(path, tmp_path_factory.mktemp("brain"), quiet=True), ad.read_h5ad(path).obs


@pytest.mark.slow
def test_ratios_and_where_take_ontology_ids(brain):
    shards, obs = brain
    name, term = obs[["cell_type", "cell_type_ontology_term_id"]].iloc[0]
    for arguments in ({"ratios": {term: 1, "*": 0}}, {"where": f"cell_type == '{term}'"}):
        assert set(obs["cell_type"].iloc[gathered(wds_loader(shards, **arguments))]) == {name}


@pytest.mark.parametrize("balance_by", [None, "cell_type", ["cell_type", "donor_id"]], ids=str)
@pytest.mark.slow
def test_subtrees_share_the_batch_as_the_ontology_package_divides_them(brain, balance_by):
    from cellxgene_ontology_guide.ontology_parser import OntologyParser

    shards, obs = brain
    ratios = {Subtree("neuron"): 3, Subtree("CL:0000125"): 1, "*": 0}
    loader = wds_loader(shards, ratios=ratios, balance_by=balance_by, epoch_size=400)
    terms = Counter(obs["cell_type_ontology_term_id"].iloc[gathered(loader)])
    ancestors = OntologyParser().get_term_ancestors
    for root, draws in {"CL:0000540": 300, "CL:0000125": 100}.items():
        under = [n for term, n in terms.items() if root in ancestors(term, include_self=True)]
        assert sum(under) == pytest.approx(draws, abs=len(under) if balance_by else 2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"split": "trian"}, "Did you mean 'train'"),
        ({"split": "test"}, "Convert with --test"),
        ({"ratios": {"typ 0": 1, "*": 1}}, "Did you mean 'type 0'"),
        ({"balance_by": "donor"}, "Did you mean 'donor_id'"),
        ({"balance_by": "cell_type", "ratios": {"typ 0": 1, "*": 1}}, "Did you mean 'type 0'"),
        ({"balance_by": "donor_id", "shuffle": False}, "no effect"),
        ({"where": "agee > 3"}, "Did you mean 'age'"),
        ({"where": "age > 300"}, "No sample of the train split"),
        ({"where": [0, 1, 2]}, "a boolean for each of the 360 rows"),
        ({"where": np.ones(7, bool)}, "a boolean for each of the 360 rows"),
        ({"subset": 1.5}, "fraction below 1 or a whole count"),
        ({"subset": 1.0}, "For all, pass subset=None"),
        ({"obs": 5}, "obs is a name or a list of names, not 5"),
        ({"fields": ["x", 5]}, "fields is a name or a list of names"),
        ({"balance_by": 3}, "balance_by is a name or a list of names, not 3"),
        ({"balance_by": {"donor_id"}}, "balance_by is a set"),
        ({"in_memory": "no"}, "in_memory is True or False"),
    ],
    ids=str,
)
def test_a_wrong_choice_of_samples_is_refused_with_a_remedy(shards, arguments, message):
    with pytest.raises(InputError, match=message):
        wds_loader(shards, **arguments)


def test_balance_by_balances_under_any_spelling_of_true(shards):
    loader = wds_loader(shards, balance_by="donor_id", shuffle=np.True_)
    assert loader.summary()["share"].tolist() == pytest.approx([1 / 3] * 3)


@pytest.mark.parametrize("epoch", [-1, 1.5, "last"])
@pytest.mark.parametrize("method", ["summary", "class_weights"])
def test_only_a_real_epoch_can_be_described(shards, method, epoch):
    with pytest.raises(InputError, match="An epoch is a whole number"):
        getattr(wds_loader(shards), method)(epoch)


def test_counts_of_threads_and_workers_may_be_numpy_integers(shards):
    loader = wds_loader(shards, threads=np.int64(2), num_workers=np.int64(1))
    assert gathered(loader).tolist() == gathered(wds_loader(shards)).tolist()
