"""Tables as people save them, given as `labels=`."""

import pandas as pd
import pytest
from obs_sources import Rows, findings
from text_inputs import SAVED

from shardify import InputError, convert

ROWS = [["c1", "naïve, CD4"], ["c2", "NA"], ["c3", "None"], ["c4", "01"], ["c5", "1"], ["c6", None]]
NAMES = [name for name, _ in ROWS]


@pytest.fixture
def joined(tmp_path):
    """Join a table to samples of these names. Return the columns that it adds, by sample."""

    def joined(text, names=NAMES):
        (path := tmp_path / "t.csv").write_bytes(text.encode() if isinstance(text, str) else text)
        source = Rows(pd.DataFrame(index=list(names)))
        shards = convert(source, tmp_path / "out", labels=path, no_label=True, quiet=True, jobs=1)
        assert findings(shards)["joined_labels"]["unused_rows"] == 0
        return shards.obs.filter(regex="^[^_]")

    return joined


def rows_of(obs):
    return [[None if pd.isna(value) else value for value in row] for row in obs.itertuples()]


@pytest.mark.parametrize("way", SAVED)
@pytest.mark.slow
def test_a_table_is_the_same_however_it_was_saved(joined, way):
    obs = joined(SAVED[way])
    assert [name.lower() for name in obs] == ["label"]
    assert rows_of(obs) == ROWS


@pytest.mark.parametrize("way", ["plain", "tabs", "title", "padded title", "comments"])
def test_a_header_is_found_without_knowing_its_names(joined, way):
    text = SAVED[way].replace("cell", "who").replace("label", "what")
    assert rows_of(joined(text)) == ROWS


@pytest.mark.parametrize(
    ("written", "value"),
    [('"CD4" T', '"CD4" T'), ('5" disk', '5" disk'), (' "a\n""b"" , c" ', 'a\n"b" , c')],
)
def test_quotes_inside_a_value_are_kept(joined, written, value):
    obs = joined(f'cell,label\n"c1",{written}\nc2,x\n', ["c1", "c2"])
    assert rows_of(obs) == [["c1", value], ["c2", "x"]]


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
def test_an_unclear_table_is_refused_with_the_line_and_the_cause(joined, text, cause):
    with pytest.raises(InputError, match=cause):
        joined(text)
