import contextlib
import json
import os
import pty
import shlex
import subprocess
import sys
import termios
from pathlib import Path

import numpy as np
import pytest
from builders import documented_flags, make_adata, run_cli, write_adata

from shardify import open_shards


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_adata("a.h5ad")
    return tmp_path


def command_that_lists_imports(*words):
    code = (
        "import atexit, runpy, sys\n"
        "atexit.register(lambda: print('\\n', *sys.modules)); runpy.run_module('shardify')"
    )
    return [sys.executable, "-c", code, *words]


def test_help_imports_nothing_heavy_groups_the_options_and_shows_examples():
    ran = subprocess.run(command_that_lists_imports("--help"), capture_output=True, text=True)
    text, modules = ran.stdout.rstrip().rsplit("\n", 1)
    assert not {"numpy", "pandas", "numba", "torch", "h5py", "tqdm"} & set(modules.split())
    assert all(flag in text for flag in documented_flags())
    assert all(f"\n{title}:\n" in text for title in ("Labels", "Splits", "Commands"))
    assert "shardify atlas.h5ad out/" in text


@pytest.mark.slow
def test_converting_on_a_terminal_shows_bars_and_never_imports_torch(folder):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 100))
    adata = make_adata()
    adata.obs["cell_type"] = "🧫"
    adata.write_h5ad("a.h5ad")
    ran = subprocess.run(
        command_that_lists_imports("a.h5ad", "out"),
        stdout=subprocess.PIPE,
        stderr=theirs,
        env=os.environ | {"PYTHONIOENCODING": "cp1252"},
    )
    os.close(theirs)
    shown = b""
    with contextlib.suppress(OSError), os.fdopen(ours, "rb", buffering=0) as terminal:
        while block := terminal.read(4096):
            shown += block
    assert ran.returncode == 0
    assert b"Encode: 100%" in shown
    assert b"Write: 100%" in shown
    assert not {b"torch", b"webdataset"} & set(ran.stdout.split())


def test_off_a_terminal_there_are_notes_and_a_summary_whose_last_line_loads_it(folder):
    adata = make_adata((40, 12, 5, 2))
    adata.obs["cell_type"] = adata.obs["cell_type"].cat.rename_categories({"type 3": "unknown"})
    adata.write_h5ad("a.h5ad")
    ran = run_cli("a.h5ad", "it's")
    assert "Label: 'cell_type'" in ran.err
    assert "%" not in ran.err
    for text in ("59 (train 59)", "30, holding counts", "type 0 (40)", "type 2 (5)", "2 cells"):
        assert text in ran.out
    exec(ran.out.splitlines()[-1].strip(), names := {})
    assert next(iter(names["loader"]))["x"].shape[1] == 30


def test_quiet_prints_nothing(folder):
    assert run_cli("a.h5ad", "out", "--quiet") == (0, "", "")


@pytest.mark.parametrize("command", [[], ["plan"]])
@pytest.mark.parametrize("columns", [["donor_id", "leiden"], []])
@pytest.mark.slow
def test_with_no_obvious_label_the_command_to_paste_works(folder, command, columns):
    adata = make_adata()
    adata.obs = adata.obs.rename(columns={"cell_type": "leiden"})[columns]
    adata.write_h5ad("my file.h5ad")
    Path("c.toml").write_text("seed = 1")
    ran = run_cli(*command, "my file.h5ad", "out", "--min-genes", "2", "--config", "c.toml")
    assert (ran.status, Path("out").exists()) == (1, False)
    _, *words = shlex.split(ran.err.splitlines()[-1])
    assert words[-2:] == ["--label", "leiden"] if columns else words[-1] == "--no-label"
    assert {"--min-genes", "c.toml"} <= set(words)
    assert run_cli(*words).status == 0


def test_verify_names_each_damaged_file(folder):
    run_cli("a.h5ad", "out")
    assert json.loads(run_cli("verify", "out", "--json").out)["ok"]
    first, second, *_ = map(Path, open_shards("out").urls())
    first.unlink()
    second.write_bytes(b"")
    ran = run_cli("verify", "out", "--json")
    assert (ran.status, len(json.loads(ran.out)["damaged"])) == (1, 2)
    assert all(path.name in run_cli("verify", "out").out for path in (first, second))


MISTAKES = {
    "a.h5ad": "output folder",
    "a.h5ad a.h5ad": "is a file",
    "a.h5ad a.h5ad --dry-run": "is a file",
    "a.h5ad a.h5ad/out": "is a file",
    "a.h5ad ''": "path of a folder",
    "a.h5ad s3://bucket/out": "URL",
    "absent.h5ad out": "absent.h5ad",
    "verfy out": "Did you mean 'verify'",
    "no_cells.h5ad out": "no_cells.h5ad",
    "no_genes.h5ad out": "no_genes.h5ad",
    "a.h5ad out --lable x": "--label",
    "a.h5ad out --label celltype": "Did you mean 'cell_type'",
    "a.h5ad out --label x --no-label": "conflict",
    "a.h5ad out --val 10%": "--val must be",
    "a.h5ad out --val 0.0001": "val",
    "a.h5ad out --val 1e30": "would be empty",
    "a.h5ad out --val 0.6 --test 0.6": "would be empty",
    "a.h5ad out --where 'age > 1000'": "--where",
    "a.h5ad out --min-genes 1000": "--min-genes",
    "a.h5ad out --memory 2": "at least 500MB",
    f"a.h5ad out --shard-size {'9' * 400}": "--shard-size must be",
    "a.h5ad out --jobs 0": "--jobs must be",
    "a.h5ad out --tmp a.h5ad": "a.h5ad",
    "a.h5ad out --tmp out/tmp": "inside the output",
    "a.h5ad out --like absent": "--like absent does not exist",
    "a.h5ad out --like a.h5ad": "a.h5ad",
    "a.h5ad out --like .": "not a shard set",
    "a.h5ad out --config absent.toml": "absent.toml",
    "a.h5ad out --config a.h5ad": "a.h5ad",
    "a.h5ad out --scheduler what://127.0.0.1:1": "scheduler",
    "a.h5ad out --append --dry-run": "append",
    "plan a.h5ad out --scheduler tcp://127.0.0.1:1": "--scheduler",
    "task out encode": "shardify plan",
    "task out encode --index 3 --of 3": "counts from 0",
    "finish out": "shardify plan",
    "stats out": "not a shard set",
    "verify out": "not a shard set",
    "inspect out": "out",
    "export out b.h5ad": "not a shard set",
}


@pytest.fixture(scope="module")
def bad_inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bad")
    adata = write_adata(folder / "a.h5ad")
    adata[np.arange(0)].write_h5ad(folder / "no_cells.h5ad")
    adata[:, np.arange(0)].write_h5ad(folder / "no_genes.h5ad")
    return folder


@pytest.mark.parametrize("line", MISTAKES, ids=lambda line: line[:50])
@pytest.mark.slow
def test_a_mistake_gets_a_message_and_leaves_nothing(bad_inputs, monkeypatch, line):
    monkeypatch.chdir(bad_inputs)
    before = set(bad_inputs.iterdir())
    ran = run_cli(*shlex.split(line))
    assert ran.status in (1, 2)
    assert MISTAKES[line] in ran.err + ran.out
    assert set(bad_inputs.iterdir()) == before


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_file_names_need_not_be_utf8(folder):
    name = os.fsdecode(b"caf\xe9")
    Path("a.h5ad").rename(f"{name}.h5ad")
    assert run_cli(f"{name}.h5ad", name).status == 0
    assert len(open_shards(name).obs) == 58
