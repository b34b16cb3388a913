"""`like=`: shard sets and the paths of inputs load in a model's genes and codes."""

import gc
import pickle
import shutil
import tempfile
from functools import partial

import numpy as np
import pandas as pd
import pytest
import scipy.io
from builders import make_adata
from loader_cases import assert_resumes_from_every_step, epoch_of, gathered, leaving_nothing
from mix_cases import assert_same_cells, converted
from published_inputs import CELLS, write_parquet
from servers import Proxy, from_folder

from shardify import (
    Dense,
    HighlyVariable,
    InputError,
    ShardifyWarning,
    Tokens,
    annotate,
    open_shards,
    wds_loader,
)

pytestmark = pytest.mark.filterwarnings("ignore::shardify.ShardifyWarning")

SMALL = {"batch_size": 8, "shuffle_buffer": 16}
IN_ORDER = {"split": "all", "shuffle": False, **SMALL}


@pytest.fixture(scope="module")
def model(sets):
    return sets[0]


@pytest.fixture(scope="module")
def aligned(inputs, model, tmp_path_factory):
    return converted(list(inputs[1:]), tmp_path_factory.mktemp("aligned"), like=model)


@pytest.mark.parametrize("encoding", ["plain", "packed"])
@pytest.mark.slow
def test_all_tokens_of_cells_that_store_more_genes_than_the_model_has(model, tmp_path, encoding):
    adata = make_adata(genes=3000)
    wide = converted(adata, tmp_path, encoding=encoding)
    counts = adata[:, model.var.index].X.toarray()
    for batch in wds_loader(wide, like=model, collate=Tokens(k=None), output="numpy", **SMALL):
        cells = counts[batch["index"]]
        assert batch["x"].shape[1] == np.count_nonzero(cells, axis=1).max()
        for genes, values, mask, cell in zip(
            batch["genes"], batch["x"], batch["mask"], cells, strict=True
        ):
            top = np.argsort(-cell, kind="stable")[: np.count_nonzero(cell)]
            assert np.array_equal(genes[mask], top) and np.array_equal(values[mask], cell[top])


@pytest.mark.parametrize("collate", [Dense(normalize=50), "sparse"], ids=["dense", "sparse"])
def test_shards_load_as_if_converted_with_like(sets, model, aligned, tmp_path, collate):
    model.schema.save(tmp_path / "model.schema")
    options = {"collate": collate, "obs": ["donor_id", "plate", "_label"], **IN_ORDER}
    with pytest.warns(ShardifyWarning) as caught:
        loader = wds_loader(sets[1:], like=tmp_path / "model.schema", **options)
    messages = " ".join(str(warning.message) for warning in caught)
    assert "no class 'type 3', 'type 4'" in messages and "'donor 4', 'donor 5'" in messages
    assert epoch_of(loader) == epoch_of(wds_loader(aligned, **options))


def test_one_set_or_an_open_mix_is_aligned_and_keeps_its_shares(sets, model, aligned):
    one = open_shards(sets[1], like=model.path)
    assert one.classes == model.classes and "_shard_set" not in one.obs
    assert one.take([3, 1])["x"].equal(aligned.take([3, 1])["x"])
    mix = open_shards(open_shards({sets[1]: 1, sets[2]: 4}), like=model)
    assert_same_cells(mix, aligned, shuffle=False)
    batch = next(iter(wds_loader(mix, batch_size=10, obs="_shard_set")))
    assert batch["obs"]["_shard_set"].sum() == 8


@pytest.mark.slow
def test_variable_genes_are_the_models(sets, model):
    genes, bare = HighlyVariable(9), open_shards(model.path).schema
    expected = list(wds_loader(model, genes=genes).var.index)
    for like in (model, model.schema):
        assert list(wds_loader(sets[1], like=like, genes=genes).var.index) == expected
    with pytest.raises(InputError, match="shardify stats"):
        wds_loader(sets[1], like=bare, genes=genes)


def test_columns_that_are_one_gene_of_the_model_are_summed(model, tmp_path):
    adata = make_adata(genes=20)
    adata.var = pd.DataFrame({"gene_ids": [*adata.var_names[:19], adata.var_names[3]]}).rename(str)
    adata.var_names = [f"probe{i}" for i in range(20)]
    shards, expected = converted(adata, tmp_path / "probes"), adata.X.toarray()
    expected[:, 3] += expected[:, 19]
    for collate in ("dense", "sparse"):
        found = gathered(wds_loader(shards, like=model, collate=collate, **IN_ORDER), "x")
        assert np.array_equal(found[:, :19], expected[:, :19]) and not found[:, 19:].any()


def test_shards_that_do_not_fit_the_model_are_refused(model, tmp_path):
    adata = make_adata()
    adata.var_names = [f"Gene{i}" for i in range(30)]
    with pytest.raises(InputError, match="only 0 are among the 32 of like="):
        wds_loader(converted(adata, tmp_path), like=model)
    with pytest.raises(InputError, match="layer= applies to"):
        wds_loader(model, like=model, layer="raw")
    with pytest.raises(InputError, match=r"model.schema does not exist"):
        wds_loader(model, like=tmp_path / "model.schema")
    with pytest.raises(InputError, match="a saved schema, not AnnData"):
        wds_loader(model, like=adata)


def test_a_field_with_its_columns_in_another_order_is_left_out_or_converted(tmp_path):
    adata = make_adata((4, 4))
    proteins = pd.DataFrame({"CD3": 1.0, "CD4": 2.0}, adata.obs_names)
    adata.obsm["protein"] = proteins
    model = converted(adata, tmp_path / "model", obsm="protein")
    adata.obsm["protein"] = proteins[["CD4", "CD3"]]
    query = converted(adata, tmp_path / "query", obsm="protein", encoding="packed")
    with pytest.raises(InputError, match=r"fields=.*`shardify \S*query OUT --like MODEL`"):
        wds_loader(query, like=model, fields=["x", "protein"])
    expected = gathered(wds_loader(model, **IN_ORDER), "x")
    for shards, like in (query, model), ([query, model], None):
        found = gathered(wds_loader(shards, like=like, fields=["x"], **IN_ORDER), "x")
        assert np.array_equal(found[:8], expected)
    again = converted(query, tmp_path / "again", like=model)
    loader = wds_loader(again, like=model, fields=["protein"], **IN_ORDER)
    assert gathered(loader, "protein").tolist() == [[1, 2]] * 8


def test_a_mix_or_an_aligned_set_is_never_taken_for_its_folder(sets, inputs, model, tmp_path):
    for shards in (open_shards(sets[:2]), open_shards(sets[1], like=model)):
        with pytest.raises(InputError, match=r"like.schema.save"):
            converted(inputs[2], tmp_path / "out", like=shards)
        with pytest.raises(InputError, match="each set's folder"):
            annotate(shards, shards.obs["age"].rename("years"))
        shards.schema.save(tmp_path / "saved.schema")
        new = converted(inputs[2], tmp_path / str(len(shards)), like=tmp_path / "saved.schema")
        assert (new.classes, list(new.var.index)) == (shards.classes, list(shards.var.index))


def test_inputs_of_one_name_stay_apart_as_in_a_merge(sets, model, tmp_path):
    expected = converted(sets, tmp_path).obs["_source"].tolist()
    assert len(set(expected)) == 4
    for mix in (open_shards(sets), open_shards([open_shards(sets[:2]), sets[2]], like=model)):
        codes = mix.take(np.arange(len(mix)), obs="_source")["obs"]["_source"]
        assert mix.schema.encoders["_source"].decode(codes).tolist() == mix.obs["_source"].tolist()
        assert mix.obs["_source"].tolist() == expected


def test_parquet_streams_and_resumes_inside_a_row_group(model, tmp_path):
    folder = write_parquet(tmp_path)
    expected = CELLS.to_df().reindex(columns=model.var.index, fill_value=0)
    make = partial(wds_loader, folder, like=model, batch_size=6, shuffle_buffer=6)
    assert np.array_equal(gathered(make(), "x"), expected)
    assert_resumes_from_every_step(make, epochs=1)


@pytest.fixture(scope="module")
def files(inputs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    by_column = inputs[2].copy()
    by_column.X = by_column.X.tocsc()
    inputs[1].copy().write_h5ad(folder / "b.h5ad")
    by_column.write_h5ad(folder / "c.h5ad")
    return folder


@pytest.mark.slow
def test_a_folder_a_pattern_a_list_and_a_url_stream_as_if_converted(files, model, aligned):
    options = {"collate": Dense(normalize=50), "obs": ["donor_id", "age"]}
    expected = epoch_of(wds_loader(aligned, **options, **IN_ORDER))
    with Proxy(from_folder(files)) as server:
        urls = [f"{server.url}/b.h5ad", f"{server.url}/c.h5ad"]
        for given in (files, f"{files}/*.h5ad", sorted(files.iterdir()), urls):
            assert epoch_of(wds_loader(given, like=model, **options, **SMALL)) == expected


def test_a_stream_resumes_and_leaves_no_file_open(files, model):
    assert_resumes_from_every_step(lambda: wds_loader(files, like=model, batch_size=20), epochs=1)
    with leaving_nothing():
        loader = wds_loader(files / "b.h5ad", like=model, batch_size=2, shuffle_buffer=2)
        next(iter(loader))


@pytest.mark.slow
def test_a_matrix_that_must_be_transposed_leaves_no_files(inputs, model, tmp_path, monkeypatch):
    adata, scratch = inputs[1], tmp_path / "tmp"
    scratch.mkdir()
    scipy.io.mmwrite(tmp_path / "matrix.mtx", adata.X.T.astype(int))
    (tmp_path / "genes.tsv").write_text("".join(f"{id_}\t{id_}\n" for id_ in adata.var_names))
    (tmp_path / "barcodes.tsv").write_text("\n".join(adata.obs_names))
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    monkeypatch.setattr("shardify._sources.cells.transpose._SORT_IN_MEMORY", 0)
    loader = wds_loader(tmp_path / "matrix.mtx", like=model, **SMALL)
    expected = adata.to_df().reindex(columns=model.var.index, fill_value=0)
    assert np.array_equal(gathered(loader, "x"), expected) and list(scratch.iterdir())
    pickled = pickle.dumps(loader)
    del loader
    gc.collect()
    assert not list(scratch.iterdir())
    assert np.array_equal(gathered(pickle.loads(pickled), "x"), expected)


def test_paths_that_cannot_be_streamed_say_why(files, model, tmp_path):
    np.savez(tmp_path / "a.npz", v=np.ones((3, 2)))
    shutil.copy(files / "b.h5ad", tmp_path / "b.h5ad")
    cases = {
        "does not hold cells": ([tmp_path / "a.npz"], {}),
        "missing.h5ad does not exist": ([tmp_path / "missing.h5ad"], {}),
        "shrads does not exist": (tmp_path / "shrads", {"split": "val", "ratios": "balanced"}),
        "folders or URLs as a list": (f"{model.path}*", {}),
        "not converted": ([files], {"shuffle": True}),
        "b.h5ad is a file, and a shard set is a folder": ([model.path, files / "b.h5ad"], {}),
    }
    for message, (given, options) in cases.items():
        with pytest.raises(InputError, match=message):
            wds_loader(given, like=model, **options)
