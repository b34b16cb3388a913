import io
import json
import re

import numpy as np
import pandas as pd
import pytest
import webdataset as wds
from builders import ROOT, make_adata
from format_reader import read_file, read_set
from shard_sets import convert_everything, manifest_of, same_sample

import shardify

pytestmark = pytest.mark.filterwarnings("ignore::shardify.ShardifyWarning")
ENCODINGS = ["plain", "packed"]


@pytest.mark.parametrize("encodings", [ENCODINGS, ENCODINGS[::-1]], ids="+".join)
@pytest.mark.slow
def test_a_reader_written_from_the_document_reads_an_appended_set(tmp_path, encodings):
    rows = convert_everything(tmp_path, encodings)
    manifest, samples = read_set(tmp_path)

    def table(part, name):
        return read_file(tmp_path, part["files"][name])

    parts = manifest["parts"]
    obs = pd.concat(pd.read_parquet(io.BytesIO(table(part, "obs.parquet"))) for part in parts)
    for (sample, details), row, (name, own) in zip(samples, rows, obs.iterrows(), strict=True):
        assert sample.keys() == row.keys() and same_sample(sample, row)
        assert (details["split"], sample["label"]) == (own["_split"], own["_label"])
        assert details["total"] == row["x"].sum(dtype=np.float64) == own["_total_counts"]
        part = parts[row["index"] >= parts[0]["samples"]]
        assert details["measured"] == list(range(part["genes"]))
        kind = manifest["classes"][row["label"]] if row["label"] >= 0 else None
        assert details["json"] == (
            {"name": name, "class": kind} if part["encoding"] == "plain" else None
        )
    var = pd.read_parquet(io.BytesIO(table(parts[-1], "var.parquet")))
    assert var.index.tolist() == [f"gene{i}" for i in range(709)]
    encoders = json.loads(table(parts[-1], "annotations.json"))["encoders"]
    assert encoders["cell_type"]["values"] == manifest["classes"]


@pytest.mark.slow
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_it_reads_wide_cells_and_classes_that_share_tars(tmp_path, encoding):
    adata = make_adata([1] * 1001, genes=3)
    shardify.convert(adata, tmp_path / "many", encoding=encoding, quiet=True)
    wide = make_adata([2], genes=170_000)
    shardify.convert(wide, tmp_path / "wide", encoding=encoding, quiet=True)

    assert [shard["label"] for shard in manifest_of(tmp_path / "many")["shardlist"]] == [None]
    for name, cells in ("many", adata), ("wide", wide):
        found = [sample["x"] for sample, _ in read_set(tmp_path / name)[1]]
        np.testing.assert_array_equal(found, cells.X.toarray())


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_it_reads_fields_whose_names_are_taken(tmp_path, encoding):
    row = {
        "mine": ("cls", b"c"),
        "again": ("shardify.cls", b"s"),
        "about": ("json", b"j"),
        "left": ("jpg", b"l"),
        "right": ("jpg", b"r"),
    }
    shards = shardify.convert([row], tmp_path, encoding=encoding, no_label=True, quiet=True)
    expected = {name: data for name, (_, data) in row.items()} | {"label": 0, "index": 0}
    assert read_set(tmp_path)[1][0][0] == shards[0] == expected
    (stock,) = wds.WebDataset(shards.urls(), shardshuffle=False).map(shardify.unpack)
    assert [stock[key] for key in ("cls", "shardify.cls", "shardify.shardify.cls")] == [
        b"c",
        b"s",
        b"0",
    ]


def test_the_document_names_every_key_of_the_manifest(everything):
    manifest = manifest_of(everything[0])
    part = manifest["parts"][0]
    objects = [manifest, manifest["fields"][0], manifest["shardlist"][0], part]
    objects += [part[key] for key in ("runs", "files", "provenance")] + part["sources"]
    named = set(re.findall("`([^`\n]+)`", (ROOT / "docs/format.md").read_text("utf-8")))
    assert {key for keys in objects for key in keys} <= named


def test_unpack_gives_stock_webdataset_the_members_of_either_encoding(everything):
    folder, rows = everything
    urls = shardify.open_shards(folder).urls("all")
    samples = list(wds.WebDataset(urls, shardshuffle=False).map(shardify.unpack).decode())

    assert sorted(int(sample["__key__"]) for sample in samples) == list(range(len(rows)))
    for sample in samples:
        row = rows[int(sample["__key__"])]
        for name, prefix in ("x", ""), ("scaled", "scaled."):
            assert sample[f"{prefix}genes.npy"].tolist() == np.flatnonzero(row[name]).tolist()
            assert sample[f"{prefix}counts.npy"].tolist() == row[name][row[name] != 0].tolist()
        found = {
            "label": sample["cls"],
            "Embedding": sample["embedding.npy"],
            "signal": sample.get("signal.npy"),
            "picture": sample.get("jpg", sample.get("png")),
        }
        assert same_sample(found, row)


@pytest.mark.parametrize("data", [b"", b"\0\0\0", b"\0\0\0\0\x01", b"\0\0\0\0\x05x/row\0\0\0\0"])
def test_unpack_names_a_malformed_sample(data):
    with pytest.raises(shardify.DamageError, match=r"a\.tar: sample 7 is malformed"):
        shardify.unpack({"__url__": "a.tar", "__key__": "7", "packed": data})
