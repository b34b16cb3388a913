import pandas as pd

from shardify._schema.genes import organism_groups, strip_version


def test_versions_are_stripped_from_ensembl_ids_only():
    stripped = {
        "ENSG00000141510.17": "ENSG00000141510",
        "ENSG00000002586.20_PAR_Y": "ENSG00000002586",
        "ENSG00000002586_PAR_Y": "ENSG00000002586",
        "ENSMUSG00000064341.1": "ENSMUSG00000064341",
    }
    kept = ["Tex19.1", "Tex19.2", "AC135119.1", "ENSAP1.1", "7SK_ENSG00000260682.1", ""]
    assert strip_version([*stripped, *kept]).tolist() == [*stripped.values(), *kept]
    assert strip_version([]).tolist() == []


def test_genes_of_no_known_organism_join_the_only_one():
    assert organism_groups(pd.DataFrame({"organism": ["b", None]})).tolist() == [0, 0]
    assert organism_groups(pd.DataFrame({"organism": ["b", None, "a"]})).tolist() == [1, -1, 0]
