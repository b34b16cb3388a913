"""A stopped conversion carries on, to the same bytes."""

import errno
import itertools
import os
import shutil
import signal
import subprocess
import sys
import time

import pytest
from builders import files_of, run_cli, write_adata

from shardify import InputError, ShardifyError, convert, open_shards


@pytest.mark.parametrize(
    ("error", "raised"),
    [(KeyboardInterrupt, KeyboardInterrupt), (OSError(errno.ENOSPC, "Full"), ShardifyError)],
)
@pytest.mark.slow
def test_no_finished_task_is_run_again(atlas, tmp_path, serial_executor, error, raised):
    inputs, options, expected = atlas
    runs = []
    while not (tmp_path / "manifest.json").exists():
        runs.append(executor := serial_executor(5, error))
        try:
            convert(inputs, tmp_path, executor=executor, jobs=2, quiet=True, **options)
        except raised:
            with pytest.raises(InputError, match="not a shard set"):
                open_shards(tmp_path)
    tasks = [args[2:4] for run in runs for _, args in run.calls]
    assert len(runs) > 2
    assert len(tasks) == len(set(tasks))
    assert {stage for stage, _ in tasks} == {"prepare", "encode", "write"}
    assert files_of(tmp_path) == expected


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.slow
def test_the_command_carries_on_after_a_signal(atlas, tmp_path, signal_number):
    inputs, _, expected = atlas
    words = [*inputs, tmp_path, "--shard-size", "2MB", "--max-per-class", "3000", "--jobs", "1"]
    command = [sys.executable, "-m", "shardify", *words]

    def interruptible():
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    with subprocess.Popen(command, stderr=subprocess.PIPE, preexec_fn=interruptible) as process:
        while process.poll() is None and not any(tmp_path.glob(".shardify/*/done/encode-*")):
            time.sleep(0.002)
        process.send_signal(signal_number)
        messages = process.stderr.read()
    assert process.returncode == (130 if signal_number == signal.SIGINT else -signal_number)
    assert b"Traceback" not in messages
    assert "Carrying on" in run_cli(*words).err
    assert files_of(tmp_path) == expected


@pytest.mark.parametrize("lose", [False, True])
@pytest.mark.slow
def test_tmp_takes_the_spill_and_may_be_wiped_between_runs(atlas, tmp_path, serial_executor, lose):
    inputs, options, expected = atlas
    out, tmp = tmp_path / "out", tmp_path / "tmp"
    with pytest.raises(KeyboardInterrupt):
        convert(inputs, out, tmp=tmp, jobs=2, executor=serial_executor(6), quiet=True, **options)
    assert any(tmp.rglob("records-*"))
    assert not any(out.rglob("records-*"))
    if lose:
        shutil.rmtree(tmp)
    convert(inputs, out, tmp=tmp, quiet=True, **options)
    assert files_of(out) == expected
    assert not list(tmp.iterdir())


@pytest.mark.slow
def test_an_altered_spill_is_noticed_and_encoded_again(tmp_path, serial_executor):
    write_adata(path := tmp_path / "a.h5ad")
    convert(path, tmp_path / "fresh", quiet=True)
    with pytest.raises(KeyboardInterrupt):
        convert(path, tmp_path / "out", executor=serial_executor(1), quiet=True)
    (spill,) = tmp_path.rglob("records-*")
    spill.write_bytes(spill.read_bytes()[::-1])
    with pytest.raises(ShardifyError, match="lost or altered"):
        convert(path, tmp_path / "out", quiet=True)
    convert(path, tmp_path / "out", quiet=True)
    assert files_of(tmp_path / "out") == files_of(tmp_path / "fresh")


@pytest.mark.parametrize("change", ["input", "option", "table", "memory"])
@pytest.mark.slow
def test_a_change_starts_the_run_afresh(tmp_path, serial_executor, change):
    write_adata(path := tmp_path / "a.h5ad")
    (table := tmp_path / "renames.csv").write_text("old,new\ntype 0,big\n")
    with pytest.raises(KeyboardInterrupt):
        convert(
            path, tmp_path / "out", rename_labels=table, executor=serial_executor(1), quiet=True
        )
    if change == "input":
        write_adata(path, seed=1)
    if change == "table":
        table.write_text("old,new\ntype 0,largest\n")
    more = {"option": ["--seed", "1"], "memory": ["--memory", "500MB"]}.get(change, [])
    assert "starts afresh" in run_cli(path, tmp_path / "out", "--rename-labels", table, *more).err
    run_cli(path, tmp_path / "fresh", "--rename-labels", table, *more)
    assert files_of(tmp_path / "out") == files_of(tmp_path / "fresh")


def test_a_mistyped_command_does_not_cost_the_finished_tasks(tmp_path, serial_executor):
    write_adata(path := tmp_path / "a.h5ad")
    with pytest.raises(KeyboardInterrupt):
        convert(path, tmp_path / "out", executor=serial_executor(1), quiet=True)
    assert run_cli(path, tmp_path / "out", "--label", "typo").status == 1
    assert "Carrying on" in run_cli(path, tmp_path / "out").err


class Killed(BaseException):
    pass


@pytest.mark.parametrize("mode", ["new", "other", "same", "append"])
@pytest.mark.slow
def test_finishing_can_be_cut_off_at_every_step(tmp_path, monkeypatch, mode):
    """From the chosen step on, nothing can be renamed or removed, as if the process were gone."""
    monkeypatch.setattr(os, "fsync", lambda fd: None)
    write_adata(tmp_path / "a.h5ad", (6,))
    write_adata(tmp_path / "b.h5ad", (4,), seed=1)
    out, saved = tmp_path / "out", tmp_path / "saved"
    if mode != "new":
        run_cli(tmp_path / ("b.h5ad" if mode == "same" else "a.h5ad"), out)
    before = files_of(out)
    old = before.get("manifest.json")
    flags = {"new": [], "append": ["--append"]}.get(mode, ["--overwrite"])
    words = [tmp_path / "b.h5ad", out, *flags]
    for step in (["plan", *words], ["task", out, "encode"], ["task", out, "write"]):
        assert run_cli(*step).status == 0
    shutil.copytree(out, saved)
    run_cli("finish", out)
    expected = files_of(out)

    def failing_from(function, steps, limit):
        def call(*args, **kwargs):
            if next(steps) >= limit:
                raise Killed
            return function(*args, **kwargs)

        return call

    for limit in itertools.count():
        shutil.rmtree(out)
        shutil.copytree(saved, out)
        steps = itertools.count()
        with monkeypatch.context() as patch, pytest.raises(Killed):
            for name in ("replace", "unlink", "rmdir"):
                patch.setattr(os, name, failing_from(getattr(os, name), steps, limit))
            run_cli("finish", out)
        manifest = files_of(out).get("manifest.json")
        assert manifest in (old, expected["manifest.json"])
        whole = expected if manifest != old else before
        assert whole.items() <= files_of(out).items()
        if not (out / ".shardify/job.json").exists():
            break
        assert run_cli(*words).status == 0
        assert files_of(out) == expected
    assert limit > 20
    assert files_of(out) == expected | {".shardify/lock": b""}
