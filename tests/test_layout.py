"""Imports run one way, and the public surface is what it says it is."""

import ast
from collections import Counter, defaultdict
from graphlib import TopologicalSorter

import pytest
from builders import ROOT

import shardify

SOURCE = ROOT / "src" / "shardify"


BASE = {"_core", "_native", "_tables", "_schema", "_stats"}
MAY_IMPORT = {
    "_core": set(),
    "_native": {"_core"},
    "_tables": {"_core"},
    "_schema": {"_core", "_tables"},
    "_stats": BASE,
    "_store": BASE,
    "_sources": BASE | {"_store"},
    "_resolve": BASE | {"_sources"},
    "_write": BASE | {"_store", "_sources", "_resolve"},
    "_sampling": {"_core", "_native", "_schema"},
    "_collate": BASE | {"_store"},
    "_loading": BASE | {"_store", "_sampling", "_collate"},
    "_frameworks": BASE | {"_store", "_collate", "_loading", "_load"},
    "_review": BASE | {"_store", "_sources", "_sampling", "_write"},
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
    allowed = {f"shardify.{name}" for name in {layer, "_released_pickles", *MAY_IMPORT[layer]}}
    wrong = [
        (path.name, name)
        for path, name in imports_of(layer)
        if name.startswith("shardify") and ".".join(name.split(".")[:2]) not in allowed
    ]
    assert wrong == []


def test_no_files_import_each_other():
    modules = {
        ".".join(path.relative_to(SOURCE.parent).with_suffix("").parts): path
        for path in SOURCE.rglob("*.py")
    }
    graph = defaultdict(set)
    for path, name in imports_of(""):
        if imported := modules.get(name) or modules.get(name.rpartition(".")[0]):
            graph[path].add(imported)
    TopologicalSorter(graph).prepare()  # It raises CycleError, which names the files.


@pytest.mark.parametrize("layer", ["_store", "_sources", "_resolve", "_write", "_sampling"])
def test_converting_and_planning_do_without_torch(layer):
    heavy = ("torch", "webdataset")
    assert [path.name for path, name in imports_of(layer) if name.startswith(heavy)] == []


def test_no_two_classes_share_a_name():
    names = Counter(
        node.name
        for path in SOURCE.rglob("*.py")
        for node in ast.parse(path.read_text()).body
        if isinstance(node, ast.ClassDef)
    )
    assert [name for name, count in names.items() if count > 1] == []


def test_every_public_name_resolves_and_is_documented():
    homed = {name for names in shardify._HOMES.values() for name in names.split()}
    assert homed == set(shardify.__all__)
    assert [name for name in shardify.__all__ if not getattr(shardify, name).__doc__] == []
