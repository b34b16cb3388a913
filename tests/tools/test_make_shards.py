import os
import runpy

import pytest
from builders import ROOT, files_of, write_adata

from shardify import open_shards


@pytest.fixture
def make_shards(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT / "tools")

    def run(**variables):
        for name in ("INPUT", "OUT", "OPTIONS"):
            monkeypatch.setenv(name, variables.get(name, ""))
        runpy.run_path(str(ROOT / "tools" / "make_shards.py"))["main"]()
        return capsys.readouterr().out

    return run


@pytest.mark.slow
def test_with_no_input_it_shows_balanced_batches_once(make_shards):
    assert make_shards().count(str([8] * 12)) == 3
    assert make_shards() == "out is up to date.\n"


@pytest.mark.slow
def test_a_changed_input_or_option_converts_again(make_shards):
    write_adata("my cells.h5ad", (6, 4))
    write_adata("older.h5ad", (3, 2))
    os.utime("older.h5ad", (0, 0))
    make_shards(INPUT="my cells.h5ad")
    make_shards(INPUT="my cells.h5ad", OPTIONS="--val 2")
    assert open_shards("out").splits == ("train", "val")
    make_shards(INPUT="older.h5ad")
    assert len(open_shards("out")) == 5
    write_adata("older.h5ad", (3, 3))
    make_shards(INPUT="older.h5ad")
    assert len(open_shards("out")) == 6


@pytest.mark.slow
def test_shards_from_elsewhere_are_not_replaced(make_shards):
    write_adata("a.h5ad")
    make_shards(INPUT="a.h5ad", OUT="first")
    os.renames("first", "out")
    before = files_of("out")
    with pytest.raises(SystemExit):
        make_shards()
    assert files_of("out") == before
