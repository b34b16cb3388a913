import gzip
import random

import pytest

from shardify import InputError, ShardifyWarning
from shardify._tables.text import read_lines, read_text

TEXT = "naïve T\n\nB cell\n"


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
)
def test_text_is_the_same_however_it_was_saved(tmp_path, encoding, end, pack):
    path = tmp_path / "a"
    path.write_bytes(pack(TEXT.replace("\n", end).encode(encoding)))
    assert read_text(path) == TEXT
    assert list(read_lines(path)) == ["naïve T", "", "B cell"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-le", "utf-16-be"])
def test_symbols_are_never_taken_for_another_encoding(tmp_path, encoding):
    rng = random.Random(0)
    for _ in range(100):
        text = "a,b\n" + "".join(rng.choices("a,#|\n→≥µ²γ⁺é“\u200b😊", k=rng.randrange(8)))
        (tmp_path / "a").write_bytes(text.encode(encoding))
        assert read_text(tmp_path / "a") == text


def test_windows_1252_is_read_with_a_warning_even_when_it_shows_late(tmp_path):
    text = "gene\n" * 300_000 + TEXT
    (tmp_path / "a").write_bytes(text.encode("cp1252"))
    with pytest.warns(ShardifyWarning, match="Windows-1252: near line 300001"):
        assert read_text(tmp_path / "a") == text


@pytest.mark.parametrize("last", ["é\r\n", "\r\n"])
def test_a_letter_or_a_line_end_may_straddle_two_chunks(tmp_path, last):
    first = "a" * (2**20 - 1)
    (tmp_path / "a").write_bytes(f"{first}{last}b".encode())
    assert list(read_lines(tmp_path / "a")) == [first + last.strip(), "b"]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"PK\x03\x04abc", "Excel workbook"),
        (b"alpha\nbe\0ta\n", "line 2 holds a zero byte"),
        ("é\n".encode() + "é\n".encode("cp1252"), "line 2.*mixes encodings"),
        (gzip.compress(TEXT.encode())[:-5], "damaged gzip"),
        (TEXT.encode("utf-16")[:-1], "cut short"),
    ],
)
def test_what_is_not_whole_text_is_refused_with_its_cause(tmp_path, data, cause):
    (tmp_path / "a").write_bytes(data)
    with pytest.raises(InputError, match=cause):
        read_text(tmp_path / "a")
