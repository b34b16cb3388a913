"""Finished tasks are used again only if every file that they read is as it was."""

import os
import shutil
import socket
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
from builders import files_of, make_adata, run_cli, write_adata
from other_inputs import write_files, write_session

from shardify import Field, InputError, Source, convert

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def rewrite(path, old, new):
    """Replace bytes in a file, and keep its size, its inode and its modification time."""
    stat, data = Path(path).stat(), Path(path).read_bytes()
    assert old in data
    assert len(old) == len(new)
    Path(path).write_bytes(data.replace(old, new))
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))


# Each of these writes one kind of input. It returns the command's words for that input, and the
# arguments of a `rewrite` that changes a file which the conversion reads.


def folder():
    write_files(Path("in"), ["cat/0.png", "cat/1.png", "dog/0.png"])
    return ["in"], ("in/cat/1.png", b"cat", b"new")


def file_list():
    _, change = folder()
    Path("list.txt").write_text("in/cat/1.png a\nin/dog/0.png b\n")
    return ["list.txt"], change


def side_file():
    write_session(Path("in/day"), trials=1)
    with h5py.File("in/day/side.h5", "w") as file:
        file["extra/trial_0"] = np.frombuffer(b"before", np.uint8)
    return ["in", "--join", "extra=side.h5"], ("in/day/side.h5", b"before", b"after!")


def h5ad():
    write_adata("a.h5ad")
    return ["a.h5ad"], ("a.h5ad", np.float32(7).tobytes(), np.float32(9).tobytes())


def session_with_a_virtual_dataset():
    Path("in/day").mkdir(parents=True)
    with h5py.File("in/day/values.bin", "w") as file:
        file["values"] = np.frombuffer(b"before", np.uint8)
    layout = h5py.VirtualLayout((6,), np.uint8)
    layout[:] = h5py.VirtualSource("values.bin", "values", (6,))
    with h5py.File("in/day/data.hdf5", "w") as file:
        file.create_virtual_dataset("neural/trial_0", layout)
    return ["in"], ("in/day/values.bin", b"before", b"after!")


def h5ad_with_an_external_link():
    words, (_, *change) = h5ad()
    shutil.copy("a.h5ad", "matrix.h5")
    with h5py.File("a.h5ad", "a") as file:
        del file["X"]
        file["X"] = h5py.ExternalLink("matrix.h5", "X")
    return words, ("matrix.h5", *change)


def mtx():
    Path("in").mkdir()
    banner = "%%MatrixMarket matrix coordinate integer general"
    Path("in/matrix.mtx").write_text(f"{banner}\n2 2 2\n1 1 5\n2 2 6\n")
    Path("in/barcodes.tsv").write_text("AA-1\nCC-1\n")
    Path("in/features.tsv").write_text("g1\tA\ng2\tB\n")
    return ["in", "--no-label"], ("in/barcodes.tsv", b"CC", b"GG")


def zarr_with_a_linked_array():
    make_adata().write_zarr("a.zarr")
    Path("a.zarr/X/data").symlink_to(Path(shutil.move("a.zarr/X/data", "data")).absolute())
    metadata = next(
        path for path in Path("data").iterdir() if path.name in (".zarray", "zarr.json")
    )
    return ["a.zarr"], (metadata, b"\n", b" ")


def table():
    write_adata("a.h5ad")
    Path("renames.csv").write_text("old,new\ntype 0,big\n")
    return ["a.h5ad", "--rename-labels", "renames.csv"], ("renames.csv", b"big", b"top")


KINDS = [folder, file_list, side_file, h5ad, mtx, zarr_with_a_linked_array, table]
KINDS += [session_with_a_virtual_dataset, h5ad_with_an_external_link]


def encode(words):
    for step in (["plan", *words, "out"], ["task", "out", "prepare"], ["task", "out", "encode"]):
        assert run_cli(*step).status == 0


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_a_file_that_changed_stops_a_job_array_and_starts_a_run_afresh(kind):
    words, change = kind()
    encode(words)
    assert "Carrying on" in run_cli("plan", *words, "out").err
    rewrite(*change)
    assert "has changed since the job was planned" in run_cli("task", "out", "write").err
    assert "starts afresh" in run_cli(*words, "out").err
    run_cli(*words, "fresh")
    assert files_of("out") == files_of("fresh")


def test_a_file_that_moves_to_another_class_starts_a_run_afresh():
    encode(folder()[0])
    Path("in/cat/1.png").rename("in/dog/1.png")
    assert convert("in", "out", quiet=True).counts() == {"cat": 1, "dog": 2}


def test_a_file_that_changes_during_the_run_stops_it(serial_executor):
    _, change = folder()

    class RewritesAnInput(serial_executor):
        def submit(self, *call):
            future = super().submit(*call)
            if "encode" in call:
                rewrite(*change)
            return future

    with pytest.raises(InputError, match="in has changed"):
        convert("in", "out", executor=RewritesAnInput(), quiet=True)


@pytest.mark.parametrize("own_copy", [False, True])
def test_tasks_run_on_other_machines(monkeypatch, own_copy):
    encode(folder()[0])
    monkeypatch.setattr(socket, "gethostname", lambda: "another node")
    if own_copy:
        shutil.copytree(shutil.move("in", "first"), "in")
    else:
        assert "Carrying on" in run_cli("plan", "in", "out").err
    assert run_cli("task", "out", "write").status == run_cli("finish", "out").status == 0


def test_another_machine_also_notices_a_rewritten_file(monkeypatch):
    words, change = folder()
    encode(words)
    rewrite(*change)
    monkeypatch.setattr(socket, "gethostname", lambda: "another node")
    assert "has changed" in run_cli("task", "out", "write").err


class Scaled(Source):
    name = "scaled"
    factor = 1.0

    def files(self):
        return [Path("values.npy")]

    def fields(self):
        return [Field("value", "array", "float64", (1,))]

    def obs(self):
        return pd.DataFrame(index=["a", "b"])

    def read(self, start, stop, workspace):
        yield {"value": np.load("values.npy")[start:stop] * self.factor}


def test_a_users_source_may_have_changed_although_its_files_have_not(serial_executor, monkeypatch):
    np.save("values.npy", [[1.0], [2.0]])
    with pytest.raises(KeyboardInterrupt):
        convert(Scaled(), "out", no_label=True, executor=serial_executor(1), quiet=True)
    monkeypatch.setattr(Scaled, "factor", 10.0)
    shards = convert(Scaled(), "out", no_label=True, quiet=True)
    assert [shards[row]["value"].item() for row in range(2)] == [10, 20]
