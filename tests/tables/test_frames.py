import datetime
import io
import tracemalloc
import warnings

import anndata
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pandas.testing import assert_frame_equal

from shardify import InputError
from shardify._tables import frames, parquet
from shardify._tables.conforming import Conformer
from shardify._tables.frames import (
    merge_frames,
    read_frame,
    with_default_text,
    write_frame,
)
from shardify._tables.parquet import FrameReader


def objects(*values):
    return pd.Series(list(values), dtype=object)


COLUMNS = {
    "int8": pd.Series([1, -2, 3], dtype="int8"),
    "uint64": pd.Series([0, 2**64 - 1, 5], dtype="uint64"),
    "beyond floats": pd.Series([2**62 + 1, -1, 0]),
    "float16": pd.Series([0.5, np.nan, 2], dtype="float16"),
    "float32": pd.Series([0.1, np.nan, np.inf], dtype="float32"),
    "complex": pd.Series([1j, 2, 3]),
    "bool": pd.Series([True, False, True]),
    "Int64": pd.Series([2**62 + 1, None, 0], dtype="Int64"),
    "UInt8": pd.Series([None, None, None], dtype="UInt8"),
    "Float32": pd.Series([0.5, None, 1], dtype="Float32"),
    "boolean": pd.Series([True, None, False], dtype="boolean"),
    "string": pd.Series(["NA", None, ""], dtype="string"),
    "text": pd.Series(["NA", "01", "🧬"]),
    "text/with.nan": pd.Series(["a", np.nan, "nan"]),
    "surrogates": objects("caf\udce9", "a", "b"),
    "bytes": objects(b"\xff", b"a", np.nan),
    "bools and nan": objects(True, np.nan, False),
    "mixed": objects(1, "1", True),
    "nested": objects([1, (2, b"x")], {"a": pd.Timestamp("2020-01-02")}, datetime.date(2020, 1, 2)),
    "nothing": objects(None, None, None),
    "seconds": pd.Series(["2020-01-02", None, "1900-01-01"], dtype="datetime64[s]"),
    "zoned": pd.Series(pd.date_range("2020-01-02", periods=3, tz="Asia/Seoul")),
    "duration": pd.Series(pd.to_timedelta([1, None, 3], unit="ns")),
    "arrow": pd.Series([1, None, 3], dtype=pd.ArrowDtype(pa.int16())),
    "unused": pd.Series(pd.Categorical(["b", None, "b"], ["z", "b", "a"])),
    "ordered": pd.Series(pd.Categorical(["hi", "lo", "hi"], ["lo", "hi"], ordered=True)),
    "int categories": pd.Series(pd.Categorical([3, None, 1], [3, 2, 1])),
    "bool categories": pd.Series(pd.Categorical([True, False, None])),
    "float categories": pd.Series(pd.Categorical([0.5, 2.0, None])),
    "mixed categories": pd.Series(pd.Categorical([1, "1", None], [1, "1", "z"])),
    "bytes categories": pd.Series(pd.Categorical([b"b", b"a", None])),
    "no categories": pd.Series(pd.Categorical([None, None, None], [])),
    "all missing": pd.Series(pd.Categorical([None, None, None], [1, 2])),
    "bins": pd.Series(pd.cut([1, 5, 9], 2)),
}


def written(frame):
    write_frame(frame, buffer := io.BytesIO())
    return io.BytesIO(buffer.getvalue())


def exact(column):
    """Values in a form that tells 1 from True and from "1", and never rounds."""
    values = [v.item() if isinstance(v, np.generic) else v for v in column.astype(object)]
    missing = column.isna().tolist()
    return [None if na else (isinstance(v, bool), v) for v, na in zip(values, missing, strict=True)]


@pytest.mark.parametrize("name", COLUMNS)
@pytest.mark.parametrize("rows", [0, 3])
@pytest.mark.slow
def test_a_column_comes_back_exactly(name, rows):
    frame = pd.DataFrame({name: COLUMNS[name]}).set_axis(["c", "a", "c"]).iloc[:rows]
    back = read_frame(written(frame))
    assert_frame_equal(back, frame, check_exact=True)
    assert exact(back[name]) == exact(frame[name])


@pytest.mark.parametrize(
    "index",
    [
        pd.Index(["a", "a", "b"], name="text"),
        pd.Index([5, 3, 4], name="cell/id"),
        pd.Index(["a", None, "b"], dtype="string"),
        pd.CategoricalIndex(["b", "a", "b"]),
        pd.RangeIndex(3),
    ],
)
@pytest.mark.parametrize("names", [[], ["text", "__index_level_0__", "", 7]])
def test_any_index_comes_back_beside_any_column_names(index, names):
    frame = pd.DataFrame({name: [1, 2, 3] for name in names}, index=index)
    assert_frame_equal(read_frame(written(frame)), frame, check_column_type=False)
    assert list(FrameReader(written(frame)).layouts) == names


REAL_FILES = """
anndata_v0_5_0 anndata_v0_7_8 anndatar_example cas_no_obs example_invalid_CL example_valid
human_cellxgene_sample mouse_cellxgene scp1884 scp_dense_counts scp_duplicate_cells
scp_duplicate_genes small_perturbations soma_csc soma_empty_cells soma_nan_labels soma_nan_values
soma_no_x zellkonverter_example zheng68k
"""


@pytest.mark.slow
def test_obs_and_var_of_real_files_come_back_untouched(shared_data):
    for name in REAL_FILES.split():
        path = shared_data / "h5ad" / f"{name}.h5ad"
        with warnings.catch_warnings(action="ignore"):
            data = anndata.read_h5ad(path)
        for table in (data.obs, data.var):
            back = with_default_text(read_frame(written(merge_frames([table]))))
            assert_frame_equal(
                back, table, check_exact=True, check_column_type=False, obj=path.name
            )


def test_other_readers_see_plain_columns_and_the_index():
    frame = pd.DataFrame(COLUMNS).set_axis(pd.Index(["x", "y", "z"], name="cell"))
    theirs = pd.read_parquet(written(frame))
    assert list(theirs.columns) == list(COLUMNS)
    assert (theirs.index.name, list(theirs.index)) == ("cell", ["x", "y", "z"])
    table = pq.read_table(written(frame))
    assert table["unused"].to_pylist() == ["b", None, "b"]
    assert table["int categories"].to_pylist() == [3, None, 1]


def test_some_columns_are_read_without_the_index():
    frame = pd.DataFrame(COLUMNS).set_axis(["x", "y", "z"])
    names = ["ordered", "text/with.nan"]
    back = read_frame(written(frame), names, index=False)
    assert_frame_equal(back, frame[names].reset_index(drop=True))
    assert len(read_frame(written(frame), [], index=False)) == 3
    with pytest.raises(InputError, match="Did you mean 'ordered'"):
        read_frame(written(frame), ["orderd"])


def test_row_groups_and_long_lists_of_categories_come_back(monkeypatch):
    monkeypatch.setattr(frames, "ROW_GROUP", 2)
    monkeypatch.setattr(parquet, "ROW_GROUP", 2)
    frame = pd.concat([pd.DataFrame(COLUMNS)] * 3, ignore_index=True)
    assert_frame_equal(read_frame(written(frame)), frame, check_exact=True)


@pytest.mark.parametrize("seed", range(4))
def test_conformed_blocks_equal_the_merged_tables(seed):
    rng = np.random.default_rng(seed)
    names = [f"c{number}" for number in range(30)]
    kinds = list(COLUMNS.values())
    tables = [
        pd.DataFrame({n: kinds[rng.integers(len(kinds))] for n in names if rng.random() < 0.8})
        for _ in range(2 + seed % 2)
    ]
    readers = [FrameReader(written(table)) for table in tables]
    merged = merge_frames(reader.read(index=False) for reader in readers)

    def blocks_of(table, columns):
        return (
            next(readers[table].blocks(columns, *ends, index=False)) for ends in [(0, 1), (1, 3)]
        )

    conform = Conformer(
        [reader.read(rows=np.arange(0), index=False) for reader in readers],
        lambda table, name: (block[name] for block in blocks_of(table, [name])),
        list(merged.columns),
        index=False,
    )
    blocks = [conform(block) for table in range(len(tables)) for block in blocks_of(table, None)]
    for name, column in merged.items():
        assert [block[name].dtype for block in blocks] == [column.dtype] * len(blocks)
        assert [value for block in blocks for value in exact(block[name])] == exact(column)


def test_what_was_read_can_be_edited():
    frame = read_frame(written(pd.DataFrame(COLUMNS)))
    for name in ("int8", "float32", "Int64", "text", "unused", "seconds"):
        frame.loc[2, name] = frame.loc[0, name]
        assert frame.loc[2, name] == frame.loc[0, name]


def test_bytes_do_not_depend_on_how_the_rows_were_pieced_together():
    frame = pd.DataFrame({"a": [f"{i:040}" for i in range(60_000)], "b": np.arange(60_000)})
    pieces = [frame.iloc[start : start + 7001] for start in range(0, len(frame), 7001)]
    assert written(merge_frames(pieces)).getvalue() == written(merge_frames([frame])).getvalue()


def test_an_object_that_cannot_be_stored_names_its_column():
    with pytest.raises(InputError, match=r"'odd' holds set"):
        written(pd.DataFrame({"odd": objects({1})}))


def test_repeated_column_names_are_refused():
    with pytest.raises(InputError, match="share a name: 'a'"):
        merge_frames([pd.DataFrame([[1, 2]], columns=["a", "a"])])


@pytest.mark.parametrize(
    "first",
    [n if n in ("int8", "unused") else pytest.param(n, marks=pytest.mark.slow) for n in COLUMNS],
)
def test_any_two_types_merge_and_come_back_without_loss(first):
    left = pd.DataFrame(dict.fromkeys(COLUMNS, COLUMNS[first]) | {"alone": COLUMNS[first]})
    right = pd.DataFrame(COLUMNS)
    with warnings.catch_warnings(action="error"):
        merged = merge_frames([left, right])
        back = read_frame(written(merged))
    for name in left:
        pieces = [frame[name] for frame in (left, right) if name in frame]
        if merged[name].dtype not in ("f4", "Float32"):  # It keeps its text: 0.1, not 0.1000000015.
            pieces = [pd.Series([0.1, np.nan, np.inf]) if p.dtype == "f4" else p for p in pieces]
        expected = exact(pieces[0]) + (exact(pieces[1]) if name in right else [None] * 3)
        assert exact(merged[name]) == expected, name
        assert exact(back[name]) == expected, name


@pytest.mark.parametrize(
    ("first", "second", "dtype"),
    [
        ("int8", None, "Int8"),
        ("bool", None, "boolean"),
        ("float32", None, "float32"),
        ("int8", "beyond floats", "int64"),
        ("int8", "float32", "float32"),
        ("int8", "nothing", "Int8"),
        ("bool", "boolean", "boolean"),
        ("bool", "bools and nan", "boolean"),
        ("unused", "text", "category"),
        ("int8", "text", "category"),
        ("beyond floats", "float32", "object"),
    ],
)
def test_merged_types_are_the_narrowest_that_are_exact(first, second, dtype):
    other = pd.DataFrame({"a": COLUMNS[second]} if second else {}, index=range(3))
    assert merge_frames([pd.DataFrame({"a": COLUMNS[first]}), other])["a"].dtype == dtype


@pytest.mark.parametrize("narrow", ["float32", "Float32", "float32[pyarrow]"])
@pytest.mark.parametrize("wide", ["float64", "Float64", "int64", "bool"])
def test_a_float32_keeps_its_text_beside_a_wider_type(narrow, wide):
    values = [0.1, -3e-20, None, np.inf, 2**30]
    columns = pd.Series(values, dtype=narrow), pd.Series([1], dtype=wide)
    merged = merge_frames(column.to_frame("a") for column in columns)["a"]
    assert exact(merged[:-1]) == exact(objects(*values))


def test_categories_keep_their_first_seen_order_and_are_ordered_only_if_all_agree():
    def merged(*lists):
        columns = (pd.Categorical(names[:1], names, ordered=True) for names in lists)
        return merge_frames(pd.DataFrame({"a": column}) for column in columns)["a"].cat

    agreed, clashing = merged(["z", "b"], ["b", "a"]), merged(["z", "b"], ["b", "z"])
    assert (list(agreed.categories), agreed.ordered) == (["z", "b", "a"], True)
    assert not clashing.ordered


@pytest.mark.slow
def test_two_thousand_files_merge_with_their_own_categories():
    def frame(i):
        return pd.DataFrame({"donor": pd.Categorical([f"d{i}", "pooled"])}, index=["a", "b"])

    merged = merge_frames(map(frame, range(2000)))
    assert merged["donor"].tolist() == [d for i in range(2000) for d in (f"d{i}", "pooled")]
    assert merged.index.tolist() == ["a", "b"] * 2000


@pytest.mark.slow
def test_merged_text_is_not_held_as_python_objects():
    def frame(i):
        names = [f"AAACCTGAGAAGGCCT-{i}-{row}" for row in range(5000)]
        return pd.DataFrame({"barcode": names}, index=names)

    merge_frames([frame(0)])
    tracemalloc.start()
    merged = merge_frames(map(frame, range(10)))
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 10 * len(merged)
    assert merged.memory_usage(deep=True).sum() < 70 * len(merged)
