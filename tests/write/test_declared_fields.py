"""What is stored follows what each source declares, whatever the other sources do."""

import tarfile

import numpy as np
import pandas as pd
import pytest
from other_inputs import write_files

from shardify import Field, InputError, ShardifyWarning, Source, convert


def test_each_file_keeps_its_extension_among_inputs_with_others(tmp_path):
    names = ["a/cat/0.jpg", "b/cat/1.png", "c/cat/2.gif"]
    write_files(tmp_path, names)
    convert([tmp_path / "a", tmp_path / "b"], tmp_path / "out", quiet=True)
    stored = {}
    for url in convert(tmp_path / "c", tmp_path / "out", append=True, quiet=True).urls():
        with tarfile.open(url) as tar:
            stored |= {tar.extractfile(member).read(): member.name[-4:] for member in tar}
    assert [stored[name.encode()] for name in names] == [".jpg", ".png", ".gif"]


class Misspelled(Source):
    name = "misspelled"

    def fields(self):
        return [Field("signal", "array", "float64", (1,), optional=True)]

    def obs(self):
        return pd.DataFrame(index=["a"])

    def read(self, start, stop, workspace):
        yield {"singal": np.ones((1, 1))}


def test_a_field_that_is_read_but_not_declared_gets_a_warning(tmp_path):
    with pytest.warns(ShardifyWarning, match="'singal'"):
        convert(Misspelled(), tmp_path, no_label=True, quiet=True)


@pytest.mark.parametrize("encoding", ["plain", "packed"])
def test_fields_with_one_extension_are_kept_apart(tmp_path, encoding):
    names = {"left": "jpg", "right": "jpg", "top": "JPG", "odd": "right.jpg"}
    sample = {name: (extension, name.encode()) for name, extension in names.items()}
    shards = convert([sample], tmp_path, no_label=True, encoding=encoding, quiet=True)
    assert {name: shards[0][name] for name in names} == {name: name.encode() for name in names}


def test_an_append_cannot_take_a_stored_fields_extension(tmp_path):
    convert([{"a": ("png", b"1"), "b": ("jpg", b"2")}], tmp_path, no_label=True, quiet=True)
    with pytest.raises(InputError, match="field 'b'"):
        convert([{"a": ("jpg", b"3")}], tmp_path, append=True, quiet=True)
    shards = convert([{"c": ("jpg", b"4")}], tmp_path, append=True, quiet=True)
    assert [(shards[row]["b"], shards[row]["c"]) for row in (0, 1)] == [(b"2", None), (None, b"4")]
