import numpy as np
import pytest
import torch
from batches import Batch, context_of, random_counts, run
from torch.nn.utils.rnn import pad_sequence

from shardify import InputError, Pad


def ragged(lengths, tail=(), dtype="float32"):
    rng = np.random.default_rng(0)
    return [rng.integers(1, 100, (length, *tail)).astype(dtype) for length in lengths]


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "float16", "float64", "complex64"])
@pytest.mark.parametrize("shape", [(), (0,), (7,), (2, 3)])
def test_fixed_arrays_are_stacked_with_their_type(dtype, shape):
    want = np.random.default_rng(0).integers(0, 9, (5, *shape)).astype(dtype)
    batch = run(Pad(), {"a": [np.array(item) for item in want]})
    assert batch.keys() == {"a"}
    np.testing.assert_array_equal(batch["a"], want, strict=True)


@pytest.mark.parametrize("tail", [(), (3,), (40, 50)])
@pytest.mark.parametrize("value", [0, -1.5])
def test_ragged_arrays_are_padded_as_torch_pads_them(tail, value):
    lengths = np.array([4, 0, 9, 1])
    items = ragged(lengths, tail)
    batch = run(Pad(value=value), {"a": items})
    want = pad_sequence(list(map(torch.from_numpy, items)), batch_first=True, padding_value=value)
    np.testing.assert_array_equal(batch["a"], want.numpy(), strict=True)
    np.testing.assert_array_equal(batch["a_length"], lengths, strict=True)
    np.testing.assert_array_equal(batch["a_mask"], np.arange(9) < lengths[:, None], strict=True)


@pytest.mark.parametrize(
    ("pad", "widths"),
    [
        (Pad(multiple=8), (16, 8)),
        (Pad(length=20), (20, 20)),
        (Pad(length={"a": 9}, multiple=5), (9, 10)),
        (Pad(multiple={"b": 3}), (9, 9)),
    ],
)
@pytest.mark.slow
def test_each_field_is_padded_to_its_length_or_multiple(pad, widths):
    batch = run(pad, {"a": ragged([2, 9]), "b": ragged([8, 1], dtype="int8")})
    assert (batch["a"].shape[1], batch["b"].shape[1]) == widths
    assert batch["b_mask"].sum() == np.count_nonzero(batch["b"]) == 9


def test_a_long_sample_is_cut_only_on_request():
    items = ragged([2, 9])
    with pytest.raises(InputError, match=r"'a' is 9 long.*truncate=True"):
        run(Pad(length=5), {"a": items})
    batch = run(Pad(length=5, truncate=True), {"a": items})
    np.testing.assert_array_equal(batch["a"][1], items[1][:5])
    assert batch["a_length"].tolist() == [2, 5]


def test_shapes_that_cannot_be_padded_come_as_a_list_of_copies():
    items = ragged([2], (3,)) + ragged([4, 0], (5,))
    batch = run(Pad(), {"a": items})
    assert batch.keys() == {"a", "a_length"}
    for got, want in zip(batch["a"], items, strict=True):
        np.testing.assert_array_equal(got, want, strict=True)


def test_a_batch_from_one_session_is_padded_though_sessions_differ_in_width():
    items = ragged([2], (3,)) + ragged([4, 1], (5,))
    collate = Pad().bind(context_of({"a": [*items, None]})).collate
    assert collate(Batch({"a": items[1:]}))["a"].shape == (2, 4, 5)


def test_a_sample_that_lacks_a_field_gives_none():
    batch = run(Pad(), {"a": [None, np.arange(3)], "b": [b"", None], "c": [b"\0x", b"yz"]})
    assert batch["a"][0] is None
    assert batch["a"][1].tolist() == [0, 1, 2]
    assert (batch["b"], batch["c"]) == ([b"", None], [b"\0x", b"yz"])


def test_pad_gives_cells_dense():
    x = random_counts(0)
    batch = run(Pad(multiple=32), {"x": x, "a": ragged(range(24))})
    np.testing.assert_array_equal(batch["x"], x)
    assert batch["a"].shape == (24, 32)


@pytest.mark.parametrize(
    ("dtype", "value"), [("uint16", -1), ("int8", 0.5), ("int32", np.nan), ("float16", 1e9)]
)
def test_a_padding_value_that_the_type_cannot_hold_is_refused(dtype, value):
    with pytest.raises(InputError, match="cannot hold"):
        run(Pad(value=value), {"a": ragged([1, 2], dtype=dtype)})


def test_options_that_would_do_nothing_are_refused():
    with pytest.raises(InputError, match="Did you mean 'signal'"):
        run(Pad(length={"signl": 4}), {"signal": ragged([1, 2])})
    with pytest.raises(InputError, match="no field being loaded is ragged"):
        run(Pad(length=4), {"signal": ragged([2, 2])})
    for options in ({"truncate": True}, {"length": 8, "multiple": 4}):
        with pytest.raises(InputError, match="no effect"):
            Pad(**options)


@pytest.mark.parametrize("options", [{"length": 0}, {"multiple": {"a": 2.5}}, {"value": "x"}])
def test_bad_options_are_refused_by_name(options):
    with pytest.raises(InputError, match=next(iter(options))):
        Pad(**options)


def test_a_field_is_never_overwritten_by_a_mask():
    with pytest.raises(InputError, match="'a_mask'"):
        run(Pad(), {"a": ragged([1, 2]), "a_mask": ragged([2, 2])})
