import json
import shutil

import pytest
from builders import files_of, run_cli
from shard_sets import convert_everything, manifest_of, reseal, write_manifest


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole") / "out"
    convert_everything(folder)
    assert run_cli("stats", folder).status == 0
    return folder


@pytest.fixture
def out(whole, tmp_path):
    return shutil.copytree(whole, tmp_path / "out")


def damaged(folder):
    ran = run_cli("verify", folder, "--json")
    report = json.loads(ran.out)
    assert ran.status == (not report["ok"]) == bool(report["damaged"])
    assert all(str(folder) in text and name in text for name, text in report["damaged"].items())
    return list(report["damaged"])


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


def test_a_whole_set_passes_and_is_left_as_it_was(out):
    before = files_of(out)
    ran = run_cli("verify", out)
    assert (ran.status, ran.out) == (0, f"All {len(before)} files of {out} are whole.\n")
    assert files_of(out) == before


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: flip(path, 0),
        lambda path: flip(path, -1),
        lambda path: path.write_bytes(path.read_bytes() + b"\0"),
        lambda path: path.unlink(),
    ],
    ids=["first byte", "last byte", "longer", "deleted"],
)
@pytest.mark.slow
def test_each_file_is_named_when_it_alone_is_damaged(out, damage):
    files = files_of(out)
    tars = [name for name in files if name.endswith(".tar")]
    for name in sorted(files.keys() - tars[2:-2]):
        damage(out / name)
        assert damaged(out) == [name]
        (out / name).write_bytes(files[name])


def test_all_damaged_files_are_named_even_without_an_index(out):
    names = sorted(files_of(out).keys() - {"manifest.json"})
    for name in names:
        flip(out / name, 3)
    assert damaged(out) == names
    ran = run_cli("verify", out)
    assert ran.out.endswith(f"Damaged: {len(names)} of {len(names) + 1} files.\n")


@pytest.mark.parametrize(("shard", "at"), [(0, 11), (0, 124), (0, 512 + 22), (-1, 512 + 14)])
def test_a_malformed_sample_is_found_although_its_checksums_match(out, shard, at):
    name = manifest_of(out)["shardlist"][shard]["url"]
    flip(out / name, at)
    reseal(out)
    assert damaged(out) == [name]


@pytest.mark.parametrize("table", ["obs.parquet", "var.parquet", "annotations.json"])
def test_an_unreadable_table_is_found_although_its_checksum_matches(out, table):
    name = manifest_of(out)["parts"][-1]["files"][table]["url"]
    (out / name).write_bytes(b"[]")
    reseal(out)
    assert damaged(out) == [name]


def test_another_folder_or_version_is_an_error_and_not_damage(out, tmp_path):
    write_manifest(out, manifest_of(out) | {"version": 2})
    for folder, cause in (out, "format version 2"), (tmp_path, "is not a shard set"):
        ran = run_cli("verify", folder)
        assert ran.status and cause in ran.err and not ran.out
