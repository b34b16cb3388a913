"""What `--genes` asks for: a share of the inputs, or a file that lists a vocabulary."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from shardify._core.errors import InputError, listing, note
from shardify._resolve.genes.annotations import ID_NAMES, SYMBOL_NAMES, is_parquet
from shardify._resolve.genes.table import GeneTable, texts
from shardify._schema.genes import matches, stable_ids
from shardify._tables.text import read_bytes
from shardify._tables.user_tables import find_column, read_table, read_text

_PLAIN_NAMES = ("genes", "feature", "features", "var names", "token", "index", "x")
_JSON = re.compile(r'^[ \t]*(?:\{|\[\s*["\]])', re.MULTILINE)
_SPECIAL = r"^(?:<[^>]*>|\[[^\]]*\])$"
_TOTAL = re.compile(r"(grand )?totals?:?", re.IGNORECASE)


@dataclass(frozen=True)
class GeneList:
    """A vocabulary, and a float32 row of `embeddings` for each gene if the file has them."""

    genes: GeneTable
    embeddings: np.ndarray | None


def share_of(which: str | None) -> float | None:
    """The share of inputs that must measure a gene: 0 for the union, and None for a file."""
    if which is None or which.lower() in ("union", "intersection"):
        return float(which is not None and which.lower() == "intersection")
    if Path(which).exists():
        return None
    try:
        share = float(which[:-1]) / 100 if which.endswith("%") else float(which)
    except ValueError:
        share = -1
    if not 0 < share <= 1:
        raise InputError(
            f"--genes {which} is not a file, 'union', 'intersection', or a share of the inputs "
            "above 0 and at most 1, such as 0.8."
        )
    return share


def read_gene_list(path: str) -> GeneList:
    """Read a list, a table, a JSON list or token dictionary, or a parquet table of embeddings."""
    if re.match(rb"\x80[\x02-\x05]", next(read_bytes(path), b"")):
        raise InputError(f"{path} is a pickle, which could run code. Save it with json.dump.")
    parquet = is_parquet(path)
    symbols = embeddings = None
    if not parquet and _JSON.search(text := read_text(path)):
        ids = _from_json(text, path)
    else:
        frame = read_table(path, expect=(*ID_NAMES, *SYMBOL_NAMES, *_PLAIN_NAMES))
        if frame.columns[0] == 0 and _starts_with_header(frame):
            note(f"{path}: the first row ({listing(frame.iloc[0].dropna())}) is taken as a header.")
            frame = frame.iloc[1:]
        ids, symbols = _from_table(frame, path)
        embeddings = _embeddings(frame, path) if parquet else None
    special = matches(ids, _SPECIAL)
    if special.any():
        note(f"{path}: the tokens {listing(ids[special])} are not genes, and are left out.")
    rows = np.flatnonzero(~special)
    if len(rows) and _TOTAL.fullmatch(ids[rows[-1]]):
        note(f"{path}: the last row, {str(ids[rows[-1]])!r}, is not a gene, and is left out.")
        rows = rows[:-1]
    genes = GeneTable.of(ids[rows], None if symbols is None else symbols[rows])
    if not len(genes):
        raise InputError(f"{path} lists no gene. Give one id or symbol a line.")
    if (genes.names == "").any():
        raise InputError(f"{path}: row {rows[genes.names == ''][0] + 1} names no gene. Remove it.")
    repeated = pd.unique(genes.names[pd.Index(genes.names).duplicated()])
    if len(repeated):
        raise InputError(f"{path} lists {listing(repeated)} more than once. Keep one of each.")
    return GeneList(genes, None if embeddings is None else embeddings[rows])


def _from_json(text: str, path: str) -> np.ndarray:
    try:
        tokens: Any = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({error}). Save it again.") from None
    if isinstance(tokens, dict) and all(type(number) is int for number in tokens.values()):
        tokens = sorted(tokens, key=tokens.__getitem__)
    if not isinstance(tokens, list) or not all(isinstance(token, str) for token in tokens):
        raise InputError(
            f'{path} must be a list of genes, or map each to a whole number: {{"TP53": 0, ...}}.'
        )
    return np.array([token.strip().encode(errors="replace").decode() for token in tokens], object)


def _starts_with_header(frame: pd.DataFrame) -> bool:
    """A header of unknown names shows by its blank corner, or by the ids under a word."""
    if len(frame) < 3:
        return False
    if pd.isna(frame.iloc[0, 0]):
        return True
    columns = (GeneTable.of(texts(column)) for _, column in frame.iloc[:, :3].items())
    return any(
        genes.stable[1:].all()
        and genes.is_gene[0]
        and not genes.stable[0]
        and not matches(genes.ids[:1], f"{_SPECIAL}|^(?:ENS|FBgn|WBGene).*[0-9]")[0]
        for genes in columns
    )


def _from_table(frame: pd.DataFrame, path: str) -> tuple[np.ndarray, np.ndarray | None]:
    """The column that holds ids, and the one of symbols where there is another."""
    if len(frame) == 1 and frame.columns[0] == 0 and frame.shape[1] > 1:
        return texts(frame.iloc[0].dropna()), None
    worded = frame[[name for name, column in frame.items() if _holds_names(column)]]
    if worded.columns.empty:
        # Entrez ids are numbers, and so are row names.
        named = find_column(frame, ID_NAMES, path, required=False)
        if named is None and frame.shape[1] != 1:
            raise InputError(f"{path} has no column of genes. Call it 'gene_id' or 'symbol'.")
        return texts(frame.iloc[:, 0] if named is None else frame[named]), None
    symbol = find_column(worded, SYMBOL_NAMES, path, required=False)
    stable = [name for name, column in worded.items() if _holds_ids(column)]
    chosen = find_column(worded[stable] if stable else worded, ID_NAMES, path, required=False)
    plain = find_column(worded, _PLAIN_NAMES, path, required=False)
    chosen = next(c for c in (chosen, *stable, symbol, plain, worded.columns[0]) if c is not None)
    if symbol is None and chosen == 0 and stable and 1 in worded:
        symbol = 1  # Cell Ranger's features.tsv
    if worded.shape[1] > 1:
        where = f"column {chosen + 1}" if isinstance(chosen, int) else repr(chosen)
        note(f"{path}: the genes are those in {where}.")
    return texts(frame[chosen]), None if symbol in (None, chosen) else texts(frame[symbol])


def _holds_names(column: pd.Series) -> bool:
    sample = column.dropna().iloc[:100].tolist() if column.dtype.kind == "O" else []
    words = [value for value in sample if isinstance(value, str)]
    return not matches(words, r"^[-+0-9.,eE]*$").all()


def _holds_ids(column: pd.Series) -> bool:
    return bool((stable_ids(texts(column.dropna())) != "").mean() > 0.5)


def _embeddings(frame: pd.DataFrame, path: str) -> np.ndarray | None:
    """One column of vectors, or else two or more columns of floats."""
    vectors = [c for _, c in frame.items() if len(c) and isinstance(c.iloc[0], np.ndarray)]
    vectors = [column for column in vectors if column.iloc[0].dtype.kind == "f"]
    floats = frame.select_dtypes("floating")
    if len(vectors) > 1:
        names = listing(column.name for column in vectors)
        raise InputError(f"{path} has several columns of vectors: {names}. Keep one.")
    if not vectors and floats.shape[1] < 2:
        return None
    if vectors and len({np.shape(vector) for vector in vectors[0]}) > 1:
        raise InputError(f"{path}: the vectors in {vectors[0].name!r} must be of one length.")
    matrix = np.stack(vectors[0].tolist()) if vectors else floats.to_numpy(na_value=np.nan)
    note(f"{path}: embeddings of {matrix.shape[1]:,} dimensions are stored with the genes.")
    return matrix.astype(np.float32)
