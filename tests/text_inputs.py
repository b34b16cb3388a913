"""Samples of what users write: an obs to query, tables, hierarchies and gene annotations."""

import numpy as np
import pandas as pd

OBS = pd.DataFrame(
    {
        "primary": pd.array([True, False, None, True], "boolean"),
        "assay": pd.Categorical(["10x", "it's", None, "unknown"]),
        "other": ["10x", "10x", None, "NA"],
        "n.genes": [100, 2**62 + 1, 300, 2**62],
        "mito %": np.float32([0.1, 0.2, np.nan, 1]),
        "small": pd.array([1, None, 3, 4], "Int8"),
        "cluster": pd.Categorical([3, 1, None, 3]),
        "flag": pd.Categorical([True, None, False, True]),
        "stage": pd.Categorical(["late", "early", None, "mid"], ["early", "mid", "late"], True),
        "donor": pd.Categorical([1, "1", "01", None]),
        "empty": pd.Categorical([None] * 4, []),
        "bytes": [b"a", b"b", b"a", b"c"],
    },
    index=["a", "a", "b", "c"],
)


PLAIN = 'cell,label\nc1,"naïve, CD4"\nc2,NA\nc3,None\nc4,01\nc5,1\nc6,\n'


def separated(mark):
    return PLAIN.replace(",", mark).replace(f"{mark} CD4", ", CD4")


SAVED = {
    "plain": PLAIN,
    "tabs": separated("\t").replace('"', ""),
    "semicolons": separated(";").replace('"', ""),
    "bars": separated("|"),
    "spaces": separated("   "),
    "stray spaces": separated(" , ").replace("\n", " \n "),
    "declared": "sep=:\n" + separated(":"),
    "capitals": PLAIN.replace("cell,label", "CELL,Label"),
    "blank rows": "\n" + PLAIN.replace("\n", "\n\n,\n"),
    "title": "Labels of May\n" + PLAIN,
    "padded title": "Labels of May,\n,\n" + PLAIN,
    "full title": "Exported,2024-05-01\n" + PLAIN,
    "comments": "# made by a script, v2\n# on Monday\n" + PLAIN,
    "trailing separators": PLAIN.replace("\n", ",\n"),
    "leading separators": "," + PLAIN.replace("\n", "\n,"),
    "dropped blanks": PLAIN.replace("c6,", "c6"),
    "joined with cat": PLAIN.replace("c4", "\ufeffcell,label\nc4"),
    "decomposed": PLAIN.replace("ï", "i\u0308").replace(" CD4", "\xa0CD4"),
    "fenced": f"```csv\n{PLAIN}```\n",
}


OBO = r"""format-version: 1.2
data-version: lab/2024

[Term]
id: X:1
name: cell

! a comment
[Term]
id: X:2
name: T cell\, odd\! {source="a"} ! a comment
alt_id: X:9
synonym: "T \"lymphocyte\"" EXACT []
synonym: "immune thing" BROAD []
is_a: X:1 {is_inferred="true"} ! cell
is_a: X:7 {gci_relation="part_of", gci_filler="Y:1"}
relationship: part_of X:4 ! blood
relationship: develops_from X:5

[Typedef]
id: part_of
is_a: overlaps

[Term]
id: X:3
is_obsolete: true
replaced_by: X:2
"""


CHILD_PARENT_TABLE = "child,parent\nNA,T cell\n01,T cell\nT cell,cell\nT cell,blood\ncell,\n"

A, B = "ENSG00000000001", "ENSG00000000002"
ANNOTATIONS = {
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
