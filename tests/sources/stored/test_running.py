"""A shard set is read from anywhere, by any executor, and replaced in place atomically."""

import itertools
import os
import shutil
import zipfile
from pathlib import Path

import pytest
from builders import files_of, make_adata, run_cli, write_adata
from servers import BUCKET, Proxy, from_folder, s3_server, upload
from stored_cases import quietly, tars_and_tables

from shardify import ShardifyError, open_shards, preview


def test_from_a_web_server_each_tar_is_read_once_in_one_piece(atlas, tmp_path):
    with Proxy(from_folder(Path(atlas.shards.path).parent)) as web:
        web.misbehave = lambda request: None if request.target.endswith("?key=TOKEN") else 403
        new = quietly(f"{web.url}/atlas?key=TOKEN", tmp_path / "new")
    assert tars_and_tables(new) == tars_and_tables(atlas.shards)
    assert b"TOKEN" not in files_of(new.path)["manifest.json"]
    tars = [request.target for request in web.requests if ".tar" in request.target]
    # The graph of neighbours takes a second pass.
    assert len(tars) == 2 * len(set(tars)) == 2 * len(atlas.shards.urls("all"))


@pytest.mark.slow
def test_from_a_bucket_and_from_a_zip(atlas, tmp_path):
    with s3_server() as port:
        upload(Path(atlas.shards.path), "atlas")
        options = {"endpoint_url": f"http://127.0.0.1:{port}"}
        new = quietly(f"s3://{BUCKET}/atlas", tmp_path / "new", storage_options=options)
    assert tars_and_tables(new) == tars_and_tables(atlas.shards)
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for name, data in files_of(atlas.shards.path).items():
            archive.writestr(f"atlas/{name}", data)
    zipped = open_shards(f"zip://atlas::file://{tmp_path}/a.zip")
    assert tars_and_tables(quietly(zipped, tmp_path / "unzipped")) == tars_and_tables(new)


@pytest.mark.slow
def test_dask_and_a_job_array_write_the_same_bytes(atlas, tmp_path):
    from distributed import LocalCluster

    expected = files_of(quietly(atlas.shards, tmp_path / "threads", min_genes=8).path)
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    loopback |= {"protocol": "tcp", "processes": False, "scheduler_kwargs": {"dashboard": False}}
    with LocalCluster(n_workers=1, local_directory=str(tmp_path / "dask"), **loopback) as cluster:
        quietly(atlas.shards, tmp_path / "out", min_genes=8, scheduler=cluster.scheduler_address)
    assert files_of(tmp_path / "out") == expected

    out = shutil.copytree(atlas.shards.path, tmp_path / "array")
    assert run_cli("plan", out, out, "--overwrite", "--min-genes", 8).status == 0
    for words in (["task", out, "encode"], ["task", out, "write"], ["finish", out]):
        assert run_cli(*words).status == 0
    assert files_of(out) == expected


def test_a_dry_run_counts_and_a_planned_job_notices_a_changed_set(atlas, tmp_path):
    expected = int((atlas.shards.obs["age"] > 50).sum())
    assert preview(atlas.shards, where="age > 50")["samples"] == expected
    old = shutil.copytree(atlas.shards.path, tmp_path / "old")
    assert run_cli("plan", old, tmp_path / "new").status == 0
    quietly(old, old, overwrite=True, where="age > 50")
    assert "has changed since" in run_cli("task", tmp_path / "new", "encode").err


class Killed(BaseException):
    pass


@pytest.mark.slow
def test_stopped_in_place_at_any_step_it_opens_as_one_set_and_carries_on(tmp_path, monkeypatch):
    # Applied twice, this table would give the old classes again.
    (tmp_path / "swap.csv").write_text("old,new\ntype 0,type 1\ntype 1,type 0\n")
    options = {"rename_labels": tmp_path / "swap.csv", "where": "age > 30", "overwrite": True}
    old = quietly(make_adata((6, 4)), tmp_path / "old")
    new = quietly(old, tmp_path / "new", **options)
    outcomes = set()
    for step in itertools.count(0, 5):
        out, calls = shutil.copytree(old.path, tmp_path / str(step)), itertools.count()

        def stopping(function, step=step, calls=calls):
            def call(*args, **kwargs):
                if next(calls) >= step:
                    raise Killed
                return function(*args, **kwargs)

            return call

        with monkeypatch.context() as patch:
            for name in ("replace", "unlink"):
                patch.setattr(os, name, stopping(getattr(os, name)))
            try:
                quietly(out, out, **options)
                break
            except Killed:
                pass
        assert run_cli("verify", out).status == 0
        outcomes.add(len(open_shards(out)))
        if len(open_shards(out)) == len(old) or (out / ".shardify/job.json").exists():
            quietly(out, out, **options)
            assert files_of(out) == files_of(new.path)
    assert outcomes == {len(old), len(new)}


def kill_while_tidying(monkeypatch, *arguments, **options):
    """Stop a conversion where it would delete the first old tar."""

    def unlink(path, real=os.unlink, **others):
        if str(path).endswith(".tar"):
            raise Killed
        real(path, **others)

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(os, "unlink", unlink)
        quietly(*arguments, **options)


def test_no_command_after_a_late_kill_lets_the_options_apply_twice(tmp_path, monkeypatch):
    (swap := tmp_path / "swap.csv").write_text(table := "old,new\ntype 0,type 1\ntype 1,type 0\n")
    (qc := tmp_path / "qc.csv").write_text("cell,qc\ncell0,ok\n")
    write_adata(more := tmp_path / "more.h5ad", (1, 1), prefix="more")
    out = quietly(make_adata((6, 4)), tmp_path / "out").path
    kill_while_tidying(monkeypatch, out, out, overwrite=True, rename_labels=swap)
    same, left = [out, out, "--overwrite", "--rename-labels", swap], files_of(out)
    for words in (
        ["stats", out],
        ["annotate", out, qc],
        [more, out, "--append"],
        [*same, "--min-genes", 1],
    ):
        assert f"shardify finish {out}" in run_cli(*words).err
    swap.write_text(f"{table}type 2,other\n")
    assert f"shardify finish {out}" in run_cli(*same).err
    assert files_of(out) == left

    assert run_cli("finish", out).status == run_cli("stats", out).status == 0
    assert open_shards(out).counts() == {"type 0": 4, "type 1": 6}


def test_a_merge_in_place_is_finished_only_by_the_same_inputs(tmp_path, monkeypatch):
    write_adata(more := tmp_path / "more.h5ad", (1, 1), prefix="more")
    out = quietly(make_adata((6, 4)), tmp_path / "out").path
    kill_while_tidying(monkeypatch, [out, more], out, overwrite=True, like=out)
    assert len(quietly([out, more], out, overwrite=True, like=out)) == 12

    kill_while_tidying(monkeypatch, [out, make_adata((1,), prefix="a")], out, overwrite=True)
    with pytest.raises(ShardifyError, match="shardify finish"):
        quietly([out, make_adata((2,), prefix="b")], out, overwrite=True)


@pytest.mark.parametrize("command", ["stats", "annotate"])
def test_other_commands_tidy_up_after_an_overwrite_from_files(tmp_path, monkeypatch, command):
    (qc := tmp_path / "qc.csv").write_text("cell,qc\ncell0,ok\n")
    out = quietly(make_adata((6, 4)), tmp_path / "out").path
    kill_while_tidying(monkeypatch, make_adata((3,)), out, overwrite=True)
    assert run_cli(command, out, *([qc] if command == "annotate" else [])).status == 0
    assert not Path(out, ".shardify").exists() and len(list(Path(out).rglob("*.tar"))) == 1
