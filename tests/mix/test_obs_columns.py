"""An obs column keeps its meaning across inputs, parts and mixed sets, or the user is told."""

import warnings

import numpy as np
import pandas as pd
import pytest
from builders import make_adata
from loader_cases import epoch_of, gathered, saved
from mix_cases import converted

from shardify import InputError, Sets, ShardifyWarning, annotate, convert, open_shards, wds_loader


def cells(prefix, **columns):
    """Eight cells, which repeat the given values."""
    adata = make_adata((4, 4), prefix=prefix, seed=ord(prefix))
    for name, values in columns.items():
        adata.obs[name] = np.resize(values, len(adata))
    return adata


def test_a_float32_equals_the_float64_with_the_same_text(tmp_path):
    inputs = [cells("a", dose=np.float32([0.1, 0.3])), cells("b", dose=[0.1, 0.3])]
    mix = [converted(adata, tmp_path / str(n)) for n, adata in enumerate(inputs)]
    together = converted(inputs, tmp_path / "together")
    for shards in (mix, together, converted(inputs[1], mix[0].path, append=True)):
        loader = wds_loader(shards, where="dose == 0.1", shuffle=False)
        assert gathered(loader).tolist() == list(range(0, 16, 2))


def kind_warnings(function, *args, **options):
    with warnings.catch_warnings(record=True, action="always", category=ShardifyWarning) as caught:
        function(*args, **options)
    return [str(one.message) for one in caught if "kinds of values" in str(one.message)]


@pytest.fixture
def clashing():
    """`day` and `qc` differ in kind. The other columns differ only in type, or lack values."""
    return [
        cells("a", day=[3, 7], qc=[True, False], dose=[1, 2], note=["x"], only=[1]),
        cells("b", day=["3", "late"], qc=[1, 0], dose=[np.nan, 0.5], note=[np.nan]),
    ]


def test_converting_and_appending_warn_once_of_all_columns_that_mix_kinds(clashing, tmp_path):
    paths = [tmp_path / "a.h5ad", tmp_path / "b.h5ad"]
    for adata, path in zip(clashing, paths, strict=True):
        adata.write_h5ad(path)
    (message,) = kind_warnings(convert, paths, tmp_path / "both", quiet=True)
    assert message.startswith("2 obs columns mix kinds of values. 'day' has numbers in ")
    assert "a.h5ad', but text in " in message and "'qc' has booleans in " in message

    out = converted(paths[0], tmp_path / "out").path
    table = {"cell_type": pd.DataFrame({"cell_type": ["type 0", "type 1"], "only": ["x", "y"]})}
    (message,) = kind_warnings(convert, paths[1], out, append=True, obs_table=table, quiet=True)
    assert message.startswith(f"3 obs columns mix kinds of values. 'day' has numbers in '{out}'")
    assert f"'only' has numbers in '{out}', but text in 'the joined table'" in message

    annotate(out, open_shards(out).obs["qc"].astype(bool))
    assert len(gathered(wds_loader(out, where="qc == True"))) == 8


def test_a_loader_warns_of_the_columns_that_it_uses_until_one_set_is_annotated(clashing, tmp_path):
    a, b = (converted(adata, tmp_path / str(n)).path for n, adata in enumerate(clashing))
    assert not kind_warnings(wds_loader, [a, b], obs=["dose", "note", "only", "_shard_set"])
    uses = {"obs": "qc", "where": "qc == True", "balance_by": "qc", "sets": Sets(2, by="qc")}
    for option, value in uses.items():
        (message,) = kind_warnings(wds_loader, [a, b], **{option: value})
        assert f"values. 'qc' has booleans in '{a}', but numbers in '{b}'. For" in message

    annotate(b, pd.DataFrame({"qc": [True, False] * 4, "day": [3, 9] * 4}, clashing[1].obs_names))
    options = {"obs": "day", "where": "qc == True", "shuffle": False}
    assert not kind_warnings(wds_loader, [a, b], **options)
    assert next(iter(wds_loader([a, b], **options)))["obs"]["day"].tolist() == [3] * 8


@pytest.mark.filterwarnings("ignore::shardify.ShardifyWarning")
def test_a_state_is_refused_if_annotate_has_shifted_codes_and_resumes_with_like(tmp_path):
    a, b = (converted(cells(p, day=[1], well=[p]), tmp_path / p).path for p in "ab")

    def set_donor(shards, cell, donor):
        annotate(shards, pd.DataFrame({"donor_id": [donor]}, [cell]))

    def resumed(**options):
        loader = wds_loader([a, b], **{"obs": ["donor_id", "day"], "batch_size": 4} | options)
        loader.load_state_dict(state)
        return epoch_of(loader)

    set_donor(b, "b0", "only in b")
    open_shards([a, b]).schema.save(tmp_path / "model.schema")
    loader = wds_loader([a, b], obs=["donor_id", "day", "well"], batch_size=4)
    state, codes = saved(loader), next(iter(wds_loader([a, b], obs="donor_id", shuffle=False)))
    set_donor(b, "b1", "after the others")
    assert resumed()
    set_donor(a, "a0", "before those of b")
    annotate(b, pd.DataFrame({"well": "A", "day": "late"}, cells("b").obs_names))
    with pytest.raises(InputError, match="other codes for 'donor_id', 'day', 'well' than"):
        resumed(obs=["donor_id", "day", "well"])
    like = {"obs": "donor_id", "like": tmp_path / "model.schema"}
    assert resumed(**like)
    expected = codes["obs"]["donor_id"].tolist()
    expected[0] = expected[9] = -1
    batch = next(iter(wds_loader([a, b], shuffle=False, **like)))
    assert batch["obs"]["donor_id"].tolist() == expected
