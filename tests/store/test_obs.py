"""Stored obs, read by column and by block, against pandas on the whole table."""

import warnings

import numpy as np
import pandas as pd
import pytest
from builders import make_adata
from pandas.testing import assert_frame_equal

from shardify import DamageError, InputError, ShardifyWarning, convert, open_shards
from shardify._core import blocks
from shardify._store.obs import checked_file, codes
from shardify._store.shard_set import mask_of, obs_of
from shardify._tables import frames, parquet
from shardify._tables.expressions import Expression
from shardify._tables.values import text_of


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Two parts in row groups of 16, whose columns differ in type, categories and presence."""
    out = tmp_path_factory.mktemp("obs") / "out"
    first, second = make_adata((30, 12, 5)), make_adata((9, 9, 9, 9), seed=1, prefix="new")
    first.obs = first.obs.assign(
        note=[f"note {k}" for k in range(47)], plate=np.arange(47) % 11, mixed=[1, "1"] * 23 + [2]
    )
    second.obs = second.obs.assign(
        age=second.obs["age"] + 0.5, plate=pd.Categorical(["unknown", "p2"] * 18), flag=True
    )
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(action="ignore"):
        patch.setattr(frames, "ROW_GROUP", 16)
        convert(first, out, label="cell_type", quiet=True)
        convert(second, out, append=True, quiet=True)
    return out


@pytest.fixture
def shards(folder, monkeypatch):
    monkeypatch.setattr(parquet, "BLOCK_ROWS", 7)
    monkeypatch.setattr(blocks, "ROWS", 9)
    return open_shards(folder)


@pytest.mark.parametrize(
    "rows", [[80, 3, 3, -1, 46, 47], [], slice(40, 60, 3), np.arange(83) % 5 == 0, [50], None]
)
def test_some_rows_and_columns_equal_that_part_of_obs(shards, rows):
    whole = shards.obs if rows is None else shards.obs.iloc[rows]
    assert_frame_equal(shards.read_obs(rows=rows), whole)
    assert_frame_equal(shards.read_obs(["flag", "plate"], rows), whole[["flag", "plate"]])


def test_rows_may_be_an_expression_and_columns_one_name(shards):
    expected = shards.obs.loc[shards.obs["age"] > 60, ["note"]]
    assert_frame_equal(shards.read_obs("note", "age > 60"), expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"columns": ["agee"]}, "no obs column 'agee'. Did you mean 'age'"),
        ({"rows": [83]}, "no row 83"),
        ({"rows": [True, False]}, "a boolean for each of the 83 rows"),
        ({"rows": ["cell0"]}, "takes row numbers"),
    ],
)
def test_what_does_not_exist_is_refused(shards, arguments, message):
    with pytest.raises(InputError, match=message):
        shards.read_obs(**arguments)


def test_blocks_make_up_the_table(shards):
    obs = obs_of(shards)
    whole, seen = obs.read(index=True), []
    for rows, block in obs.blocks(index=True, rows=slice(5, 70)):
        assert_frame_equal(block, whole.iloc[rows])
        seen += range(83)[rows]
    assert seen == list(range(5, 70))


@pytest.mark.parametrize(
    "where",
    [
        "note == 'note 40' or flag",
        "plate is missing and 30 < age < 70",
        "cell_type in ['type 3', 'type 1'] and donor_id != 'donor 0'",
        "mixed == 1",
    ],
)
def test_an_expression_by_blocks_equals_that_on_the_whole_table(shards, where):
    with warnings.catch_warnings(action="error"):
        assert np.array_equal(mask_of(shards, where), Expression(where).evaluate(shards.obs))


def test_a_value_that_no_block_has_is_warned_of_once(shards):
    with pytest.warns(ShardifyWarning, match="No sample's 'note' is 'note 99'") as caught:
        assert mask_of(shards, "note in ['note 3', 'note 99']").sum() == 1
    assert len(caught) == 1


@pytest.mark.parametrize("column", ["plate", "age", "note", "flag", "cell_type", "mixed"])
@pytest.mark.parametrize("size", [47, 83])
def test_codes_are_those_of_the_chosen_rows(shards, column, size):
    chosen = np.arange(size) % 3 > 0
    names, found = codes.codes(obs_of(shards), column, chosen)
    expected = text_of(shards.obs[column].iloc[np.flatnonzero(chosen)])
    assert names == tuple(expected.categories)
    assert np.array_equal(found[chosen], expected.codes)
    assert found.dtype == np.int8
    assert (found[~chosen] == -1).all()


def test_groups_are_the_known_combinations_and_combinations_keep_the_unknown(shards):
    columns = ["plate", "cell_type"]
    frame = pd.DataFrame({name: text_of(shards.obs[name]) for name in columns})
    grouped = frame.groupby(columns, observed=True)
    names, found = codes.groups(obs_of(shards), columns)
    assert list(names) == grouped.size().index.tolist()
    assert np.array_equal(found, grouped.ngroup().fillna(-1))

    pairs = np.array([frame[name].cat.codes for name in columns])
    first_rows, found = codes.combinations(pairs)
    _, expected_rows, expected = np.unique(pairs, axis=1, return_index=True, return_inverse=True)
    assert np.array_equal(found, expected)
    assert np.array_equal(first_rows, expected_rows)


def test_a_large_table_is_checked_piece_by_piece_on_every_read(tmp_path, monkeypatch):
    monkeypatch.setattr(checked_file, "SMALL_FILE_BYTES", 0)
    monkeypatch.setattr(checked_file, "PIECE_BYTES", 64)
    shards = convert(make_adata(), tmp_path / "out", label="cell_type", quiet=True)
    assert list(tmp_path.glob("out/meta/*/obs.parquet.crc"))
    ages = shards.read_obs("age")["age"]
    assert ages.tolist() == make_adata().obs["age"].tolist()
    path = next(tmp_path.glob("out/meta/*/obs.parquet"))
    data = bytearray(path.read_bytes())
    data[-20] ^= 1
    path.write_bytes(data)
    with pytest.raises(DamageError, match=r"obs\.parquet is altered"):
        shards.read_obs("age")


def test_a_column_is_read_without_the_rest(tmp_path, monkeypatch):
    monkeypatch.setattr(checked_file, "SMALL_FILE_BYTES", 0)
    monkeypatch.setattr(checked_file, "PIECE_BYTES", 1024)
    adata = make_adata()
    adata.obs["essay"] = [np.random.default_rng(k).bytes(20_000).hex() for k in range(len(adata))]
    shards = convert(adata, tmp_path / "out", label="cell_type", quiet=True)
    # Damage in the middle of the file, which is inside the large column, shows what is read.
    path = next(tmp_path.glob("out/meta/*/obs.parquet"))
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    assert shards.read_obs("age", [3])["age"].tolist() == [adata.obs["age"].iloc[3]]
    with pytest.raises(DamageError, match=r"obs\.parquet is altered"):
        shards.read_obs("essay")
