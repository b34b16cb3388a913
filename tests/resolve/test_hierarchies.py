import json
import logging
import sys

import anndata
import pandas as pd
import pytest
from cellxgene_ontology_guide import supported_versions
from cellxgene_ontology_guide.ontology_parser import OntologyParser

from shardify._core.errors import InputError, ShardifyWarning
from shardify._resolve.ontology.hierarchies import resolve_hierarchies
from shardify._resolve.options import LabelOptions
from shardify._schema.schema import Schema

pytestmark = pytest.mark.filterwarnings("error::shardify._core.errors.ShardifyWarning")

B, T, CD4, LYMPHOCYTE = "CL:0000236", "CL:0000084", "CL:0000624", "CL:0000542"
IDS = "type_ontology_term_id"


def resolve(columns, previous=None, frozen=False, renames=None, **options):
    obs = pd.DataFrame(columns).astype("category")
    if previous:
        previous = Schema((), ("type",), (), None, None, previous.encoders, previous.hierarchies)
    found = resolve_hierarchies(
        obs, LabelOptions(**options), ("type",), previous, frozen=frozen, renames=renames
    )
    json.dumps(found.findings)
    return found


def real_obs(shared_data, name):
    return anndata.read_h5ad(shared_data / "h5ad" / name).obs


@pytest.fixture
def table(tmp_path):
    path = tmp_path / "types.csv"
    path.write_text("child,parent\nCD4,T\nCD8,T\nT,lymphoid\nB,lymphoid\nmono,myeloid\n")
    return f"type={path}"


def test_hierarchies_equal_the_ontology_packages_on_a_real_file(shared_data):
    obs = real_obs(shared_data, "mouse_cellxgene.h5ad")
    found, parser = resolve(obs), OntologyParser()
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


def test_ancestors_equal_the_packages_for_every_cell_type():
    parser = OntologyParser()
    terms = [t for t, entry in parser.cxg_schema.ontology("CL").items() if not entry["deprecated"]]
    hierarchy = resolve({"type": terms}).hierarchies["type"]
    for term in terms:
        assert set(hierarchy.ancestors(term)) == set(parser.get_term_ancestors(term))


def test_odd_values_all_convert(caplog):
    values = ["CL_0000236", "T cell", "CL:0000003", f"{T} || {B}", f"{B},{T}", f"{B} (sorted)"]
    with pytest.warns(ShardifyWarning, match="not found in CL.*'CL:9999999'"):
        caplog.set_level(logging.INFO)
        found = resolve({"type": [*values, "CL:9999999", "unknown", "na", None]})
    hierarchy = found.hierarchies["type"]
    both = f"{T} || {B}"
    assert list(map(hierarchy.find, values[:5])) == [B, T, "CL:0000000", both, both]
    assert hierarchy.parents[both] == (T, B)
    assert hierarchy.parents[hierarchy.find(values[5])] == (B,)
    assert hierarchy.ancestors("CL:9999999") == ()
    assert found.encoders["type"].encode(["unknown", "na", None]).tolist() == [-1] * 3
    assert found.findings["hierarchies"]["type"]["replaced"] == {"CL:0000003": "CL:0000000"}
    assert "CL:0000003 -> CL:0000000" in caplog.text


def test_ids_without_a_twin_get_the_ontologys_names():
    assert resolve({"type": [B, T]}).encoders["type"].names == ("T cell", "B cell")


def test_a_labs_own_names_are_placed_by_their_twin():
    found = resolve({"type": ["my B", "my T"], IDS: [B, T]})
    assert found.hierarchies["type"].value_terms == (B, T)
    assert found.encoders[IDS].names == ("my T", "my B")


def test_names_are_trusted_over_ids_that_contradict_them():
    with pytest.warns(ShardifyWarning, match="disagree on 'B cell', 'T cell'"):
        found = resolve({"type": ["B cell", "T cell"], IDS: [T, B]})
    assert found.encoders["type"].ids == found.hierarchies["type"].value_terms == (B, T)
    assert found.encoders[IDS].names == ("T cell", "B cell")


def test_real_files_with_shuffled_ids_go_by_their_names(shared_data):
    with pytest.warns(ShardifyWarning, match="disagree"):
        sample = resolve(real_obs(shared_data, "human_cellxgene_sample.h5ad"))
    assert sample.hierarchies["cell_type"].find("B cell") == B
    assert sample.hierarchies["cell_type"].find("native cell") == "CL:0000000"
    with pytest.warns(ShardifyWarning, match="disagree"):
        assert "celltype" not in resolve(real_obs(shared_data, "zheng68k.h5ad")).hierarchies


def test_the_ontology_package_is_untouched_unless_a_column_holds_ids(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, supported_versions.__name__, None)
    caplog.set_level(logging.INFO)
    assert not resolve({"type": ["CL_1", "B cell"], "species": ["NCBITaxon:9606"] * 2}).hierarchies
    assert not resolve({"type": [B]}, no_ontology=True).hierarchies
    assert not caplog.messages
    found = resolve({"type": ["B cell"], IDS: [B]})
    assert len(caplog.messages) == 1 and "shardify[ontology]" in caplog.text
    assert not found.hierarchies and found.encoders["type"].ids == (B,)


def test_categorical_and_label_columns_get_encoders():
    obs = pd.DataFrame({"cluster": [2, 1], "n": [1, 2], "_split": pd.Categorical(["val", "train"])})
    found = resolve_hierarchies(obs, LabelOptions(), ("cluster",), None)
    values = {column: encoder.values for column, encoder in found.encoders.items()}
    assert values == {"cluster": ("1", "2"), "_split": ("train", "val")}


def test_a_table_places_a_labs_labels(table):
    with pytest.warns(ShardifyWarning, match=r"not found in types\.csv.*'doublet'"):
        found = resolve({"type": ["CD4", "T", "B", "doublet"]}, hierarchy=table)
    hierarchy = found.hierarchies["type"]
    assert hierarchy.ancestors("CD4") == ("T", "lymphoid")
    assert (hierarchy.leaves, hierarchy.internal) == (("B", "CD4", "doublet"), ("T",))
    assert found.encoders["type"].ids == (None,) * 4


def test_an_obo_file_agrees_with_the_package(shared_data):
    parser = OntologyParser()
    live = [t for t, e in parser.cxg_schema.ontology("HsapDv").items() if not e["deprecated"]]
    path = shared_data / "ontology" / "hsapdv.obo"
    hierarchy = resolve({"type": live}, hierarchy=f"type={path}").hierarchies["type"]
    for term in live:
        assert set(hierarchy.ancestors(term)) == set(parser.get_term_ancestors(term))


def test_a_file_or_column_that_does_not_fit_is_an_error(table):
    with pytest.raises(InputError, match="none of the values"):
        resolve({"type": ["neuron"]}, hierarchy=table)
    with pytest.raises(InputError, match="Did you mean 'types'"):
        resolve({"types": ["B"]}, hierarchy=table)


def test_added_terms_are_coded_in_the_hierarchy_that_has_them(table):
    columns = {"type": ["CD4", "B"], "ids": [CD4, B]}
    found = resolve(columns, hierarchy=table, add_term=("lymphoid", "T cell", "mono", "neuron"))
    assert found.hierarchies["type"].terms == ("B", "CD4", "mono", "lymphoid")
    assert found.hierarchies["ids"].terms == (B, CD4, "CL:0000540", T)
    with pytest.raises(InputError, match="Did you mean 'lymphoid'"):
        resolve({"type": ["B"]}, hierarchy=table, add_term="lymphiod")


def test_an_append_keeps_codes_ids_and_added_terms():
    first = resolve({"type": ["my T"], IDS: [T], "old": ["x"]}, add_term="lymphocyte")
    second = resolve({"type": ["my B"], IDS: [B]}, first)
    assert second.encoders["type"].ids == second.hierarchies["type"].value_terms == (T, B)
    assert second.hierarchies["type"].internal == (LYMPHOCYTE,)
    assert second.encoders["old"] == first.encoders["old"]


def test_an_append_without_the_file_knows_the_stored_terms(table):
    first = resolve({"type": ["CD4"]}, hierarchy=table, add_term="lymphoid")
    with pytest.warns(ShardifyWarning, match="'B'"):
        without = resolve({"type": ["T", "B"]}, first).hierarchies["type"]
    assert (without.ancestors("T"), without.ancestors("B")) == (("lymphoid",), ())
    again = resolve({"type": ["B"]}, first, hierarchy=table).hierarchies["type"]
    assert again.terms == ("CD4", "B", "lymphoid")


def test_frozen_columns_get_no_new_codes_but_ours_do():
    first = resolve({"type": [T], "_source": ["a"]})
    like = resolve({"type": [B], "_source": ["b"]}, first, frozen=True)
    assert (like.encoders["type"], like.hierarchies) == (first.encoders["type"], first.hierarchies)
    assert like.encoders["_source"].values == ("a", "b")


def test_renamed_labels_get_a_place(table):
    renames = {"CD4": "any T", "CD8": "any T", "B": "B cell", "Monocyte": "mono"}
    found = resolve({"type": list(renames)}, hierarchy=table, renames=renames)
    hierarchy = found.hierarchies["type"]
    assert hierarchy.ancestors("any T") == ("T", "lymphoid")
    assert hierarchy.find("B cell") == "B"
    assert hierarchy.ancestors("mono") == ("myeloid",)


def test_a_label_matched_by_a_synonym_or_in_another_case_is_reported(caplog):
    caplog.set_level(logging.INFO)
    hierarchy = resolve({IDS: [CD4, "t cell", "B lymphocyte"]}).hierarchies[IDS]
    assert hierarchy.value_terms == (B, CD4, T)
    assert "'B lymphocyte -> B cell', 't cell -> T cell'" in caplog.text
