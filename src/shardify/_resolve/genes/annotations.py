"""Reading gene positions from GTF, GFF3, BED and tables, for `positions` to match to the genes.

All come out as BED counts them: `start` is from 0, and `end` is one past the last base.
"""

import re
from collections.abc import Iterable
from decimal import Decimal
from itertools import islice
from typing import Any
from urllib.parse import unquote

import numpy as np
import pandas as pd

from shardify._core.errors import InputError, listing
from shardify._resolve.genes.table import as_texts
from shardify._schema.genes import matches, strip_version
from shardify._tables.text import read_lines
from shardify._tables.user_tables import find_column, is_parquet, read_table

ID_NAMES = (
    *("gene id", "gene ids", "ensembl id", "ensembl gene id", "gene stable id", "feature id"),
    *("gene stable id version", "ensembl gene id version", "ensembl", "id"),
)
SYMBOL_NAMES = (
    *("gene name", "symbol", "gene symbol", "gene symbols", "external gene name", "feature name"),
    *("hgnc symbol", "mgi symbol", "gene", "name2", "name"),
)
_ONE_BASED_STARTS = ("gene start (bp)", "start position", "gene seq start")
_COLUMN_NAMES = {
    "chromosome": (
        *("chromosome", "chrom", "chr", "chromosome name", "chromosome/scaffold name"),
        *("seqnames", "seqname", "seqid", "seq name", "contig"),
    ),
    "start": ("start", "chrom start", "gene start", "tx start", *_ONE_BASED_STARTS),
    "end": (
        *("end", "chrom end", "gene end", "tx end", "stop"),
        *("gene end (bp)", "end position", "gene seq end"),
    ),
    "strand": ("strand", "seq strand"),
}
_STRANDS = (
    dict.fromkeys(("+", "1", "+1", "plus", "forward"), "+")
    | dict.fromkeys(("-", "-1", "minus", "reverse"), "-")
    | dict.fromkeys(("", ".", "*", "?", "0", "na", "nan"), "")
)
_ABSENT = r"(?i)^(?:|na|n/a|#n/a|nan|none|null|\.|-|-1|-1\.0)$"
# Digits in groups of three. One dot alone is not taken for a separator: 1.234 may be a fraction.
_GROUPED = (
    r"^[0-9]{1,3}(?:(?:[,' \x{a0}\x{202f}][0-9]{3})+(?:\.00?)?|(?:\.[0-9]{3}){2,}"
    r"|(?:[. \x{a0}\x{202f}][0-9]{3})+,00?)$"
)
_WHOLE = r"^[0-9]{1,15}(?:[.,]00?)?$"
_SCIENTIFIC = r"^[1-9](?:[.,][0-9]{1,30})?[eE]\+?[0-9]{1,2}$"

_GFF_LINE = re.compile(r"(?:[^\t]+\t){3} *[0-9]+ *\t *[0-9]+ *\t[^\t]*\t *[-+.?] *\t[^\t]*\t")
_GFF_ATTRIBUTE = re.compile(r'(?:^|;)\s*(\w+)(?:=([^;]*)|\s+"([^"]*)"|\s+([^;]*))')
_GFF_GENE_ID = re.compile(r'gene_id[= ]"?([^";]+)')
_GFF_POSITION = re.compile(r"[0-9]{1,15}")

_GffGene = tuple[str, str, str, int, int, str]
_GFF_COLUMNS = ("id", "symbol", "chromosome", "start", "end", "strand")


def read_annotation(path: str) -> pd.DataFrame:
    """Return a row for each locus, with `id`, `symbol`, `chromosome`, `start`, `end` and `strand`.

    Text that is not given is empty. Overlapping rows of one gene, such as transcripts, become one.
    """
    lines = () if is_parquet(path) else read_lines(path)
    head = islice((line for line in lines if line.strip() and not line.startswith("#")), 5)
    genes = _read_gff(path) if any(map(_GFF_LINE.match, head)) else _read_position_table(path)
    # GENCODE repeats X's pseudoautosomal genes on Y, where no read is counted.
    genes = genes[(genes["id"] != "") & ~matches(genes["id"].to_numpy(object), "_PAR_Y$")]
    genes = genes[genes["start"] >= 0]
    if genes.empty:
        raise InputError(f"{path} gives no gene a position. Give a GTF, GFF3, BED or a table.")
    return _merge_overlapping(genes.assign(id=strip_version(genes["id"].to_numpy(object))))


def position_columns(names: Iterable[Any], where: str) -> dict[str, Any]:
    """Map `chromosome`, `start`, `end` and `strand` to the column that holds each, if one does."""
    header = pd.DataFrame(columns=list(names))
    found = {
        role: find_column(header, _COLUMN_NAMES[role], where, required=False)
        for role in _COLUMN_NAMES
    }
    return {role: name for role, name in found.items() if name is not None}


def parse_positions(frame: pd.DataFrame, columns: dict[str, Any], path: str | None) -> pd.DataFrame:
    """Parse a frame's `position_columns`. A row without a position gets -1 and empty text.

    A value that cannot be parsed is an error that names `path`. If `path` is None, as for an
    input's own var, such a value counts as missing.
    """
    chromosome = _stripped_texts(frame[columns["chromosome"]])
    strand = _parse_strands(frame[columns["strand"]], path) if "strand" in columns else ""
    ends = [frame[columns[role]] for role in ("start", "end") if role in columns]
    precision = max(map(_precision, ends))
    start = _parse_numbers(ends[0], precision, path)
    end = _parse_numbers(ends[1], precision, path) if "end" in columns else np.full(len(frame), -1)
    if find_column(frame[[columns["start"]]], _ONE_BASED_STARTS, path, required=False) is not None:
        start = np.where(start > 0, start - 1, start)
    backwards = (end >= 0) & (end < start)
    if path is not None and backwards.any():
        row = backwards.argmax()
        raise InputError(
            f"{path}, row {row + 1}: the gene ends at {end[row]}, before it starts. Give the "
            "lower position as the start, whatever the strand."
        )
    placed = (start >= 0) & ~backwards & ~matches(chromosome, _ABSENT)
    return pd.DataFrame(
        {
            "chromosome": np.where(placed, chromosome, ""),
            "start": np.where(placed, start, -1),
            "end": np.where(placed, end, -1),
            "strand": np.where(placed, strand, "").astype(object),
        }
    )


def _read_position_table(path: str) -> pd.DataFrame:
    """Read BED, or a table with a header, into the columns of `read_annotation`."""
    known = [
        *ID_NAMES,
        *SYMBOL_NAMES,
        *(name for names in _COLUMN_NAMES.values() for name in names),
    ]
    frame = read_table(path, expect=known)
    if frame.columns[0] == 0:  # There is no header, so this must be BED.
        if frame.shape[1] < 4 or not matches(as_texts(frame[1]), f"{_WHOLE}|{_SCIENTIFIC}").any():
            raise InputError(
                f"{path} is not GTF, GFF3, or BED with names in its fourth column, and its first "
                f"row ({listing(frame.iloc[0].dropna(), 4)}) is no header that shardify knows. "
                "Call a table's columns gene_id or gene_name, chromosome, start, end and strand."
            )
        frame = frame.rename(columns={0: "chrom", 1: "start", 2: "end", 3: "name", 5: "strand"})
    # These calls raise if the chromosome, the start or every name of the gene is missing.
    for role in ("chromosome", "start"):
        find_column(frame, _COLUMN_NAMES[role], path)
    row_names = ("column 1", "Unnamed: 0")
    find_column(frame, (*ID_NAMES[:1], *SYMBOL_NAMES, *ID_NAMES[1:], *row_names), path)

    def column(names: tuple[str, ...]) -> np.ndarray:
        name = find_column(frame, names, path, required=False)
        return np.full(len(frame), "", object) if name is None else as_texts(frame[name])

    ids, symbols, rows = column(ID_NAMES), column(SYMBOL_NAMES), column(row_names)
    if not any(ids) and not matches(rows, "^[0-9]*$").all():
        ids = rows
    placed = parse_positions(frame, position_columns(frame.columns, path), path)
    return placed.assign(id=np.where(ids != "", ids, symbols), symbol=symbols)


def _stripped_texts(column: pd.Series) -> np.ndarray:
    """Return a column as text. A chromosome that was read as the float 1.0 becomes `1`."""
    codes, values = pd.factorize(column)
    words = [re.sub(r"^(-?[0-9]+)\.0+$", r"\1", str(value).strip()) for value in values]
    return np.array([*words, ""], object)[codes]


def _parse_strands(column: pd.Series, path: str | None) -> np.ndarray:
    words = _stripped_texts(column)
    meanings = {word: _STRANDS.get(word.lower().replace("−", "-")) for word in set(words)}
    strands = pd.Series(words).map(meanings)
    if path is not None and strands.isna().any():
        row = strands.isna().argmax()
        raise InputError(
            f"{path}, row {row + 1}: {words[row][:40]!r} is not a strand. Write + or -, or 1 or -1."
        )
    return as_texts(strands)


def _decimal(text: str) -> Decimal:
    return Decimal(text.replace(",", "."))


def _precision(column: pd.Series) -> int:
    """Return the most significant digits that any number in scientific notation has here."""
    text = as_texts(column)
    numbers = map(_decimal, text[matches(text, _SCIENTIFIC)])
    return max((len(number.as_tuple().digits) for number in numbers), default=0)


def _is_rounded(text: str, precision: int) -> bool:
    """Return whether a number in scientific notation may have lost digits, like 1.23E+08.

    Args:
        precision: The most digits of any such number in its table.
    """
    number = _decimal(text)
    digits, needed = number.as_tuple().digits, number.adjusted() + 1
    if len(digits) >= needed:
        return False
    # Only zeros were dropped if the file's other numbers show that its writer keeps enough
    # digits, or if R wrote it: R writes 100000 as 1e+05 wherever that takes no more characters.
    from_r = "e+" in text and len(text) <= needed
    return digits[-1] == 0 or not (precision >= needed or from_r)


def _parse_numbers(column: pd.Series, precision: int, path: str | None) -> np.ndarray:
    """Return a column as int64 positions, with -1 where there is none."""
    text = as_texts(column)
    grouped, whole = matches(text, _GROUPED), matches(text, _WHOLE)
    numbers = np.full(len(text), -1.0)
    numbers[whole] = [float(number.replace(",", ".")) for number in text[whole]]
    numbers[grouped] = [float(re.sub(r"[.,]00?$|\D", "", number)) for number in text[grouped]]
    scientific, rounded = matches(text, _SCIENTIFIC), np.zeros(len(text), bool)
    numbers[scientific] = [float(_decimal(number)) for number in text[scientific]]
    rounded[scientific] = [_is_rounded(number, precision) for number in text[scientific]]
    numbers[rounded | (numbers >= 1e15) | (numbers % 1 > 0)] = -1
    wrong = (numbers < 0) & ~matches(text, _ABSENT)
    if path is not None and wrong.any():
        row = wrong.argmax()
        cause = "may have lost its last digits" if rounded[row] else "is not a position"
        raise InputError(
            f"{path}, row {row + 1}: {text[row][:40]!r} in column {column.name!r} {cause}. "
            "Write positions as whole numbers, in full."
        )
    return numbers.astype(np.int64)


def _merge_overlapping(genes: pd.DataFrame) -> pd.DataFrame:
    """Merge the rows of each gene that overlap on one chromosome into one row."""
    repeated = genes["id"].duplicated(keep=False)
    rows = genes[repeated].sort_values(["id", "chromosome", "start"], kind="stable")
    gene = rows.groupby(["id", "chromosome"], sort=False).ngroup()
    furthest_end = rows[["start", "end"]].max(axis=1).groupby(gene).cummax().groupby(gene).shift()
    locus = (~(rows["start"] <= furthest_end)).cumsum()
    merged = rows.groupby(locus).agg(dict.fromkeys(genes.columns, "first") | {"end": "max"})
    return pd.concat([genes[~repeated], merged], ignore_index=True)


def _read_gff(path: str) -> pd.DataFrame:
    """Read a GTF or GFF3 file into a row for each gene.

    A gene with no line of its own, as in UCSC's files and added transgenes, spans its exons.
    """
    genes: list[_GffGene] = []
    with_own_line: set[str] = set()
    spans: dict[tuple[str, str], _GffGene] = {}
    for number, line in enumerate(read_lines(path), 1):
        if line.startswith("##FASTA"):
            break
        if not line.strip() or line.lstrip().startswith(("#", "track ", "browser ")):
            continue
        values = line.split("\t", 8)
        if len(values) < 9:
            raise InputError(
                f"{path}, line {number}: a GTF or GFF3 line has 9 columns between tabs, and this "
                f"has {len(values)}. If the file was cut short, download it again."
            )
        kind = values[2].strip().lower()
        if kind in ("gene", "pseudogene") or kind.endswith("_gene"):
            genes.append(_parse_gff_line(values, path, number))
            with_own_line.add(genes[-1][0])
        elif kind in ("exon", "transcript"):
            found = _GFF_GENE_ID.search(values[8])
            if found and found[1] not in with_own_line:
                name, symbol, chromosome, start, end, strand = _parse_gff_line(values, path, number)
                if old := spans.get((name, chromosome)):
                    symbol, start, end = old[1] or symbol, min(start, old[3]), max(end, old[4])
                spans[name, chromosome] = name, symbol, chromosome, start, end, strand
    genes += [gene for gene in spans.values() if gene[0] not in with_own_line]
    return pd.DataFrame(genes, columns=_GFF_COLUMNS)


def _parse_gff_line(values: list[str], path: str, number: int) -> _GffGene:
    """Return the `_GFF_COLUMNS` of one line, given its nine values."""
    chromosome, _, _, start, end, _, strand, _, text = (cell.strip() for cell in values)
    if not (
        _GFF_POSITION.fullmatch(start)
        and _GFF_POSITION.fullmatch(end)
        and 0 < int(start) <= int(end)
    ):
        raise InputError(
            f"{path}, line {number}: {start[:30]!r} to {end[:30]!r} is not a range of positions "
            "counted from 1. Correct the line."
        )
    if text.startswith('"') and text.endswith('"'):  # A spreadsheet has quoted it.
        text = text[1:-1].replace('""', '"')
    attributes = {
        key: (unquote(encoded) or quoted or bare).strip()
        for key, encoded, quoted, bare in reversed(_GFF_ATTRIBUTE.findall(text))
    }
    symbol = attributes.get("gene_name") or attributes.get("Name") or attributes.get("gene", "")
    name = attributes.get("gene_id") or re.sub("^gene[:-]", "", attributes.get("ID", "")) or symbol
    if not name:
        raise InputError(f"{path}, line {number}: this gene has no gene_id, ID or Name. Add one.")
    if attributes.get("ID", "").endswith("_PAR_Y"):
        name = attributes["ID"]
    return name, symbol, chromosome, int(start) - 1, int(end), strand if strand in "+-" else ""
