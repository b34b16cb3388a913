"""Several shard sets load as if their inputs had been converted together."""

import pickle
import shutil

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from builders import make_adata
from loader_cases import assert_resumes_from_every_step, epoch_of, gathered, leaving_nothing, saved
from mix_cases import assert_same_cells, by_name, converted
from servers import Proxy, from_folder

from shardify import (
    DamageError,
    Dense,
    HighlyVariable,
    InputError,
    Sets,
    ShardifyWarning,
    Tokens,
    open_shards,
    wds_loader,
)

pytestmark = pytest.mark.filterwarnings("ignore::shardify.ShardifyWarning")

SMALL = {"batch_size": 10, "shuffle_buffer": 30}


def test_a_mix_has_the_values_that_anndata_joins(sets, inputs):
    expected = pd.concat([adata.to_df() for adata in inputs])
    expected["class"] = ad.concat(inputs).obs["cell_type"].astype(object).fillna("none")
    found = by_name(sets)
    pd.testing.assert_frame_equal(
        found, expected.loc[found.index, found.columns], check_dtype=False, check_names=False
    )
    assert found.shape == expected.shape


@pytest.mark.parametrize(
    "options",
    [
        {"collate": "sparse", "shuffle": False},
        {"collate": Dense(normalize=100, log1p=True), "split": "val", "shuffle": "stored"},
        {"genes": [f"ENSG{i:011d}" for i in (39, 2, 35, 7)], "in_memory": True},
        {"collate": "sparse", "genes": [f"ENSG{i:011d}" for i in (2, 7, 31, 35, 39)]},
        {"where": "plate == 'p1' or _label == -1 or donor_id == 'donor 5'"},
    ],
    ids=lambda options: " ".join(options),
)
def test_a_mix_equals_its_inputs_converted_together(sets, together, options):
    assert_same_cells(sets, together, **options)


@pytest.mark.slow
def test_random_mixes_equal_the_merged_set(tmp_path):
    rng = np.random.default_rng(0)
    for trial in range(3):
        sets = []
        for number in range(rng.integers(2, 4)):
            sizes, prefix = rng.integers([1, 0, 0, 0], 6), f"{number}-"
            adata = make_adata(rng.permutation(sizes), genes=20, seed=number, prefix=prefix)
            adata.var["gene_symbols"] = [f"G{i}" for i in range(20)]
            adata = adata[:, rng.permutation(20)[: rng.integers(14, 21)]].copy()
            if number == trial:  # This set knows its genes only by symbol.
                adata.var = pd.DataFrame(index=adata.var["gene_symbols"].to_numpy())
            out, encoding = tmp_path / f"{trial}-{number}", rng.choice(["plain", "packed"])
            sets.append(converted(adata, out, encoding=str(encoding)))
        mix, merged = open_shards(sets), converted(sets, tmp_path / f"{trial}-merged")
        assert_same_cells(mix, merged, collate="sparse")
        pd.testing.assert_frame_equal(mix.var, merged.var)
        assert list(mix.var["symbol"])[: len(sets[0].var)] == list(sets[0].var["symbol"])


def test_rows_follow_each_other_and_the_first_sets_codes_stay(sets, inputs):
    mix, first = open_shards(sets), sets[0]
    assert list(mix.obs.index) == [name for adata in inputs for name in adata.obs_names]
    assert mix.obs["_shard_set"].tolist() == [0] * 48 + [1] * 30 + [2] * 18
    assert mix.classes == [*first.classes, "type 3", "type 4"]
    assert list(mix.var.index[:32]) == list(first.var.index)
    assert mix.schema.encoders["plate"].values == ("p2", "p3", "p1")
    names = [[*mix.classes, None][code] for code in mix.labels]
    assert names == mix.obs["cell_type"].astype(object).replace(np.nan, None).tolist()
    assert mix.counts("all") == mix.obs["cell_type"].value_counts().to_dict()
    for batch in wds_loader(mix, obs=["plate", "donor_id", "_shard_set", "_label"], **SMALL):
        obs = mix.obs.iloc[batch["index"].numpy()]
        assert batch["label"].equal(batch["obs"]["_label"])
        assert batch["obs"]["_shard_set"].tolist() == obs["_shard_set"].tolist()
        for name in ("plate", "donor_id"):
            values = mix.schema.encoders[name].decode(batch["obs"][name])
            assert list(values) == obs[name].astype(object).replace(np.nan, None).tolist()


def test_single_rows_come_in_the_mixs_genes(sets, together):
    mix, rows = open_shards(sets), [95, 0, 50, 50, 80]
    expected = together.take(rows, genes=mix.var.index)
    assert mix.take(rows)["x"].equal(expected["x"])
    assert mix.take(rows)["measured"].equal(expected["measured"])
    assert np.array_equal(mix[95]["x"], expected["x"][0])
    assert next(iter(wds_loader(sets, batch_sampler=[rows])))["x"].equal(expected["x"])


def test_neighbours_are_rows_of_the_mix(tmp_path):
    adatas = [make_adata((6, 3 + n), seed=n, prefix=name) for n, name in enumerate("abc")]
    for seed, adata in enumerate(adatas):
        adata.obsp["knn"] = sp.random(len(adata), len(adata), 0.2, "csr", random_state=seed)
    a, b, c = (converted(adata, tmp_path / str(n), obsp="knn") for n, adata in enumerate(adatas))
    mix, graph = open_shards([a, open_shards([b, c])]), ad.concat(adatas, pairwise=True).obsp["knn"]
    expected = [np.flatnonzero(row).tolist() for row in graph.toarray()]
    assert [mix[row]["knn_rows"].tolist() for row in range(len(mix))] == expected

    # Each cell is drawn twice from one buffer, and must not be moved twice.
    loader = wds_loader(mix, fields="knn_rows", epoch_fraction=2, batch_size=7, in_memory=True)
    for batch in [*loader, mix.take([29, 0, 12, 29], fields="knn_rows")]:
        for place, row in enumerate(batch["index"]):
            assert batch["knn_rows"][place][batch["knn_rows_mask"][place]].tolist() == expected[row]


@pytest.mark.slow
def test_statistics_and_tokens_are_those_of_the_inputs_converted_together(sets, together):
    mix = open_shards(sets)
    assert list(mix.var.index) == list(together.var.index)
    pd.testing.assert_frame_equal(mix.gene_statistics(), together.gene_statistics())
    options = {"genes": HighlyVariable(12), "collate": Tokens(k=6), "shuffle": False}
    assert epoch_of(wds_loader(mix, **options)) == epoch_of(wds_loader(together, **options))


def test_a_mix_of_mixes_numbers_its_own_members(sets, together):
    nested = open_shards([sets[1], open_shards([sets[2], sets[0]])])
    assert_same_cells(nested, together)
    assert nested.obs["_shard_set"].tolist() == [0] * 30 + [1] * 66
    assert nested.counts("all") == dict(
        zip(nested.classes, np.bincount(nested.labels + 1)[1:], strict=True)
    )


@pytest.mark.parametrize(
    "options", [{}, {"where": "age > 25"}, {"balance_by": "donor_id"}], ids=str
)
def test_a_mapping_gives_exact_shares_with_the_ratios_inside_each_set(sets, options):
    mix = open_shards({sets[0]: 6, sets[1].path: 4, sets[2]: 0})
    loader = wds_loader(mix, ratios="balanced", batch_size=30, epoch_size=120, **options)
    column = options.get("balance_by", "cell_type")
    for batch in loader:
        obs = mix.obs.iloc[batch["index"].numpy()]
        assert np.bincount(obs["_shard_set"]).tolist() == [18, 12]
        counts = obs.groupby(["_shard_set", column], observed=True).size()
        assert counts[0].max() - counts[0].min() <= 1 and counts[1].nunique() == 1


def test_shares_leave_the_epochs_size_and_unshuffled_loaders_alone(sets):
    shares = {sets[0]: 0.1, sets[1]: 0.9}
    assert len(gathered(wds_loader(shares, split="all"))) == 78
    assert gathered(wds_loader(shares, split="all", shuffle=False)).tolist() == list(range(78))
    assert sorted(gathered(wds_loader(shares, split="all", shuffle="stored"))) == list(range(78))
    loader = wds_loader(shares, ratios={"type 0": 1, "type 3": 1, "*": 0}, epoch_size=20)
    assert np.bincount(gathered(loader, "label")).tolist() == [2, 0, 0, 18]


def test_sets_of_cells_keep_the_shares(sets):
    mix = open_shards({sets[0]: 1, sets[1]: 3})
    expected = by_name(mix, shuffle=False).drop(columns="class").fillna(0)[mix.var.index]
    for options in ({"ratios": "balanced"}, {"balance_by": "cell_type", "block_size": 8}):
        bags = Sets(3, by=["cell_type", "donor_id"])
        loader = wds_loader(mix, sets=bags, batch_size=8, epoch_size=32, **options)
        sizes = mix.obs.query("_split == 'train'").value_counts(list(loader.groups), dropna=False)
        expected_sizes = loader.groups.merge(sizes.reset_index(), how="left")["count"]
        assert loader.summary()["samples"].tolist() == expected_sizes.tolist()
        for batch in loader:
            rows = batch["index"].numpy()
            origins = mix.obs["_shard_set"].to_numpy()[rows]
            assert sorted(origins.tolist()) == [[0] * 3] * 2 + [[1] * 3] * 6
            cells = expected.loc[mix.obs.index[rows.ravel()]]
            assert np.array_equal(batch["x"].flatten(0, 1), cells)


def test_a_state_resumes_after_the_sets_have_moved_and_on_no_other_mix(sets, tmp_path):
    shares = {sets[0]: 0.3, sets[2]: 0.7}
    assert_resumes_from_every_step(lambda: wds_loader(shares, batch_size=20), epochs=1)
    loader = wds_loader(shares, **SMALL)
    batches = iter(loader)
    next(batches)
    state, rest = saved(loader), epoch_of(batches)
    a, c = (shutil.copytree(shards.path, tmp_path / str(n)) for n, shards in enumerate(shares))
    moved = wds_loader({a: 3, c: 7}, **SMALL)
    moved.load_state_dict(state)
    assert epoch_of(moved) == rest
    for other in ({c: 7, a: 3}, {a: 3, c: 7, sets[1]: 0}, a):
        with pytest.raises(InputError, match="saved from other shards"):
            wds_loader(other, **SMALL).load_state_dict(state)
    for other in ({a: 1, c: 1}, [a, c]):
        with pytest.raises(InputError, match=r"shares=\[0.3, 0.7\]"):
            wds_loader(other, **SMALL).load_state_dict(state)

    more = make_adata((0, 0, 0, 0, 0, 4), prefix="new")
    more.obs["fold"] = "train"
    converted(more, c, append=True)
    grown = wds_loader({a: 3, c: 7}, **SMALL)
    grown.load_state_dict(state)
    assert gathered(grown).tolist() == [row for batch in rest for row in batch["index"]]
    converted(more, a, append=True)
    with pytest.raises(InputError, match="Only an append to the last set"):
        wds_loader({a: 3, c: 7}, **SMALL).load_state_dict(state)


def test_sets_may_lie_in_different_places(sets, tmp_path):
    shutil.copytree(sets[1].path, tmp_path / "b")
    expected = epoch_of(wds_loader(sets, obs="donor_id", **SMALL))
    with Proxy(from_folder(tmp_path)) as server:
        places, options = [sets[0], f"{server.url}/b", sets[2].path], {"request_retries": 1}
        loader = wds_loader(places, obs="donor_id", storage_options=options, **SMALL)
        assert epoch_of(pickle.loads(pickle.dumps(loader))) == expected


@pytest.mark.parametrize("pattern", ["train/*.tar", "meta/*/index.bin"])
def test_damage_is_reported_with_the_file_in_its_own_set(sets, tmp_path, pattern):
    copy = shutil.copytree(sets[1].path, tmp_path / "b")
    file = min(copy.glob(pattern))
    file.write_bytes(bytes(byte ^ 1 for byte in file.read_bytes()))
    with leaving_nothing(), pytest.raises(DamageError) as caught:
        epoch_of(wds_loader([sets[0], copy]))
    assert str(caught.value).startswith(f"{file} is altered")


def test_samples_that_are_not_cells_mix_too(tmp_path):
    def records(name, labels, dtype="f4", field="v"):
        samples = [{field: np.full(2, n, dtype), "kind": kind} for n, kind in enumerate(labels)]
        return converted(iter(samples), tmp_path / name, label="kind")

    first = records("a", "xy")
    (batch,) = wds_loader([first, records("b", "zx")], shuffle=False)
    assert batch["v"][:, 0].tolist() == [0, 1, 0, 1] and batch["label"].tolist() == [0, 1, 2, 0]
    with pytest.raises(InputError, match=r"c has the field 'w', and .*a has only 'v'"):
        open_shards([first, records("c", "x", field="w")])
    with pytest.raises(InputError, match=r"the type 'float32' in .*a, but 'int16' in .*d"):
        open_shards([first, records("d", "x", "i2")])


def test_one_field_is_never_delivered_in_place_of_another(tmp_path):
    def records(name, *more, **extensions):
        sample = {field: (extension, field.encode()) for field, extension in extensions.items()}
        samples = [sample | {"v": np.zeros(2)}, *more]
        return converted(iter(samples), tmp_path / name, no_label=True)

    both = records("a", image="jpg", mask="png")
    for other in records("b", image="png"), records("c", image="png", mask="jpg"):
        with pytest.raises(InputError, match=r"'image' as 'png', which holds .*a, .* Merge them"):
            wds_loader([both, other], fields="image")
        assert len(gathered(wds_loader([both, other], fields="v"))) == 2
    (batch,) = wds_loader([both, records("d", image="gif")], fields="image")
    assert batch["image"] == [b"image"] * 2
    merged = converted([both, tmp_path / "c"], tmp_path / "merged")
    assert merged.take([0, 1])["image"] == [b"image"] * 2

    # A plain tar has a `json` member of shardify's own.
    with pytest.raises(InputError, match="'notes' as 'json'"):
        open_shards([records("e", {"v": np.ones(2)}, notes="json"), records("f")])


def test_sets_that_cannot_be_mixed_say_why(sets, tmp_path):
    logged, renamed, layered = (make_adata(prefix="x") for _ in range(3))
    logged.X = logged.X.log1p()
    renamed.var_names = [f"Gene{i}" for i in range(30)]
    layered.layers["spliced"] = layered.X
    cases = {
        "holds values that are not counts, such as logged ones, but .*a holds counts": logged,
        "has 30 genes, and only 0 are among the 32 of .*a. It has 'Gene0'": renamed,
        "labelled by 'cell_type', 'donor_id', and": make_adata(prefix="x"),
        "has the field 'spliced', and .*a has only 'x'": layered,
    }
    options = [{}, {}, {"label": ["cell_type", "donor_id"]}, {"layer": "spliced"}]
    for number, (message, adata) in enumerate(cases.items()):
        other = converted(adata, tmp_path / str(number), **options[number])
        with pytest.raises(InputError, match=message):
            open_shards([sets[0], other])
    assert len(gathered(wds_loader([sets[0], other], fields="x", split="all"))) == 48 + 58


def test_a_set_without_a_label_is_unlabelled_and_keeps_its_share(sets, tmp_path):
    other = converted(make_adata(prefix="x"), tmp_path, no_label=True)
    with pytest.warns(ShardifyWarning, match="will come with the label -1"):
        loader = wds_loader({other: 1, sets[0]: 3}, ratios="balanced", epoch_size=40)
    assert np.bincount(gathered(loader, "label") + 1).tolist() == [10, 10, 10, 10]


def test_classes_that_differ_only_in_spelling_are_warned_of(tmp_path):
    def labelled(name, *classes):
        adata = make_adata([2] * len(classes), prefix=name)
        adata.obs["cell_type"] = adata.obs["cell_type"].cat.rename_categories(classes)
        return converted(adata, tmp_path / name)

    first = labelled("a", "B cell", "T cell", "CD4+", "NK", "nk")
    with pytest.warns(ShardifyWarning) as caught:
        mix = open_shards([first, labelled("b", "b_cells", "T-cell", "CD4-", "NK")])
    (message,) = (str(warning.message) for warning in caught)
    assert "stay separate: 'B cell', 'b_cells'; 'T cell', 'T-cell'. " in message
    assert len(mix.classes) == 8
    with pytest.warns(ShardifyWarning, match="hold the same samples"):
        open_shards([first, first.path])


def test_wrong_arguments_are_refused(sets):
    a, b, _ = sets
    cases = {
        "is empty": lambda: open_shards([]),
        "order differs": lambda: open_shards({a, b}),
        "The share of .* is -1": lambda: open_shards({a: 1, b: -1}),
        "share above 0": lambda: open_shards({a: 0}),
        "mix with shares": lambda: open_shards([open_shards({a: 1}), b]),
        "classes_per_batch": lambda: wds_loader({a: 1, b: 1}, batch_size=4, classes_per_batch=2),
        "batch_sampler": lambda: wds_loader({a: 1, b: 1}, batch_sampler=[[0]]),
        "b has a share of every batch": lambda: wds_loader({a: 1, b: 1}, where="plate == 'p3'"),
        "own columns and codes": lambda: open_shards([a, b]).urls(),
    }
    for message, call in cases.items():
        with pytest.raises(InputError, match=message):
            call()


@pytest.mark.slow
def test_real_files_with_symbols_and_with_ids_mix_as_they_merge(shared_data, tmp_path):
    def real(name, **options):
        return converted(shared_data / "h5ad" / f"{name}.h5ad", tmp_path / name, **options)

    sets = [real("zheng68k", no_label=True), real("cas_no_obs", no_label=True)]
    mix, merged, rows = open_shards(sets), converted(sets, tmp_path / "merged"), range(0, 265, 9)
    assert list(mix.var.index) == list(merged.var.index)
    for key in ("x", "measured"):
        assert mix.take(rows)[key].equal(merged.take(rows)[key])
