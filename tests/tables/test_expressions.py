import operator
import random
import warnings

import numpy as np
import pandas as pd
import pytest

from shardify import Encoder, InputError, ShardifyWarning
from shardify._tables.expressions import Expression

OBS = pd.DataFrame(
    {
        "primary": pd.array([True, False, None, True], "boolean"),
        "assay": pd.Categorical(["10x", "it's", None, "unknown"]),
        "other": ["10x", "10x", None, "NA"],
        "n.genes": [100, 2**62 + 1, 300, 2**62],
        "mito %": np.float32([0.1, 0.2, np.nan, 1]),
        "small": pd.array([1, None, 3, 4], "Int8"),
        "cluster": pd.Categorical([3, 1, None, 3]),
        "flag": pd.Categorical([True, None, False, True]),
        "stage": pd.Categorical(["late", "early", None, "mid"], ["early", "mid", "late"], True),
        "donor": pd.Categorical([1, "1", "01", None]),
        "empty": pd.Categorical([None] * 4, []),
        "bytes": [b"a", b"b", b"a", b"c"],
    },
    index=["a", "a", "b", "c"],
)


def rows(text, frame=OBS, encoders=None):
    result = Expression(text).evaluate(frame, encoders)
    assert result.dtype == bool and result.shape == (len(frame),)
    return np.flatnonzero(result).tolist()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("primary", [0, 3]),
        ("not primary", [1, 2]),
        ("primary == False", [1]),
        ("flag AND ~(small > 1) | assay == 'it\\'s'", [0, 1]),
        ("not flag or primary and small == 4", [1, 2, 3]),
        ("assay != '10x'", [1, 2, 3]),
        ("assay not in ['10x', \"it's\",]", [2, 3]),
        ("assay in ()", []),
        ("assay == 'unknown'", [3]),
        ("assay is missing", [2, 3]),
        ("other is not None", [0, 1, 3]),
        ("assay == other", [0]),
        ("100 < n.genes <= 1_000", [2]),
        (f"n.genes == {2**62 + 1}", [1]),
        (f"n.genes > {float(2**62)}", [1]),
        ("`mito %` == 0.1", [0]),
        ("`mito %` <= .2", [0, 1]),
        ("`mito %` < 1e300", [0, 1, 3]),
        ("`mito %` is missing", [2]),
        ("small in [1, 3.0, 3.5, 1000, 1e999]", [0, 2]),
        ("small > -1000", [0, 2, 3]),
        ("small > cluster", [3]),
        ("cluster >= 2", [0, 3]),
        ("stage > 'early'", [0, 3]),
        ("donor == 1", [0, 1]),
        ("donor == '01'", [2]),
        ("empty or empty > 1", []),
        ("bytes == 'a'", [0, 2]),
    ],
)
@pytest.mark.filterwarnings("error")
def test_rows_are_chosen(text, expected):
    before = OBS.copy()
    assert rows(text) == expected
    assert OBS.equals(before)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "Expected a column"),
        ("assay = '10x'", "character 7. Write =="),
        ("assay == '10x", "never closed"),
        ("assay == “10x”", "straight quotes"),
        ("assay == 10x", "Put text in quotes"),
        ("assay == smart", "no obs column.*put it in quotes"),
        ("asay == '10x'", "Did you mean 'assay'"),
        ("'assay' == '10x'", "must be a column"),
        ("assay == None", "is missing"),
        ("assay in '10x'", "Expected a list"),
        ("assay in ['a' 'b']", "Expected ','"),
        ("(primary", r"'\)'"),
        ("assay", "not booleans"),
        ("assay == 10", "holds text.*quotes: '10'"),
        ("cluster == '3'", "holds numbers.*without quotes"),
        ("primary == 1", "True or False"),
        ("assay < 'b'", "cannot order"),
        ("stage < 'lat'", "Did you mean 'late'"),
        ("assay == small", "do not compare"),
        ("print('hello')", "Cannot read"),
        ("small + 1 > 2", "Cannot read"),
        pytest.param("(" * 10_000 + "primary", "nest 64", id="brackets"),
        pytest.param("not " * 10_000 + "primary", "nest 64", id="nots"),
        pytest.param("small == " + "9" * 10_000, "100 characters", id="digits"),
        pytest.param(" " * 1_000_001, "1,000,000 characters", id="length"),
    ],
)
def test_mistakes_are_errors_with_a_remedy(text, message):
    with pytest.raises(InputError, match=message):
        rows(text)


def test_long_flat_expressions_are_not_deep():
    assert rows(" or ".join(["flag"] * 5000)) == [0, 3]


def test_columns_are_listed_once_in_order():
    assert Expression("b > 1 and `a``s` in [1] or b < c").columns == ("b", "a`s", "c")


def test_a_literal_that_matches_nothing_is_warned_about():
    with pytest.warns(ShardifyWarning, match="'assay' is '10X'. Did you mean '10x'"):
        assert rows("assay not in ['10X']") == [0, 1, 2, 3]
    with pytest.warns(ShardifyWarning, match="'cluster' is '2'"):
        assert rows("cluster in [1, 2]") == [1]


@pytest.mark.filterwarnings("error")
def test_an_id_stands_for_every_name_that_has_it():
    frame = pd.DataFrame({"type": ["B cell", "T cell", "b cell"]})
    encoder = Encoder(tuple(frame["type"]), ids=("CL:0000236", None, "CL:0000236"))
    assert rows("type == 'CL_0000236'", frame, {"type": encoder}) == [0, 2]


def test_random_expressions_agree_with_pandas():
    rng, draw = random.Random(0), np.random.default_rng(0).choice
    frame = pd.DataFrame(
        {"n": draw([0, 1, 2, np.nan], 60), "t": pd.Categorical(draw(["a", "b", "c", None], 60))}
    )
    signs = {"==": operator.eq, "!=": operator.ne, "<": operator.lt, ">=": operator.ge}

    def condition(depth):
        choice = rng.randrange(5 if depth else 2)
        if choice == 0:
            sign, number = rng.choice(list(signs)), rng.randrange(3)
            return f"n {sign} {number}", signs[sign](frame["n"], number)
        if choice == 1:
            values = rng.sample("abc", rng.randrange(3))
            return f"t not in {values}", ~frame["t"].isin(values)
        (left, a), (right, b) = condition(depth - 1), condition(depth - 1)
        forms = [(f"not {left}", ~a), (f"({left} and {right})", a & b)]
        return [*forms, (f"({left} or not {right})", a | ~b)][choice - 2]

    for _ in range(150):
        text, expected = condition(3)
        assert rows(text, frame) == np.flatnonzero(expected).tolist(), text


def test_any_text_gives_rows_or_an_input_error():
    rng = random.Random(0)
    operands = [f"`{name}`" for name in OBS] * 2 + ["'a'", "'mid'", "1", "-.5", "1e999", "true"]
    operands += ["9" * 90, "[1, 2]", "['a', 1]", "[true]", "missing"]
    signs = ["==", "!=", "<", ">=", "in", "not in", "is", "and", "or", "and not"]
    noise = "()[]'\"`\\,.=!-_e1\0\n é٣\udc80"
    evaluated = 0
    for _ in range(4000):
        words = [
            rng.choice(signs if at % 2 else operands) for at in range(rng.choice([1, 3, 3, 5]))
        ]
        text = " ".join(words)
        for _ in range(rng.choice([0, 0, 1, 3])):
            at = rng.randrange(len(text) + 1)
            text = text[:at] + rng.choice(noise) + text[at + rng.randrange(2) :]
        with warnings.catch_warnings(action="error"):
            warnings.simplefilter("ignore", ShardifyWarning)
            try:
                evaluated += rows(text) is not None
            except InputError:
                continue
    assert evaluated > 200
