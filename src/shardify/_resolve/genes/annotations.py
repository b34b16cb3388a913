"""Gene positions from GTF, GFF3, BED and tables, all as BED counts: from 0, the end left out."""

import re
from collections.abc import Iterable
from decimal import Decimal
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd

from shardify._core.errors import InputError, listing
from shardify._resolve.genes.gff import is_record, read_gff
from shardify._resolve.genes.table import texts
from shardify._schema.genes import matches, strip_version
from shardify._tables.text import read_bytes
from shardify._tables.user_tables import find_column, read_lines, read_table

ID_NAMES = (
    *("gene id", "gene ids", "ensembl id", "ensembl gene id", "gene stable id", "feature id"),
    *("gene stable id version", "ensembl gene id version", "ensembl", "id"),
)
SYMBOL_NAMES = (
    *("gene name", "symbol", "gene symbol", "gene symbols", "external gene name", "feature name"),
    *("hgnc symbol", "mgi symbol", "gene", "name2", "name"),
)
_FROM_ONE = ("gene start (bp)", "start position", "gene seq start")
_ROLES = {
    "chromosome": (
        *("chromosome", "chrom", "chr", "chromosome name", "chromosome/scaffold name"),
        *("seqnames", "seqname", "seqid", "seq name", "contig"),
    ),
    "start": ("start", "chrom start", "gene start", "tx start", *_FROM_ONE),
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
# `1.234` alone could be a fraction.
_GROUPED = (
    r"^[0-9]{1,3}(?:(?:[,' \x{a0}\x{202f}][0-9]{3})+(?:\.00?)?|(?:\.[0-9]{3}){2,}"
    r"|(?:[. \x{a0}\x{202f}][0-9]{3})+,00?)$"
)
_WHOLE = r"^[0-9]{1,15}(?:[.,]00?)?$"
_SCIENTIFIC = r"^[1-9](?:[.,][0-9]{1,30})?[eE]\+?[0-9]{1,2}$"


def read_annotation(path: str) -> pd.DataFrame:
    """A row for each locus: `id`, `symbol`, `chromosome`, `start`, `end` and `strand`.

    Text is empty where it is not given. Overlapping rows of one gene, such as transcripts, are one.
    """
    head = () if is_parquet(path) else islice(_uncommented(read_lines(path)), 5)
    genes = read_gff(read_lines(path), path) if any(map(is_record, head)) else _read_table(path)
    # GENCODE repeats X's pseudoautosomal genes on Y, where no read is counted.
    genes = genes[(genes["id"] != "") & ~matches(genes["id"].to_numpy(object), "_PAR_Y$")]
    genes = genes[genes["start"] >= 0]
    if genes.empty:
        raise InputError(f"{path} gives no gene a position. Give a GTF, GFF3, BED or a table.")
    return _loci(genes.assign(id=strip_version(genes["id"].to_numpy(object))))


def position_columns(names: Iterable[Any], where: str) -> dict[str, Any]:
    """Which of these columns hold the `chromosome`, `start`, `end` and `strand`, where any does."""
    header = pd.DataFrame(columns=list(names))
    found = {role: find_column(header, _ROLES[role], where, required=False) for role in _ROLES}
    return {role: name for role, name in found.items() if name is not None}


def coordinates(frame: pd.DataFrame, columns: dict[str, Any], path: str | None) -> pd.DataFrame:
    """The `position_columns` of a frame, with -1 and empty text in rows that have no position.

    What is not a position is an error in a file, and no position where `path` is None.
    """
    chromosome = _words(frame[columns["chromosome"]])
    strand = _strands(frame[columns["strand"]], path) if "strand" in columns else ""
    ends = [frame[columns[role]] for role in ("start", "end") if role in columns]
    precision = max(map(_precision, ends))
    start = _numbers(ends[0], precision, path)
    end = _numbers(ends[1], precision, path) if "end" in columns else np.full(len(frame), -1)
    if find_column(frame[[columns["start"]]], _FROM_ONE, path, required=False) is not None:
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


def is_parquet(path: str) -> bool:
    return next(read_bytes(path), b"").startswith(b"PAR1\x15")


def _uncommented(lines: Iterable[str]) -> Iterable[str]:
    return (line for line in lines if line.strip() and not line.startswith("#"))


def _read_table(path: str) -> pd.DataFrame:
    known = [*ID_NAMES, *SYMBOL_NAMES, *(name for names in _ROLES.values() for name in names)]
    frame = read_table(path, expect=known)
    if frame.columns[0] == 0:
        if frame.shape[1] < 4 or not matches(texts(frame[1]), f"{_WHOLE}|{_SCIENTIFIC}").any():
            raise InputError(
                f"{path} is not GTF, GFF3, or BED with names in its fourth column, and its first "
                f"row ({listing(frame.iloc[0].dropna(), 4)}) is no header that shardify knows. "
                "Call a table's columns gene_id or gene_name, chromosome, start, end and strand."
            )
        frame = frame.rename(columns={0: "chrom", 1: "start", 2: "end", 3: "name", 5: "strand"})
    for role in ("chromosome", "start"):
        find_column(frame, _ROLES[role], path)
    row_names = ("column 1", "Unnamed: 0")
    find_column(frame, (*ID_NAMES[:1], *SYMBOL_NAMES, *ID_NAMES[1:], *row_names), path)
    ids, symbols, rows = (
        np.full(len(frame), "", object) if name is None else texts(frame[name])
        for names in (ID_NAMES, SYMBOL_NAMES, row_names)
        for name in [find_column(frame, names, path, required=False)]
    )
    if not any(ids) and not matches(rows, "^[0-9]*$").all():
        ids = rows
    placed = coordinates(frame, position_columns(frame.columns, path), path)
    return placed.assign(id=np.where(ids != "", ids, symbols), symbol=symbols)


def _words(column: pd.Series) -> np.ndarray:
    """A column as text, in which a chromosome that was read as the float 1.0 is `1`."""
    codes, values = pd.factorize(column)
    words = [re.sub(r"^(-?[0-9]+)\.0+$", r"\1", str(value).strip()) for value in values]
    return np.array([*words, ""], object)[codes]


def _strands(column: pd.Series, path: str | None) -> np.ndarray:
    words = _words(column)
    meanings = {word: _STRANDS.get(word.lower().replace("−", "-")) for word in set(words)}
    strands = pd.Series(words).map(meanings)
    if path is not None and strands.isna().any():
        row = strands.isna().argmax()
        raise InputError(
            f"{path}, row {row + 1}: {words[row][:40]!r} is not a strand. Write + or -, or 1 or -1."
        )
    return texts(strands)


def _decimal(text: str) -> Decimal:
    return Decimal(text.replace(",", "."))


def _precision(column: pd.Series) -> int:
    """The most significant digits that a number in scientific notation has here."""
    text = texts(column)
    numbers = map(_decimal, text[matches(text, _SCIENTIFIC)])
    return max((len(number.as_tuple().digits) for number in numbers), default=0)


def _is_rounded(text: str, precision: int) -> bool:
    """Whether a number in scientific notation may have lost digits, as Excel's 1.23E+08 has.

    Args:
        precision: The most digits of any such number in its table.
    """
    number = _decimal(text)
    digits, needed = number.as_tuple().digits, number.adjusted() + 1
    if len(digits) >= needed:
        return False
    # A writer that keeps enough digits has only dropped zeros. So has R, which writes 100000
    # as 1e+05 where that is no longer.
    from_r = "e+" in text and len(text) <= needed
    return digits[-1] == 0 or not (precision >= needed or from_r)


def _numbers(column: pd.Series, precision: int, path: str | None) -> np.ndarray:
    """int64 positions, -1 where there is none."""
    text = texts(column)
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


def _loci(genes: pd.DataFrame) -> pd.DataFrame:
    repeated = genes["id"].duplicated(keep=False)
    rows = genes[repeated].sort_values(["id", "chromosome", "start"], kind="stable")
    gene = rows.groupby(["id", "chromosome"], sort=False).ngroup()
    reach = rows[["start", "end"]].max(axis=1).groupby(gene).cummax().groupby(gene).shift()
    locus = (~(rows["start"] <= reach)).cumsum()
    merged = rows.groupby(locus).agg(dict.fromkeys(genes.columns, "first") | {"end": "max"})
    return pd.concat([genes[~repeated], merged], ignore_index=True)
