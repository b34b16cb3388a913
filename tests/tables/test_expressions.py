import operator
import random

import numpy as np
import pandas as pd
import pytest
from obs_sources import Rows
from text_inputs import OBS

from shardify import InputError, ShardifyWarning, convert, preview, wds_loader


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    return convert(Rows(OBS.copy()), tmp_path_factory.mktemp("obs"), no_label=True, quiet=True)


def rows(shards, where):
    """The rows that a loader delivers. It refuses an expression that chooses none."""
    try:
        (batch,) = wds_loader(shards, where=where, shuffle=False, threads=1, output="numpy")
    except InputError as error:
        if "No sample of the train split satisfies where=" not in str(error):
            raise
        return []
    return batch["index"].tolist()


CHOICES = [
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
]


@pytest.mark.parametrize(("text", "expected"), CHOICES)
@pytest.mark.filterwarnings("error")
@pytest.mark.slow
def test_rows_are_chosen(shards, text, expected):
    assert rows(shards, text) == expected


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("text", "expected"), CHOICES)
@pytest.mark.slow
def test_a_conversion_keeps_as_many_and_leaves_the_inputs_obs_alone(text, expected):
    obs = OBS.copy()
    found = preview(Rows(obs), no_label=True, where=text)
    assert (found.get("samples", 0), bool(found["problems"])) == (len(expected), not expected)
    assert obs.equals(OBS)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "Expected a column"),
        ("assay = '10x'", "character 7. Write =="),
        ("assay == '10x", "never closed"),
        ("assay == “10x”", "straight quotes"),
        ("assay == 10x", "Put text in quotes"),
        ("assay == smart", "no obs column 'smart'"),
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
def test_mistakes_are_errors_with_a_remedy(shards, text, message):
    with pytest.raises(InputError, match=message):
        rows(shards, text)


def test_long_flat_expressions_are_not_deep(shards):
    assert rows(shards, " or ".join(["flag"] * 5000)) == [0, 3]


def test_a_literal_that_matches_nothing_is_warned_about(shards):
    with pytest.warns(ShardifyWarning, match="'assay' is '10X'. Did you mean '10x'"):
        assert rows(shards, "assay not in ['10X']") == [0, 1, 2, 3]
    with pytest.warns(ShardifyWarning, match="'cluster' is '2'"):
        assert rows(shards, "cluster in [1, 2]") == [1]


@pytest.mark.slow
def test_random_expressions_agree_with_pandas(tmp_path):
    rng, draw = random.Random(0), np.random.default_rng(0).choice
    frame = pd.DataFrame(
        {"n": draw([0, 1, 2, np.nan], 60), "t": pd.Categorical(draw(["a", "b", "c", None], 60))}
    )
    shards = convert(Rows(frame.rename(index=str)), tmp_path, no_label=True, quiet=True)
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
        assert rows(shards, text) == np.flatnonzero(expected).tolist(), text
