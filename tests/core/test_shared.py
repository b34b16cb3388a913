import os
import sys
import tempfile

import numpy as np
import pytest

from shardify._core import shared
from shardify._core.locks import try_to_lock
from shardify._core.shared import MIN_BYTES, node_shared

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="sharing needs file locks")

VALUES = np.arange(MIN_BYTES, dtype=np.int32)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return tmp_path / f"shardify-tables-{os.getuid()}"


def tables(folder):
    return [path for path in folder.iterdir() if path.name != "lock"]


def test_equal_arrays_share_one_file_which_goes_with_the_first(folder):
    first, second = node_shared(VALUES), node_shared(VALUES.copy())
    (path,) = tables(folder)
    with path.open("r+b") as file:  # A change to the file shows that both are mapped from it.
        file.write(b"\7")
    assert first[0] == second[0] == 7 and not first.flags.writeable
    del first
    assert tables(folder) == []
    assert np.array_equal(second[1:], VALUES[1:])


def test_a_file_in_use_stays_and_one_that_a_kill_left_goes(folder):
    first = node_shared(VALUES)
    (folder / "abandoned").write_bytes(b"half a table")
    second = node_shared(VALUES + 1)
    assert sorted(path.read_bytes() for path in tables(folder)) == [bytes(first), bytes(second)]


def test_an_altered_file_is_not_used(folder):
    first = node_shared(VALUES)
    with tables(folder)[0].open("r+b") as file:
        file.write(b"\7")
    assert first[0] == 7
    assert np.array_equal(node_shared(VALUES), VALUES)


def test_without_a_private_folder_the_process_keeps_its_copy(folder, caplog):
    folder.mkdir()
    folder.chmod(0o777)
    with caplog.at_level("INFO", "shardify"):
        assert node_shared(VALUES) is VALUES
    assert "set TMPDIR" in caplog.text
    assert tables(folder) == []


def test_a_stopped_process_that_holds_the_lock_does_not_stop_the_others(folder, monkeypatch):
    monkeypatch.setattr(shared, "_LOCK_SECONDS", 0.01)
    folder.mkdir(0o700)
    with (folder / "lock").open("wb") as lock:
        assert try_to_lock(lock)
        assert node_shared(VALUES) is VALUES
    assert node_shared(VALUES) is not VALUES
