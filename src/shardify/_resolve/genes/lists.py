"""Reading the value of `--genes`: a share of the inputs, or a file that lists the vocabulary."""

import json
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from shardify._core.errors import InputError, listing, note
from shardify._resolve.genes.annotations import ID_NAMES, SYMBOL_NAMES
from shardify._resolve.genes.table import GeneTable, as_texts
from shardify._schema.genes import matches, stable_ids
from shardify._tables.text import read_bytes, read_text
from shardify._tables.user_tables import find_column, is_parquet, read_table

_GENERIC_NAMES = ("genes", "feature", "features", "var names", "token", "index", "x")
_JSON = re.compile(r'^[ \t]*(?:\{|\[\s*["\]])', re.MULTILINE)
_SPECIAL_TOKEN = r"^(?:<[^>]*>|\[[^\]]*\])$"
_TOTAL = re.compile(r"(grand )?totals?:?", re.IGNORECASE)


def required_share(which: str) -> float | None:
    """Return the share of inputs that must have a gene: 0 for the union, and None for a file."""
    if which.lower() in ("union", "intersection"):
        return float(which.lower() == "intersection")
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


def read_gene_list(path: str) -> tuple[GeneTable, np.ndarray | None]:
    """Read a list, a table, a JSON list or token dictionary, or a parquet table of embeddings.

    Return the genes in the file's order, and a float32 embedding for each if the file has them.
    """
    if re.match(rb"\x80[\x02-\x05]", next(read_bytes(path), b"")):
        raise InputError(f"{path} is a pickle, which could run code. Save it with json.dump.")
    parquet = is_parquet(path)
    symbols = embeddings = None
    if not parquet and _JSON.search(text := read_text(path)):
        ids = _from_json(text, path)
    else:
        frame = read_table(path, expect=(*ID_NAMES, *SYMBOL_NAMES, *_GENERIC_NAMES))
        # The columns are numbered if the first row has none of the expected names.
        if frame.columns[0] == 0 and _starts_with_header(frame):
            note(f"{path}: the first row ({listing(frame.iloc[0].dropna())}) is taken as a header.")
            frame = frame.iloc[1:]
        ids, symbols = _from_table(frame, path)
        embeddings = _embeddings(frame, path) if parquet else None
    special = matches(ids, _SPECIAL_TOKEN)
    if special.any():
        note(f"{path}: special tokens are not genes, and are left out: {listing(ids[special])}.")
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
    return genes, None if embeddings is None else embeddings[rows]


def with_input_kinds(listed: GeneTable, features: GeneTable) -> GeneTable:
    """Give each listed name the kind that it has among the inputs' features.

    A name that the inputs give only to an antibody, say, is that antibody. If the inputs have no
    genes at all, a name that they lack is not taken for a gene either.
    """
    others, genes = features[~features.is_gene], features[features.is_gene]
    kind_of = dict(zip([*others.symbols, *others.names], [*others.kinds] * 2, strict=True))
    names = pd.Series(listed.names, dtype=object)
    kinds = as_texts(names.map(kind_of).mask(names.isin(genes.names) | names.isin(genes.symbols)))
    if not len(genes):
        kinds = np.where((kinds == "") & ~listed.stable, "other", kinds)
    return replace(listed, kinds=np.where(listed.is_gene, kinds, listed.kinds))


def _from_json(text: str, path: str) -> np.ndarray:
    """Return the names in a JSON list, or the keys of a token dictionary in the tokens' order."""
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
    """Return whether the first row is a header: it starts blank, or has a word above stable ids."""
    if len(frame) < 3:
        return False
    if pd.isna(frame.iloc[0, 0]):
        return True
    columns = (GeneTable.of(as_texts(column)) for _, column in frame.iloc[:, :3].items())
    return any(
        genes.stable[1:].all()
        and genes.is_gene[0]
        and not genes.stable[0]
        and not matches(genes.ids[:1], f"{_SPECIAL_TOKEN}|^(?:ENS|FBgn|WBGene).*[0-9]")[0]
        for genes in columns
    )


def _from_table(frame: pd.DataFrame, path: str) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the column that names the genes, and the symbols if another column has those.

    The best column holds stable ids or is named for ids. Next come symbols, a generic name such as
    `genes`, and the first column of text.
    """
    if len(frame) == 1 and frame.columns[0] == 0 and frame.shape[1] > 1:  # All on one line.
        return as_texts(frame.iloc[0].dropna()), None
    candidates = frame[[name for name, column in frame.items() if _holds_names(column)]]
    if candidates.columns.empty:
        # Numbers may be Entrez ids or row numbers, so the column must be named or the only one.
        named = find_column(frame, ID_NAMES, path, required=False)
        if named is None and frame.shape[1] != 1:
            raise InputError(f"{path} has no column of genes. Call it 'gene_id' or 'symbol'.")
        return as_texts(frame.iloc[:, 0] if named is None else frame[named]), None
    symbol = find_column(candidates, SYMBOL_NAMES, path, required=False)
    id_columns = [name for name, column in candidates.items() if _holds_ids(column)]
    chosen = find_column(
        candidates[id_columns] if id_columns else candidates, ID_NAMES, path, required=False
    )
    generic = find_column(candidates, _GENERIC_NAMES, path, required=False)
    chosen = next(
        c for c in (chosen, *id_columns, symbol, generic, candidates.columns[0]) if c is not None
    )
    if symbol is None and chosen == 0 and id_columns and 1 in candidates:
        symbol = 1  # As in Cell Ranger's features.tsv.
    if candidates.shape[1] > 1:
        where = f"column {chosen + 1}" if isinstance(chosen, int) else repr(chosen)
        note(f"{path}: the genes are those in {where}.")
    return as_texts(frame[chosen]), None if symbol in (None, chosen) else as_texts(frame[symbol])


def _holds_names(column: pd.Series) -> bool:
    """Return whether any of a column's first values is text that is not a number."""
    sample = column.dropna().iloc[:100].tolist() if column.dtype.kind == "O" else []
    words = [value for value in sample if isinstance(value, str)]
    return not matches(words, r"^[-+0-9.,eE]*$").all()


def _holds_ids(column: pd.Series) -> bool:
    return bool((stable_ids(as_texts(column.dropna())) != "").mean() > 0.5)


def _embeddings(frame: pd.DataFrame, path: str) -> np.ndarray | None:
    """Return a table's embeddings: its one column of vectors, or two or more columns of floats."""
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
    note(f"{path}: embeddings of length {matrix.shape[1]:,} are stored with the genes.")
    return matrix.astype(np.float32)
