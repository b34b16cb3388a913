import re
import warnings

import pytest
from aligner_outputs import run, save
from cell_inputs import counts, written

import shardify


def droplet_warnings(path, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        shardify.preview(path, no_label=True, **options)
    return [str(one.message) for one in caught if "empty droplets" in str(one.message)]


@pytest.mark.parametrize("name", ["raw.h5", "raw.h5ad", "raw/matrix.mtx"])
@pytest.mark.slow
def test_a_raw_matrix_gets_a_warning_until_a_filter_is_given(tmp_path, name):
    path = save(tmp_path / name, run())
    (message,) = droplet_warnings(path)
    assert re.search(r"--min-genes \d+$", message)
    assert droplet_warnings(path, min_genes=4) == droplet_warnings(path, min_counts=10) == []


def test_the_advised_filter_keeps_the_cells(tmp_path):
    path = save(tmp_path / "raw.h5", run(genes=2000))
    advised = int(droplet_warnings(path)[0].split()[-1])
    shards = shardify.convert(path, tmp_path / "out", no_label=True, min_genes=advised)
    assert len(shards.obs) == 40


@pytest.mark.parametrize(("genes", "density"), [(30_000, 0.0005), (300, 0.01), (4, 0.4)])
@pytest.mark.slow
def test_shallow_cells_and_small_panels_get_none(tmp_path, genes, density):
    assert droplet_warnings(written(tmp_path / "a.h5ad", counts(100, genes, density=density))) == []


def test_real_files(shared_data):
    assert droplet_warnings(shared_data / "other/visium_raw_probes.h5")
    assert not droplet_warnings(shared_data / "other/10x_v3_filtered_feature_bc_matrix.h5")
