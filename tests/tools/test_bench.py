import importlib
import json
import subprocess
import sys
from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
import torch
from builders import make_adata

TOOLS = Path(__file__).resolve().parents[2] / "tools"


@pytest.fixture
def part(monkeypatch):
    monkeypatch.syspath_prepend(TOOLS)
    return lambda name: importlib.import_module(f"benchmark.{name}")


@pytest.mark.slow
def test_shardify_alone_is_measured_and_compared_with_saved_figures_of_a_peer(tmp_path, part):
    saved = tmp_path / "results-1000.json"

    def bench(*options):
        command = [sys.executable, TOOLS / "bench.py", "--work", tmp_path, "--cells", "1000"]
        command += ["--generator", TOOLS / "atlas.py", "--inputs", "synthetic", *options]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    bench("--only", "genes", "--no-peers", "--repeats", "1")
    (run,) = json.loads(saved.read_text())["trials"]["synthetic / genes / shardify, packed"]["runs"]
    assert run["samples"] % 1000 == 0 and run["whole"]
    assert not (tmp_path / "environments").exists()

    peer = {"rate": run["rate"] / 11}
    part("results").Results(saved).add("synthetic", "genes", "annbatch, random", {}, peer)
    table = bench("--report", "--chart", tmp_path / "chart.svg")
    assert "| **packed over the best peer: ≥ 10×** | 11.00× met † |" in table
    assert "annbatch, random" in (tmp_path / "chart.svg").read_text()


def test_a_goal_is_judged_on_medians_against_the_best_peer(tmp_path, part):
    results = part("results").Results(tmp_path / "results.json")
    results.use_input("real", "some cells")
    rates = {
        "shardify, packed": (100, 390, 9000),
        "annbatch, random": (50,),
        "scDataset, block shuffling": (100,),
    }
    for who, runs in rates.items():
        for rate in runs:
            results.add("real", "natural", who, {}, {"rate": rate})

    table = part("table").report(results)
    assert "| shardify, packed | 390 (100–9,000) |" in table
    assert "| **packed over the best peer: ≥ 8×** | 3.90× **missed** |" in table


def test_cores_filters_and_the_gil_have_rows_for_whichever_inputs_have_figures(tmp_path, part):
    results = part("results").Results(tmp_path / "results.json")
    for name in ("real", "screen"):
        results.use_input(name, "some cells")
    rates = {"balanced": 200, "filters, where": 110, "cores, 1": 100, "cores, 2": 190}
    for row, rate in (rates | {"cores, 12": 900}).items():
        results.add("screen", row, "shardify, packed", {}, {"rate": rate})
    results.add("real", "gil, sets", "shardify, packed", {}, {"gil": 0.08})

    table = part("table").report(results)
    assert "| 2 cores |  | 190 |\n|  | 12 cores |  | 900, 9.00× one core |" in table
    assert "| **two cores over one: ≥ 1.85×** |  | 1.90× met |" in table
    assert "stored classes: ≥ 60%** |  | 55.0% **missed** |" in table
    assert "| **sets: < 10%** | 8.0% met |  |" in table


@pytest.mark.parametrize("counts", [[1], [1, 2], [1, 2, 4, 6], [1, 2, 4, 8, 16]])
def test_threads_double_up_to_all_cores(part, counts):
    assert part("trials").core_counts(counts[-1]) == counts


def test_quality_tells_a_shuffled_epoch_from_a_sorted_and_a_repetitive_one(part):
    score = part("quality").score
    rows = np.arange(2560)
    labels, donors = rows % 2, rows // 256

    def of(order):
        return score(np.split(order, 10), labels, donors, balanced=True)

    assert of(rows) == {"entropy": 0, "class_error": 0, "missed": 0}
    assert of(np.random.default_rng(1).permutation(rows))["entropy"] == pytest.approx(1, abs=0.01)
    evens = of(np.tile(rows[::2], 2))
    assert (evens["class_error"], evens["missed"]) == (128, 0.5)


@pytest.mark.slow
def test_the_peers_collators_give_what_scanpy_and_a_sort_give(part, shared_data):
    adata = ad.read_h5ad(shared_data / "h5ad" / "scp1884.h5ad")[:50].copy()
    outputs, x = part("loaders.outputs"), adata.X.copy()

    genes, values, mask = outputs.tokens(x)
    assert np.array_equal(values, -np.sort(-x.toarray())[:, :1000])
    assert np.array_equal(np.take_along_axis(x.toarray(), genes, 1)[mask], values[mask])

    columns = np.arange(0, adata.n_vars, 9)
    sc.pp.normalize_total(adata, target_sum=1e4)
    sc.pp.log1p(adata)
    np.testing.assert_allclose(outputs.normalised(x, columns), adata.X[:, columns].toarray(), 1e-5)
    on_device = part("training").normalised(torch.tensor(x.toarray()), torch.tensor(columns))
    np.testing.assert_allclose(on_device, adata.X[:, columns].toarray(), 1e-5)


@pytest.mark.slow
def test_a_screens_plates_become_one_input_with_the_usual_columns(tmp_path, part):
    cells = make_adata()
    lines, plates = np.arange(len(cells)) % 3, np.arange(len(cells)) * 2 // len(cells)
    cells.obs = pd.DataFrame({"cell_line_id": lines, "plate": plates}, cells.obs_names).astype(str)
    (tmp_path / "h5ad").mkdir()
    for plate in (0, 1):
        cells[plates == plate].copy().write_h5ad(tmp_path / "h5ad" / f"plate{plate}.h5ad")
    script = tmp_path / "screen.py"
    script.write_text(f"import shutil, sys; shutil.move('{tmp_path / 'h5ad'}', sys.argv[1])")

    space = part("workspace").Workspace(tmp_path, script, len(cells), screen=True)
    joined = ad.read_h5ad(space.h5ad())
    assert np.array_equal(joined.X.toarray(), cells.X.toarray())
    assert joined.obs["cell_type"].tolist() == cells.obs["cell_line_id"].tolist()
    assert joined.obs["donor_id"].tolist() == cells.obs["plate"].tolist()


def test_no_two_tiled_cells_are_alike(tmp_path, part, shared_data):
    real = shared_data / "h5ad" / "zheng68k.h5ad"
    part("inputs").write_tiled(tmp_path / "tiled.h5ad", real, 500, gzip=False)

    tiled = ad.read_h5ad(tmp_path / "tiled.h5ad")
    assert tiled.var_names.equals(ad.read_h5ad(real).var_names)
    assert len({cell.indices.tobytes() for cell in tiled.X}) == 500
