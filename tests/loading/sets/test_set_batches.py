"""What a batch of sets holds, with each collator and from each kind of source."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from servers import Proxy, from_folder
from set_cases import convert_screen, draws_of, make_screen, screen_sets, set_loader, valid_rows

from shardify import Dense, Pad, Sets, ShardifyWarning, Tokens, convert, wds_loader

pytestmark = pytest.mark.filterwarnings("ignore::shardify.ShardifyWarning")


@pytest.fixture(scope="module")
def screen():
    return make_screen()


@pytest.fixture(scope="module")
def shards(screen, tmp_path_factory):
    return convert_screen(screen, tmp_path_factory.mktemp("screen"))


def both_parts(loader):
    return [(batch, part) for batch in loader for part in (batch, batch["control"])]


@pytest.mark.parametrize("short", ["repeat", "pad"])
@pytest.mark.parametrize("batch_size", [1, 5])
def test_each_tensor_gains_an_axis_and_padding_is_blank(screen, shards, short, batch_size):
    columns = ["drug", "plate", "score", "_label"]
    options = {"genes": screen.var_names[[7, 2, 3]], "fields": ["x", "X_pca"], "obs": columns}
    loader = set_loader(shards, screen_sets(short=short), batch_size=batch_size, **options)

    def then(values, blank):  # Row -1 gives the blank.
        return np.concatenate([values, np.full_like(values[:1], blank)])

    for batch, part in both_parts(loader):
        rows, obs = part["index"], screen.obs
        assert rows.shape == batch["valid"].shape == (len(batch["group"]), 4)
        assert np.array_equal(rows >= 0, batch["valid"] | (short == "repeat"))
        assert np.array_equal(part["x"], then(screen.X.toarray()[:, [7, 2, 3]], 0)[rows])
        assert np.array_equal(part["X_pca"], then(screen.obsm["X_pca"], 0)[rows])
        assert np.array_equal(part["label"], then(shards.labels, -1)[rows])
        assert np.array_equal(part["obs"]["_label"], part["label"])
        assert np.array_equal(part["obs"]["drug"], then(obs["drug"].cat.codes.values, -1)[rows])
        assert np.array_equal(part["obs"]["plate"], then(obs["plate"].values, 0)[rows])
        assert np.array_equal(part["obs"]["score"], then(obs["score"].values, 0)[rows])


@pytest.mark.parametrize("short", ["repeat", "pad"])
def test_a_sparse_batch_stays_two_dimensional(shards, short):
    dense, sparse = (
        both_parts(set_loader(shards, screen_sets(short=short), collate=collate, output="torch"))
        for collate in ("dense", "sparse")
    )
    for (_, expected), (_, part) in zip(dense, sparse, strict=True):
        assert part["x"].to_dense().equal(expected["x"].flatten(0, 1))


@pytest.mark.parametrize(
    "collate",
    [
        Tokens(k=5, pad_token=99, pad_value=-2, dtype="bfloat16"),
        Tokens(k=None, pad_token=99, pad_value=-2),
    ],
)
def test_tokens_are_those_of_single_cells_and_fillers_are_padding(shards, collate):
    (cells,) = wds_loader(shards, batch_size=len(shards), shuffle=False, collate=collate)
    loader = set_loader(shards, screen_sets(short="pad"), collate=collate, output="torch")
    for batch, part in both_parts(loader):
        valid, width = batch["valid"], batch["genes"].shape[2]
        for key, blank in {"genes": 99, "x": -2, "mask": False}.items():
            assert part[key][valid].equal(cells[key][part["index"][valid], :width])
            assert (part[key][~valid] == blank).all()


def test_padding_gives_a_masked_model_nothing_to_predict(shards):
    collate = Tokens(k=5, pad_token=99, mlm=0.9)
    for batch, part in both_parts(set_loader(shards, screen_sets(short="pad"), collate=collate)):
        for key, blank in {"input_ids": 99, "attention_mask": 0, "labels": -100}.items():
            assert (part[key][~batch["valid"]] == blank).all()


def test_ragged_fields_and_bytes_come_in_sets_too(tmp_path):
    samples = [
        {"t": np.full(n + 1, n), "raw": bytes([n]), "label": "abab"[n % 4]} for n in range(7)
    ]
    shards = convert(samples, tmp_path, label="label", quiet=True)
    for batch in set_loader(shards, Sets(3, short="pad"), collate=Pad(value=-5)):
        rows = batch["index"]
        assert batch["raw"] == [[bytes([n]) if n >= 0 else None for n in one] for one in rows]
        assert np.array_equal(batch["t_length"], rows + 1)
        assert np.array_equal(batch["t"], np.where(batch["t_mask"], rows[..., None], -5))
        assert np.array_equal(batch["t_mask"].sum(axis=2), rows + 1)


def test_a_url_gives_the_same_sets(shards):
    folder = Path(shards.path)
    with Proxy(from_folder(folder.parent)) as server:
        remote = set_loader(f"{server.url}/{folder.name}")
        for batch, other in zip(remote, set_loader(shards), strict=True):
            assert draws_of([batch]) == draws_of([other])
            assert np.array_equal(batch["control"]["x"], other["control"]["x"])


def test_the_mask_of_measured_genes_is_false_at_padding(shards):
    collate = Dense(normalize=100, measured=True)
    for batch, part in both_parts(set_loader(shards, screen_sets(short="pad"), collate=collate)):
        assert np.array_equal(part["measured"].all(axis=2), batch["valid"])
        assert np.allclose(part["x"].sum(axis=2), 100 * batch["valid"])


def test_bags_have_no_controls_and_the_groups_default_to_the_classes(shards):
    loader = set_loader(shards, Sets(8))
    assert list(loader.groups.itertuples(index=False, name=None)) == shards.classes
    for batch in loader:
        assert batch.keys() == {"x", "label", "index", "group", "valid"}
        assert (batch["label"] == batch["group"][:, None]).all()


@pytest.mark.device
@pytest.mark.parametrize("device", ["cpu:0", *(["cuda"] if torch.cuda.is_available() else [])])
def test_dense_sets_that_are_built_on_a_device_have_their_axis(shards, device):
    expected = both_parts(set_loader(shards, screen_sets(short="pad"), output="torch"))
    loader = set_loader(shards, screen_sets(short="pad"), output="torch", device=device)
    for (_, part), (_, other) in zip(both_parts(loader), expected, strict=True):
        assert part["x"].cpu().equal(other["x"])


def test_a_transform_gets_the_finished_batch(shards):
    loader = set_loader(shards, transform=lambda batch: batch["x"] - batch["control"]["x"])
    for change, batch in zip(loader, set_loader(shards), strict=True):
        assert np.array_equal(change, batch["x"] - batch["control"]["x"])


@pytest.mark.parametrize(
    "options", [{"in_memory": True}, pytest.param({"num_workers": 2}, marks=pytest.mark.slow)]
)
def test_how_the_loader_runs_changes_no_batch(shards, options):
    loader = set_loader(shards, shuffle_buffer=100, ratios="balanced", **options)
    expected = set_loader(shards, shuffle_buffer=100, ratios="balanced")
    for copy in (pickle.loads(pickle.dumps(loader)), loader):
        expected.set_epoch(0)
        for batch, other in zip(copy, expected, strict=True):
            assert draws_of([batch]) == draws_of([other])
            assert np.array_equal(batch["group"], other["group"])
            assert np.array_equal(batch["control"]["x"], other["control"]["x"])


def test_an_anndatas_controls_in_another_order_are_warned_of(shards):
    query = make_screen({"DMSO": 6, "a": 7}, seed=1)
    backwards = (query.obs["drug"] == "DMSO").iloc[::-1]
    with pytest.warns(ShardifyWarning, match="controls= has the samples in another order"):
        wds_loader(query, sets=Sets(2, controls=backwards), like=shards)


def test_an_anndata_gives_each_cell_once_beside_its_own_controls(shards):
    query = make_screen({"DMSO": 6, "a": 7, "new": 5}, seed=1)
    loader = set_loader(query, screen_sets(short="pad"), like=shards)
    obs = query.obs
    assert sorted(valid_rows(loader)) == np.flatnonzero(obs["drug"] != "DMSO").tolist()
    for batch in loader:
        valid = batch["valid"]
        rows, controls = batch["index"][valid], batch["control"]["index"][valid]
        assert np.array_equal(batch["control"]["x"][valid], query.X[controls].toarray())
        assert set(obs["drug"].iloc[controls]) == {"DMSO"}
        matches = obs[["line", "plate"]].to_numpy()
        assert (matches[rows] == matches[controls]).all()
        firsts = obs[["line", "drug"]].to_numpy()[batch["index"][:, 0]]
        assert (loader.groups.to_numpy()[batch["group"]] == firsts).all()
