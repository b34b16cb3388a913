import json
import tarfile

import pandas as pd
import pytest
import webdataset as wds
from other_inputs import (
    loaded_samples,
    mutations,
    samples_of,
    sources_of,
    write_tar,
)

from shardify import InputError, ShardifyWarning, convert

LONG = "dir.v2/" + "é" * 120
MEMBERS = {
    "a.jpg": b"1" * 600,
    "a.cls": b"10\n",
    "a.json": json.dumps({"site": "x", "age": 3, "box": [1], "id": 2**70, "cls": "t"}).encode(),
    f"{LONG}.JPG": b"2",
    f"{LONG}.seg.png": b"",
    f"{LONG}.cls": b"9",
    f"{LONG}.json": b'{"site": null, "ok": true, "id": 1}',
}


@pytest.mark.parametrize("name", ["a.tar", "a.tar.gz"])
@pytest.mark.parametrize("format", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT])
def test_samples_are_those_that_webdataset_reads(tmp_path, name, format):
    path = write_tar(tmp_path / name, {"README": b"hi", "__meta__/a.txt": b"", **MEMBERS}, format)
    stock = list(wds.WebDataset(str(path), shardshuffle=False))
    (source,) = sources_of(path)
    assert source.obs().index.tolist() == [sample["__key__"] for sample in stock]
    expected = [{k: v for k, v in sample.items() if k[:2] != "__"} for sample in stock]
    assert samples_of(source, memory=1000) == expected
    assert samples_of(source, 1, 2) == expected[1:]
    assert [field.name for field in source.fields() if field.optional] == ["seg.png"]


def test_cls_and_the_scalars_of_the_json_are_obs_columns(tmp_path):
    (source,) = sources_of(write_tar(tmp_path / "val-0.tar", MEMBERS))
    obs = source.obs().astype(object)
    assert obs.where(pd.notna(obs), None).to_dict("list") == {
        "site": ["x", None],
        "age": [3, None],
        "id": [str(2**70), "1"],
        "cls": [10, 9],
        "json_cls": ["t", None],
        "ok": [None, True],
        "split": ["val", "val"],
    }
    assert (source.default_label(), source.default_split()) == (("cls",), "split")


def test_a_member_named_as_a_batch_key_keeps_its_extension(converted, tmp_path):
    path = write_tar(tmp_path / "a.tar", {"a.index": b"1", "a.label": b"x"})
    shards = converted(path, no_label=True)
    assert {f.name: f.extensions for f in shards.schema.fields} == {
        "index_": ("index",),
        "label_": ("label",),
    }
    assert loaded_samples(shards) == [{"index_": b"1", "label_": b"x"}]


def test_a_tar_cut_anywhere_before_its_end_marker_is_reported(tmp_path):
    path = write_tar(tmp_path / "a.tar", MEMBERS)
    data = path.read_bytes()
    for size in range(0, len(data.rstrip(b"\0")) + 512, 128):
        path.write_bytes(data[:size])
        with pytest.raises(InputError, match=r"a\.tar is truncated or damaged"):
            sources_of(path)


def test_a_damaged_header_or_a_second_tar_behind_the_first_is_reported(converted, tmp_path):
    path = write_tar(tmp_path / "a.tar", MEMBERS)
    data = path.read_bytes()
    for damaged in (data.replace(b"a.cls", b"b.cls"), data + data):
        path.write_bytes(damaged)
        with pytest.raises(InputError, match="truncated or damaged after"):
            converted(path)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.tar", "a.tar.gz"])
def test_random_damage_never_loses_a_sample_silently(tmp_path, name):
    path = write_tar(tmp_path / name, MEMBERS, tarfile.GNU_FORMAT)
    for data in mutations(path.read_bytes(), 200):
        path.write_bytes(data)
        try:
            found = samples_of(*sources_of(path))
        except InputError as error:
            assert name in str(error)
        else:
            assert sum(map(len, found)) == len(MEMBERS)


@pytest.mark.parametrize(
    ("members", "cause"),
    [
        ([("a.jpg", b""), ("b.jpg", b""), ("a.cls", b"1")], "repeats the key 'a'"),
        ([("a.jpg", b""), ("a.JPG", b"")], "holds 'a.JPG' twice"),
        ([("a.json", b"{")], "json or cls member of 'a'"),
        ([(f"img.{k}.jpg", b"") for k in range(300)], "first dot"),
    ],
)
def test_a_tar_whose_samples_are_unclear_is_refused(converted, tmp_path, members, cause):
    with pytest.raises(InputError, match=cause):
        converted(write_tar(tmp_path / "a.tar", members))


def test_keys_repeated_across_tars_get_a_warning(converted, tmp_path):
    for folder, keys in (("x", "ab"), ("y", "cb")):
        (tmp_path / folder).mkdir()
        write_tar(tmp_path / folder / "0.tar", {f"{key}.txt": b"" for key in keys})
    with pytest.warns(ShardifyWarning, match=r"'b' in 'x/0\.tar', 'y/0\.tar'"):
        assert len(converted(tmp_path / "{x,y}/0.tar", no_label=True)) == 4


def test_a_link_is_refused_and_a_name_is_never_a_path(tmp_path):
    (tmp_path / "in").mkdir()
    path = write_tar(tmp_path / "in/a.tar", {"../up.txt": b"1"})
    assert samples_of(*sources_of(path)) == [{"txt": b"1"}]
    assert sorted(tmp_path.rglob("*")) == [tmp_path / "in", path]
    with tarfile.open(path, "a") as tar:
        link = tarfile.TarInfo("b.txt")
        link.type, link.linkname = tarfile.SYMTYPE, "up.txt"
        tar.addfile(link)
    with pytest.raises(InputError, match=r"'b\.txt' is a link"):
        sources_of(path)


@pytest.mark.parametrize(
    "names",
    [
        ["img.1.jpg", "img.1.cls", "img.2.jpg", "img.2.cls"],
        ["img.1.jpg", "img.2.jpg"],
        ["a.v1.jpg", "a.v1.json", "b.v1.jpg", "b.v1.json"],
        ["a.jpg", "a.cls", "St. Bernard.jpg", "St. Bernard.cls"],
    ],
)
def test_keys_that_hold_dots_get_a_warning(converted, tmp_path, names):
    with pytest.warns(ShardifyWarning, match=r"a\.tar' may have keys that hold dots.*first dot"):
        converted(write_tar(tmp_path / "a.tar", dict.fromkeys(names, b"1")), no_label=True)


def test_a_key_that_a_dot_makes_repeat_is_explained(converted, tmp_path):
    path = write_tar(tmp_path / "a.tar", dict.fromkeys(["0.5.jpg", "1.5.jpg", "0.7.jpg"], b""))
    with pytest.raises(InputError, match=r"first dot, so '0\.7\.jpg' belongs to the sample '0'"):
        converted(path)


def test_a_split_in_the_json_does_not_hide_the_split_in_the_name(tmp_path):
    path = write_tar(tmp_path / "test-0.tar", {"a.cls": b"1", "a.json": b'{"split": "fold 1"}'})
    obs = convert(path, tmp_path / "out", quiet=True).obs
    assert obs[["_split", "split"]].to_numpy().tolist() == [["test", "fold 1"]]
