import logging
import sys

import anndata
import pandas as pd
import pytest
from cellxgene_ontology_guide import supported_versions
from cellxgene_ontology_guide.ontology_parser import OntologyParser
from obs_sources import Rows, findings, samples

from shardify import InputError, ShardifyWarning

pytestmark = pytest.mark.filterwarnings("error::shardify.ShardifyWarning")

B, T, CD4, LYMPHOCYTE = "CL:0000236", "CL:0000084", "CL:0000624", "CL:0000542"
IDS = "type_ontology_term_id"


def categories(columns, name="rows"):
    return Rows(pd.DataFrame(columns).astype("category").rename(index=str), name)


@pytest.fixture
def schema_of(convert):
    """Convert categorical columns, by default into one class, and return the schema."""

    def schema_of(columns, **options):
        return convert(categories(columns), no_label="label" not in options, **options).schema

    return schema_of


def real_obs(shared_data, name):
    return anndata.read_h5ad(shared_data / "h5ad" / name).obs.drop(
        columns="is_primary_data", errors="ignore"
    )


@pytest.fixture
def table(tmp_path):
    path = tmp_path / "types.csv"
    path.write_text("child,parent\nCD4,T\nCD8,T\nT,lymphoid\nB,lymphoid\nmono,myeloid\n")
    return f"type={path}"


@pytest.mark.slow
def test_hierarchies_equal_the_ontology_packages_on_a_real_file(schema_of, shared_data):
    obs = real_obs(shared_data, "mouse_cellxgene.h5ad")
    found, parser = schema_of(obs), OntologyParser()
    for column in ("cell_type", "tissue", "disease", "development_stage", "assay"):
        ids = dict(zip(obs[column], obs[f"{column}_ontology_term_id"], strict=True))
        hierarchy = found.hierarchies[column]
        assert set(hierarchy.terms) == set(ids.values())
        assert found.encoders[column].ids == tuple(ids[name] for name in sorted(ids))
        for name, term in ids.items():
            assert set(hierarchy.ancestors(name)) == set(parser.get_term_ancestors(term))
            below = set(parser.get_term_descendants(term)) & hierarchy.parents.keys()
            assert set(hierarchy.descendants(term)) == below
            assert (term in hierarchy.internal) == bool(below & set(ids.values()))
        assert found.hierarchies[f"{column}_ontology_term_id"].parents == hierarchy.parents
    version = parser.cxg_schema.supported_ontologies["CL"]["version"]
    assert found.hierarchies["cell_type"].releases == {"CL": version}


@pytest.mark.slow
def test_ancestors_equal_the_packages_for_every_cell_type(schema_of):
    parser = OntologyParser()
    terms = [t for t, entry in parser.cxg_schema.ontology("CL").items() if not entry["deprecated"]]
    hierarchy = schema_of({"type": terms}).hierarchies["type"]
    for term in terms:
        assert set(hierarchy.ancestors(term)) == set(parser.get_term_ancestors(term))


def test_odd_values_all_convert(convert, caplog):
    values = ["CL_0000236", "T cell", "CL:0000003", f"{T} || {B}", f"{B},{T}", f"{B} (sorted)"]
    with pytest.warns(ShardifyWarning, match="not found in CL.*'CL:9999999'"):
        caplog.set_level(logging.INFO)
        shards = convert(
            categories({"type": [*values, "CL:9999999", "unknown", "na", None]}), no_label=True
        )
    found = shards.schema
    hierarchy = found.hierarchies["type"]
    both = f"{T} || {B}"
    assert list(map(hierarchy.find, values[:5])) == [B, T, "CL:0000000", both, both]
    assert hierarchy.parents[both] == (T, B)
    assert hierarchy.parents[hierarchy.find(values[5])] == (B,)
    assert hierarchy.ancestors("CL:9999999") == ()
    assert found.encoders["type"].encode(["unknown", "na", None]).tolist() == [-1] * 3
    assert findings(shards)["hierarchies"]["type"]["replaced"] == {"CL:0000003": "CL:0000000"}
    assert "CL:0000003 -> CL:0000000" in caplog.text


def test_ids_without_a_column_of_names_get_the_ontologys_names(schema_of):
    assert schema_of({"type": [B, T]}).encoders["type"].names == ("T cell", "B cell")


def test_a_labs_own_names_are_placed_by_the_column_of_ids(schema_of):
    found = schema_of({"type": ["my B", "my T"], IDS: [B, T]})
    assert found.hierarchies["type"].value_terms == (B, T)
    assert found.encoders[IDS].names == ("my T", "my B")


def test_names_are_trusted_over_ids_that_contradict_them(schema_of):
    with pytest.warns(ShardifyWarning, match="disagree on 'B cell', 'T cell'"):
        found = schema_of({"type": ["B cell", "T cell"], IDS: [T, B]})
    assert found.encoders["type"].ids == found.hierarchies["type"].value_terms == (B, T)
    assert found.encoders[IDS].names == ("T cell", "B cell")


@pytest.mark.slow
def test_real_files_with_shuffled_ids_go_by_their_names(schema_of, shared_data):
    with pytest.warns(ShardifyWarning, match="disagree"):
        sample = schema_of(real_obs(shared_data, "human_cellxgene_sample.h5ad"))
    assert sample.hierarchies["cell_type"].find("B cell") == B
    assert sample.hierarchies["cell_type"].find("native cell") == "CL:0000000"
    with pytest.warns(ShardifyWarning, match="disagree"):
        assert "celltype" not in schema_of(real_obs(shared_data, "zheng68k.h5ad")).hierarchies


def test_the_ontology_package_is_untouched_unless_a_column_holds_ids(
    schema_of, monkeypatch, caplog
):
    monkeypatch.setitem(sys.modules, supported_versions.__name__, None)
    caplog.set_level(logging.INFO)
    assert not schema_of(
        {"type": ["CL_1", "B cell"], "species": ["NCBITaxon:9606"] * 2}
    ).hierarchies
    assert not schema_of({"type": [B]}, no_ontology=True).hierarchies
    assert "ontology" not in caplog.text
    found = schema_of({"type": ["B cell"], IDS: [B]})
    assert caplog.text.count("shardify[ontology]") == 1
    assert not found.hierarchies and found.encoders["type"].ids == (B,)


def test_categorical_and_label_columns_get_encoders(convert):
    source = samples(cluster=[2, 1], n=[1, 2], site=pd.Categorical(["y", "x"]))
    encoders = convert(source, label="cluster").schema.encoders
    values = {column: e.values for column, e in encoders.items() if not column.startswith("_")}
    assert values == {"cluster": ("1", "2"), "site": ("x", "y")}


def test_a_table_places_a_labs_labels(schema_of, table):
    with pytest.warns(ShardifyWarning, match=r"not found in types\.csv.*'doublet'"):
        found = schema_of({"type": ["CD4", "T", "B", "doublet"]}, hierarchy=table)
    hierarchy = found.hierarchies["type"]
    assert hierarchy.ancestors("CD4") == ("T", "lymphoid")
    assert (hierarchy.leaves, hierarchy.internal) == (("B", "CD4", "doublet"), ("T",))
    assert found.encoders["type"].ids == (None,) * 4


def test_an_obo_file_agrees_with_the_package(schema_of, shared_data):
    parser = OntologyParser()
    live = [t for t, e in parser.cxg_schema.ontology("HsapDv").items() if not e["deprecated"]]
    path = shared_data / "ontology" / "hsapdv.obo"
    hierarchy = schema_of({"type": live}, hierarchy=f"type={path}").hierarchies["type"]
    for term in live:
        assert set(hierarchy.ancestors(term)) == set(parser.get_term_ancestors(term))


def test_a_file_or_column_that_does_not_fit_is_an_error(schema_of, table):
    with pytest.raises(InputError, match="none of the values"):
        schema_of({"type": ["neuron"]}, hierarchy=table)
    with pytest.raises(InputError, match="Did you mean 'types'"):
        schema_of({"types": ["B"]}, hierarchy=table)


@pytest.mark.slow
def test_added_terms_are_coded_in_the_hierarchy_that_has_them(schema_of, table):
    columns = {"type": ["CD4", "B"], "ids": [CD4, B]}
    found = schema_of(
        columns, label="type", hierarchy=table, add_term=("lymphoid", "T cell", "mono", "neuron")
    )
    assert found.hierarchies["type"].terms == ("B", "CD4", "mono", "lymphoid")
    assert found.hierarchies["ids"].terms == (B, CD4, "CL:0000540", T)
    with pytest.raises(InputError, match="Did you mean 'lymphoid'"):
        schema_of({"type": ["B"]}, hierarchy=table, add_term="lymphiod")


def test_an_append_keeps_codes_ids_and_added_terms(convert):
    first = convert(
        categories({"type": ["my T"], IDS: [T], "old": ["x"]}), label="type", add_term="lymphocyte"
    )
    second = convert(categories({"type": ["my B"], IDS: [B]}), append_to=first).schema
    assert second.encoders["type"].ids == second.hierarchies["type"].value_terms == (T, B)
    assert second.hierarchies["type"].internal == (LYMPHOCYTE,)
    assert second.encoders["old"] == first.schema.encoders["old"]


def test_an_append_without_the_ontology_knows_the_stored_terms(convert):
    first = convert(categories({"type": [CD4]}), label="type")
    with pytest.warns(ShardifyWarning, match=f"'{B}'"):
        shards = convert(categories({"type": [T, B]}), append_to=first, no_ontology=True)
    hierarchy = shards.schema.hierarchies["type"]
    assert LYMPHOCYTE in hierarchy.ancestors(T)
    assert hierarchy.ancestors(B) == ()


def test_an_append_keeps_the_stored_terms_with_the_file_or_without(convert, table, tmp_path):
    first = convert(
        categories({"type": ["CD4"]}), label="type", hierarchy=table, add_term="lymphoid"
    )
    again = convert(categories({"type": ["B"]}), append_to=first, hierarchy=table)
    assert again.schema.hierarchies["type"].terms == ("CD4", "B", "lymphoid")
    (tmp_path / "types.csv").unlink()
    without = convert(categories({"type": ["T"]}), append_to=first)
    assert without.schema.hierarchies["type"].ancestors("T") == ("lymphoid",)


def test_like_gives_no_column_new_codes_except_for_the_source(convert):
    first = convert(categories({"type": [T]}, "a"), no_label=True)
    like = convert(categories({"type": [B]}, "b"), like=first).schema
    assert like.encoders["type"] == first.schema.encoders["type"]
    assert like.hierarchies == first.schema.hierarchies
    assert like.encoders["_source"].values == ("a", "b")


def test_renamed_labels_get_a_place(schema_of, table, saved):
    renames = {"CD4": "any T", "CD8": "any T", "B": "B cell", "Monocyte": "mono"}
    path = saved("".join(f"{old},{new}\n" for old, new in renames.items()))
    found = schema_of({"type": list(renames)}, hierarchy=table, label="type", rename_labels=path)
    hierarchy = found.hierarchies["type"]
    assert hierarchy.ancestors("any T") == ("T", "lymphoid")
    assert hierarchy.find("B cell") == "B"
    assert hierarchy.ancestors("mono") == ("myeloid",)


def test_a_label_matched_by_a_synonym_or_in_another_case_is_reported(schema_of, caplog):
    caplog.set_level(logging.INFO)
    hierarchy = schema_of({IDS: [CD4, "t cell", "B lymphocyte"]}).hierarchies[IDS]
    assert hierarchy.value_terms == (B, CD4, T)
    assert "'B lymphocyte -> B cell', 't cell -> T cell'" in caplog.text
