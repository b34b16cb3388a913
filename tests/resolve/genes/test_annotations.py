import gzip
import random

import pandas as pd
import pytest
from gene_sources import cells, converted

from shardify import InputError
from shardify._resolve.genes.annotations import read_annotation
from shardify._resolve.genes.lists import read_gene_list

A, B = "ENSG00000000001", "ENSG00000000002"
EXPECTED = [(A, "1", 999, 2000, "+"), (B, "X", 1199999, 1300000, "-")]
FORMS = {
    "GTF": (
        f'#!genome\n1\te\tgene\t1000\t2000\t.\t+\t.\tgene_id "{A}.2"; gene_name "A"; level 2;\n'
        f'1\te\texon\t1000\t1100\t.\t+\t.\tgene_id "{A}.2";\n'
        f'X\te\tgene\t1200000\t1300000\t.\t-\t.\tgene_id "{B}.1"; gene_name "B";\n'
        f'Y\te\tgene\t1200000\t1300000\t.\t-\t.\tgene_id "{B}.1_PAR_Y"; gene_name "B";\n'
    ),
    "GTF of exons": (
        f'1\te\texon\t1900\t2000\t.\t+\t.\tgene_id "{A}";\n'
        f'1\te\texon\t1000\t1100\t.\t+\t.\tgene_id "{A}";\n'
        f'X\te\texon\t1200000\t1300000\t.\t-\t.\tgene_id "{B}";\n'
    ),
    "GFF3": (
        f"##gff-version 3\n1\te\tgene\t1000\t2000\t.\t+\t.\tID=gene:{A};Name=A\n###\n"
        f"1\te\tmRNA\t1000\t1500\t.\t+\t.\tID=transcript:T;Parent=gene:{A}\n"
        f"X\te\tncRNA_gene\t1200000\t1300000\t.\t-\t.\tID={B}.1;gene_id={B}.1;Name=B%2C1\n"
        f"Y\te\tncRNA_gene\t1200000\t1300000\t.\t-\t.\tID={B}.1_PAR_Y;gene_id={B}.1\n"
        "##FASTA\n>1\nACGT\n"
    ),
    "BED": (
        f'browser position 1:1-9\ntrack name="my genes"\n'
        f"1\t999\t2000\t{A}\t0\t+\nX\t1199999\t1300000\t{B}\t0\t-\n"
    ),
    "BED of transcripts, with spaces": (
        f"1 999 1500 {A} 0 +\n1 1400 2000 {A} 0 +\nX 1199999 1300000 {B} 0 -\n"
    ),
    "BioMart": (
        "Gene stable ID\tChromosome/scaffold name\tGene start (bp)\tGene end (bp)\tStrand\n"
        f"{A}\t1\t1000\t2000\t1\n{A}\t1\t1000\t2000\t1\n{B}\tX\t1200000\t1300000\t-1\n"
    ),
    "biomaRt": (
        '"","ensembl_gene_id","chromosome_name","start_position","end_position","strand"\n'
        f'"1","{A}","1",1000,2000,1\n"2","{B}","X",1.2e+06,1300000,-1\n"3","C",NA,NA,NA,NA\n'
    ),
    "a spreadsheet": (
        f"Gene positions\n\nGENE ID;Chr;Start;End;Strand\n{A};1;999;2,000;+\n"
        f"{B};X;1.199.999;1 300 000;-\n"
    ),
    "pandas": f",chrom,start,end,strand\n{A},1.0,999.0,2000.0,1.0\n{B},X,1199999.0,1300000.0,-\n",
}


def saved(tmp_path, text):
    (tmp_path / "genes").write_bytes(text if isinstance(text, bytes) else text.encode())
    return str(tmp_path / "genes")


def loci(path):
    frame = read_annotation(str(path))[["id", "chromosome", "start", "end", "strand"]]
    return sorted(frame.itertuples(index=False, name=None))


@pytest.mark.parametrize("form", FORMS)
def test_every_format_gives_the_same_positions_counted_from_zero(tmp_path, form):
    windows = FORMS[form].replace("\n", "\r\n").encode("utf-8-sig")
    for text in (FORMS[form], windows, gzip.compress(FORMS[form].encode("utf-16"))):
        assert loci(saved(tmp_path, text)) == EXPECTED


def test_parquet_gives_the_same_positions(tmp_path):
    frame = pd.DataFrame(EXPECTED, columns=["gene_id", "chrom", "start", "end", "strand"])
    frame.astype({"start": float}).set_index("gene_id").to_parquet(tmp_path / "genes.parquet")
    assert loci(tmp_path / "genes.parquet") == EXPECTED


@pytest.mark.parametrize(
    "name", ["gencode_v29_excerpt.gtf.gz", "ensembl_excerpt.gtf", "gencode_v28_excerpt.gff3"]
)
def test_real_annotations_give_what_pandas_reads_from_their_gene_lines(shared_data, name):
    path = shared_data / "genes" / name
    lines = pd.read_csv(path, sep="\t", comment="#", header=None, dtype={0: str})
    genes = lines[lines[2] == "gene"]
    ids = genes[8].str.extract(r"(ENSG\d+)")[0]
    assert loci(path) == sorted(zip(ids, genes[0], genes[3] - 1, genes[4], genes[6], strict=True))
    assert read_annotation(str(path))["symbol"].iloc[0] == "DDX11L1"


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
        (FORMS["GTF"][:-60], "line 5: .* cut short"),
        (FORMS["GTF"].replace("\t1200000", "\t12x"), "line 4: '12x'"),
    ],
)
def test_a_bad_annotation_is_refused_with_its_cause(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        converted(tmp_path, cells("AB"), gene_positions=saved(tmp_path, text))


def damaged(data, rng):
    pieces = [
        b"\t",
        b"\n",
        b",",
        b";",
        b'"',
        b"-",
        b"#",
        b"=",
        b"{",
        b"\0",
        b"\xff",
        b"9" * 30,
        b"",
    ]
    for _ in range(rng.randint(1, 5)):
        at, other = rng.randrange(len(data) + 1), rng.randrange(len(data) + 1)
        piece = rng.choice([*pieces, data[other : other + 30], rng.randbytes(1)])
        data = data[:at] + piece + data[at + rng.choice([0, 1, 5, 40, 999]) :]
    return data


@pytest.mark.filterwarnings("ignore::shardify.ShardifyWarning")
@pytest.mark.parametrize("form", [*FORMS, "JSON"])
def test_a_damaged_file_is_read_soundly_or_refused_by_name(tmp_path, form):
    rng = random.Random(form)
    for _ in range(30):
        path = saved(tmp_path, damaged(FORMS.get(form, f'{{"{A}": 0, "{B}": 1}}').encode(), rng))
        try:
            for name, chromosome, start, end, strand in loci(path):
                assert name and chromosome and strand in ("+", "-", "")
                assert start >= 0 and (end >= start or end == -1)
        except InputError as error:
            assert path in str(error)
        try:
            ids = read_gene_list(path)[0].ids
            assert all(ids) and len(set(ids)) == len(ids)
        except InputError as error:
            assert path in str(error)
