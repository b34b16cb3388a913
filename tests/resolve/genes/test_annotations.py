import gzip

import pandas as pd
import pytest
from gene_sources import cells, converted
from text_inputs import ANNOTATIONS, A, B

from shardify import InputError

EXPECTED = [(A, "1", 999, 2000, "+"), (B, "X", 1199999, 1300000, "-")]


def saved(tmp_path, text):
    (tmp_path / "genes").write_bytes(text if isinstance(text, bytes) else text.encode())
    return str(tmp_path / "genes")


def annotated(tmp_path, path, ids=(A, B, "C", "T")):
    """The var of cells with these features. In the files, C has no position and T is no gene."""
    return converted(tmp_path, cells(ids), gene_positions=path, overwrite=True).var


def loci(var):
    placed = var.loc[var["start"] >= 0, ["chromosome", "start", "end", "strand"]]
    return sorted(placed.itertuples(name=None))


@pytest.mark.parametrize("form", ANNOTATIONS)
@pytest.mark.slow
def test_every_format_gives_the_same_positions_counted_from_zero(tmp_path, form):
    windows = ANNOTATIONS[form].replace("\n", "\r\n").encode("utf-8-sig")
    for text in (ANNOTATIONS[form], windows, gzip.compress(ANNOTATIONS[form].encode("utf-16"))):
        assert loci(annotated(tmp_path, saved(tmp_path, text))) == EXPECTED


def test_parquet_gives_the_same_positions(tmp_path):
    frame = pd.DataFrame(EXPECTED, columns=["gene_id", "chrom", "start", "end", "strand"])
    frame.astype({"start": float}).set_index("gene_id").to_parquet(tmp_path / "genes.parquet")
    assert loci(annotated(tmp_path, tmp_path / "genes.parquet")) == EXPECTED


@pytest.mark.filterwarnings("ignore:.*a position, from")
@pytest.mark.parametrize(
    "name", ["gencode_v29_excerpt.gtf.gz", "ensembl_excerpt.gtf", "gencode_v28_excerpt.gff3"]
)
@pytest.mark.slow
def test_real_annotations_give_what_pandas_reads_from_their_gene_lines(tmp_path, shared_data, name):
    path = shared_data / "genes" / name
    lines = pd.read_csv(path, sep="\t", comment="#", header=None, dtype={0: str})
    genes = lines[lines[2] == "gene"]
    ids = genes[8].str.extract(r"(ENSG\d+)")[0]
    others = lines[8].str.extractall(r"(ENS[A-Z]\d+)")[0]
    var = annotated(tmp_path, path, dict.fromkeys([*ids, *others]))
    assert loci(var) == sorted(zip(ids, genes[0], genes[3] - 1, genes[4], genes[6], strict=True))
    assert var["symbol"].iloc[0] == "DDX11L1"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("gene_id,chrom,end\nA,1,5\n", "no column 'start'"),
        ("chrom,start,end\n1,2,5\n", "no column 'gene id'"),
        ("1\t2\t5\n1\t7\t9\n", "BED with names in its fourth column"),
        ("gene_id,chrom,start,end\nA,1,5,9\nB,1,1.23E+08,9\n", "row 2: '1.23E\\+08'"),
        ("gene_id,chrom,start,end\nA,1,1.234,9000\n", "'1.234' in column 'start'"),
        ("gene_id,chrom,start,end\nA,1,9,5\n", "before it starts"),
        ("gene_id,chrom,start,strand\nA,1,9,(1)\n", "not a strand"),
        ("gene_id,chrom,start,end\n", "gives no gene a position"),
        (ANNOTATIONS["GTF"][:-60], "line 5: .* cut short"),
        (ANNOTATIONS["GTF"].replace("\t1200000", "\t12x"), "line 4: '12x'"),
    ],
)
def test_a_bad_annotation_is_refused_with_its_cause(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        converted(tmp_path, cells("AB"), gene_positions=saved(tmp_path, text))
