"""The parsers of users' text, called directly.

These tests try hundreds of inputs, which would take too long as conversions, or check what no
conversion shows. A test of one file or one expression goes through the public interface.
"""

import contextlib
import csv
import random
import warnings

import numpy as np
import pandas as pd
import pytest
from other_inputs import mutations
from text_inputs import ANNOTATIONS, CHILD_PARENT_TABLE, OBO, OBS, SAVED, A, B

from shardify import Encoder, InputError, ShardifyWarning
from shardify._resolve.genes.annotations import read_annotation
from shardify._resolve.genes.lists import read_gene_list
from shardify._resolve.ontology.obo import read_hierarchy
from shardify._tables.expressions import Expression
from shardify._tables.user_tables import find_column, read_table


def rows(text, frame=OBS, encoders=None):
    result = Expression(text).evaluate(frame, encoders)
    assert result.dtype == bool and result.shape == (len(frame),)
    return np.flatnonzero(result).tolist()


def test_a_word_that_is_no_column_may_be_a_value_without_its_quotes():
    with pytest.raises(InputError, match=r"no obs column.*put it in quotes"):
        rows("assay == smart")


def test_columns_are_listed_once_in_order():
    assert Expression("b > 1 and `a``s` in [1] or b < c").columns == ("b", "a`s", "c")


@pytest.mark.filterwarnings("error")
def test_an_id_stands_for_every_name_that_has_it():
    frame = pd.DataFrame({"type": ["B cell", "T cell", "b cell"]})
    encoder = Encoder(tuple(frame["type"]), ids=("CL:0000236", None, "CL:0000236"))
    assert rows("type == 'CL_0000236'", frame, {"type": encoder}) == [0, 2]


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


@pytest.fixture
def read(tmp_path):
    def read(text, **options):
        (tmp_path / "t.csv").write_bytes(text.encode() if isinstance(text, str) else text)
        return read_table(tmp_path / "t.csv", **options)

    return read


def cells(frame):
    return [[None if pd.isna(cell) else cell for cell in row] for row in frame.to_numpy(object)]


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


@pytest.mark.slow
@pytest.mark.parametrize("original", [OBO, CHILD_PARENT_TABLE], ids=["obo", "table"])
@pytest.mark.filterwarnings("ignore::shardify.ShardifyWarning")
def test_a_mangled_hierarchy_is_read_or_refused(original, tmp_path):
    rng = random.Random(0)
    noise = [bytes([byte]) for byte in b'\0\xff\n\t ,;:"\\!{}[]='] + [b"[Term]\n", b"is_a: X:2\n"]
    path, outcomes = tmp_path / "terms", set()
    for _ in range(400):
        content = original.encode()
        for _ in range(rng.randint(1, 5)):
            at = rng.randrange(len(content) + 1)
            content = content[:at] + rng.choice(noise) + content[at + rng.choice([0, 1, 9, 99]) :]
        path.write_bytes(content)
        try:
            outcomes.add(bool(read_hierarchy(str(path)).terms))
        except InputError as error:
            assert "terms" in str(error)
            outcomes.add(None)
    assert outcomes == {True, None}


def damaged(data, rng):
    pieces = [
        b"\t",
        b"\n",
        b",",
        b";",
        b'"',
        b"-",
        b"#",
        b"=",
        b"{",
        b"\0",
        b"\xff",
        b"9" * 30,
        b"",
    ]
    for _ in range(rng.randint(1, 5)):
        at, other = rng.randrange(len(data) + 1), rng.randrange(len(data) + 1)
        piece = rng.choice([*pieces, data[other : other + 30], rng.randbytes(1)])
        data = data[:at] + piece + data[at + rng.choice([0, 1, 5, 40, 999]) :]
    return data


@pytest.mark.filterwarnings("ignore::shardify.ShardifyWarning")
@pytest.mark.parametrize("form", [*ANNOTATIONS, "JSON"])
@pytest.mark.slow
def test_a_damaged_gene_file_is_read_soundly_or_refused_by_name(tmp_path, form):
    rng, path = random.Random(form), str(tmp_path / "genes")
    text = ANNOTATIONS.get(form, f'{{"{A}": 0, "{B}": 1}}')
    for _ in range(30):
        (tmp_path / "genes").write_bytes(damaged(text.encode(), rng))
        try:
            loci = read_annotation(path)[["id", "chromosome", "start", "end", "strand"]]
            for name, chromosome, start, end, strand in loci.itertuples(index=False):
                assert name and chromosome and strand in ("+", "-", "")
                assert start >= 0 and (end >= start or end == -1)
        except InputError as error:
            assert path in str(error)
        try:
            ids = read_gene_list(path)[0].ids
            assert all(ids) and len(set(ids)) == len(ids)
        except InputError as error:
            assert path in str(error)
