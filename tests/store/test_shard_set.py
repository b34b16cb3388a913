import pickle
import shutil
import tarfile
from collections import Counter

import numpy as np
import pandas as pd
import pytest
import torch
from builders import make_adata
from loader_cases import open_under
from shard_sets import manifest_of, reseal, same_sample

import shardify
from shardify import DamageError, InputError, open_shards

pytestmark = pytest.mark.filterwarnings("ignore::shardify.ShardifyWarning")


@pytest.fixture(scope="module")
def cells(tmp_path_factory):
    adata = make_adata((40, 12, 8, 4))
    out = tmp_path_factory.mktemp("cells")
    return adata, shardify.convert(adata, out, val=0.25, shard_size="50KB", quiet=True)


def keys_in(urls):
    keys = set()
    for url in urls:
        with tarfile.open(url) as archive:
            keys |= {int(name[:12]) for name in archive.getnames()}
    return sorted(keys)


def test_it_describes_what_was_converted(cells):
    adata, shards = cells
    assert (len(shards), shards.splits) == (64, ("train", "val"))
    assert shards.classes == [f"type {i}" for i in range(4)]
    assert [(field.name, field.kind) for field in shards.fields] == [("x", "sparse")]
    assert repr(shards) == (
        f"<ShardSet {shards.path}: 64 cells x 30 genes, 4 classes of cell_type; "
        "train 48, val 16; plain>"
    )
    pd.testing.assert_frame_equal(shards.obs[adata.obs.columns], adata.obs, check_index_type=False)
    assert shards.var.index.tolist() == adata.var_names.tolist()
    assert shards.labels.tolist() == adata.obs["cell_type"].cat.codes.tolist()
    assert open_shards(shards) is shards


@pytest.mark.parametrize("split", ["train", "val", "all"])
def test_counts_and_urls_agree_with_obs(everything, split):
    shards = open_shards(everything[0])
    inside = (shards.obs["_split"] == split).to_numpy() | (split == "all")
    assert keys_in(shards.urls(split)) == np.flatnonzero(inside).tolist()
    for code, name in [(-1, None), *enumerate(shards.classes)]:
        rows = np.flatnonzero(inside & (shards.labels == code)).tolist()
        assert keys_in(shards.urls(split, code)) == rows
        if name:
            assert shards.urls(split, name) == shards.urls(split, code)
            assert shards.counts(split)[name] == len(rows)


def test_a_misspelt_split_or_class_gets_the_nearest(cells):
    shards = cells[1]
    with pytest.raises(InputError, match="Did you mean 'train'"):
        shards.counts("trian")
    with pytest.raises(InputError, match="Convert with --test"):
        shards.urls("test")
    with pytest.raises(InputError, match="Did you mean 'type 3'"):
        shards.urls(cls="typ 3")
    with pytest.raises(InputError, match="no class 4"):
        shards.urls(cls=4)


def test_a_class_that_shares_a_tar_has_no_urls(tmp_path):
    shards = shardify.convert(make_adata([1] * 1001, genes=2), tmp_path, quiet=True)
    with pytest.raises(InputError, match=r"shares train/train-shared.*\.tar"):
        shards.urls(cls="type 5")


def test_joint_classes_are_tuples(tmp_path):
    adata = make_adata((6, 6), donors=2)
    shards = shardify.convert(adata, tmp_path, label=["cell_type", "donor_id"], quiet=True)
    pairs = Counter(zip(adata.obs["cell_type"], adata.obs["donor_id"], strict=True))
    assert shards.counts() == pairs
    assert len(keys_in(shards.urls(cls=("type 0", "donor 1")))) == pairs["type 0", "donor 1"]


def test_any_row_of_any_part_is_read_and_no_file_stays_open(everything):
    shards, rows = open_shards(everything[0]), everything[1]
    wanted = [47, 0, -1, 24, 23, 0, np.int32(5), torch.tensor(7)]
    for sample, row in zip(shards.__getitems__(wanted), wanted, strict=True):
        assert sample.keys() == rows[row].keys() and same_sample(sample, rows[row])
    assert [sample["index"] for sample in shards] == list(range(48))
    assert shards.__getitems__([]) == []
    assert not open_under(everything[0])
    for row in (48, -49, 10**30):
        with pytest.raises(IndexError, match="rows 0 to 47"):
            shards[row]
    for other in (1.0, slice(3), [0, 1], "cell0"):
        with pytest.raises(TypeError, match="one row's number"):
            shards[other]


def test_samples_that_are_not_cells_have_no_genes(tmp_path):
    shards = shardify.convert([{"a": np.ones(2), "label": "b"}], tmp_path, quiet=True)
    assert "1 sample, 1 class " in repr(shards)
    for ask in (lambda: shards.var), shards.gene_statistics:
        with pytest.raises(InputError, match="does not hold cells"):
            ask()


def test_gene_statistics_cover_the_training_split(cells):
    adata, shards = cells
    train = adata.X[(shards.obs["_split"] == "train").to_numpy()].toarray()
    statistics = open_shards(shards.path).gene_statistics()
    np.testing.assert_allclose(statistics["mean"], train.mean(axis=0), rtol=1e-5)


def test_a_pickled_set_leaves_its_tables_behind(cells):
    shards = open_shards(cells[1].path)
    small = pickle.dumps(shards)
    assert len(shards.obs) == len(shards.labels) and pickle.dumps(shards) == small
    assert same_sample(pickle.loads(small)[3], shards[3])


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_it_is_a_map_style_dataset_for_the_batch_sampler(cells, workers):
    adata, shards = cells
    sampler = shardify.BalancedBatchSampler(shards.labels, batch_size=16)
    batches = list(torch.utils.data.DataLoader(shards, batch_sampler=sampler, num_workers=workers))
    assert len(batches) == 4
    for batch in batches:
        assert batch["label"].bincount().tolist() == [4] * 4
        np.testing.assert_array_equal(batch["x"], adata.X[batch["index"].numpy()].toarray())


def test_a_subset_of_it_serves_the_distributed_sampler(cells):
    shards = cells[1]
    rows = np.flatnonzero(shards.obs["_split"] == "train")
    subset, drawn = torch.utils.data.Subset(shards, rows), []
    for rank in range(2):
        sampler = shardify.DistributedBalancedSampler(shards.labels[rows], rank=rank, world_size=2)
        for batch in torch.utils.data.DataLoader(subset, batch_size=5, sampler=sampler):
            drawn += batch["index"].tolist()
    assert set(drawn) <= set(rows) and np.bincount(shards.labels[drawn]).tolist() == [12] * 4


def test_a_moved_set_reads_the_same_and_an_open_one_ignores_an_append(cells, tmp_path):
    before = open_shards(shutil.copytree(cells[1].path, tmp_path / "moved"))
    shardify.convert(make_adata(prefix="new", seed=1), before.path, append=True, quiet=True)
    assert len(before) == len(before.obs) == 64 and same_sample(before[-1], cells[1][-1])


@pytest.mark.parametrize(("name", "size"), [("order.bin", 12), ("index.bin", 24)])
def test_entries_that_were_exchanged_with_new_checksums_give_no_other_row(copy, name, size):
    path = copy / manifest_of(copy)["parts"][0]["files"][name]["url"]
    data = path.read_bytes()
    path.write_bytes(data[size : 2 * size] + data[:size] + data[2 * size :])
    reseal(copy)
    with pytest.raises(DamageError, match="the index"):
        open_shards(copy).__getitems__(range(24))
