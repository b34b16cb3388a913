"""Threads, processes, Dask and job arrays all give the same bytes."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import published_inputs as published
import pytest
from builders import ROOT, files_of, make_adata, run_cli, write_adata

from shardify import InputError, ShardifyError, convert

FLAGS = ["--shard-size", "2MB", "--max-per-class", "3000"]


@pytest.mark.parametrize(("jobs", "memory"), [(1, "500MB"), (7, "1100MB"), (3, "64GB")])
@pytest.mark.slow
def test_jobs_and_memory_do_not_change_the_bytes(atlas, tmp_path, jobs, memory):
    inputs, options, expected = atlas
    convert(inputs, tmp_path, jobs=jobs, memory=memory, quiet=True, **options)
    assert files_of(tmp_path) == expected


@pytest.mark.slow
def test_a_process_pool_gives_the_same_bytes_and_its_death_is_an_error(atlas, tmp_path):
    inputs, options, expected = atlas
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        convert(inputs, tmp_path / "out", executor=pool, quiet=True, **options)
        assert len(convert(make_adata(), tmp_path / "live", executor=pool, quiet=True)) == 58
        pool.submit(os._exit, 1)
        with pytest.raises(ShardifyError, match="died"):
            convert(inputs, tmp_path / "other", executor=pool, quiet=True)
    assert files_of(tmp_path / "out") == expected


# The scheduler serves HTTP even without a dashboard.
LOOPBACK = {
    "host": "127.0.0.1",
    "protocol": "tcp",
    "dashboard_address": "127.0.0.1:0",
    "scheduler_kwargs": {"dashboard": False},
}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    from distributed import LocalCluster

    with LocalCluster(
        **LOOPBACK,
        n_workers=2,
        threads_per_worker=1,
        local_directory=str(tmp_path_factory.mktemp("dask")),
    ) as cluster:
        yield cluster


@pytest.mark.slow
def test_dask_gives_the_same_bytes_though_a_worker_is_killed(atlas, tmp_path, cluster):
    inputs, options, expected = atlas
    address, scheduler = cluster.scheduler_address, cluster.scheduler
    pids = {nanny.worker_address: nanny.pid for nanny in cluster.workers.values()}
    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(convert, inputs, tmp_path, scheduler=address, quiet=True, **options)
        busy = []
        while not busy:
            assert not run.done(), run.result()
            time.sleep(0.002)
            if any(tmp_path.glob(".shardify/*/done/encode-*")):
                busy = [name for name, w in dict(scheduler.workers).items() if w.processing]
        os.kill(pids[busy[0]], signal.SIGKILL)
        run.result()
    assert busy[0] not in scheduler.workers
    assert files_of(tmp_path) == expected


@pytest.mark.parametrize(
    "write",
    [
        published.write_parquet,
        published.write_soma,
        published.write_loom,
        published.write_h5mu,
        published.write_alevin,
        pytest.param(partial(published.write_count_table, "counts.csv.gz"), id="table"),
        pytest.param(partial(published.write_archive, "tar"), id="archive"),
    ],
)
@pytest.mark.slow
def test_each_published_format_resumes_runs_on_dask_and_is_appended(
    tmp_path, cluster, serial_executor, write
):
    (tmp_path / "input").mkdir()
    path = write(tmp_path / "input")
    options = {"no_label": True, "val": 2, "min_genes": 1, "quiet": True}
    first, rest = options | {"where": "_row < 9"}, options | {"where": "_row >= 9"}
    convert(path, tmp_path / "threads", **first)
    expected = files_of(tmp_path / "threads")

    convert(path, tmp_path / "dask", scheduler=cluster.scheduler_address, **first)
    assert files_of(tmp_path / "dask") == expected

    with pytest.raises(KeyboardInterrupt):
        convert(path, tmp_path / "resumed", executor=serial_executor(1), **first)
    convert(path, tmp_path / "resumed", **first)
    assert files_of(tmp_path / "resumed") == expected

    convert(published.CELLS[:9].copy(), tmp_path / "appended", **first)
    shards = convert(path, tmp_path / "appended", append=True, **rest)
    assert np.array_equal([cell["x"] for cell in shards], published.CELLS.X.toarray())


@pytest.mark.slow
def test_a_dask_workers_error_arrives_as_ours(tmp_path, cluster):
    adata = make_adata()
    adata.X.indices[-1] = 30
    adata.write_h5ad(tmp_path / "a.h5ad")
    with pytest.raises(InputError, match=r"a\.h5ad has a column index outside"):
        convert(tmp_path / "a.h5ad", tmp_path / "out", scheduler=cluster.scheduler_address)


@pytest.mark.slow
def test_the_death_of_the_scheduler_is_an_error_and_not_a_hang(tmp_path):
    from distributed import LocalCluster

    with ThreadPoolExecutor(1) as pool:
        with LocalCluster(n_workers=0, **LOOPBACK) as idle:
            run = pool.submit(convert, make_adata(), tmp_path, scheduler=idle.scheduler_address)
            while not (idle.scheduler.tasks or run.done()):
                time.sleep(0.01)
        with pytest.raises(ShardifyError, match="scheduler died"):
            run.result()


@pytest.mark.slow
def test_the_jobs_of_an_array_run_at_once_and_from_any_folder(atlas, tmp_path, monkeypatch):
    inputs, _, expected = atlas
    monkeypatch.chdir(inputs[0].parent)
    assert " prepare " in run_cli("plan", "csr.h5ad", "csc.h5ad", tmp_path, *FLAGS).out
    monkeypatch.chdir(tmp_path.parent)
    assert "prepare" in run_cli("task", tmp_path, "encode").err
    assert "encode" in run_cli("task", tmp_path, "write").err
    assert "write" in run_cli("finish", tmp_path).err
    for stage in ("prepare", "encode"):
        for index in (2, 0, 1, 0):
            assert run_cli("task", tmp_path, stage, "--index", index, "--of", 3).status == 0
    command = [sys.executable, "-m", "shardify", "task", tmp_path, "write", "--of", "3", "--index"]
    processes = [subprocess.Popen([*command, str(index)]) for index in range(2)]
    assert [process.wait() for process in processes] == [0, 0]
    assert "has not finished" in run_cli("finish", tmp_path).err
    assert run_cli("task", tmp_path, "write", "--index", 2, "--of", 3).status == 0
    assert run_cli("finish", tmp_path).status == 0
    assert "finished" in run_cli("task", tmp_path, "write").err
    assert files_of(tmp_path) == expected


@pytest.mark.parametrize("changed", [None, "a.h5ad", "renames.csv"])
@pytest.mark.slow
def test_tasks_find_the_plans_files_and_notice_a_change(tmp_path, monkeypatch, changed):
    monkeypatch.chdir(tmp_path)
    write_adata("a.h5ad")
    Path("renames.csv").write_text("old,new\ntype 0,big\n")
    run_cli("plan", "a.h5ad", "out", "--rename-labels", "renames.csv")
    monkeypatch.chdir("out")
    assert run_cli("task", ".", "encode").status == 0
    if changed:
        os.utime(tmp_path / changed, (0, 0))
        assert "has changed since the job was planned" in run_cli("task", ".", "write").err
    else:
        assert run_cli("task", ".", "write").status == 0
        assert "big (40)" in run_cli("finish", ".").out


SBATCH = """#!/usr/bin/env bash
set -e
echo "${*:1:$#-1}" >> "$0.log"
last=0
for word; do
    case $word in
        --array=0-*) last=${word#--array=0-} ;;
        --wrap=*) command=${word#--wrap=} ;;
    esac
done
for index in $(seq 0 "$last"); do SLURM_ARRAY_TASK_ID=$index sh -c "$command" >&2; done
echo "$(($(wc -l < "$0.log")));cluster"
"""

# Starting Python for each task is slow, so this notes the words for the test to run.
SHARDIFY = """#!/usr/bin/env bash
printf '%s\\t' "$@" >> "$0.log"
echo >> "$0.log"
"""


@pytest.mark.slow
def test_the_slurm_script_chains_every_step(atlas, tmp_path):
    inputs, _, _ = atlas
    for name, text in (("sbatch", SBATCH), ("shardify", SHARDIFY)):
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    out, flags = tmp_path / "it's $out", [*FLAGS, "--where", "cell_type != 'type 3'"]
    environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    script = ROOT / "examples/slurm_convert.sh"
    subprocess.run(["bash", script, "3", out, *inputs, *flags], env=environment, check=True)
    first, *later = (tmp_path / "sbatch.log").read_text().splitlines()
    assert "--dependency" not in first
    assert [f"--dependency=afterok:{i} " in line for i, line in enumerate(later, 1)] == [True] * 5
    for line in (tmp_path / "shardify.log").read_text().splitlines():
        assert run_cli(*line.split("\t")[:-1]).status == 0
    run_cli(*inputs, tmp_path / "direct", *flags)
    assert files_of(out) == files_of(tmp_path / "direct")
