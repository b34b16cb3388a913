"""Numbers as spreadsheets write them, in a `--labels` table and in gene positions."""

import warnings

import pandas as pd
import pytest
from builders import make_adata

from shardify import InputError, ShardifyWarning, convert


@pytest.fixture
def joined(tmp_path):
    def join(separator, *columns, **options):
        """The obs of two cells, with these pairs of values as columns `x0`, `x1`, ..."""
        table = pd.DataFrame({f"x{k}": column for k, column in enumerate(columns)})
        table.set_axis(["cell0", "cell1"]).to_csv(tmp_path / "t.csv", sep=separator)
        options = {"label": "cell_type", "labels": tmp_path / "t.csv", **options}
        return convert(make_adata((1, 1)), tmp_path / "out", **options).obs

    return join


@pytest.mark.parametrize(
    ("separator", "written", "expected"),
    [
        (";", ["0,00", "0,05"], [0, 0.05]),
        (";", ["-1,5", "2"], [-1.5, 2]),
        (";", ["1,234", "0,5"], [1.234, 0.5]),
        (";", ["1.234,5", "1,5E-03"], [1234.5, 0.0015]),
        (";", ["1.234.567", "12"], [1234567, 12]),
        (";", ["1\xa0234,5", "2"], [1234.5, 2]),
        (",", ["1 200", "1'300"], [1200, 1300]),
        (";", ["0,5", "NA"], [0.5, None]),
        (";", ["0,5", None], [0.5, None]),
        (";", ["1.234", "0.5"], [1.234, 0.5]),
        ("\t", ["0,05", "1,2"], [0.05, 1.2]),
        (",", ["1,234,567", "1,234"], [1234567, 1234]),
        (",", ["1,234.5", "2"], [1234.5, 2]),
        (";", ["a,b", "1,2"], ["a,b", "1,2"]),
        (";", ["1,2,3", "1,2"], ["1,2,3", "1,2"]),
    ],
)
@pytest.mark.slow
def test_a_column_with_one_reading_gets_it(joined, separator, written, expected):
    with warnings.catch_warnings(action="error", category=ShardifyWarning):
        found = joined(separator, written)["x0"]
    assert [None if pd.isna(value) else value for value in found] == expected


@pytest.mark.parametrize(
    ("separator", "value", "doubt"),
    [(";", "1,234", "thousands"), (",", "1,234", "thousands"), (",", "1,2", "a list")],
)
def test_a_column_with_two_readings_stays_text(joined, separator, value, doubt):
    with pytest.warns(ShardifyWarning, match=f"'{value}' in column 'x0' could .*{doubt}"):
        assert joined(separator, [value, "7"])["x0"].tolist() == [value, "7"]


def test_one_decimal_comma_speaks_for_its_table(joined):
    columns = ["0,5", "0,1"], ["1,234", "7"], ["1.234", "7"], ["0.25", "7"], ["3", "7"]
    with pytest.warns(ShardifyWarning, match="points in column 'x2' are read as thousands"):
        obs = joined(";", *columns, where="x0 > 0.2")
    assert obs[["x1", "x2", "x3", "x4"]].to_numpy().tolist() == [[1.234, 1234, 0.25, 3]]


def test_a_word_among_fractions_is_named(tmp_path):
    (tmp_path / "t.csv").write_text("cell,x\ncell0,0.1\ncell1,0.2\ncell2,0.3\ncell3,#DIV/0!\n")
    with pytest.warns(ShardifyWarning, match="'x' stays text, because it has '#DIV/0!'"):
        convert(make_adata((4,)), tmp_path / "out", label="cell_type", labels=tmp_path / "t.csv")


def test_labels_keep_their_spelling(joined):
    assert joined(";", ["1,1", "1,10"], label="x0")["x0"].tolist() == ["1,1", "1,10"]


def positions(tmp_path, start, end):
    (tmp_path / "p.csv").write_text(f"gene_id;chrom;start;end\nENSG00000000000;1;{start};{end}\n")
    shards = convert(make_adata(genes=1), tmp_path / "out", gene_positions=tmp_path / "p.csv")
    return shards.var[["start", "end"]].iloc[0].tolist()


@pytest.mark.parametrize(
    ("start", "end"),
    [
        ("1.200345E+06", "1.3E+06"),
        ("1,200345E+06", "1,300000E+06"),
        ("1.200345000000000000e+06", "1.3e+06"),
        ("1.200345e6", "1300000"),
        ("1.200.345,00", "1,300,000.00"),
    ],
)
@pytest.mark.slow
def test_a_position_with_all_its_digits_is_a_number(tmp_path, start, end):
    assert positions(tmp_path, start, end) == [1200345, 1300000]


@pytest.mark.parametrize(
    ("start", "end"),
    [
        ("1.20E+06", "1.30E+06"),
        ("1200345", "1.3E+06"),
        ("1.200345E+06", "1.234568E+08"),
        ("1.200345E+06", "1.30E+06"),
        ("1.2003e+06", "1300000"),
    ],
)
def test_a_position_that_was_rounded_is_refused(tmp_path, start, end):
    with pytest.raises(InputError, match=r"row 1: .* lost its last digits"):
        positions(tmp_path, start, end)
