"""Public objects pickle under their public names, and those of release 0.1 still load.

`frozen/pickles/` was written by release 0.1, in the folder `frozen/`. Its `expected.json` has what
`behaviour` gave for each object under that release.
"""

import io
import json
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

import shardify

FROZEN = Path(__file__).parent / "frozen"
NAMES = sorted(path.stem for path in (FROZEN / "pickles").glob("*.pickle"))

pytestmark = pytest.mark.filterwarnings("ignore::shardify.ShardifyWarning")


def as_lists(batch):
    """In hundredths, since the last bits of a logarithm depend on the processor."""
    if isinstance(batch, dict):
        return {key: as_lists(value) for key, value in batch.items()}
    return (batch.to_dense() * 100.0).round().int().tolist()


def behaviour(name, value):
    """What the object does when it is used, as JSON. Its name starts with its kind."""
    kind = name.partition("-")[0]
    if kind in ("collate", "ratios", "genes"):
        shards, fields = ("records", ["ragged"]) if name == "collate-pad" else ("plain", None)
        options = {"batch_size": 2, "fields": fields, kind: value}
        if kind == "ratios":
            return [batch["index"].tolist() for batch in shardify.wds_loader(shards, **options)]
        loader = shardify.wds_loader(shards, **options)
        return loader.var.index.tolist() if kind == "genes" else as_lists(next(iter(loader)))
    if kind == "options":
        return repr(value)
    if kind == "loader":
        epochs = [list(value) for _ in range(2)]
        return [as_lists(epochs[0][0]), [[b["index"].tolist() for b in e] for e in epochs]]
    if kind == "sampler":
        return [list(value) for _ in range(2)]
    if kind == "module":
        return [batch["index"].tolist() for batch in value.train_dataloader()]
    if kind == "shards":
        rows = [batch["index"].tolist() for batch in shardify.wds_loader(value, batch_size=8)]
        return [value.counts(), value.obs.index.tolist(), value.var.index.tolist(), rows]
    if kind == "schema":
        codes = value.encoders["donor_id"].encode(value.encoders["donor_id"].values).tolist()
        fields = [[field.name, field.kind] for field in value.fields]
        return [value.classes, fields, codes, value.class_hierarchy().tree()]
    if kind == "errors":
        return [[type(error).__name__, str(error), getattr(error, "path", None)] for error in value]
    assert kind == "names"
    return [one is getattr(shardify, one.__name__) for one in value]


def modules_named_by(data):
    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            found.add(module)
            return super().find_class(module, name)

    found = set()
    Recorder(io.BytesIO(data)).load()
    return {module for module in found if module.startswith("shardify")}


def released(name):
    return pickle.loads((FROZEN / "pickles" / f"{name}.pickle").read_bytes())


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.slow
def test_a_released_pickle_behaves_as_it_did(name, monkeypatch):
    monkeypatch.chdir(FROZEN)
    expected = json.loads((FROZEN / "pickles" / "expected.json").read_text())[name]
    value = released(name)
    again = pickle.loads(pickle.dumps(value))
    for one in (value, again):
        assert json.loads(json.dumps(behaviour(name, one))) == expected


def test_a_released_pickle_loads_before_shardify_is_imported():
    code = "import pickle, sys; print(type(pickle.load(sys.stdin.buffer)[0]))"
    data = (FROZEN / "pickles" / "errors.pickle").read_bytes()
    done = subprocess.run([sys.executable, "-c", code], input=data, capture_output=True)
    assert done.stdout.decode().strip() == "<class 'shardify.InputError'>", done.stderr


def test_a_released_shard_set_loads_where_its_files_are_absent(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "T cell" in released("shards").classes


@pytest.mark.parametrize(
    "name", [name for name in NAMES if not name.startswith(("loader", "sampler", "shards", "mod"))]
)
def test_options_and_schemas_pickle_under_public_names_only(name):
    assert modules_named_by(pickle.dumps(released(name))) == {"shardify"}
