"""Each kind of source, through `convert`, and back through our loader and through webdataset."""

import io
import json
import tarfile

import numpy as np
import pytest
import webdataset as wds
from other_inputs import (
    assert_same,
    classes_of,
    loaded_samples,
    write_chunk,
    write_files,
    write_session,
    write_tar,
)

from shardify import InputError, ShardifyWarning, convert, wds_loader


def chunks(folder):
    places = ["train/neg", "train/neg", "train/pos", "val/pos"]
    rows = [
        write_chunk(folder / place / f"{k}.npz", width=9 + k, seed=k)
        for k, place in enumerate(places)
    ]
    labels = [place[-3:] for place in places for _ in range(7)]
    return folder, [row for chunk in rows for row in chunk], labels


def cut_chunks(folder):
    lengths = np.array([3, 0, 6, 1])
    signal = np.random.default_rng(0).random((4, 6, 2))
    np.savez(
        folder / "a.npz",
        x=signal * (np.arange(6) < lengths[:, None])[..., None],
        x_length=lengths,
        label=["a", "b", "a", "b"],
    )
    return folder, [{"x": row[:n]} for row, n in zip(signal, lengths, strict=True)], list("abab")


def sessions(folder):
    first = write_session(folder / "l/e/m/1", trials=11)
    second = write_session(folder / "l/e/m/2", neurons=5, seed=1, signals=["neural"])
    return folder, first + second, ["l/e/m/1"] * 11 + ["l/e/m/2"] * 4


def files(folder):
    names = ["cat/a b.jpg", "cat/b.PNG", "dog/c.jpg", "dog/d.json", "dog/e.cls"]
    write_files(folder, names)
    return folder, [{"file": name.encode()} for name in names], [name[:3] for name in names]


def tars(folder):
    samples = [
        {"jpg": bytes([k]) * k, "cls": b"%d" % (k % 3), "json": b'{"k":  %d}' % k, "index": b"7"}
        | ({"seg.png": b"mask"} if k % 2 else {})
        for k in range(12)
    ]
    for tar in (0, 1):
        keys = range(6 * tar, 6 * tar + 6)
        members = {f"s{k}.{name}": data for k in keys for name, data in samples[k].items()}
        write_tar(folder / f"data-{tar}.tar.gz", members)
    renamed = [{"index_" if k == "index" else k: v for k, v in s.items()} for s in samples]
    return folder / "data-{0..1}.tar.gz", renamed, [str(k % 3) for k in range(12)]


def dicts(folder):
    samples = [
        {"ids": np.arange(k, dtype=np.int64) + 2**60, "on": np.arange(3) > k, "note": b"n" * k}
        | ({"wave": np.full((2, 2), k, np.float16)} if k % 2 else {})
        for k in range(9)
    ]
    labels = ["NA", "01", "1"] * 3
    return (s | {"label": v} for s, v in zip(samples, labels, strict=True)), samples, labels


KINDS = [chunks, cut_chunks, sessions, files, tars, dicts]


@pytest.mark.parametrize("encoding", ["plain", "packed"])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_the_loader_gives_back_every_sample_and_its_class(tmp_path, kind, encoding):
    (tmp_path / "in").mkdir()
    given, samples, labels = kind(tmp_path / "in")
    shards = convert(given, tmp_path / "out", encoding=encoding)
    names = {name for sample in samples for name in sample}
    found = [{k: v for k, v in sample.items() if k in names} for sample in loaded_samples(shards)]
    assert_same(found, samples)
    assert classes_of(shards) == labels


def comparable(value):
    return value if isinstance(value, bytes) else (value.dtype.str, value.shape, value.tobytes())


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_stock_webdataset_reads_every_sample(tmp_path, kind):
    (tmp_path / "in").mkdir()
    given, samples, _ = kind(tmp_path / "in")
    convert(given, tmp_path / "out")
    urls = sorted(map(str, (tmp_path / "out").glob("*/*.tar")))
    stored = [
        {
            comparable(np.load(io.BytesIO(data)) if name.endswith("npy") else data)
            for name, data in sample.items()
            if not name.startswith("__")
        }
        for sample in wds.WebDataset(urls, shardshuffle=False)
    ]
    assert len(stored) == len(samples)
    for sample in samples:
        stored.remove(next(s for s in stored if s >= set(map(comparable, sample.values()))))


def test_files_and_members_keep_their_extensions_and_names(tmp_path):
    write_files(tmp_path / "in", ["a/1.JPG", "a/2.png"])
    write_tar(tmp_path / "in.tar", {"d/k.seg.png": b"1", "d/k.cls": b"4", "d/k.json": b"[]"})
    found = []
    for name in ("in", "in.tar"):
        shards = convert(tmp_path / name, tmp_path / f"out-{name}")
        with tarfile.open(*shards.urls("train")) as tar:
            extensions = {member.partition(".")[2] for member in tar.getnames()}
        found.append((shards.obs.index.tolist(), extensions))
    assert found == [
        (["a/1.JPG", "a/2.png"], {"jpg", "png", "cls", "json"}),
        (["d/k"], {"seg.png", "cls", "json", "shardify.cls", "shardify.json"}),
    ]


def test_numbered_classes_keep_their_numbers(tmp_path):
    write_files(tmp_path, [f"{k}.jpg" for k in range(12)])
    (tmp_path / "list.txt").write_text("".join(f"{k}.jpg {k}\n" for k in range(12)))
    shards = convert(tmp_path / "list.txt", tmp_path / "out")
    (batch,) = wds_loader(shards, shuffle=False)
    assert batch["label"].tolist() == list(range(12))


def test_npz_rows_hold_one_to_five_to_the_epochs_end(tmp_path):
    write_chunk(tmp_path / "in/train/pos/0.npz", rows=13)
    write_chunk(tmp_path / "in/train/neg/0.npz", rows=227)
    write_chunk(tmp_path / "in/val/neg/0.npz")
    shards = convert(tmp_path / "in", tmp_path / "out")
    loader = wds_loader(shards, batch_size=24, ratios={"pos": 1, "neg": 5})
    assert [batch["label"].bincount().tolist() for batch in loader] == [[20, 4]] * 10


def test_a_corrupt_chunk_stops_the_run_or_is_listed_in_the_manifest(tmp_path):
    write_chunk(tmp_path / "in/a.npz")
    write_chunk(tmp_path / "in/b.npz", rows=2000, save=np.savez)
    data = bytearray((tmp_path / "in/b.npz").read_bytes())
    data[300] ^= 1
    (tmp_path / "in/b.npz").write_bytes(data)
    with pytest.raises(InputError, match=r"b\.npz"):
        convert(tmp_path / "in", tmp_path / "stopped")
    with pytest.warns(ShardifyWarning, match=r"b\.npz"):
        assert len(convert(tmp_path / "in", tmp_path / "out", skip_bad=True)) == 7
    assert "b.npz" in json.dumps(json.loads((tmp_path / "out/manifest.json").read_text()))


def test_an_output_inside_the_input_is_not_taken_for_input(tmp_path):
    write_files(tmp_path, ["a/1.jpg", "b/2.jpg", "b/manifest.json"])
    first = convert(tmp_path, tmp_path / "out").obs.index.tolist()
    assert convert(tmp_path, tmp_path / "out", overwrite=True).obs.index.tolist() == first
    assert len(first) == 3


def test_a_chunk_with_its_own_mask_loads_as_it_is(tmp_path):
    np.savez(tmp_path / "a.npz", ids=[[1, 0]], ids_len=[1], ids_mask=[[True, False]])
    (batch,) = wds_loader(convert(tmp_path / "a.npz", tmp_path / "out"))
    assert (batch["ids"].tolist(), batch["ids_mask"].tolist()) == ([[1, 0]], [[True, False]])
