import contextlib
import csv

import numpy as np
import pandas as pd
import pytest
from other_inputs import mutations

from shardify import InputError
from shardify._tables.user_tables import find_column, read_table

PLAIN = 'cell,label\nc1,"naïve, CD4"\nc2,NA\nc3,None\nc4,01\nc5,1\nc6,\n'
ROWS = [["c1", "naïve, CD4"], ["c2", "NA"], ["c3", "None"], ["c4", "01"], ["c5", "1"], ["c6", None]]


def separated(mark):
    return PLAIN.replace(",", mark).replace(f"{mark} CD4", ", CD4")


SAVED = {
    "plain": PLAIN,
    "tabs": separated("\t").replace('"', ""),
    "semicolons": separated(";").replace('"', ""),
    "bars": separated("|"),
    "spaces": separated("   "),
    "stray spaces": separated(" , ").replace("\n", " \n "),
    "declared": "sep=:\n" + separated(":"),
    "capitals": PLAIN.replace("cell,label", "CELL,Label"),
    "blank rows": "\n" + PLAIN.replace("\n", "\n\n,\n"),
    "title": "Labels of May\n" + PLAIN,
    "padded title": "Labels of May,\n,\n" + PLAIN,
    "full title": "Exported,2024-05-01\n" + PLAIN,
    "comments": "# made by a script, v2\n# on Monday\n" + PLAIN,
    "trailing separators": PLAIN.replace("\n", ",\n"),
    "leading separators": "," + PLAIN.replace("\n", "\n,"),
    "dropped blanks": PLAIN.replace("c6,", "c6"),
    "joined with cat": PLAIN.replace("c4", "\ufeffcell,label\nc4"),
    "decomposed": PLAIN.replace("ï", "i\u0308").replace(" CD4", "\xa0CD4"),
    "fenced": f"```csv\n{PLAIN}```\n",
}


@pytest.fixture
def read(tmp_path):
    def read(text, **options):
        (tmp_path / "t.csv").write_bytes(text.encode() if isinstance(text, str) else text)
        return read_table(tmp_path / "t.csv", **options)

    return read


def cells(frame):
    return [[None if pd.isna(cell) else cell for cell in row] for row in frame.to_numpy(object)]


@pytest.mark.parametrize("way", SAVED)
def test_a_table_is_the_same_however_it_was_saved(read, way):
    frame = read(SAVED[way], expect=("cell", "label"))
    assert [name.lower() for name in frame] == ["cell", "label"]
    assert cells(frame) == ROWS


@pytest.mark.parametrize("way", ["plain", "tabs", "title", "padded title", "comments"])
def test_a_header_is_found_without_knowing_its_names(read, way):
    assert cells(read(SAVED[way], header=True)) == ROWS


@pytest.mark.parametrize(
    ("written", "value"),
    [('"CD4" T', '"CD4" T'), ('5" disk', '5" disk'), (' "a\n""b"" , c" ', 'a\n"b" , c')],
)
def test_quotes_inside_a_value_are_kept(read, written, value):
    frame = read(f'cell,label\n"c1",{written}\nc2,x\n', header=True)
    assert cells(frame) == [["c1", value], ["c2", "x"]]


def test_data_that_holds_an_expected_name_is_not_a_header(read):
    frame = read("a,\nb,x\nc,label\n", expect=("cell", "label"))
    assert list(frame) == [0, 1]
    assert cells(frame) == [["a", None], ["b", "x"], ["c", "label"]]


def test_one_column_keeps_its_spaces(read):
    frame = read("My report\n\nlabel\n" + "T cell\n" * 30, expect=("label",))
    assert frame["label"].tolist() == ["T cell"] * 30


@pytest.mark.parametrize("header", ['"","a","b"', '"a","b"'])
def test_row_names_from_pandas_and_r_are_a_column(read, header):
    frame = read(f'{header}\n"r1",1,2\n"r2",3,4\n', header=True)
    assert frame.to_dict("list") == {"column 1": ["r1", "r2"], "a": ["1", "3"], "b": ["2", "4"]}


def test_parquet_keeps_its_types_and_its_index(tmp_path):
    pd.DataFrame({"n": [1, 2]}, index=["a", "b"]).to_parquet(tmp_path / "t")
    assert read_table(tmp_path / "t").to_dict("list") == {"column 1": ["a", "b"], "n": [1, 2]}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("cell,label\na,b\nc,T cell, naive\ne,f\n", "line 3 has 3 values"),
        ('cell,label\na,b\nc,"d\ne,f\n', "line 3: a quote"),
        ("cell,label\n" + "a,b\n" * 500 + 'c,"d\ne,f\n', "line 502: a quote"),
        ("a;1,5\nb;2,5\n", "could be ',' or ';'"),
        ("cell,label,label\na,b,c\n", "line 1: the header repeats 'label'"),
        (" \n\n", "is empty"),
        (",,\n,,\n", "is empty"),
        (b"PAR1\x15abc", "damaged parquet"),
    ],
)
def test_an_unclear_table_is_refused_with_the_line_and_the_cause(read, text, cause):
    with pytest.raises(InputError, match=cause):
        read(text, expect=("cell", "label"))


@pytest.mark.parametrize("seed", range(24))
def test_whatever_the_csv_module_writes_is_read_back(tmp_path, seed):
    rng = np.random.default_rng(seed)
    letters = list("ab,;\t\"'\n é|")
    rows = [[f"x{''.join(rng.choice(letters, 4))}x" for _ in range(3)] for _ in range(20)]
    # A trailing separator on one row makes pyarrow refuse the table, so the csv module reads it.
    written = [["a", "b", "c"], *rows[:-1], rows[-1] + [""] * (seed % 2)]
    with (tmp_path / "t").open("w", newline="", encoding="utf-8") as file:
        quoting = csv.QUOTE_ALL if seed % 4 < 2 else csv.QUOTE_MINIMAL
        csv.writer(file, delimiter=",;\t"[seed % 3], quoting=quoting).writerows(written)
    assert cells(read_table(tmp_path / "t", expect="abc")) == rows


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::shardify.ShardifyWarning")
@pytest.mark.parametrize("header", [None, True, False])
def test_damaged_tables_give_a_table_or_a_clear_error(read, header):
    frames = []
    for way in ("plain", "stray spaces", "declared", "padded title"):
        for data in mutations(SAVED[way].encode(), 40, b',;\t"\n\r #|a\xff\0'):
            with contextlib.suppress(InputError):
                frames.append(read(data, expect=("cell", "label"), header=header))
    assert len(frames) > 40
    assert all(frame.columns.is_unique for frame in frames)


def test_columns_are_found_whatever_their_case_and_punctuation():
    frame = pd.DataFrame(columns=["Gene ID", "name", "Name", "cell-type", "Cell Type"])
    assert find_column(frame, ["id", "gene_id"], "t.csv") == "Gene ID"
    assert find_column(frame, ["name"], "t.csv") == "name"
    assert find_column(frame, ["start"], "t.csv", required=False) is None
    with pytest.raises(InputError, match="could each be 'cell_type'"):
        find_column(frame, ["cell_type"], "t.csv")
    with pytest.raises(
        InputError, match=r"t\.csv has no column 'gene_ix'\. Did you mean 'Gene ID'"
    ):
        find_column(frame, ["gene_ix"], "t.csv")
