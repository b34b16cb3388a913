"""TileDB-SOMA. The oracle is tiledbsoma's own reader, or the AnnData that it was given."""

import json
import logging
import os
import pickle
import shutil
import tarfile

import anndata as ad
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import tiledbsoma as soma
import tiledbsoma.io
from builders import make_adata, run_cli
from scipy import sparse
from servers import BUCKET, SECRET, Answer, Proxy, s3_server, upload

from shardify import InputError, ShardifyWarning, convert, wds_loader
from shardify._sources.base import Workspace
from shardify._sources.cells.formats import soma_arrays
from shardify._sources.discover import describe, discover, revive
from shardify._sources.options import ReadOptions

pytestmark = pytest.mark.filterwarnings("ignore::shardify.ShardifyWarning")

CELL_IDS, GENE_IDS = np.arange(60) * 97 + 5, np.arange(12) * 3 + 1
DATASETS = np.repeat(["b", "a", "c", "a"], 15)
PRESENT = {"a": np.arange(12) < 8, "b": np.arange(12) % 2 == 1, "c": np.arange(12) > 2}
MEASURED = np.array([PRESENT[name] for name in DATASETS])
COUNTS = (np.random.default_rng(0).poisson(2, (60, 12)) * MEASURED).astype(np.float32)


def add_table(parent, name, **columns):
    table = pa.table(columns)
    domain = [(0, int(max(columns["soma_joinid"])))]
    uri = parent.add_new_dataframe(name, schema=table.schema, domain=domain).uri
    with soma.DataFrame.open(uri, "w") as frame:  # Categories need a later timestamp than that.
        frame.write(table)


def add_matrix(parent, name, values, rows, columns=GENE_IDS):
    """Written in two fragments, in random order."""
    kind, shape = pa.from_numpy_dtype(values.dtype), (int(rows.max()) + 1, int(columns.max()) + 1)
    i, j = np.random.default_rng(1).permutation(np.argwhere(values)).T
    table = pa.table({"soma_dim_0": rows[i], "soma_dim_1": columns[j], "soma_data": values[i, j]})
    with parent.add_new_sparse_ndarray(name, type=kind, shape=shape) as array:
        array.write(table[:9])
        array.write(table[9:])


def add_measurement(measurements, name, layers):
    measurement = measurements.add_new_collection(name, soma.Measurement)
    add_table(measurement, "var", soma_joinid=GENE_IDS, feature_id=[f"g{i}" for i in range(12)])
    matrices = measurement.add_new_collection("X")
    for layer, values in layers.items():
        add_matrix(matrices, layer, values, CELL_IDS)
    return measurement


@pytest.fixture(scope="module")
def census(tmp_path_factory):
    """`human` is laid out as in the Census. `mouse` has two measurements, and neither is RNA."""
    path = tmp_path_factory.mktemp("soma") / "census"
    with soma.Collection.create(str(path)) as root:
        info, data = map(root.add_new_collection, ("census_info", "census_data"))
        add_table(info, "datasets", soma_joinid=[4, 0, 2], dataset_id=list(PRESENT))
        for name in ("human", "mouse"):
            experiment = data.add_new_collection(name, soma.Experiment)
            columns = {"dataset_id": pd.Categorical(DATASETS), "cell_type": list("xyz") * 20}
            add_table(experiment, "obs", soma_joinid=CELL_IDS, **columns)
            measurements = experiment.add_new_collection("ms")
            if name == "mouse":
                add_measurement(measurements, "ADT", {"counts": COUNTS, "data": COUNTS / 4})
                add_measurement(measurements, "ATAC", {"peaks": COUNTS * 2})
                continue
            rna = add_measurement(measurements, "RNA", {"raw": COUNTS, "normalized": COUNTS / 8})
            presence = np.array(list(PRESENT.values()))
            add_matrix(rna, "feature_dataset_presence_matrix", presence, np.array([4, 0, 2]))
    return path


@pytest.fixture(scope="module")
def ingested(tmp_path_factory):
    adata = make_adata()
    adata.raw = adata.copy()
    adata = adata[:, 5:].copy()
    adata.X = adata.X / 4
    adata.layers["spliced"] = adata.X * 8
    adata.obsm["X_pca"] = np.random.default_rng(0).normal(size=(adata.n_obs, 3))
    path = tmp_path_factory.mktemp("soma") / "cells.soma"
    tiledbsoma.io.from_anndata(str(path), adata, "RNA")
    return path, adata


def converted(inputs, out, **options):
    convert(inputs, out, quiet=True, **options)
    assert not run_cli("export", out, out.with_suffix(".h5ad")).status
    return ad.read_h5ad(out.with_suffix(".h5ad"))


def dense(matrix):
    return sparse.csr_matrix(matrix).toarray()


def rows_of(cells):
    return CELL_IDS.searchsorted(cells.obs["soma_joinid"])


@pytest.mark.slow
def test_an_experiment_from_anndata_gives_that_anndata(ingested, tmp_path):
    path, adata = ingested
    cells = converted(path, tmp_path / "raw", obsm="X_pca", layer="spliced")
    assert list(cells.obs_names) == list(adata.obs_names)
    assert list(cells.var_names) == list(adata.raw.var_names)
    assert list(cells.obs["cell_type"]) == list(adata.obs["cell_type"])
    assert np.array_equal(dense(cells.X), dense(adata.raw.X))
    assert np.array_equal(dense(cells.layers["spliced"])[:, 5:], dense(adata.layers["spliced"]))
    assert np.array_equal(cells.obsm["X_pca"], adata.obsm["X_pca"])
    for counts in ("data", "X", "RNA/data"):
        cells = converted(path, tmp_path / counts.replace("/", "-"), counts=counts)
        assert np.array_equal(dense(cells.X), dense(adata.X))


@pytest.mark.slow
def test_a_dense_matrix(tmp_path):
    adata = make_adata()
    adata.X = dense(adata.X)
    tiledbsoma.io.from_anndata(str(tmp_path / "a"), adata, "RNA", X_kind=soma.DenseNDArray)
    assert np.array_equal(dense(converted(tmp_path / "a", tmp_path / "out").X), adata.X)


@pytest.mark.slow
def test_an_experiment_written_from_r(shared_data, tmp_path):
    with tarfile.open(shared_data / "other/soma_pbmc_small.tar.gz") as archive:
        archive.extractall(path := tmp_path / "pbmc", filter="data")
    cells = converted(path, tmp_path / "out", label="groups", layer="data", obsm="X_pca")
    with soma.open(str(path)) as experiment:
        theirs = experiment.axis_query("RNA").to_anndata(
            "counts", X_layers=["data"], obsm_layers=["X_pca"]
        )
    assert list(cells.obs_names) == list(theirs.obs_names)
    assert list(cells.var_names) == list(theirs.var_names)
    assert np.array_equal(dense(cells.X), dense(theirs.X))
    assert np.allclose(dense(cells.layers["data"]), dense(theirs.layers["data"]))
    assert np.allclose(cells.obsm["X_pca"], theirs.obsm["X_pca"])


@pytest.mark.slow
def test_the_presence_matrix_becomes_measured(census, tmp_path):
    cells = converted(census / "census_data/human", out := tmp_path / "out", layer="normalized")
    rows = rows_of(cells)
    assert sorted(rows) == list(range(60))
    assert list(cells.var_names) == [f"g{i}" for i in range(12)]
    assert list(cells.obs["_source"]) == [f"human/{name}" for name in DATASETS[rows]]
    assert np.array_equal(dense(cells.X), COUNTS[rows])
    assert np.array_equal(dense(cells.layers["normalized"]), COUNTS[rows] / 8)
    batch = next(iter(wds_loader(out, batch_size=30, obs=["soma_joinid"])))
    rows = CELL_IDS.searchsorted(batch["obs"]["soma_joinid"].numpy())
    assert np.array_equal(batch["measured"], MEASURED[rows])
    common = converted(census / "census_data/human", tmp_path / "common", genes="intersection")
    assert list(common.var_names) == ["g3", "g5", "g7"]


@pytest.mark.slow
def test_a_presence_matrix_without_its_datasets_gets_a_warning(census, tmp_path):
    shutil.copytree(census / "census_data/human", tmp_path / "human")
    with pytest.warns(ShardifyWarning, match="every gene counts as measured"):
        cells = converted(tmp_path / "human", tmp_path / "out")
    assert np.array_equal(dense(cells.X), COUNTS)


@pytest.mark.slow
def test_a_query_gives_what_its_own_reader_gives(census, tmp_path):
    with soma.open(str(census / "census_data/human")) as experiment:
        query = experiment.axis_query(
            "RNA",
            obs_query=soma.AxisQuery(value_filter="cell_type != 'y'"),
            var_query=soma.AxisQuery(coords=(GENE_IDS[2:9],)),
        )
        cells, theirs = converted(query, tmp_path / "out"), query.to_anndata("raw")
        source = discover([query], ReadOptions()).sources[0]
    order = np.argsort(rows_of(cells))
    assert list(cells.obs["soma_joinid"].iloc[order]) == list(theirs.obs["soma_joinid"])
    assert list(cells.var_names) == list(theirs.var["feature_id"])
    assert np.array_equal(dense(cells.X)[order], dense(theirs.X))
    assert np.array_equal(cells.varm["measured"].T, [PRESENT[name][2:9] for name in "bac"])
    assert pickle.loads(pickle.dumps(source)).obs().equals(source.obs())


def test_a_query_takes_the_options_of_an_experiment_and_inherits_them(tmp_path):
    for name, seed in ("old", 0), ("new", 1):
        adata = make_adata(seed=seed, prefix=name)
        adata.layers["spliced"] = adata.X * 2
        tiledbsoma.io.from_anndata(str(tmp_path / name), adata, "RNA")
    convert(tmp_path / "old", tmp_path / "out", counts="spliced", quiet=True)
    with soma.open(str(tmp_path / "new")) as experiment:
        for out, options in ("out", {"append": True}), ("own", {"counts": "spliced"}):
            shards = convert(experiment.axis_query("RNA"), tmp_path / out, quiet=True, **options)
            stored = shards.take(range(len(shards))[-len(adata) :], output="numpy")["x"]
            assert np.array_equal(stored, dense(adata.layers["spliced"]))


def test_an_http_address_is_refused_before_tiledb_sees_it(tmp_path, monkeypatch):
    monkeypatch.setattr(soma, "open", lambda *_, **__: pytest.fail("TileDB was called"))
    index = Answer(200, {"Content-Type": "text/html"}, b'<a href="__group/">__group/</a>')
    with Proxy(lambda *_: index) as server, pytest.raises(InputError, match="download the folder"):
        convert(f"{server.url}/cells.soma/", tmp_path / "out")


def test_only_the_wanted_cells_are_read_in_any_memory(census, tmp_path, monkeypatch):
    found = discover([census / "census_data/mouse"], ReadOptions(counts="ADT")).sources[0]
    source = revive(json.loads(json.dumps(describe(found))))
    source.nbytes()  # This takes the sample.
    asked, read_entries = [], soma_arrays.read_entries
    monkeypatch.setattr(
        soma_arrays, "read_entries", lambda a, ids: asked.extend(ids) or read_entries(a, ids)
    )
    wanted = np.arange(3, 50) % 3 == 0
    for memory in (500, 5_000, 10**8):
        asked.clear()
        blocks = [
            dense(sparse.csr_matrix((x.values, x.indices, x.indptr), (len(x.indptr) - 1, 12)))
            for x in (
                block["x"] for block in source.read(3, 50, Workspace(memory, tmp_path, wanted))
            )
        ]
        assert np.array_equal(np.vstack(blocks), COUNTS[3:50] * wanted[:, None])
        assert asked == list(CELL_IDS[3:50][wanted])


@pytest.mark.slow
def test_filters_job_arrays_and_appending(census, tmp_path):
    out, human = tmp_path / "out", census / "census_data/human"
    assert not run_cli("plan", human, out, "--where", "cell_type == 'x'").status
    for name in ("prepare", "encode", "write"):
        assert not run_cli("task", out, name).status
    assert not run_cli("finish", out).status
    with pytest.raises(InputError, match="already in"):
        convert(human, out, append=True)
    assert not run_cli("export", out, tmp_path / "out.h5ad").status
    cells = ad.read_h5ad(tmp_path / "out.h5ad")
    assert sorted(rows_of(cells)) == list(range(0, 60, 3))
    assert np.array_equal(dense(cells.X), COUNTS[rows_of(cells)])


@pytest.mark.parametrize(("counts", "scale"), [("ADT", 1), ("ADT/data", 0.25), ("ATAC", 2)])
@pytest.mark.slow
def test_counts_names_a_measurement(census, tmp_path, counts, scale):
    cells = converted(census / "census_data/mouse", tmp_path / "out", counts=counts)
    assert np.array_equal(dense(cells.X), COUNTS * scale)


@pytest.mark.parametrize(
    ("inside", "options", "message"),
    [
        ("", {}, "several experiments.*census_data/human.*census_data/mouse"),
        ("census_info", {}, "no SOMA experiment"),
        ("census_data/mouse", {}, "--counts MEASUREMENT.*ADT.*ATAC"),
        ("census_data/mouse", {"counts": "ADD/data"}, "no measurement 'ADD'"),
        ("census_data/human", {"counts": "normalised"}, "no matrix.*normalized"),
        ("census_data/human", {"layer": "spliced"}, "no layer 'spliced'"),
    ],
)
def test_errors_say_what_to_pass(census, tmp_path, inside, options, message):
    with pytest.raises(InputError, match=message):
        convert(census / inside, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("file", ["ms/raw/X/data/__fragments/*/a0.tdb", "obs/__schema/__1*"])
def test_a_damaged_experiment_gets_one_error(ingested, tmp_path, file):
    shutil.copytree(ingested[0], path := tmp_path / "cells.soma")
    for damaged in path.glob(file):
        os.truncate(damaged, 20)
    with pytest.raises(InputError, match=r"cells\.soma cannot be read"):
        convert(path, tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_an_experiment_on_s3(census, tmp_path, caplog):
    with s3_server(), caplog.at_level(logging.INFO):
        upload(census, "census")
        options = {
            "key": "dummy-key-id",
            "secret": SECRET,
            "client_kwargs": {"region_name": "us-east-1"},
            "endpoint_url": os.environ["AWS_ENDPOINT_URL"],
        }
        url = f"s3://{BUCKET}/census/census_data/human"
        cells = converted(url, tmp_path / "out", storage_options=options)
    assert np.array_equal(dense(cells.X), COUNTS[rows_of(cells)])
    assert np.array_equal(cells.varm["measured"].T, [PRESENT[name] for name in "bac"])
    assert SECRET not in caplog.text + (tmp_path / "out/manifest.json").read_text()
