import json
import os
import re

import pytest
from builders import run_cli
from shard_sets import manifest_of, reseal, same_sample, write_manifest

from shardify import DamageError, InputError, open_shards


def forge(folder, path, value):
    """Set the value at a path of keys, and make the checksum fit."""
    item = content = manifest_of(folder)
    for key in path[:-1]:
        item = item[key]
    item[path[-1]] = value
    write_manifest(folder, content)


@pytest.mark.parametrize("where", [("shardlist", 0), ("parts", 0, "files", "obs.parquet")])
@pytest.mark.parametrize(
    "url",
    [
        "/outside.tar",
        "../outside.tar",
        "train/../../outside.tar",
        "meta/..",
        "train\\..\\..\\outside.tar",
        "C:/outside.tar",
        "pipe:echo",
        "train/a.tar|echo",
        "train/{a,b}.tar",
        "train/a.tar::b",
        "train/a.tar\n",
        "train/%2e%2e",
        "file:///outside.tar",
        "manifest.json",
        "",
        None,
    ],
)
@pytest.mark.slow
def test_a_manifest_cannot_point_outside_its_folder_or_name_a_command(copy, where, url):
    forge(copy, (*where, "url"), url)
    with pytest.raises(DamageError, match=r"manifest\.json is not a valid manifest"):
        open_shards(copy)


@pytest.mark.parametrize(
    ("path", "value"),
    [
        (("parts",), []),
        (("fields",), []),
        (("classes",), ["only one"]),
        (("classes", 0), [1]),
        (("fields", 2, "dtype"), "object"),
        (("fields", 2, "shape"), [-2, 3]),
        (("fields", 2, "shape"), [None, 3]),
        (("fields", 2, "on_request"), []),
        (("fields", 3, "stem"), "embedding"),
        (("shardlist", 0, "nsamples"), 10**30),
        (("shardlist", 0, "filesize"), -1),
        (("parts", 0, "genes"), 710),
        (("parts", 1, "genes"), 2**24 + 1),
        (("parts", 0, "runs", "split", 0), 4),
        (("parts", 0, "runs", "samples", 0), 1.0),
        (("parts", 0, "sources", 0, "panel"), 1),
        (("parts", 0, "files", "index.bin", "filesize"), 24),
    ],
    ids=str,
)
@pytest.mark.slow
def test_a_manifest_that_contradicts_itself_is_refused(copy, path, value):
    forge(copy, path, value)
    with pytest.raises(DamageError, match=r"manifest\.json is not a valid manifest"):
        open_shards(copy)


@pytest.mark.parametrize(
    ("path", "value"),
    [(("version",), 2), (("parts", 1, "encoding"), "zstd"), (("fields", 2, "kind"), "graph")],
)
def test_a_later_releases_format_is_refused_by_name(copy, path, value):
    forge(copy, path, value)
    with pytest.raises(InputError, match=f"manifest.json .* {value!r}.* Upgrade shardify"):
        open_shards(copy)


def test_a_later_version_need_not_keep_our_checksum(tmp_path):
    (tmp_path / "manifest.json").write_text('{"format": "shardify", "version": 2}')
    with pytest.raises(InputError, match="format version 2"):
        open_shards(tmp_path)


def test_keys_that_a_later_release_adds_are_ignored(copy, everything):
    def add(item):
        for value in item.values() if isinstance(item, dict) else item:
            if isinstance(value, dict | list):
                add(value)
        if isinstance(item, dict) and "index.bin" not in item:
            item["later"] = {"any": ["thing"]}

    add(content := manifest_of(copy))
    write_manifest(copy, content)
    assert all(map(same_sample, open_shards(copy), everything[1]))

    path = copy / content["parts"][-1]["files"]["annotations.json"]["url"]
    annotations = json.loads(path.read_bytes())
    annotations["later"] = annotations["encoders"]["cell_type"]["later"] = 1
    path.write_text(json.dumps(annotations))
    reseal(copy)
    assert open_shards(copy).schema.annotations() == open_shards(everything[0]).schema.annotations()


def test_any_altered_byte_is_damage(copy):
    path = copy / "manifest.json"
    data = path.read_bytes()
    for at in [*range(200), *range(200, len(data), 37), len(data) - 1]:
        path.write_bytes(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])
        with pytest.raises(DamageError, match=re.escape(str(path))):
            open_shards(copy)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
@pytest.mark.parametrize("make", ["mkfifo", "mkdir"])
@pytest.mark.parametrize("pattern", ["manifest.json", "train/*", "meta/*/index.bin"])
def test_a_pipe_or_a_folder_in_a_files_place_is_an_error_and_no_hang(copy, pattern, make):
    path = next(copy.glob(pattern))
    path.unlink()
    getattr(os, make)(path)
    with pytest.raises(DamageError, match=f"{path.name} is not a regular file"):
        list(open_shards(copy))


def test_what_is_no_shard_set_is_told_apart(copy, tmp_path):
    (tmp_path / "manifest.json").write_text('{"images": []}')
    refusal = "--label is for inputs, and this is a shard set"
    assert refusal in run_cli("inspect", copy, "--label", "kind").err
    assert refusal not in run_cli("inspect", tmp_path, "--label", "kind").err
    with pytest.raises(DamageError, match="not a shardify manifest"):
        open_shards(tmp_path)
    with pytest.raises(InputError, match="is a file, and a shard set is a folder"):
        open_shards(tmp_path / "manifest.json")
    with pytest.raises(InputError, match=r"it has no manifest\.json"):
        open_shards(tmp_path / "nowhere")
    with pytest.raises(InputError, match="not int"):
        open_shards(3)
