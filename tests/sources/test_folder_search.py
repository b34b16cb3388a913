"""What a search passes over is said, and cells are never taken for samples of bytes."""

import logging
import os
import tarfile

import numpy as np
import pytest
from aligner_outputs import run, save
from cell_inputs import written

from shardify import InputError, ShardifyWarning
from shardify._sources.discover import discover
from shardify._sources.options import ReadOptions

pytestmark = pytest.mark.filterwarnings("error::shardify.ShardifyWarning")


def names(*inputs, **options):
    return [source.name for source in discover(inputs, ReadOptions(**options)).sources]


def touch(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("gene,c1\nCD4,1\n")
    return path


@pytest.mark.parametrize(
    "name",
    [
        *("b.loom", "x/b.H5MU", "b.rds.gz", "b_counts.csv.gz", "GSE1_RAW.tar", "b.h5ad.bz2"),
        *("Velocyto/spliced.mtx", "b_barcodes.tsv", "b.zip", "damaged.h5"),
    ],
)
def test_data_that_is_passed_over_gets_a_warning(tmp_path, name):
    written(tmp_path / "a.h5ad")
    touch(tmp_path / name)
    with pytest.warns(ShardifyWarning, match=f"Passing over .*{name}"):
        assert names(tmp_path) == ["a.h5ad"]


def test_tables_get_a_note_and_parts_of_inputs_and_earlier_outputs_nothing(tmp_path, caplog):
    save(tmp_path / "run/matrix.mtx", run())
    for name in ("cells.parquet", "README.md", "out/.shardify/job", "out/train/0.tar"):
        touch(tmp_path / name)
    with caplog.at_level(logging.INFO, "shardify"):
        assert names(tmp_path) == ["run"]
    (said,) = [message for message in caplog.messages if "Passing over" in message]
    assert said.endswith(": 'cells.parquet'.")


def test_a_search_for_other_formats_says_what_it_passes_over(tmp_path):
    np.savez(tmp_path / "0.npz", signal=np.ones((4, 2)))
    touch(tmp_path / "more.zip")
    with pytest.warns(ShardifyWarning, match=r"more\.zip"):
        assert names(tmp_path) == ["0.npz"]


def test_a_file_that_two_searches_find_is_refused(tmp_path):
    (tmp_path / "sub").mkdir()
    np.savez(tmp_path / "sub/0.npz", signal=np.ones((4, 2)))
    with pytest.raises(InputError, match="is given twice"):
        names(tmp_path, tmp_path / "sub")


@pytest.mark.parametrize("pattern", ["", "*/*.h5ad", "*/a.h5ad", "**/*.h5ad"])
def test_a_broken_link_gets_a_warning(tmp_path, pattern):
    written(tmp_path / "donor1/a.h5ad")
    (tmp_path / "donor2").symlink_to(tmp_path / "unmounted")
    with pytest.warns(ShardifyWarning, match="cannot be reached.*donor2"):
        assert names(tmp_path / pattern) == ["a.h5ad"]


@pytest.mark.parametrize("pattern", ["*/*.h5ad", "*/a.h5ad", "**/*.h5ad"])
def test_a_pattern_does_not_skip_a_folder_that_it_may_not_read(tmp_path, monkeypatch, pattern):
    written(tmp_path / "donor1/a.h5ad")
    (tmp_path / "donor2").mkdir()
    # Permissions do not bind root, as whom tests may run.
    monkeypatch.setattr(os, "access", lambda path, mode: path.name != "donor2")
    with pytest.raises(InputError, match=r"donor2 cannot be searched.*permission denied"):
        names(tmp_path / pattern)


@pytest.mark.parametrize("name", ["GSM1_a.rds", "GSM1_a.txt.gz"])
def test_an_archive_of_unreadable_cells_is_not_taken_for_bytes(tmp_path, name):
    (folder := tmp_path / "in").mkdir()
    with tarfile.open(folder / "GSE1_RAW.tar", "w") as archive:
        archive.add(touch(tmp_path / name), name)
    for path in (folder, folder / "GSE1_RAW.tar"):
        with pytest.raises(InputError, match="--from webdataset"):
            names(path)
    assert names(folder, from_="webdataset") == ["GSE1_RAW.tar"]


@pytest.mark.parametrize("name", ["a.rds", "a.h5seurat"])
def test_matrices_in_other_formats_are_not_taken_for_bytes(tmp_path, name):
    path = touch(tmp_path / "sample" / name)
    for given in (path, path.parent, tmp_path):
        with pytest.raises(InputError, match="shardify cannot read"):
            names(given)
    assert len(names(tmp_path, from_="files")) == 1
