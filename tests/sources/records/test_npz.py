import logging
import tracemalloc

import numpy as np
import pytest
from other_inputs import (
    assert_same,
    blocks_of,
    classes_of,
    fields_of,
    loaded_samples,
    mutations,
    samples_of,
    sources_of,
    write_chunk,
)

from shardify import InputError, ShardifyWarning


def padded(path, lengths, fill=0.0, name="signal_length"):
    signal = np.arange(1, 5 * len(lengths) + 1, dtype=np.float32).reshape(-1, 5)
    if fill is not None:
        signal[np.arange(5) >= np.array(lengths)[:, None]] = fill
    np.savez(path, signal=signal, **{name: lengths})
    return signal


@pytest.mark.slow
def test_folders_give_splits_and_classes_and_rows_are_samples(converted, tmp_path):
    names = ["train/neg/2.npz", "train/neg/10.npz", "val/pos/0.npz"]
    rows = [row for k, name in enumerate(names) for row in write_chunk(tmp_path / name, seed=k)]
    shards = converted(tmp_path)
    assert_same(loaded_samples(shards), rows)
    assert shards.obs.index.is_unique
    assert classes_of(shards) == ["neg"] * 14 + ["pos"] * 7
    assert shards.obs["_split"].tolist() == ["train"] * 14 + ["val"] * 7


def test_files_named_one_by_one_keep_their_folders_meaning(converted, tmp_path):
    write_chunk(tmp_path / "val/pos/0.npz", rows=1)
    write_chunk(tmp_path / "val/neg/0.npz", rows=1)
    obs = converted(tmp_path / "val/*/*.npz").obs
    assert obs[["split", "folder"]].to_numpy().tolist() == [["val", "neg"], ["val", "pos"]]
    assert obs.index.is_unique


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize(("start", "stop"), [(0, 50), (13, 41), (49, 50), (5, 5)])
def test_any_range_is_read_in_small_blocks(tmp_path, save, start, stop):
    rows = write_chunk(tmp_path / "a.npz", rows=50, save=save)
    (source,) = sources_of(tmp_path)
    assert_same(samples_of(source, start, stop, memory=2000), rows[start:stop])


@pytest.mark.slow
def test_a_file_larger_than_the_workspace_is_streamed(tmp_path):
    np.savez_compressed(tmp_path / "a.npz", x=np.zeros((600, 100_000), np.uint8))
    (source,) = sources_of(tmp_path)
    tracemalloc.start()
    rows = sum(len(block["x"]) for block in blocks_of(source, 0, 600, memory=12_000_000))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (rows, peak < 12_000_000) == (600, True)


def test_fortran_order_and_byte_order_keep_the_values(tmp_path):
    x = np.arange(24, dtype=np.int32).reshape(4, 3, 2)
    np.savez(tmp_path / "a.npz", f=np.asfortranarray(x), b=x.astype(">i4"))
    (source,) = sources_of(tmp_path)
    assert_same(samples_of(source, memory=400), [{"f": row, "b": row} for row in x])


def test_widths_that_differ_between_files_are_ragged(converted, tmp_path):
    write_chunk(tmp_path / "a.npz", width=5)
    write_chunk(tmp_path / "b.npz", width=6)
    fields = converted(tmp_path).schema.fields
    assert [(f.kind, f.shape) for f in fields] == [
        ("ragged", (None,)),
        ("array", (3, 2)),
        ("array", ()),
    ]


def test_single_values_are_obs_columns_and_label_is_the_class(converted, tmp_path):
    ids = np.array([b"r1", b"r2"])
    np.savez(tmp_path / "a.npz", x=np.eye(2), read=ids, label=[1, 0], rate=4000)
    shards = converted(tmp_path)
    assert list(fields_of(shards)) == ["x", "label_"]
    assert shards.schema.label == ("label",)
    assert shards.obs[["read", "label", "rate"]].to_numpy().tolist() == [
        ["r1", 1, 4000],
        ["r2", 0, 4000],
    ]


@pytest.mark.parametrize("fill", [0, -1, np.nan])
@pytest.mark.parametrize("name", ["signal_length", "lengths"])
@pytest.mark.slow
def test_an_obvious_length_field_cuts_the_padding_and_is_reported_once(
    converted, tmp_path, caplog, fill, name
):
    signal = padded(tmp_path / "a.npz", [2, 0, 5], fill, name)
    padded(tmp_path / "b.npz", [1], fill, name)
    with caplog.at_level(logging.INFO):
        shards = converted(tmp_path)
    assert caplog.text.count("is cut to its length") == 1
    expected = [{"signal": row[:n]} for row, n in zip(signal, [2, 0, 5], strict=True)]
    assert_same(loaded_samples(shards)[:3], expected)
    assert shards.obs[name].tolist() == [2, 0, 5, 1]


def test_values_past_a_length_are_cut_only_on_request(converted, tmp_path):
    signal = padded(tmp_path / "a.npz", [2, 3], fill=None)
    with pytest.raises(InputError, match="has values past the lengths"):
        converted(tmp_path)
    cut = loaded_samples(converted(tmp_path, lengths="signal=signal_length"))
    assert_same(cut, [{"signal": signal[0, :2]}, {"signal": signal[1, :3]}])
    whole = loaded_samples(converted(tmp_path, lengths="signal=none"))
    np.testing.assert_array_equal([row["signal"] for row in whole], signal)


def test_the_lengths_of_segments_are_summed(converted, tmp_path):
    np.savez(tmp_path / "a.npz", x=np.ones((2, 400)), parts=np.uint8([[200, 100], [1, 2]]))
    rows = loaded_samples(converted(tmp_path, lengths="x=parts"))
    assert [(len(row["x"]), len(row["parts"])) for row in rows] == [(300, 2), (3, 2)]


@pytest.mark.parametrize(
    ("arrays", "options", "cause"),
    [
        ({"x": np.array([{}, {}])}, {}, "'x' is an object array"),
        ({"x": np.eye(2), "y": np.eye(3)}, {}, "differ in their number of rows"),
        ({"x": np.zeros(2, "i4,i4")}, {}, "Save it as numbers"),
        ({}, {}, "no array of numbers"),
        ({"x": np.eye(2), "x_len": [1, 3]}, {}, "row 1 the length 3"),
        ({"x": np.eye(2), "size": [1, 1]}, {"lengths": "x=sizes"}, "Did you mean 'size'"),
        ({"x": np.eye(2), "n": [0.5, 1]}, {"lengths": "x=n"}, "whole numbers"),
    ],
)
def test_unusable_arrays_are_refused_by_name(converted, tmp_path, arrays, options, cause):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(InputError, match=rf"a\.npz.*{cause}"):
        converted(tmp_path, **options)


def test_an_array_that_only_some_files_have_gets_a_warning(converted, tmp_path):
    np.savez(tmp_path / "a.npz", x=np.eye(2), y=np.eye(2))
    np.savez(tmp_path / "b.npz", x=np.eye(2))
    with pytest.warns(ShardifyWarning, match=r"no array 'y': 'b\.npz'"):
        converted(tmp_path)


def test_a_flipped_value_stops_a_partial_read_and_is_skipped_at_discovery(tmp_path):
    write_chunk(tmp_path / "a.npz")
    write_chunk(tmp_path / "b.npz", rows=2000, save=np.savez)
    data = bytearray((tmp_path / "b.npz").read_bytes())
    data[300] ^= 1
    (tmp_path / "b.npz").write_bytes(data)
    with pytest.raises(InputError, match=r"b\.npz.*CRC"):
        samples_of(sources_of(tmp_path)[1], 0, 5)
    with pytest.warns(ShardifyWarning, match=r"b\.npz"):
        assert [source.name for source in sources_of(tmp_path, skip_bad=True)] == ["a.npz"]


@pytest.mark.slow
@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_damaged_file_gives_its_own_rows_or_an_error_that_names_it(tmp_path, save):
    path = tmp_path / "a.npz"
    rows = write_chunk(path, rows=3, save=save)
    for data in mutations(path.read_bytes(), 250):
        path.write_bytes(data)
        try:
            assert_same(samples_of(*sources_of(path)), rows)
        except InputError as error:
            assert "a.npz" in str(error)


def test_a_text_array_that_some_files_lack_and_an_unused_split_are_reported(
    converted, tmp_path, caplog
):
    np.savez(tmp_path / "0.npz", signal=np.ones((2, 3)), split=["train", "test"])
    np.savez(tmp_path / "1.npz", signal=np.ones((2, 3)))
    with caplog.at_level("INFO", "shardify"), pytest.warns(match="has no array 'split'"):
        converted(tmp_path)
    assert "only with --split-column split" in caplog.text
