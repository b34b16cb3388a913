import gc
import pickle
import tracemalloc

import numpy as np
import pytest
from other_inputs import (
    assert_same,
    loaded_samples,
    samples_of,
)

from shardify import InputError
from shardify._sources.records.iterables import from_iterable


def test_arrays_and_bytes_are_fields_and_the_rest_is_obs():
    x = np.arange(6, dtype=np.int16).reshape(3, 2)
    items = [
        {"__key__": "a", "x": x.T[:, :2], "jpg": b"1", "label": "NA", "age": np.float32(0.5)},
        {"__key__": "b", "x": x.astype(">i2"), "jpg": None, "label": "01", "age": 2},
        {"x": x[:0], "label": "1", "age": np.array(3), "__url__": "u"},
    ]
    source = pickle.loads(pickle.dumps(kept := from_iterable(iter(items), "mine")))
    assert [(f.name, f.kind, f.shape, f.optional) for f in kept.fields()] == [
        ("x", "ragged", (None, 2), False),
        ("jpg", "bytes", (), True),
    ]
    expected = [{"x": x.T[:, :2], "jpg": b"1"}, {"x": x}, {"x": x[:0]}]
    assert_same(samples_of(source, memory=100), expected)
    assert_same(samples_of(source, 1, 2), expected[1:2])
    assert source.obs().to_dict("list") == {"label": ["NA", "01", "1"], "age": [0.5, 2, 3]}
    assert source.obs().index.tolist() == ["a", "b", "2"]
    assert source.default_label() == ("label",)


def test_lists_are_arrays_and_an_empty_one_does_not_set_the_dtype(converted):
    shards = converted([{"ids": ids} for ids in ([], [2**60], [], [1, 2])], no_label=True)
    expected = [{"ids": np.array(ids, np.int64)} for ids in ([], [2**60], [], [1, 2])]
    assert_same(loaded_samples(shards), expected)


def test_bytes_may_bring_their_own_extension():
    items = [{"image": ("png", b"1")}, {"image": ("jpg", b"2")}]
    assert samples_of(from_iterable(items, "mine")) == items


def test_a_generator_may_reuse_its_array_and_is_not_held_in_memory():
    def items():
        reused = np.empty(100_000, np.uint8)
        for value in range(200):
            reused[:] = value
            yield {"x": reused}

    tracemalloc.start()
    source = from_iterable(items(), "mine")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2_000_000
    assert [sample["x"][-1] for sample in samples_of(source, 5, 8)] == [5, 6, 7]


@pytest.mark.slow
def test_the_temporary_file_is_removed_with_its_source_or_on_failure(tmp_path):
    source = from_iterable([{"x": b""}], "mine", tmp_path)
    assert len(list(tmp_path.iterdir())) == 1
    del source
    gc.collect()
    with pytest.raises(ZeroDivisionError):
        from_iterable(({"x": [1 / n]} for n in (1, 0)), "mine", tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("items", "cause"),
    [
        ([], "no samples"),
        ([{"label": 1}], "no array and no bytes"),
        ([{"x": [1]}, (1, 2)], r"sample 1 of iterable is \(1, 2\)"),
        ([{"x": {"a": 1}}], "'x' in sample 0 of iterable is a dict"),
        ([{"x": [[1], [1, 2]]}], "cannot be made an array"),
        ([{"x": [1]}, {"x": 1}], "'x' is a scalar or text in some"),
        ([{"x": [1]}, {"x": [[1]]}], "with 2 in sample 1"),
        ([{"x": [1]}, {"x": b"1"}], "bytes"),
    ],
)
def test_unusable_samples_are_refused_by_number(converted, items, cause):
    with pytest.raises(InputError, match=cause):
        converted(iter(items))


def test_a_mask_is_not_dropped(converted):
    with pytest.raises(InputError, match="masked array"):
        converted([{"values": np.ma.array([1, 2], mask=[False, True])}])
