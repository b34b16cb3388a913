import numpy as np
import pandas as pd
import pytest

from shardify import Encoder, InputError


@pytest.mark.parametrize(
    ("values", "dtype", "expected"),
    [
        (["b", None, "a", "unknown", "na", ""], object, ["b", None, "a", None, None, None]),
        (["NA", "None", "1", "01"], "string", ["NA", "None", "1", "01"]),
        ([b"b", b"\xff", b"unknown"], object, ["b", "\\xff", None]),
        ([2, None, 10], "Int64", ["2", None, "10"]),
        ([2, np.nan, 0.1], "float32", ["2", None, "0.1"]),
        ([True, False], bool, ["True", "False"]),
        ([1, "1", True, None], object, ["1", "1", "True", None]),
        ([3, None], pd.CategoricalDtype([9, 3]), ["3", None]),
        ([None, None], pd.CategoricalDtype([]), [None, None]),
        ([], object, []),
    ],
)
def test_values_become_class_names(values, dtype, expected):
    column = pd.Series(values, dtype=dtype)
    encoder = Encoder.of(column)
    assert encoder.decode(encoder.encode(column)).tolist() == expected
    assert set(encoder.values) == set(expected) - {None}


def test_names_sort_as_text_unless_all_are_whole_numbers():
    assert Encoder.of(pd.Series(["10", "2", "02", "unknown"])).values == ("02", "2", "10")
    assert Encoder.of(pd.Series(["10", "2", "b", "B"])).values == ("10", "2", "B", "b")


def test_na_is_a_real_suspension_type():
    assert Encoder.of(pd.Series(["na", "cell"], name="suspension_type")).values == ("cell", "na")


def test_codes_agree_with_pandas_past_the_narrow_integer_types():
    values = pd.Series(np.random.default_rng(0).integers(0, 40_000, 100_000)).map("c{}".format)
    expected, categories = pd.factorize(values, sort=True)
    encoder = Encoder.of(values.astype("category"))
    assert encoder.values == tuple(categories)
    codes = encoder.encode(values)
    assert codes.dtype == np.int64
    np.testing.assert_array_equal(codes, expected)
    np.testing.assert_array_equal(encoder.decode(codes), values)


def test_old_codes_stay_on_append_and_none_are_added_when_frozen():
    old, new = Encoder.of(pd.Series(["m", "b"])), pd.Series(["z", "m", "a"])
    assert Encoder.of(new, old).values == ("b", "m", "a", "z")
    assert Encoder.of(new, old, frozen=True).encode(new).tolist() == [-1, 1, -1]


def test_names_and_ids_stand_for_values():
    encoder = Encoder(("CL_0000236", "CL_0000084"), ("B cell", "T cell"), ("CL:0000236", None))
    spellings = ["T cell", "CL:0000236", "CL_0000084", "NK cell", None]
    assert encoder.encode(spellings).tolist() == [1, 0, 1, -1, -1]
    assert encoder.decode([1, -1], names=True).tolist() == ["T cell", None]


def test_a_name_that_two_values_share_encodes_as_neither():
    assert Encoder(("a", "b"), ("same", "same")).encode(["same", "b"]).tolist() == [-1, 1]


def test_misuse_is_an_error():
    encoder = Encoder(("a", "b"))
    for codes in ([2], [-2], [0.5]):
        with pytest.raises(InputError, match="Codes"):
            encoder.decode(codes)
    with pytest.raises(InputError, match="several values"):
        encoder.encode("ab")
