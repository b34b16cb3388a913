from pathlib import Path

import pytest
from other_inputs import write_files

from shardify import InputError
from shardify._sources.folders import folder_labels, split_in_name, walk


def test_files_come_in_numeric_order_without_litter_or_loops(tmp_path):
    write_files(tmp_path, ["a/10", "a/9", "a/.DS_Store", "a/Thumbs.db", "__MACOSX/a/9"])
    (tmp_path / "a" / "back").symlink_to(tmp_path)
    assert list(walk(tmp_path)) == [tmp_path / "a/9", tmp_path / "a/10"]


@pytest.mark.parametrize(
    ("root", "files", "expected"),
    [
        ("/d", ["train/cat/1", "Valid/dog/x/1"], [("train", "cat"), ("val", "dog")]),
        ("/d", ["cat/train/1", "dog/test/1"], [("train", "cat"), ("test", "dog")]),
        ("/d", ["train/cat/1", "test/1"], [("train", "cat"), ("test", None)]),
        ("/d", ["bus/1", "train/1"], [(None, "bus"), (None, "train")]),
        ("/d/val", ["cat/1"], [("val", "cat")]),
        ("/d/val/cat", ["1"], [("val", "cat")]),
        ("/d/cat", ["1"], [(None, "cat")]),
    ],
)
def test_folders_give_splits_and_classes(root, files, expected):
    assert folder_labels(Path(root), [Path(root, file) for file in files]) == expected


def test_splits_beside_other_folders_are_not_taken_for_classes():
    with pytest.raises(InputError, match="beside others: 'notes'"):
        folder_labels(Path("/d"), [Path("/d", name, "1") for name in ("train", "val", "notes")])


@pytest.mark.parametrize(
    ("path", "split"),
    [
        ("/d/val-001.tar", "val"),
        ("/d/amazon_test.txt", "test"),
        ("/d/train/0.tar", "train"),
        ("/d/train_val.txt", None),
        ("/d/latest.txt", None),
    ],
)
def test_a_name_gives_a_split_only_when_it_is_plain(path, split):
    assert split_in_name(Path(path)) == split
