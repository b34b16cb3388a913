"""No command removes or replaces a file that it reads, and no part of a shard set is an input."""

import os
import shutil
from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from builders import files_of, make_adata, run_cli, write_adata
from other_inputs import write_files

from shardify import Field, InputError, ShardifyWarning, Source, convert, open_shards, preview


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    write_adata(folder / "a.h5ad", (6, 4))
    convert(folder / "a.h5ad", folder / "sets/out", quiet=True)
    convert(make_adata((5, 5), seed=1), folder / "sets/other", quiet=True)
    return folder


@pytest.fixture
def tar(original, tmp_path, monkeypatch):
    """One tar of `sets/out`, in a working folder that also has `sets/other` and `a.h5ad`."""
    shutil.copytree(original, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return min(Path("sets/out/train").iterdir())


def assert_refused(cause, *words):
    """Check that a conversion, a plan and a dry run all name `cause`, and change no file."""
    before = files_of(".")
    for command in (words, ("plan", *words), (*words, "--dry-run")):
        ran = run_cli(*command)
        assert ran.status == 1
        assert cause in ran.out + ran.err
    assert files_of(".") == before


@pytest.mark.parametrize("out", ["sets/out", "new"])
@pytest.mark.parametrize("given", ["link/train", "TAR", "sets/out/*/*.tar", "farm", "@list"])
@pytest.mark.slow
def test_a_part_of_a_shard_set_is_not_an_input(tar, given, out):
    Path("link").symlink_to("sets/out")
    Path("farm").mkdir()
    Path("farm/0.tar").symlink_to(tar.absolute())
    Path("list").write_text(f"{tar}\n")
    given = given.replace("TAR", str(tar))
    assert_refused("Give the shard set itself", given, out, "--val", "0.2", "--overwrite")
    assert not Path("new").exists()


def test_shard_sets_are_inputs_only_by_name_once_and_not_to_their_own_append(tar):
    Path("link").symlink_to("sets/out")
    assert_refused("To merge them, name each", "sets", "new")
    assert_refused("is given twice", "sets/out", "link", "new")
    assert_refused("cannot be appended to itself", "link", "sets/out", "--append")
    assert_refused("Add --overwrite", "sets/out", "sets/out")
    with pytest.raises(InputError, match="is given twice") as caught:
        convert([open_shards("sets/out"), "link"], "new")
    assert str(caught.value) in preview([open_shards("sets/out"), "link"], "new")["problems"]


def test_a_set_of_links_to_the_output_is_not_the_output(tar):
    shutil.copytree(Path("sets/out").absolute(), "farm", copy_function=os.symlink)
    assert_refused("would remove or replace it", "farm", "sets/out", "--overwrite")


@pytest.mark.parametrize("given", ["sets/out", "sets/out/train"])
def test_a_shard_sets_tars_can_be_inputs_but_only_into_another_folder(tar, given):
    Path("link").symlink_to("sets/out")
    for flag in ("--overwrite", "--append"):
        assert_refused("also the output", given, "link", "--from", "webdataset", flag)
    shards = convert(given, "new", from_="webdataset", quiet=True)
    assert shards.counts() == {"0": 6, "1": 4}


def test_the_output_may_lie_in_an_input_folder_and_other_sets_there_are_named(tar):
    shutil.move("a.h5ad", "sets")
    with pytest.warns(ShardifyWarning, match=r"are left out unless named: 'other'\.$"):
        assert len(convert("sets", "sets/out", overwrite=True, quiet=True)) == 10


def test_a_file_of_the_users_beside_a_shard_set_is_an_input(tar):
    shutil.move("a.h5ad", "sets/out")
    assert len(convert("sets/out/a.h5ad", "new", quiet=True)) == 10


@pytest.mark.parametrize("link", [os.link, os.symlink])
@pytest.mark.slow
def test_a_file_of_the_old_set_is_known_under_any_name(tar, link):
    write_files(Path("photos"), ["cat/0.png"])
    link(tar.absolute(), "photos/cat/1.png")
    Path("list.txt").write_text("photos/cat/1.png cat\n")
    link(next(Path("sets/out").glob("meta/*/obs.parquet")).absolute(), "labels.parquet")
    for words in (["photos"], ["list.txt"], ["a.h5ad", "--labels", "labels.parquet"]):
        assert_refused("would remove or replace it", *words, "sets/out", "--overwrite")


def test_a_hard_link_to_a_tar_of_the_old_set_is_refused(tar):
    os.link(tar, "0.tar")
    assert_refused(f"same file as {tar.absolute()}", "0.tar", "sets/out", "--overwrite")


def test_a_set_may_be_overwritten_like_itself(tar):
    before = open_shards("sets/out").schema
    shards = convert(make_adata((3, 3), seed=2), "sets/out", like="sets/out", overwrite=True)
    assert (len(shards), shards.schema.classes) == (6, before.classes)
    pd.testing.assert_frame_equal(shards.var, before.var)


@pytest.mark.parametrize("flag", ["input", "@", "--config", "--genes", "--like", "--labels"])
@pytest.mark.slow
def test_nothing_that_is_read_may_lie_in_the_work_folder(tar, flag):
    (path := Path("new/.shardify/mine/file")).parent.mkdir(parents=True)
    words = ["a.h5ad", flag, path]
    if flag == "input":
        words = [shutil.copy("a.h5ad", path)]
    elif flag == "--like":
        open_shards("sets/out").schema.save(path)
    else:
        texts = {"@": "a.h5ad", "--config": "seed = 1", "--genes": "ENSG00000000001"}
        path.write_text(texts.get(flag, "cell,site\ncell0,x") + "\n")
        words = [f"@{path}"] if flag == "@" else words
    Path("new/.shardify/lock").touch()
    assert_refused("temporary files", *words, "new")


@pytest.mark.parametrize("again", [["--tmp", "tmp"], []])
@pytest.mark.slow
def test_no_input_may_lie_in_the_spill_of_this_run_or_of_an_abandoned_one(tar, again):
    run_cli("plan", "a.h5ad", "new", "--tmp", "tmp")
    run_cli("task", "new", "encode")
    (spill,) = Path("tmp").iterdir()
    assert_refused("temporary files", shutil.copy("a.h5ad", spill), "new", *again)


def test_the_spill_may_not_lie_among_labelled_files(tar):
    write_files(Path("photos"), ["cat/0.png", "dog/0.png"])
    assert_refused("taken for samples", "photos", "new", "--tmp", "photos/tmp")


class SourceWithAFile(Source):
    name = "reading"

    def __init__(self, path):
        self.path = path

    def files(self):
        return [self.path]

    def fields(self):
        return [Field("one", "array", "float64", (1,))]

    def obs(self):
        return pd.DataFrame(index=["a"])

    def read(self, start, stop, workspace):
        yield {"one": np.ones((1, 1))}


def test_the_files_behind_python_objects_are_kept_too(tar):
    Path("new/.shardify").mkdir(parents=True)
    backed = ad.read_h5ad(path := shutil.copy("a.h5ad", "new/.shardify"), backed="r")
    for source, out in (
        (backed, "new"),
        (SourceWithAFile(tar), "sets/out"),
        (SourceWithAFile(tar.parent), "sets/out"),
    ):
        with pytest.raises(InputError, match="would remove or replace it"):
            convert(source, out, overwrite=True, no_label=True)
    backed.file.close()
    assert Path(path).exists()
    assert tar.exists()


@pytest.mark.parametrize("command", ["export", "report"])
def test_a_command_does_not_write_over_the_set_that_it_reads(tar, command):
    Path("link").symlink_to("sets/out")
    before = files_of("sets")
    for file in (tar, "link/manifest.json"):
        ran = run_cli(command, "sets/out", file, "--overwrite")
        assert ran.status == 1
        assert "which this command reads" in ran.err
    assert files_of("sets") == before


def test_a_dry_run_lists_a_damaged_manifest_among_its_problems(tar):
    Path("sets/out/manifest.json").write_text("{}")
    (problem,) = preview("a.h5ad", "sets/out", overwrite=True)["problems"]
    assert "damaged or not ours" in problem
