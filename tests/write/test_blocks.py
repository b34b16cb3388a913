"""A conversion works on blocks of rows. The result must not show where they end."""

import warnings

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from builders import files_of
from cell_inputs import counts, written
from loader_cases import peak_of
from obs_sources import Rows
from scipy import sparse

from shardify import Field, Source, convert, preview
from shardify._core import blocks


def obs_of(cells, seed):
    rng = np.random.default_rng(seed)
    columns = {
        "cell_type": pd.Categorical(rng.choice(["b", "t", "nk", "unknown"], cells)),
        "donor": [f"d{number}" for number in rng.integers(seed, seed + 8, cells)],
        "age": rng.integers(20, 60, cells),
        "note": [f'say "{seed}-{row}"' for row in range(cells)],
    }
    return pd.DataFrame(columns, index=[f'cell"{seed}-{row}' for row in range(cells)])


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    """Two h5ad files and a parquet file, whose obs differ in columns and dtypes."""
    folder = tmp_path_factory.mktemp("inputs")
    matrix = counts(50, seed=0).tolil()
    matrix[40:] = matrix[:10]
    graph = {"near": sparse.random(50, 50, 0.1, "csr", random_state=0)}
    written(folder / "a.h5ad", matrix.tocsr(), obs=obs_of(50, 0), obsp=graph)
    obs = obs_of(31, 1).drop(columns="note").astype({"age": float}).assign(passed=True)
    written(folder / "b.h5ad", counts(31, seed=1), obs=obs)
    table = pa.Table.from_pandas(obs_of(40, 2).astype({"cell_type": str}))
    table = table.append_column("X", pa.array(counts(40, seed=2).toarray().tolist()))
    (folder / "c").mkdir()
    pq.write_table(table, folder / "c/cells.parquet", row_group_size=9)
    pd.DataFrame(index=[f"ENSG{i:011d}" for i in range(40)]).to_parquet(folder / "c/var.parquet")
    (folder / "donors.csv").write_text("donor,dose,passed\nd1,1,True\nd2,2,True\nd3,,True\n")
    return folder


def outcome(steps, out):
    """Run each `(inputs, options)` in turn. Return the files and the warnings."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        for paths, options in steps:
            convert(paths, out, quiet=True, jobs=1, **options)
    return files_of(out), [str(warning.message).replace(str(out), "") for warning in caught]


ALL = ["a.h5ad", "b.h5ad", "c/cells.parquet"]
CASES = {
    "random splits": [(ALL, {"val": 0.2, "test": 0.2, "max_per_class": 25, "shard_size": "64kB"})],
    "filters and tables": [
        (
            ALL,
            {
                "label": ["cell_type", "donor"],
                "where": "age > 24 and donor != 'd9'",
                "min_genes": 7,
                "obs_table": {"donor": "donors.csv"},
                "encoding": "packed",
            },
        )
    ],
    "graphs": [(ALL[:1], {"obsp": "near", "where": "age > 30", "split_blocks": "9,3,3,1"})],
    "grouped append": [
        (ALL[:2], {"val": 0.3, "split_by": "donor"}),
        (ALL[2:], {"append": True}),
    ],
}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_small_blocks_give_the_files_and_warnings_of_one_block(case, inputs, tmp_path, monkeypatch):
    monkeypatch.chdir(inputs)
    whole = outcome(CASES[case], tmp_path / "whole")
    monkeypatch.setattr(blocks, "ROWS", 16)
    assert outcome(CASES[case], tmp_path / "blocks") == whole


@pytest.mark.slow
def test_a_shard_set_converts_again_in_small_blocks(inputs, tmp_path, monkeypatch):
    monkeypatch.chdir(inputs)
    outcome(CASES["graphs"], tmp_path / "first")
    again = [([tmp_path / "first"], {"where": "donor != 'd2'", "min_genes": 6})]
    whole = outcome(again, tmp_path / "whole")
    monkeypatch.setattr(blocks, "ROWS", 16)
    assert outcome(again, tmp_path / "blocks") == whole


def test_an_append_finds_copies_in_any_block(tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "ROWS", 4)
    first = Rows(obs_of(10, 0), "first")
    convert(first, tmp_path, quiet=True, label="cell_type")
    obs = obs_of(12, 0).rename(index=lambda name: name if name[-1] in "2689" else f"new {name}")
    with pytest.warns(match="""4 of the 12 new samples .* 'cell"0-8' and 1 more"""):
        convert(Rows(obs, "second", serial=first.serial), tmp_path, quiet=True, append=True)


class Many(Source):
    """Samples of one byte. Its obs exists only a block at a time."""

    name = "many"

    def __init__(self, size):
        self.size = size

    def fields(self):
        return [Field("signal", "array", "uint8", (1,))]

    def obs(self):
        raise AssertionError("obs is read whole")

    def obs_blocks(self):
        for rows in blocks.row_blocks(self.size):
            numbers = np.arange(rows.start, rows.stop)
            columns = {"kind": numbers % 300, "donor": numbers % 7, "score": numbers / 3}
            yield pd.DataFrame(columns, index=numbers)

    def read(self, start, stop, workspace):
        raise AssertionError("a dry run reads no sample")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::shardify.ShardifyWarning")
def test_deciding_classes_and_splits_takes_under_24_bytes_a_sample(monkeypatch):
    monkeypatch.setattr(blocks, "ROWS", 1 << 13)
    monkeypatch.setattr("shardify._core.scratch._BYTES_IN_MEMORY", 1)
    options = {"where": "score > 9", "val": 0.1, "test": 0.1, "test_by": "donor"}

    def peak(size):
        def decide():
            assert preview(Many(size), label="kind", **options)["problems"] == []

        return peak_of(decide)

    peak(100)  # What is imported on first use must not count.
    assert peak(170_000) - peak(50_000) < 24 * 120_000
