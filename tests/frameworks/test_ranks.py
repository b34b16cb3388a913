"""Real torchrun processes on gloo: stopped mid-epoch, and resumed by new ones."""

import json
import os
import runpy
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from builders import ROOT, make_adata
from lightning_runs import CASES, OPTIONS, TWO_RANK_CASES

from shardify import convert, open_shards, wds_loader

pytestmark = pytest.mark.slow

PROGRAM = Path(__file__).with_name("rank_program.py")
LOADERS, STOP, draws_of = map(runpy.run_path(str(PROGRAM)).get, ("LOADERS", "STOP", "draws_of"))


def torchrun(folder, phase, ranks):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}", "--local-addr=127.0.0.1"]
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": str(ROOT / "tests"),
    }
    done = subprocess.run(
        [*command, PROGRAM, folder, phase], env=environment, capture_output=True, text=True
    )
    assert not done.returncode, done.stderr[-8000:]
    return [json.loads((folder / f"{phase}-{rank}.json").read_text()) for rank in range(ranks)]


@pytest.fixture(scope="module")
def folder(shards):
    folder = Path(shards.path).parent
    one = convert(make_adata((33,)), folder / "one", val=1, quiet=True)
    assert len(one.urls()) == 1 and 1 in shards.counts().values()
    return folder


@pytest.fixture(scope="module")
def first(folder):
    return torchrun(folder, "first", 2)


@pytest.fixture(scope="module")
def resumed(folder, first):
    return torchrun(folder, "resume", 2)


@pytest.fixture(scope="module")
def resized(folder, first):
    return torchrun(folder, "resize", 3)


def rows_of(path, split):
    return np.flatnonzero(open_shards(path).obs["_split"] == split).tolist()


def pooled(ranks):
    return sorted(row for batches in ranks for batch in batches for row in batch)


def one_epoch(path, epoch, **options):
    loader = wds_loader(path, **options | {"num_workers": 0})
    loader.set_epoch(epoch)
    return [draws_of(batch) for batch in loader]


@pytest.mark.parametrize("name", LOADERS)
def test_ranks_take_equal_steps_and_together_draw_the_epoch(folder, first, name):
    path, options = folder / LOADERS[name][0], LOADERS[name][1]
    train = rows_of(path, "train")
    steps = -(-len(train) // (2 * options["batch_size"]))
    assert [rank[name]["length"] for rank in first] == [steps] * 2
    for epoch in range(3):
        ranks = [rank[name]["epochs"][epoch] for rank in first]
        assert [len(batches) for batches in ranks] == [steps] * 2
        assert min(len(batch) for batches in ranks for batch in batches) > 1
        alone = pooled([one_epoch(path, epoch, **options)])
        assert pooled(ranks) == (alone if "ratios" in options else train)


def test_a_loader_built_before_the_process_group_finds_its_rank(first):
    assert [rank["early"] for rank in first] == [rank["natural"]["epochs"][0] for rank in first]


@pytest.mark.parametrize("name", LOADERS)
def test_one_ranks_state_resumes_them_all(first, resumed, name):
    assert first[0][name]["state"] == first[1][name]["state"]
    for before, after in zip(first, resumed, strict=True):
        epochs = before[name]["epochs"]
        assert after[name]["epochs"] == [epochs[1][STOP:], epochs[2]]


@pytest.mark.parametrize("name", LOADERS)
def test_another_world_size_draws_the_rest_once(first, resized, name):
    for after, epoch, start in ((0, 1, STOP), (1, 2, 0)):
        ranks = [rank[name]["epochs"][after] for rank in resized]
        assert len({len(batches) for batches in ranks}) == 1
        assert pooled(ranks) == pooled(rank[name]["epochs"][epoch][start:] for rank in first)


def test_stateful_data_loader_resumes(first, resumed):
    for before, after in zip(first, resumed, strict=True):
        epochs = before["natural"]["epochs"]
        assert before["stateful"] == epochs[:2]
        assert after["stateful"] == [epochs[1][STOP:], epochs[2]]


def test_accelerate_does_not_share_out_again_and_resumes(folder, first, resumed):
    for before, after in zip(first, resumed, strict=True):
        epochs, whole, rest = (
            before["natural"]["epochs"],
            *(run["accelerated"] for run in (before, after)),
        )
        assert whole["trained"] == epochs[0] + epochs[1] + epochs[2]
        assert rest["trained"] == epochs[1][STOP:] + epochs[2]
        assert rest["weight"] == whole["weight"]
        assert sorted(whole["validated"]) == rows_of(folder / "out", "val")


def test_the_processes_of_one_tensor_parallel_replica_get_the_same_batches(folder, first):
    alone = one_epoch(folder / "out", 0, batch_size=64)
    assert [rank["tensor parallel"] for rank in first] == [alone, alone]


@pytest.mark.parametrize("case", TWO_RANK_CASES)
def test_lightning_resumes_and_validates_each_sample_once(folder, first, resumed, case):
    limit, val = CASES[case].get("limit_train_batches", 4), rows_of(folder / "out", "val")
    for rank in range(2):
        whole, rest = first[rank]["lightning"][case], resumed[rank]["lightning"][case]
        options = OPTIONS | {"rank": rank, "world_size": 2}
        assert whole["trained"] == [
            [epoch, step, rows]
            for epoch in range(3)
            for step, rows in enumerate(one_epoch(folder / "out", epoch, **options)[:limit])
        ]
        assert rest["trained"] == whole["trained"][limit + limit // 2 :]
        assert rest["weight"] == whole["weight"]
        assert whole["validated"][0] == whole["validated"][1]
        assert whole["row"] == sum(val)
    assert pooled(rank["lightning"][case]["validated"][:1] for rank in first) == val


def test_lightning_validates_a_split_smaller_than_the_world(folder, first):
    for rank in first:
        tiny = rank["lightning"]["tiny"]
        assert [tiny["row"] / 2] == rows_of(folder / "one", "val")
        assert any("every rank gets all" in message for message in tiny["warnings"])


def test_lightning_predicts_each_sample_once(shards, first):
    assert pooled([rank["lightning"]["predicted"]] for rank in first) == list(range(len(shards)))
