"""A missing permission or an exhausted limit is named as such, and is never taken for damage."""

import contextlib
import errno
import multiprocessing
import os
import pickle
import shutil
import subprocess
import sys
import tarfile
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pytest
from builders import make_adata, run_cli, write_adata
from loader_cases import epoch_of

from shardify import DamageError, InputError, ShardifyError, convert, open_shards, wds_loader

pytestmark = pytest.mark.slow  # The tests start processes.
resource = pytest.importorskip("resource")

NOBODY = 65534
INPUTS = ["a.h5ad", "cells.zarr", "arrays.npz", "samples.tar"]


@pytest.fixture(scope="module")
def folder():
    """Inputs and a shard set where another user can reach them, unlike in pytest's folders."""
    with tempfile.TemporaryDirectory() as name, warnings.catch_warnings(action="ignore"):
        folder = Path(name)
        folder.chmod(0o777)
        write_adata(folder / "a.h5ad")
        write_adata(folder / "b.h5ad", seed=1, prefix="other")
        make_adata().write_zarr(folder / "cells.zarr")
        np.savez(folder / "arrays.npz", x=np.ones((6, 3), np.float32), label=np.arange(6) % 2)
        with tarfile.open(folder / "samples.tar", "w") as tar:
            for member in ("0.cls", "0.txt", "1.cls", "1.txt"):
                (folder / member).write_text(member[0])
                tar.add(folder / member, member)
        # Children then find every module and kernel loaded, whatever they may no longer open.
        for name in INPUTS:
            convert(folder / name, folder / f"{name}.out", quiet=True)
        for use in USES.values():
            use(folder / "a.h5ad.out")
        yield folder


def raise_from_cli(*words):
    ran = run_cli(*words)
    assert "Damaged" not in ran.out
    if ran.status:
        raise ShardifyError(ran.err)


USES = {
    "obs": lambda out: open_shards(out).obs.shape,
    "sample": lambda out: open_shards(out)[0]["index"],
    "loader": lambda out: epoch_of(wds_loader(out, batch_size=8)),
    "workers": lambda out: epoch_of(wds_loader(out, batch_size=8, num_workers=1)),
    "verify": lambda out: raise_from_cli("verify", out),
}


def in_child(restricted, work):
    """What `work` returns or raises in a forked process, inside the context `restricted`."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def run():
        try:
            with restricted:
                outcome = work()
        except Exception as error:
            outcome = error
        sender.send(outcome)

    child = context.Process(target=run)
    child.start()
    try:
        assert receiver.poll(120), "the child hangs"
        return receiver.recv()
    finally:
        child.join(10)
        child.kill()


@contextlib.contextmanager
def unprivileged():
    if os.geteuid() == 0:
        os.setgid(NOBODY)
        os.setuid(NOBODY)
    yield


@contextlib.contextmanager
def with_mode(path, mode):
    before = path.stat().st_mode
    path.chmod(mode)
    try:
        yield
    finally:
        path.chmod(before)


def use_up_files(spare):
    """Open files until only `spare` more can be."""
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(1024, hard), hard))
    opened = []
    with contextlib.suppress(OSError):
        while True:
            opened.append(os.open(os.devnull, os.O_RDONLY))
    for fd in opened[:spare]:
        os.close(fd)


@contextlib.contextmanager
def files_left(spare):
    use_up_files(spare)
    yield


def assert_names(error, cause, remedy):
    assert isinstance(error, ShardifyError) and not isinstance(error, DamageError), error
    text = str(error)
    assert cause in text and remedy in text, text
    assert not any(word in text for word in ("damaged", "Restore", "of memory", "skip-bad")), text


@pytest.mark.parametrize(
    ("use", "pattern"),
    [
        *((use, "train/*.tar") for use in ("loader", "workers", "verify")),
        *((use, "manifest.json") for use in ("obs", "verify")),
        *((use, "meta") for use in ("obs", "sample", "loader")),
    ],
)
def test_a_shard_set_that_may_not_be_read(folder, use, pattern):
    out = folder / "a.h5ad.out"
    with with_mode(path := next(out.glob(pattern)), 0):
        error = in_child(unprivileged(), lambda: USES[use](out))
    assert_names(error, "permission denied", "chmod")
    assert f"{path} cannot be" in str(error)
    assert isinstance(error, InputError) == ((use, pattern) == ("obs", "manifest.json"))


@pytest.mark.parametrize("name", INPUTS)
def test_an_input_that_may_not_be_read(folder, name):
    with with_mode(folder / name, 0):
        error = in_child(unprivileged(), lambda: convert(folder / name, folder / f"denied-{name}"))
    assert_names(error, "permission denied", "chmod")
    assert f"{folder / name} cannot be" in str(error)
    assert isinstance(error, InputError) or (folder / name).is_dir()


def test_an_output_that_may_not_be_written(folder):
    with with_mode(folder, 0o555):
        error = in_child(unprivileged(), lambda: convert(folder / "a.h5ad", folder / "new"))
    assert_names(error, f"cannot be created in {folder}: permission denied", "chmod")


@pytest.mark.parametrize(
    ("use", "spares"),
    [
        ("obs", [0, 1]),
        ("loader", [0, 1, 2, 8]),
        ("verify", [0, 1, 40]),
        ("workers", [1, 12, 20, 24, 28, 32, 100]),
    ],
)
def test_reading_with_too_few_files_names_the_limit_or_works(folder, use, spares):
    out = folder / "a.h5ad.out"
    outcomes = [in_child(files_left(spare), lambda: USES[use](out)) for spare in spares]
    expected = USES[use](out)
    assert isinstance(outcomes[0], Exception) and outcomes[-1] == expected
    for outcome in outcomes:
        if outcome != expected:
            assert_names(outcome, "too many open files", "ulimit -n")


class CutOff:
    """Fails in the loop as a tensor does whose worker has no file left to send it through."""

    def __reduce__(self):
        return pickle.loads, (b"",)  # An `EOFError`.


def test_a_connection_that_ends_near_the_limit_names_the_limit(folder):
    loader = wds_loader(folder / "a.h5ad.out", num_workers=1, transform=lambda batch: CutOff())
    assert_names(in_child(files_left(50), lambda: list(loader)), "too many open files", "ulimit -n")
    assert "worker died" in str(in_child(files_left(200), lambda: list(loader)))


def test_keeping_the_batches_of_workers_names_the_limit(folder):
    loader = wds_loader(folder / "a.h5ad.out", batch_size=1, num_workers=1)
    error = in_child(files_left(60), lambda: len(list(loader)))
    assert_names(error, "too many open files", "clone")
    assert isinstance(error, RuntimeError)


@pytest.mark.parametrize("name", INPUTS)
def test_skip_bad_keeps_an_input_that_met_the_limit_on_files(folder, name):
    """The limit is reached only while that input is opened, so the rest could go on without it."""

    def work():
        def fail_to_open(event, arguments):
            if event == "open" and name in str(arguments[0]):
                raise OSError(errno.EMFILE, os.strerror(errno.EMFILE), str(arguments[0]))

        sys.addaudithook(fail_to_open)
        inputs = [folder / name, folder / "b.h5ad"]
        return len(convert(inputs, folder / f"skip-{name}", skip_bad=True))

    error = in_child(contextlib.nullcontext(), work)
    assert_names(error, "too many open files", "ulimit -n")
    assert not isinstance(error, InputError)


@pytest.mark.parametrize("spare", [0, 1, 2, 4])
def test_a_conversion_with_too_few_files_is_finished_by_the_same_call(folder, spare):
    def work():
        inputs = [folder / "a.h5ad", folder / "b.h5ad"]
        return len(convert(inputs, folder / f"few-{spare}", skip_bad=True, quiet=True))

    outcome = in_child(files_left(spare), work)
    if isinstance(outcome, Exception):
        assert_names(outcome, "too many open files", "ulimit -n")
        outcome = work()
    assert outcome == 2 * 58


def test_a_shard_set_that_changes_under_a_loader_is_not_called_lost(folder, tmp_path):
    out = shutil.copytree(folder / "a.h5ad.out", tmp_path / "out")
    loader = wds_loader(out)
    next(out.glob("train/*.tar")).unlink()
    with pytest.raises(DamageError, match=r"is missing\. Restore it"):
        list(loader)
    convert(folder / "b.h5ad", out, overwrite=True, quiet=True)
    with pytest.raises(DamageError, match="another conversion has overwritten"):
        list(loader)
    out.rename(tmp_path / "elsewhere")
    with pytest.raises(DamageError, match="moved, removed or unmounted"):
        list(loader)


def test_without_numbas_compiler_there_is_one_clear_error(folder, tmp_path):
    script = """
import runpy, sys
import shardify

out, source, new = sys.argv[1:]
for work in (
    lambda: list(shardify.wds_loader(out)),
    lambda: shardify.open_shards(out)[0],
    lambda: shardify.convert(source, new, skip_bad=True, quiet=True),
):
    try:
        work()
    except shardify.ShardifyError as error:
        print(error)
for words in (["verify", out], [source, new, "-q"], ["export", out, new + ".h5ad", "-q"]):
    sys.argv[1:] = words
    try:
        runpy.run_module("shardify")
    except SystemExit as stop:
        print("exit", stop.code)
"""
    paths = folder / "a.h5ad.out", folder / "a.h5ad", tmp_path / "new"
    ran = subprocess.run(
        [sys.executable, "-c", script, *paths],
        env=os.environ | {"NUMBA_DISABLE_JIT": "1"},
        capture_output=True,
        text=True,
    )
    cause = "NUMBA_DISABLE_JIT is set"
    assert [line[: len(cause)] for line in ran.stdout.splitlines()] == [cause] * 3 + ["exit 1"] * 3
    assert ran.stderr.count(f"Error: {cause}") == 3 and "Traceback" not in ran.stderr
