"""The genes of a GTF or GFF3 file."""

import re
from collections.abc import Iterable
from urllib.parse import unquote

import pandas as pd

from shardify._core.errors import InputError

_RECORD = re.compile(r"(?:[^\t]+\t){3} *[0-9]+ *\t *[0-9]+ *\t[^\t]*\t *[-+.?] *\t[^\t]*\t")
_ATTRIBUTE = re.compile(r'(?:^|;)\s*(\w+)(?:=([^;]*)|\s+"([^"]*)"|\s+([^;]*))')
_GENE_ID = re.compile(r'gene_id[= ]"?([^";]+)')
_POSITION = re.compile(r"[0-9]{1,15}")

Gene = tuple[str, str, str, int, int, str]
COLUMNS = ("id", "symbol", "chromosome", "start", "end", "strand")


def is_record(line: str) -> bool:
    return _RECORD.match(line) is not None


def read_gff(lines: Iterable[str], path: str) -> pd.DataFrame:
    """A row for each gene, with `start` counted from 0.

    A gene with no line of its own, as in UCSC's files and added transgenes, spans its exons.
    """
    genes: list[Gene] = []
    named: set[str] = set()
    spans: dict[tuple[str, str], Gene] = {}
    for number, line in enumerate(lines, 1):
        if line.startswith("##FASTA"):
            break
        if not line.strip() or line.lstrip().startswith(("#", "track ", "browser ")):
            continue
        cells = line.split("\t", 8)
        if len(cells) < 9:
            raise InputError(
                f"{path}, line {number}: a GTF or GFF3 line has 9 columns between tabs, and this "
                f"has {len(cells)}. If the file was cut short, download it again."
            )
        kind = cells[2].strip().lower()
        if kind in ("gene", "pseudogene") or kind.endswith("_gene"):
            genes.append(_gene(cells, path, number))
            named.add(genes[-1][0])
        elif kind in ("exon", "transcript"):
            found = _GENE_ID.search(cells[8])
            if found and found[1] not in named:
                name, symbol, chromosome, start, end, strand = _gene(cells, path, number)
                if old := spans.get((name, chromosome)):
                    symbol, start, end = old[1] or symbol, min(start, old[3]), max(end, old[4])
                spans[name, chromosome] = name, symbol, chromosome, start, end, strand
    genes += [gene for gene in spans.values() if gene[0] not in named]
    return pd.DataFrame(genes, columns=COLUMNS)


def _gene(cells: list[str], path: str, number: int) -> Gene:
    chromosome, _, _, start, end, _, strand, _, text = (cell.strip() for cell in cells)
    if not (_POSITION.fullmatch(start) and _POSITION.fullmatch(end) and 0 < int(start) <= int(end)):
        raise InputError(
            f"{path}, line {number}: {start[:30]!r} to {end[:30]!r} is not a range of positions "
            "counted from 1. Correct the line."
        )
    if text.startswith('"') and text.endswith('"'):  # quoted by a spreadsheet
        text = text[1:-1].replace('""', '"')
    attributes = {
        key: (unquote(encoded) or quoted or bare).strip()
        for key, encoded, quoted, bare in reversed(_ATTRIBUTE.findall(text))
    }
    symbol = attributes.get("gene_name") or attributes.get("Name") or attributes.get("gene", "")
    name = attributes.get("gene_id") or re.sub("^gene[:-]", "", attributes.get("ID", "")) or symbol
    if not name:
        raise InputError(f"{path}, line {number}: this gene has no gene_id, ID or Name. Add one.")
    if attributes.get("ID", "").endswith("_PAR_Y"):
        name = attributes["ID"]
    return name, symbol, chromosome, int(start) - 1, int(end), strand if strand in "+-" else ""
