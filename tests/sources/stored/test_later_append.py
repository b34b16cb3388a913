"""After changes in place, an append treats its cells as the old ones were treated."""

import warnings
from pathlib import Path

import pytest
from builders import make_adata
from stored_cases import HIERARCHY, by_name, quietly

from shardify import ShardifyWarning, convert

FILES = {
    "tree.csv": HIERARCHY,
    "swap.csv": "old,new\ntype 0,type 1\ntype 1,type 0\n",
    "rename.csv": "old,new\ntype 0,zebra\nbig,large\n",
    "map1.csv": "old,new\nENSG00000000001,ENSG00000000101\nENSG00000000002,ENSG00000000102\n",
    "map2.csv": "old,new\nENSG00000000101,ENSG00000000003\n",
    "sites.csv": "donor_id,site\ndonor 0,a\ndonor 1,b\n",
    "doses.csv": "donor_id,dose\ndonor 0,1\ndonor 1,2\n",
}
TREE, SITES = {"hierarchy": "cell_type=tree.csv"}, {"obs_table": "donor_id=sites.csv"}
CHANGES = {
    "tables, maps and limits": [
        SITES | {"gene_map": "map1.csv", "min_genes": 5},
        {"obs_table": "donor_id=doses.csv", "gene_map": "map2.csv", "min_genes": 1},
    ],
    "renames": [{"rename_labels": "swap.csv"}, {"rename_labels": "rename.csv"}],
    "a rename of a roll-up": [TREE | {"roll_up": "big"}, {"rename_labels": "rename.csv"}],
    "aliases": [
        TREE | SITES | {"label": "cell_type", "where": "age > 25 and site != 'age'"},
        {"val_where": "donor_id == 'donor 1'", "split_by": "donor_id"},
        {"obs_alias": {"cell_type": "type", "donor_id": "who", "age": "in years", "site": "lab"}},
    ],
    "controls": [{"val_where": "_row < 8"}, {"train_where": "donor_id == 'donor 1'"}],
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in FILES.items():
        Path(name).write_text(text)


def cells(prefix, counts=(4, 4, 2, 2)):
    return make_adata(counts, genes=12, donors=2, prefix=prefix)


def changed(first, *changes):
    shards = quietly(cells("old"), "out", **first)
    for options in changes:
        shards = quietly("out", "out", overwrite=True, **options)
    return shards


def append_copies_and_compare(old):
    with warnings.catch_warnings(record=True, action="always") as caught:
        new = by_name(convert(cells("new"), "out", append=True, quiet=True, jobs=1))
    assert not [w for w in caught if "has changed" in str(w.message) or "once" in str(w.message)]
    for cell in new.values():
        del cell["obs"]["_source"]
    copies = {name.replace("new", "old"): cell for name, cell in new.items() if "new" in name}
    assert copies == {name: new[name] for name in old.obs.index}


@pytest.mark.parametrize("case", CHANGES)
def test_copies_of_the_old_cells_come_out_like_them(case):
    append_copies_and_compare(changed(*CHANGES[case]))


@pytest.mark.slow
@pytest.mark.parametrize("case", CHANGES)
def test_that_holds_after_one_more_conversion_and_without_the_files(case):
    old = changed(*CHANGES[case], {})
    for name in FILES:
        Path(name).unlink()
    append_copies_and_compare(old)


@pytest.mark.filterwarnings("ignore:cell_type. not found")
def test_a_renamed_roll_up_keeps_its_place_and_a_new_label_gets_a_warning():
    old = changed(*CHANGES["a rename of a roll-up"])
    assert [old.classes[code] for code in old.schema.subtree("big")] == ["large"]
    with pytest.warns(ShardifyWarning, match="a label that is new: 'type 4'"):
        convert(cells("new", (1, 1, 1, 1, 1)), "out", append=True, quiet=True)
