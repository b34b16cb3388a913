"""Everything that names the input formats follows from the registry."""

import re

import h5py
import numpy as np
import pandas as pd
import pytest
from builders import ROOT, run_cli

from shardify import InputError, convert, preview
from shardify._sources import registry
from shardify._sources.cells.containers import FileContainer, X, text_index
from shardify._sources.cells.hdf5_arrays import open_with_arrays
from shardify._sources.cells.matrices import DenseMatrix


def test_the_docs_list_every_format_in_order_with_its_options():
    section = (ROOT / "docs/inputs.md").read_text().partition("## Formats")[2].partition("\n## ")[0]
    rows = re.findall(r"^\| `(\w+)` \|[^|]*\|([^|]*)\|", section, re.MULTILINE)
    documented = [
        (name, tuple(flag.replace("-", "_") for flag in re.findall(r"`--([\w-]+)`", flags)))
        for name, flags in rows
    ]
    assert documented == [(name, entry.options) for name, entry in registry.FORMATS.items()]


@pytest.mark.parametrize("entry", registry.FORMATS.values(), ids=registry.FORMATS)
def test_every_entry_has_a_reader_and_is_offered_to_the_user(entry):
    if isinstance(entry, registry.CellFormat):
        assert issubclass(entry.reader, FileContainer)
    else:
        assert {"SOURCES", "recognises", "open_sources"} <= set(vars(entry.reader))
    assert entry.name in run_cli("--help").out
    with pytest.raises(InputError, match=f"--from must be .*{entry.name}"):
        preview("any", from_="unknown")


class ToyFile(FileContainer):
    def __init__(self, path, stack):
        self._root, self._array = open_with_arrays(path, stack)

    @staticmethod
    def recognises(file):
        return "toy" in file

    def matrix(self, key):
        return DenseMatrix(X, self._array(self._root["toy"]))

    def obs(self, key):
        return pd.DataFrame(index=text_index(self._root["cells"][...]))

    def var(self, key):
        return pd.DataFrame(index=["CD4", "CD8A"])


def test_a_new_format_of_cells_needs_only_an_entry_and_a_container(tmp_path, monkeypatch):
    entry = registry.CellFormat("toy", suffixes=(".toy",), shared_suffixes=(".h5",), hdf5=True)
    monkeypatch.setattr(registry, "ToyFile", ToyFile, raising=False)
    object.__setattr__(entry, "location", "registry:ToyFile")
    monkeypatch.setitem(registry.CELL_FORMATS, "toy", entry)
    (tmp_path / "in").mkdir()
    for number, name in enumerate(["by name.toy", "by content.h5"]):
        with h5py.File(tmp_path / "in" / name, "w") as file:
            file["toy"], file["cells"] = np.full((3, 2), number + 1), np.arange(3) + 3 * number
    shards = convert(tmp_path / "in", tmp_path / "out", label="_source")
    assert list(shards.classes) == ["by content.h5", "by name.toy"]
    assert shards.obs["_total_counts"].tolist() == [4, 4, 4, 2, 2, 2]
    assert len(convert(tmp_path / "in/by name.toy", tmp_path / "one", no_label=True)) == 3
