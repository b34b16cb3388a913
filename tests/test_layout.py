"""Imports run one way, and the public surface is what it says it is."""

import ast

import pytest
from builders import ROOT

import shardify

SOURCE = ROOT / "src" / "shardify"

OFFLINE = {"_schema", "_store", "_sources", "_resolve", "_write"}
ONLINE = {"_schema", "_store", "_sampling", "_collate", "_loading"}
MAY_IMPORT = {
    "_schema": set(),
    "_store": {"_schema"},
    "_sources": {"_schema"},
    "_resolve": {"_schema", "_sources"},
    "_write": OFFLINE,
    "_sampling": {"_schema"},
    "_collate": {"_schema"},
    "_loading": ONLINE,
    "_review": {"_schema", "_store", "_sampling"},
}


def imports_of(layer):
    for path in (SOURCE / layer).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                assert not node.level, f"{path} has a relative import"
                yield from ((path, f"{node.module}.{alias.name}") for alias in node.names)
            elif isinstance(node, ast.Import):
                yield from ((path, alias.name) for alias in node.names)


def test_every_layer_has_a_rule():
    layers = {path.parent.name for path in SOURCE.glob("*/__init__.py")}
    assert layers == {*MAY_IMPORT, "_cli"}


@pytest.mark.parametrize("layer", MAY_IMPORT)
def test_a_layer_imports_only_those_below_it(layer):
    allowed = {f"shardify.{name}" for name in {layer, *MAY_IMPORT[layer]}}
    wrong = [
        (path.name, name)
        for path, name in imports_of(layer)
        if name.startswith("shardify") and ".".join(name.split(".")[:2]) not in allowed
    ]
    assert wrong == []


@pytest.mark.parametrize("layer", ["_store", "_sources", "_resolve", "_write", "_sampling"])
def test_converting_and_planning_do_without_torch(layer):
    heavy = ("torch", "webdataset")
    assert [path.name for path, name in imports_of(layer) if name.startswith(heavy)] == []


def test_every_public_name_resolves_and_is_documented():
    homed = {name for names in shardify._HOMES.values() for name in names.split()}
    assert homed == set(shardify.__all__)
    assert [name for name in shardify.__all__ if not getattr(shardify, name).__doc__] == []
