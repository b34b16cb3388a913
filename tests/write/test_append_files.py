"""Appending when the files that the shard set's options name have been moved or edited."""

import hashlib
import logging
import shutil
import warnings
from pathlib import Path

import pytest
from builders import files_of, make_adata, run_cli, write_adata

from shardify import InputError, ShardifyWarning, convert, open_shards

GENES = [f"ENSG{i:011d}" for i in range(40)]
POSITIONS = "gene_id,chrom,start,end\n" + "".join(
    f"{gene},chr1,{1000 * i},{1000 * i + 500}\n" for i, gene in enumerate(GENES)
)
TREE = "child,parent\ntype 0,a\ntype 1,a\ntype 2,b\ntype 3,b\na,all\nb,all\n"
# The option, the file, and an edit that contradicts what the shard set stores.
CASES = {
    "--hierarchy": ({"hierarchy": "cell_type=file.csv"}, TREE, ("type 1,a", "type 1,b")),
    "--gene-positions": ({"gene_positions": "file.csv"}, POSITIONS, (",2000,", ",2001,")),
    "--rename-labels": (
        {"rename_labels": "file.csv"},
        "old,new\ntype 0,big\ntype 3,big\n",
        ("type 0,big", "type 0,large"),
    ),
}
each_flag = pytest.mark.parametrize("flag", CASES)
with_and_without_digests = pytest.mark.parametrize(
    "digests", [True, False], ids=["digests", "no digests"]
)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def convert_with(flag, *, digests=True):
    """Write `out` and a copy of it, `reference`. Earlier releases recorded no digests."""
    options, text, _ = CASES[flag]
    Path("file.csv").write_text(text)
    convert(make_adata((6, 5, 4)), "out", **options)
    if not digests:
        path = Path("out/manifest.json")
        body = path.read_bytes().partition(b"\n")[2]
        assert body.count(b'"file_digests"') == 1
        body = body.replace(b'"file_digests"', b'"an_ignored_key"')
        path.write_bytes(b'{"sha256": "%s",\n' % hashlib.sha256(body).hexdigest().encode() + body)
    shutil.copytree("out", "reference")
    return options


def known(seed=1):
    """Cells with only labels and genes that the shard set has."""
    return make_adata((3, 4, 5), seed=seed, prefix=f"known{seed}-")


def unknown():
    """Cells with a new label and new genes."""
    return make_adata((3, 4, 5, 2), genes=36, seed=9, prefix="unknown")


def assert_like_the_reference():
    ours, theirs = open_shards("out"), open_shards("reference")
    assert ours.classes == theirs.classes
    assert ours.labels.tolist() == theirs.labels.tolist()
    assert ours.var.equals(theirs.var)
    assert ours.schema.annotations() == theirs.schema.annotations()


@each_flag
@with_and_without_digests
@pytest.mark.slow
def test_the_stored_part_of_a_missing_file_serves_until_more_is_needed(flag, digests):
    options = convert_with(flag, digests=digests)
    for seed in (1, 2):
        convert(known(seed), "reference", append=True, **options)
    Path("file.csv").rename("moved.csv")
    with warnings.catch_warnings(action="error", category=ShardifyWarning):
        for seed in (1, 2):
            convert(known(seed), "out", append=True)
    assert_like_the_reference()

    before = files_of("out")
    with pytest.raises(
        InputError, match=rf"file\.csv.* no longer there. Give the file with {flag}"
    ):
        convert(unknown(), "out", append=True)
    assert files_of("out") == before
    Path("moved.csv").rename("file.csv")
    for out in ("out", "reference"):
        convert(unknown(), out, append=True, **options)
    assert_like_the_reference()


@each_flag
@with_and_without_digests
@pytest.mark.slow
def test_an_unchanged_file_is_read_again(flag, digests):
    options = convert_with(flag, digests=digests)
    convert(unknown(), "reference", append=True, **options)
    with warnings.catch_warnings(action="error", category=ShardifyWarning):
        convert(unknown(), "out", append=True)
    assert_like_the_reference()


@each_flag
@with_and_without_digests
@pytest.mark.parametrize("damaged", [False, True])
@pytest.mark.slow
def test_a_changed_file_is_not_used_unless_it_is_given(flag, digests, damaged):
    options = convert_with(flag, digests=digests)
    convert(known(), "reference", append=True, **options)
    _, text, edit = CASES[flag]
    Path("file.csv").write_text("\0" if damaged else text.replace(*edit))
    with pytest.warns(ShardifyWarning, match=rf"file\.csv, the shard set's {flag}, has changed"):
        convert(known(), "out", append=True)
    assert_like_the_reference()
    with pytest.warns(ShardifyWarning), pytest.raises(InputError, match=f"changed. Give .* {flag}"):
        convert(unknown(), "out", append=True)


def test_an_edited_hierarchy_that_is_given_again_is_used():
    options = convert_with("--hierarchy")
    Path("file.csv").write_text(TREE.replace("type 1,a", "type 1,b"))
    hierarchy = convert(unknown(), "out", append=True, **options).schema.class_hierarchy()
    assert set(hierarchy.descendants("b")) == {"type 1", "type 2", "type 3"}


def test_positions_that_contradict_the_stored_ones_are_reported():
    options = convert_with("--gene-positions")
    Path("file.csv").write_text(POSITIONS.replace(",2000,", ",2001,"))
    with pytest.warns(ShardifyWarning, match=f"for 1 gene, such as '{GENES[2]}'. The stored"):
        assert convert(known(), "out", append=True, **options).var["start"].iloc[2] == 2000


@each_flag
@pytest.mark.filterwarnings("ignore::shardify.ShardifyWarning")
@pytest.mark.slow
def test_a_lost_file_can_be_turned_off_and_none_is_needed_to_add_no_gene_or_class(flag):
    (name,) = convert_with(flag)
    Path("file.csv").unlink()
    off = {name: "" if name == "rename_labels" else []}
    assert "type 3" in convert(unknown(), "out", append=True, **off).classes
    assert len(convert(known(), "reference", append=True, like="reference")) == 27


@pytest.mark.slow
def test_a_hierarchy_for_another_column_leaves_the_inherited_one_in_force():
    convert_with("--hierarchy")
    Path("donors.csv").write_text("".join(f"donor {i},site\n" for i in range(4)))
    schema = convert(unknown(), "out", append=True, hierarchy="donor_id=donors.csv").schema
    assert schema.hierarchies["cell_type"].ancestors("type 3") == ("b", "all")
    without_donors = known()
    del without_donors.obs["donor_id"]
    schema = convert(without_donors, "out", append=True).schema
    assert schema.hierarchies["donor_id"].ancestors("donor 0") == ("site",)


@pytest.mark.slow
def test_a_gene_list_is_never_needed_again(caplog):
    Path("genes.txt").write_text("\n".join(GENES[:20]))
    convert(make_adata(), "out", genes="genes.txt")
    Path("genes.txt").write_text("\n".join(GENES[:25]))
    with pytest.warns(ShardifyWarning, match="--genes, has changed"):
        convert(known(), "out", append=True)
    with pytest.warns(ShardifyWarning, match="adds none from --genes"):
        convert(known(2), "out", append=True, genes="genes.txt")
    Path("genes.txt").unlink()
    with caplog.at_level(logging.INFO, "shardify"):
        assert convert(unknown(), "out", append=True).var.index.tolist() == GENES[:20]
    assert "--genes, is no longer there" in caplog.text


def test_a_planned_append_needs_no_file_either():
    Path("file.csv").write_text(TREE)
    convert(make_adata((6, 5, 4)), "out", hierarchy="cell_type=file.csv", roll_up=["a", "b"])
    Path("file.csv").unlink()
    write_adata("new.h5ad", (3, 4, 5), seed=1, prefix="new")
    assert run_cli("plan", "new.h5ad", "out", "--append").status == 0
    for words in (["task", "out", "encode"], ["task", "out", "write"], ["finish", "out"]):
        assert run_cli(*words).status == 0
    assert open_shards("out").counts() == {"a": 18, "b": 9}
