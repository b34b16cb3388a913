import logging

import numpy as np
import pytest
from aligner_outputs import run, save
from scipy import sparse

import shardify
from shardify import InputError, ShardifyWarning
from shardify._sources.cells.formats.mtx import MtxMatrix
from shardify._sources.discover import discover
from shardify._sources.options import ReadOptions

# Most filtered matrices here lack some of the run's 40 cells. One test checks that warning.
pytestmark = pytest.mark.filterwarnings(
    "error::shardify.ShardifyWarning", "ignore:Some barcodes have as many genes"
)


def taken(*inputs):
    return [len(source.obs()) for source in discover(inputs, ReadOptions()).sources]


@pytest.mark.parametrize(
    ("raw", "filtered"),
    [
        ("Gene/raw/matrix.mtx", "Gene/filtered/matrix.mtx"),
        ("GSM1_all_matrix.mtx", "GSM1_called_matrix.mtx"),
        ("sample.h5", "sample_filtered.h5"),
        ("one.h5", "two/matrix.mtx"),
        ("one/matrix.mtx", "two.h5ad"),
    ],
)
def test_a_raw_matrix_beside_its_filtered_one_is_left_out(tmp_path, caplog, raw, filtered):
    save(tmp_path / raw, run())
    save(tmp_path / filtered, run()[:40][::-1])
    with caplog.at_level(logging.INFO, "shardify"):
        assert taken(tmp_path) == [40]
    assert "Leaving out" in caplog.text


def test_inputs_named_one_by_one_convert_once_with_a_warning(tmp_path):
    inputs = [save(tmp_path / "a.h5", run()), save(tmp_path / "b.h5", run()[:40])]
    with pytest.warns(ShardifyWarning, match=r"Leaving out a\.h5"):
        shards = shardify.convert(inputs, tmp_path / "out", no_label=True)
    assert shards.obs["_source"].tolist() == ["b.h5"] * 40


def test_cell_ranger_multi_gives_each_sample_once(tmp_path):
    for name in ("{}.h5", "{}/matrix.mtx"):
        save(tmp_path / "multi/count" / name.format("raw_feature_bc_matrix"), run())
        for sample, rows in (("a", slice(0, 15)), ("b", slice(15, 35))):
            # With probes, the filtered matrix has fewer genes too.
            folder = tmp_path / "per_sample_outs" / sample
            save(folder / name.format("sample_filtered_feature_bc_matrix"), run()[rows, 50:])
    sources = discover([tmp_path], ReadOptions()).sources
    assert [(len(source.obs()), source.format) for source in sources] == [(15, "10x"), (20, "10x")]


@pytest.mark.parametrize("name", ["{}.h5", "{}/matrix.mtx"])
@pytest.mark.slow
def test_samples_that_share_only_barcodes_are_all_kept(tmp_path, name):
    for seed, rows in enumerate([300, 300, 40, 40, 30]):
        save(tmp_path / name.format(seed), run(seed)[:rows])
    assert taken(tmp_path) == [300, 300, 40, 40, 30]
    save(tmp_path / name.format(5), run(1)[:35])
    assert taken(tmp_path) == [300, 40, 40, 30, 35]


def test_a_raw_matrix_is_known_by_its_corrected_counts_too(tmp_path):
    corrected = run()[:40].copy()
    corrected.X.data -= np.random.default_rng(0).random(corrected.X.nnz) < 0.2
    save(tmp_path / "raw.h5", run())
    save(tmp_path / "cellbender_filtered.h5", corrected)
    assert taken(tmp_path) == [40]
    save(tmp_path / "called.h5", run()[:42])
    with pytest.warns(ShardifyWarning, match="seem to be in two inputs"):
        assert taken(tmp_path) == [42, 40]


@pytest.mark.parametrize("suffix", [".h5", ".h5ad"])
def test_an_input_with_many_further_cells_is_never_left_out(tmp_path, suffix):
    save(tmp_path / f"atlas{suffix}", run()[:40])
    save(tmp_path / f"subset{suffix}", run()[:10])
    with pytest.raises(InputError, match=r"holds all 10 cells of .*subset"):
        taken(tmp_path)


def test_equal_inputs_and_made_up_names_are_kept(tmp_path):
    numbered = run()
    numbered.obs_names = [f"cell{i}" for i in range(300)]
    inputs = {"a.h5": run()[:40], "b.h5": run()[:40], "c.h5ad": numbered, "d.h5ad": numbered[:40]}
    for name, data in inputs.items():
        save(tmp_path / name, data)
    with pytest.warns(ShardifyWarning, match="seem to be in two inputs.*b.h5 and a.h5"):
        assert taken(tmp_path) == [40, 40, 300, 40]


def test_leaving_out_an_anndata_file_is_a_warning(tmp_path):
    save(tmp_path / "one.h5ad", run())
    save(tmp_path / "two.h5ad", run()[:40])
    with pytest.warns(ShardifyWarning, match=r"Leaving out one\.h5ad"):
        assert taken(tmp_path) == [40]


def test_cells_that_only_the_raw_matrix_has_are_counted(tmp_path):
    save(tmp_path / "a.h5", run())
    save(tmp_path / "b.h5", run()[:30])
    with pytest.warns(ShardifyWarning, match=r"left out: '10 in a\.h5'"):
        assert taken(tmp_path) == [30]


@pytest.mark.parametrize(("larger", "smaller"), [(300, 10), (40, 30)])
def test_a_subset_never_takes_the_place_of_its_superset(tmp_path, larger, smaller):
    save(tmp_path / "a.h5", run()[:larger])
    save(tmp_path / "b.h5", run()[:smaller])
    with pytest.raises(InputError, match=f"holds all {smaller} cells"):
        taken(tmp_path)


def test_an_atlas_and_its_subset_can_be_named_together(tmp_path):
    inputs = [save(tmp_path / "a.h5ad", run()[:40]), save(tmp_path / "b.h5ad", run()[:10])]
    with pytest.warns(ShardifyWarning, match="seem to be in two inputs"):
        assert taken(*inputs) == [40, 10]


@pytest.mark.parametrize("store", [sparse.csr_matrix.tocsc, sparse.csr_matrix.toarray])
def test_the_layout_of_a_matrix_and_the_barcodes_suffix_do_not_matter(tmp_path, store):
    raw, filtered = run(), run()[:25].copy()
    raw.X, filtered.X = store(raw.X), store(filtered.X)
    filtered.obs_names = [name.removesuffix("-1") for name in filtered.obs_names]
    save(tmp_path / "a.h5ad", raw)
    save(tmp_path / "b.h5ad", filtered)
    with pytest.warns(ShardifyWarning, match="Leaving out"):
        assert taken(tmp_path) == [25]


def test_a_file_saved_by_scanpy_is_matched_by_its_gene_ids(tmp_path):
    filtered = run()[:40].copy()
    filtered.var["gene_ids"] = filtered.var_names
    filtered.var_names = [f"SYMBOL{i}" for i in range(400)]
    save(tmp_path / "a.h5", run())
    save(tmp_path / "b.h5ad", filtered)
    assert taken(tmp_path) == [40]


@pytest.mark.slow
def test_no_matrix_is_read_once_for_each_other_input(tmp_path, monkeypatch):
    for seed in range(8):
        save(tmp_path / f"{seed}/raw/matrix.mtx", run(seed))
        save(tmp_path / f"{seed}/filtered/matrix.mtx", run(seed)[: 30 + seed])
    passes, entries = [], MtxMatrix.entries
    monkeypatch.setattr(MtxMatrix, "entries", lambda *args: passes.append(1) or entries(*args))
    assert taken(tmp_path) == list(range(30, 38))
    assert len(passes) <= 4 * 16
