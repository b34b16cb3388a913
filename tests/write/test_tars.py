"""What the tars hold, and that other tools read them."""

import json
import re
import shutil
import subprocess

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import webdataset as wds
import wids
from builders import make_adata, run_cli
from stock import assert_same_matrix, manifest_of, matrix_of, samples_in, stored_samples

import shardify
from shardify import InputError, convert


@pytest.fixture(scope="module")
def mouse(shared_data, tmp_path_factory):
    path, out = shared_data / "h5ad/mouse_cellxgene.h5ad", tmp_path_factory.mktemp("mouse")
    assert run_cli(path, out).status == 0
    return ad.read_h5ad(path), out


def tars_of(out):
    return sorted(str(path) for path in out.glob("*/*.tar"))


@pytest.mark.slow
def test_stock_webdataset_reads_what_anndata_reads(mouse):
    adata, out = mouse
    samples = list(wds.WebDataset(tars_of(out), shardshuffle=False).decode())
    assert_same_matrix(matrix_of(samples, adata.n_vars), adata.X)
    classes = sorted(set(adata.obs["cell_type"]))
    for sample in samples:
        row = int(sample["__key__"])
        name, label = adata.obs_names[row], adata.obs["cell_type"].iloc[row]
        assert (sample["json"], classes[sample["cls"]]) == ({"name": name, "class": label}, label)


def test_one_line_gives_stock_webdataset_the_packed_decoder(tmp_path):
    adata = make_adata()
    shards = convert(adata, tmp_path, encoding="packed", quiet=True)
    samples = list(wds.WebDataset(shards.urls(), shardshuffle=False).map(shardify.unpack).decode())
    assert_same_matrix(matrix_of(samples, adata.n_vars), adata.X)
    found = {int(sample["__key__"]): shards.classes[sample["cls"]] for sample in samples}
    assert found == dict(enumerate(adata.obs["cell_type"]))


@pytest.mark.skipif(not shutil.which("tar"), reason="needs tar")
@pytest.mark.slow
def test_tar_lists_four_members_a_cell_without_complaint(mouse):
    adata, out = mouse
    runs = [subprocess.run(["tar", "-tf", path], capture_output=True) for path in tars_of(out)]
    assert {(run.returncode, run.stderr) for run in runs} == {(0, b"")}
    names = b"".join(run.stdout for run in runs).decode().split()
    members = ("genes.npy", "counts.npy", "cls", "json")
    assert sorted(names) == sorted(f"{r:012d}.{m}" for r in range(adata.n_obs) for m in members)


@pytest.mark.slow
def test_the_manifest_is_a_wids_index(mouse, tmp_path, monkeypatch):
    adata, out = mouse
    monkeypatch.chdir(out.parent)
    dataset = wids.ShardListDataset(f"{out.name}/manifest.json", cache_dir=str(tmp_path))
    samples = [dataset[i] for i in range(len(dataset))]
    samples = [{key.lstrip("."): value for key, value in sample.items()} for sample in samples]
    assert_same_matrix(matrix_of(samples, adata.n_vars), adata.X)


@pytest.mark.parametrize("encoding", ["plain", "packed"])
def test_tars_hold_one_class_of_one_split_and_are_filled_to_the_shard_size(tmp_path, encoding):
    options = {"encoding": encoding, "shard_size": "20KB", "val": 0.2, "quiet": True}
    obs = convert(make_adata((200, 30, 5)), tmp_path, **options).obs
    sizes = {}
    for shard in manifest_of(tmp_path)["shardlist"]:
        own = obs.iloc[[int(sample["__key__"]) for sample in samples_in(tmp_path / shard["url"])]]
        (key,) = set(zip(own["_split"], own["cell_type"], strict=True))
        assert shard["url"].startswith(key[0])
        sizes.setdefault(key, []).append((tmp_path / shard["url"]).stat().st_size)
    assert all(size <= 20_000 for own in sizes.values() for size in own)
    assert min(size for own in sizes.values() for size in own[:-1]) > 15_000


def test_a_sample_larger_than_the_shard_size_has_a_tar_to_itself(tmp_path):
    convert(make_adata((3,), genes=10_000), tmp_path, shard_size="10KB", quiet=True)
    assert [shard["nsamples"] for shard in manifest_of(tmp_path)["shardlist"]] == [1, 1, 1]


@pytest.mark.slow
def test_past_a_thousand_classes_small_ones_share_tars_as_runs(tmp_path):
    adata = make_adata((300, *[2] * 1000), genes=5)
    shards = convert(adata, tmp_path, shard_size="1MB", quiet=True)
    assert len(shards.urls()) < 15
    samples = stored_samples(tmp_path)
    assert (np.diff([int(sample["cls"]) for sample in samples]) >= 0).all()
    assert_same_matrix(matrix_of(samples, 5), adata.X)
    assert sum(len(samples_in(url)) for url in shards.urls("train", "type 0")) == 300
    with pytest.raises(InputError, match="shares"):
        shards.urls("train", "type 7")


def test_a_class_is_shuffled_across_inputs_by_the_seed(tmp_path):
    inputs = [make_adata((400,), genes=5, seed=seed, prefix=f"s{seed}") for seed in range(2)]
    orders = []
    for seed in range(2):
        convert(inputs, tmp_path / str(seed), seed=seed, quiet=True)
        rows = np.array([int(s["__key__"]) for s in stored_samples(tmp_path / str(seed))])
        assert abs(np.corrcoef(rows, np.arange(800))[0, 1]) < 0.15
        assert 330 < np.count_nonzero(np.diff(rows // 400)) < 470
        orders.append(rows)
    assert (orders[0] == orders[1]).mean() < 0.02


@pytest.mark.filterwarnings("ignore::shardify.ShardifyWarning")
def test_any_class_name_is_safe_in_paths_and_kept_in_the_samples(tmp_path):
    names = ["a/b", "../..", ".", "{0..9}", "a::b", "🧫", "x" * 300, "B", "b", 'q"\\', "1", "01"]
    names += ["a\nb", "CON", "%2F?#", "pipe:echo", "é", "shared", "unlabelled"]
    adata = make_adata([1] * len(names))
    adata.obs["cell_type"] = pd.Categorical(names)
    adata.obs_names = names[::-1]
    shards = convert(adata, tmp_path, quiet=True)
    assert shards.classes == sorted(names)
    urls = [shard["url"] for shard in manifest_of(tmp_path)["shardlist"]]
    assert all(re.fullmatch(r"train/[a-z0-9-]{1,90}\.tar", url) for url in urls)
    for row, name in enumerate(names):
        (sample,) = wds.WebDataset(shards.urls("train", name), shardshuffle=False)
        assert json.loads(sample["json"]) == {"name": names[-1 - row], "class": name}
    assert run_cli("inspect", tmp_path).status == 0
