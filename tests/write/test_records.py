import pytest

from shardify import InputError, convert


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
