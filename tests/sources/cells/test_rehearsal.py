import subprocess
import sys

import h5py
import pytest
from cell_inputs import written

SCRIPT = """
import sys
from shardify._schema.options import ReadOptions
from shardify._sources.cells import rehearsal
from shardify._sources.discover import discover
rehearsal.SECONDS = 0.3
problems = []
found = discover(sys.argv[1:], ReadOptions(), problems=problems)
print(*problems, *(source.name for source in found.sources), sep="\\n")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the guard needs a safe fork")
def test_damage_that_hangs_or_crashes_hdf5_is_an_error_that_names_the_file(tmp_path):
    path = written(tmp_path / "whole.h5ad")
    content = path.read_bytes()
    heap = content.index(b"GCOL")
    (tmp_path / "heap.h5ad").write_bytes(content[: heap + 16] + bytes(64) + content[heap + 80 :])
    with h5py.File(path) as file:
        header = h5py.h5o.get_info(file["obs/_index"].id).addr
    kind = content.index(b"\x19\x01\x01\x00", header) + 1
    (tmp_path / "type.h5ad").write_bytes(content[:kind] + b"\xf8" + content[kind + 1 :])
    output = subprocess.check_output([sys.executable, "-c", SCRIPT, tmp_path], text=True)
    first, second, left = output.splitlines()
    assert first.startswith(str(tmp_path / "heap.h5ad"))
    assert second.startswith(str(tmp_path / "type.h5ad"))
    assert left == "whole.h5ad"
