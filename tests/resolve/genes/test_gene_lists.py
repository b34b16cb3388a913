import gzip
import json
import warnings

import numpy as np
import pandas as pd
import pytest
from gene_sources import cells, columns_of, converted, human

from shardify import InputError

pytestmark = pytest.mark.filterwarnings("error")

IDS = C, A, B = human([3, 1, 2])
LISTS = {
    "lines": f"{C}\n{A}\n{B}\n",
    "versions, blanks and a comment": f"# my genes\n{C}.4\n\n  {A}.1 \n{B}.12",
    "a header": f"Gene_ID\n{C}\n{A}\n{B}\n",
    "an unknown header": f"my panel\n{C}\n{A}\n{B}\n",
    "one line": f"{C}, {A}, {B}\n",
    "R": f'"","x"\n"1","{C}"\n"2","{A}"\n"3","{B}"\n',
    "pandas": f",0\n0,{C}\n1,{A}\n2,{B}\n",
    "row names": f",mean\n{C},1.5\n{A},2\n{B},3\n",
    "a table": f"rank;symbol;ensembl_id\n1;C;{C}\n2;A;{A}\n3;B;{B}\n",
    "a total": f"gene_id,cells\n{C},1\n{A},2\n{B},3\nTotal,6\n",
    "Cell Ranger": "".join(f"{i}\tS{k}\tGene Expression\n" for k, i in enumerate(IDS)),
    "special tokens": f"[PAD]\n[CLS]\n{C}\n{A}\n{B}\n",
    "a JSON list": json.dumps(IDS),
    "a token dictionary": json.dumps({A: 7, "<pad>": 0, B: 9, C: 2}),
}


def saved(tmp_path, text):
    (tmp_path / "genes").write_bytes(text if isinstance(text, bytes) else text.encode())
    return str(tmp_path / "genes")


@pytest.mark.parametrize("form", LISTS)
@pytest.mark.slow
def test_every_form_of_list_gives_the_genes_in_its_order(tmp_path, form):
    source = cells(human(range(5)))
    windows = LISTS[form].replace("\n", "\r\n").encode("utf-16")
    for text in (LISTS[form], windows, gzip.compress(windows)):
        shards = converted(tmp_path, source, genes=saved(tmp_path, text), overwrite=True)
        assert list(shards.var.index) == IDS


@pytest.mark.parametrize("genes", [["NA", "None", "nan"], ["7157", "01", "1"], ["TP53"]])
def test_names_stay_text(tmp_path, genes):
    warnings.filterwarnings("ignore", ".*look like row numbers")
    shards = converted(tmp_path, cells(["A", *genes]), genes=saved(tmp_path, "\n".join(genes)))
    assert list(shards.var.index) == genes


def test_a_list_may_name_antibodies_and_a_shared_name_means_the_gene(tmp_path):
    types = ["Antibody Capture", "Antibody Capture", "Gene Expression"]
    source = cells(["CD4", "IgG1", "CD4"], feature_types=types)
    shards = converted(tmp_path, source, genes=saved(tmp_path, "CD4\nIgG1\n"))
    assert columns_of(shards) == [-1, 1, 0]
    assert shards.var["is_gene"].tolist() == [True, False]


def test_a_list_that_the_inputs_do_not_match_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"AnnData( 1)? has 'X', 'Y'; .*genes has 'ENSG"):
        converted(tmp_path, cells("XY"), genes=saved(tmp_path, LISTS["lines"]))


@pytest.mark.parametrize("layout", ["columns", "vectors"])
def test_embeddings_come_back_aligned_to_the_genes(tmp_path, layout):
    matrix = np.random.default_rng(0).normal(size=(3, 12))
    table = pd.DataFrame(matrix, IDS).rename(columns=str)
    if layout == "vectors":
        table = pd.DataFrame({"gene": IDS, "embedding": list(matrix)})
    table.to_parquet(tmp_path / "genes.parquet")
    shards = converted(tmp_path, cells(human(range(5))), genes=tmp_path / "genes.parquet")
    embeddings = shards.schema.gene_embeddings([A, C])
    np.testing.assert_array_equal(embeddings, matrix[[1, 0]].astype(np.float32))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "empty"),
        ("gene_id\n", "no gene"),
        ("A\nB\nA\n", "'A' more than once"),
        ("gene_id,n\nA,1\n,2\n", "row 2 names no gene"),
        ('{"A": 0, "B"', "not valid JSON"),
        ('// tokens\n{"A": 0, "B": 1}', "not valid JSON"),
        ('{"A": "B"}', "whole number"),
        ("1,2\n3,4\n5,6\n", "no column of genes"),
        (b"\x80\x04\x95\x10\x00\x00\x00\x00\x00\x00\x00}\x94", "pickle"),
    ],
)
def test_a_bad_list_is_refused_with_its_cause(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        converted(tmp_path, cells("AB"), genes=saved(tmp_path, text))
