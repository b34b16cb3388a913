import json
import zipfile
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

from shardify import DamageError, Encoder, Field, Hierarchy, InputError, Schema

B, CD4, CD8, T, LYMPH = "CL:0000236", "CL:0000624", "CL:0000625", "CL:0000084", "CL:0000542"
NAMES = {B: "B cell", CD4: "CD4", CD8: "CD8", T: "T cell", LYMPH: "lymphocyte"}
VALUES = ("B cell", "CD4", "CD8")
VAR = pd.DataFrame(
    {
        "symbol": ["TP53", "CD99", "CD99", None],
        "_embedding_1": np.float32([4, 5, 6, 7]),
        "_embedding_0": np.float32([0, 1, 2, 3]),
    },
    index=["ENSG00000141510", "ENSG00000002586", "ENSG00000292348", "Tex19.1"],
)
SCHEMA = Schema(
    fields=(Field("x", "sparse", "float32"), Field("y", "ragged", "int8", (None, 3), stem="y")),
    label=("type",),
    classes=VALUES,
    values="counts",
    var=VAR,
    encoders={"type": Encoder(VALUES, ids=(B, CD4, CD8)), "donor": Encoder(("d1", "d2"))},
    hierarchies={
        "type": Hierarchy(
            VALUES,
            {T: (LYMPH,), B: (LYMPH,), LYMPH: (), CD4: (T,), CD8: (T,)},
            NAMES,
            dict(zip(VALUES, (B, CD4, CD8), strict=True)),
            releases={"CL": "v1"},
        )
    },
    statistics=pd.DataFrame({"mean": [0.1, 0.2, 0.3, np.nan]}, index=VAR.index),
)
JOINT = replace(
    SCHEMA, label=("donor", "type"), classes=(("d1", "CD4"), ("d1", "B cell"), ("d2", "CD8"))
)


@pytest.mark.parametrize("schema", [SCHEMA, replace(JOINT, var=None, statistics=None)])
def test_a_saved_schema_loads_equal_and_saves_to_the_same_bytes(schema, tmp_path):
    schema.save(tmp_path / "a")
    loaded = Schema.load(tmp_path / "a")
    for name, value in vars(replace(schema)).items():
        if isinstance(value, pd.DataFrame):
            assert_frame_equal(getattr(loaded, name), value)
        else:
            assert getattr(loaded, name) == value
    Schema.load(tmp_path / "a").save(tmp_path / "b")
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "b"]


@pytest.mark.slow
def test_damage_is_an_error_that_names_the_file_or_changes_nothing(tmp_path):
    path = tmp_path / "model.schema"
    SCHEMA.save(path)
    whole = path.read_bytes()
    rng = np.random.default_rng(0)
    for at in [*rng.integers(0, len(whole), 60), *range(len(whole) - 200, len(whole), 2)]:
        flipped = whole[:at] + bytes([whole[at] ^ 1 << rng.integers(8)]) + whole[at + 1 :]
        for content in (flipped, whole[:at]):
            path.write_bytes(content)
            try:
                loaded = Schema.load(path)
            except (DamageError, InputError) as error:
                assert "model.schema" in str(error)
            else:
                assert loaded.annotations() == SCHEMA.annotations()
                assert loaded.var.equals(VAR) and loaded.statistics.equals(SCHEMA.statistics)


def test_a_later_version_is_refused_by_name(tmp_path):
    with zipfile.ZipFile(tmp_path / "s", "w") as archive:
        archive.writestr("schema.json", json.dumps({"shardify_schema": 2}))
    with pytest.raises(InputError, match="version 2"):
        Schema.load(tmp_path / "s")


def test_a_failed_save_leaves_nothing_behind(tmp_path):
    (tmp_path / "folder").mkdir()
    with pytest.raises(InputError, match="Cannot write"):
        SCHEMA.save(tmp_path / "folder")
    assert [path.name for path in tmp_path.iterdir()] == ["folder"]


def test_genes_go_by_id_versioned_id_or_symbol_in_the_order_given():
    assert SCHEMA.gene_columns(["Tex19.1", "ENSG00000002586.4", "TP53"]).tolist() == [3, 1, 0]


@pytest.mark.parametrize(
    ("genes", "message"),
    [
        (["Tp53"], "Did you mean 'TP53'"),
        (["Tex19.2"], "no gene 'Tex19.2'"),
        (["CD99"], "'ENSG00000002586', 'ENSG00000292348'"),
        (["TP53", "ENSG00000141510"], "more than once"),
        ("TP53", "a list"),
    ],
)
def test_unknown_ambiguous_and_repeated_genes_are_errors(genes, message):
    with pytest.raises(InputError, match=message):
        SCHEMA.gene_columns(genes)


def test_embeddings_follow_the_genes():
    assert SCHEMA.gene_embeddings(["Tex19.1", "TP53"]).tolist() == [[3, 7], [0, 4]]
    assert SCHEMA.gene_embeddings().shape == (4, 2)
    with pytest.raises(InputError, match="no gene embeddings"):
        replace(SCHEMA, var=VAR[["symbol"]]).gene_embeddings()


def test_a_subtree_holds_the_classes_at_or_under_a_term():
    assert SCHEMA.subtree("T cell") == SCHEMA.subtree(T) == (1, 2)
    assert SCHEMA.subtree("CD4") == (1,)
    assert JOINT.subtree("T cell") == (0, 2)
    with pytest.raises(InputError, match="Did you mean 'T cell'"):
        SCHEMA.subtree("T cells")
    with pytest.raises(InputError, match="--hierarchy"):
        replace(SCHEMA, hierarchies={}).subtree("T cell")


def test_rolled_up_classes_are_coded_though_no_cell_carries_them():
    rolled = replace(SCHEMA, classes=("lymphocyte", "T cell", "odd"))
    assert rolled.subtree("lymphocyte") == (0, 1)
    assert rolled.class_hierarchy().terms == (T, "odd", LYMPH)
    assert rolled.class_hierarchy().leaf_first([0, 1, 2, -1]).tolist() == [2, 0, 1, -1]
    assert rolled.aliases() == {LYMPH: (0,), T: (1,)}


def test_aliases_give_ids_for_names_and_names_for_ids():
    assert SCHEMA.aliases() == {B: (0,), CD4: (1,), CD8: (2,)}
    assert replace(SCHEMA, classes=(CD8, T)).aliases() == {"CD8": (0,), "T cell": (1,)}
    assert JOINT.aliases()[f"d2 | {CD8}"] == (2,)


def test_the_repr_says_what_is_inside():
    assert "3 of type: 'B cell', 'CD4', 'CD8'" in repr(SCHEMA)
