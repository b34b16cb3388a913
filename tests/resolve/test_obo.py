import gzip
import re

import pandas as pd
import pytest
from obs_sources import samples
from text_inputs import CHILD_PARENT_TABLE, OBO

from shardify import InputError, ShardifyWarning

EDGES = {"NA": {"T cell"}, "01": {"T cell"}, "T cell": {"cell", "blood"}}


@pytest.fixture
def read(convert, tmp_path):
    """Save a hierarchy file, and return the hierarchy that it gives a column of `values`."""

    def read(content, values=tuple(EDGES), name="terms"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        shards = convert(samples(kind=values), no_label=True, hierarchy={"kind": tmp_path / name})
        return shards.schema.hierarchies["kind"]

    return read


def edges(hierarchy):
    return {term: set(parents) for term, parents in hierarchy.parents.items() if parents}


@pytest.mark.parametrize(
    "content",
    [OBO, OBO.replace("\n", "\r\n").encode("utf-16"), gzip.compress(OBO.encode())],
    ids=["plain", "windows", "gzip"],
)
def test_obo_gives_names_links_and_replacements(read, content):
    with pytest.warns(ShardifyWarning, match="not found.*'immune thing'"):
        hierarchy = read(content, ["X:2", "X:3", "X:9", 'T "lymphocyte"', "immune thing"])
    assert edges(hierarchy) == {"X:2": {"X:1", "X:4"}}
    assert hierarchy.name("X:2") == "T cell, odd!"
    assert (
        hierarchy.find('T "lymphocyte"') == hierarchy.find("X:3") == hierarchy.find("X:9") == "X:2"
    )
    assert hierarchy.releases == {"terms": "lab/2024"}


@pytest.mark.parametrize(
    ("name", "terms"), [("hsapdv.obo", 260), ("blood_and_immune_upper_slim.obo", 1078)]
)
@pytest.mark.filterwarnings("ignore:.*obsolete terms have no replacement")
def test_real_obo_files_give_every_term_and_link(read, shared_data, name, terms):
    path = shared_data / "ontology" / name
    stanzas = [s for s in path.read_text().split("\n[") if s.startswith("Term]")]
    link = r"^(?:is_a:|relationship: (?:part_of|BFO:0000050)) (\S+)(?!.*(?:gci_|all_only))"
    ids = [re.search(r"^id: (\S+)", stanza, re.M)[1] for stanza in stanzas]
    hierarchy = read(path.read_bytes(), ids)
    assert len(stanzas) == terms
    for term, stanza in zip(ids, stanzas, strict=True):
        assert term in hierarchy.parents or "replaced_by:" in stanza
        assert set(hierarchy.parents.get(term, ())) == set(re.findall(link, stanza, re.M))


@pytest.mark.parametrize(
    "content",
    [
        CHILD_PARENT_TABLE,
        CHILD_PARENT_TABLE.partition("\n")[2].replace(",", "\t"),
        "Our types\n\n"
        + CHILD_PARENT_TABLE.replace("child,parent", "Child , PARENT").replace(",", ";"),
        "note,parent,child\n,T cell,NA\n,T cell,01\nx,cell,T cell\n,blood,T cell\n",
        "parent,subtype\nT cell,NA\nT cell,01\ncell,T cell\nblood,T cell\n",
    ],
)
@pytest.mark.slow
def test_a_table_gives_the_same_links_and_release_however_it_is_laid_out(read, content):
    hierarchy = read(content)
    assert edges(hierarchy) == EDGES
    assert hierarchy.releases == read(CHILD_PARENT_TABLE).releases


def test_a_parquet_table_may_hold_numbers(read):
    table = pd.DataFrame({"child": [1, 2], "parent": [2, None]})
    assert edges(read(table.to_parquet(), ["1"])) == {"1": {"2"}}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,b\nb,c\nc,a\n", "cycle.*'a' -> 'b' -> 'c'|cycle.*'b' -> 'c' -> 'a'"),
        ("a,a\n", "'a' -> 'a'"),
        ("[Term]\nid: X:1\nis_a: X:2\n[Term]\nid: X:2\nis_a: X:1\n", "cycle.*'X:1' -> 'X:2'"),
        ("[Term]\nname: a\n", "line 1.*needs one id"),
        ("[Term]\nid: X:1\nis_a\n", "line 3"),
        ("[Term]\nid: X:1\n[Te", "line 3"),
        ("format-version: 1.2\n", r"no \[Term\]"),
        ("<?xml version='1.0'?>", "OWL"),
        ("a,b,c\nd,e,f\n", "one called .child."),
        ("child,parent\n", "no label a parent"),
        ("child,parent\na,b\n,c\n", "'c' with no child"),
        pytest.param("".join(f"t{i},t{i + 1}\n" for i in range(2000)), "limit is 1,000", id="deep"),
    ],
)
def test_a_bad_file_is_an_error_that_names_it(read, content, message):
    with pytest.raises(InputError, match=message) as caught:
        read(content, name="lab.txt")
    assert "lab.txt" in str(caught.value)


def test_a_parent_spelled_in_two_ways_is_warned_about(read):
    with pytest.warns(ShardifyWarning, match="'T cell', 't  Cell.'"):
        read("CD4,T cell\nCD8,t  Cell.\n", ["CD4"])


def test_parents_by_id_of_children_by_name_are_refused(convert, saved):
    path = saved("id,label,parent\n1,blood,\n2,lymphoid,1\n3,T,2\n4,B,2\n")
    with pytest.raises(InputError, match="'parent' are found in 'id', and not in 'label'"):
        convert(samples(cell_type=["T", "B"]), hierarchy={"cell_type": path})
