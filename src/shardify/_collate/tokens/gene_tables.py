"""Arrays with a number for each stored gene, which `Tokens` prepares once for its kernel.

They come from `var` and from the user's mappings: a model's vocabulary, or its medians. A gene is
*eligible* if it can be a token.
"""

import hashlib
from collections import Counter
from collections.abc import Iterator, Mapping
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from shardify._collate.base import ShardSetInfo
from shardify._core.errors import InputError, listing, note, warn
from shardify._core.units import by_number, counted
from shardify._schema.genes import stable_ids, stored_ids

if TYPE_CHECKING:
    import pandas as pd

_POOR_OVERLAP = 0.5


class GeneNames(NamedTuple):
    """Each stored gene's name, stable id (or an empty text) and symbol, as arrays of objects."""

    names: np.ndarray
    ids: np.ndarray
    symbols: np.ndarray

    @classmethod
    def of(cls, var: "pd.DataFrame") -> Self:
        return cls(var.index.to_numpy(object), stored_ids(var), var["symbol"].to_numpy(object))


class FrozenMapping(Mapping[str, Any]):
    """An immutable, hashable mapping, with a repr that is short but tells mappings apart."""

    def __init__(self, entries: dict[str, Any]) -> None:
        # Pickles of release 0.1 hold these attributes, so they must keep their names.
        self._numbers = entries
        self._digest = hashlib.sha256(repr(sorted(entries.items())).encode()).hexdigest()

    def __getitem__(self, name: str) -> Any:
        return self._numbers[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._numbers)

    def __len__(self) -> int:
        return len(self._numbers)

    def __hash__(self) -> int:
        return hash(self._digest)

    def __repr__(self) -> str:
        return f"<{len(self):,} entries, {self._digest[:12]}>"

    def ids_by_key(self) -> dict[str, str]:
        """Return the stable id that each key holds, or an empty text."""
        return dict(zip(self, stable_ids(list(self)), strict=True))


def keys_by_id(ids: dict[str, str]) -> dict[str, str]:
    """Invert a mapping's `ids_by_key()`, leaving out the keys that hold no id."""
    # Where several keys hold one id, as with _PAR_Y, the shortest is the gene itself.
    return {ids[key]: key for key in sorted(ids, key=len, reverse=True) if ids[key]}


class GeneMapping(FrozenMapping):
    """A copy of a user's mapping from genes to numbers.

    `option` names the argument in messages. With `whole`, the numbers are tokens, and a list of
    names stands for a mapping to their indices.
    """

    def __init__(self, option: str, table: Any, *, whole: bool) -> None:
        if hasattr(table, "items"):
            pairs = list(table.items())
        elif whole and hasattr(table, "__getitem__") and not isinstance(table, str | bytes):
            pairs = [(name, token) for token, name in enumerate(table)]
        else:
            raise InputError(f"{option} must map genes' ids or symbols to numbers, not {table!r}.")
        for name, number in pairs:
            usable = isinstance(number, Real) and (
                not whole or (isinstance(number, Integral) and 0 <= int(number) < 2**31)
            )
            if not usable or not isinstance(name, str):
                raise InputError(
                    f"{option} must map genes' ids or symbols to "
                    f"{'whole numbers from 0' if whole else 'numbers'}, not {name!r} to {number!r}."
                )
        super().__init__({str(name): int(n) if whole else float(n) for name, n in pairs})
        if len(self) < len(pairs):
            repeats = [name for name, n in Counter(name for name, _ in pairs).items() if n > 1]
            raise InputError(f"{option} repeats {listing(repeats)}. Name each gene once.")
        self._option = option

    def align(self, genes: GeneNames, wanted: np.ndarray) -> np.ndarray:
        """Return each gene's number as float64, or NaN, and report how many `wanted` have one.

        A gene is matched by its stable id, else by its name, else by its symbol.
        """
        keys = self._keys_of(genes)
        numbers = np.array([np.nan if key is None else self[key] for key in keys], np.float64)
        listed = np.array([key is not None for key in keys], bool)
        found, total = int((wanted & listed).sum()), int(wanted.sum())
        are = by_number(found, "is", "are")
        summary = f"{found:,} of {counted(total, 'gene')} {are} in the {self._option}"
        if found < _POOR_OVERLAP * min(total, len(self)) or not found:
            advice = (
                f"Only {summary}. It has {listing(list(self)[-3:])}, and the data has "
                f"{listing(genes.names[wanted][:3])}. Check the organism and the kind of id."
            )
            if not found:
                raise InputError(advice)
            warn(advice)
        elif found < total:
            note(f"{summary}. The others will not be tokens.")
        return numbers

    def _keys_of(self, genes: GeneNames) -> list[str | None]:
        """Return the key in this mapping of each gene, or None."""
        ids = self.ids_by_key()
        by_id = keys_by_id(ids)
        keys = []
        for name, id_, symbol in zip(*genes, strict=True):
            spellings = (name,) if ids.get(name) else (by_id.get(id_), name, symbol)
            keys.append(next((key for key in spellings if key in ids), None))
        return keys


def gene_tokens(vocabulary: GeneMapping, genes: GeneNames, eligible: np.ndarray) -> np.ndarray:
    """Return each gene's int32 token, or -1 if the vocabulary lacks the gene."""
    tokens = np.nan_to_num(vocabulary.align(genes, eligible), nan=-1).astype(np.int32)
    used = tokens[eligible & (tokens >= 0)]
    if shared := len(used) - len(np.unique(used)):
        note(
            f"{counted(shared, 'gene')} {by_number(shared, 'shares', 'share')} a token with "
            "another, as genes with one symbol do."
        )
    return tokens


def gene_medians(
    given: object, info: ShardSetInfo, genes: GeneNames, eligible: np.ndarray
) -> np.ndarray:
    """Return each gene's float64 median, or NaN: from a mapping, else from the training split."""
    if isinstance(given, GeneMapping):
        medians = given.align(genes, eligible)
        reason = "the median given is not a positive number"
        eligible = eligible & ~np.isnan(medians)
    else:
        medians = info.statistics()["nonzero_median"].to_numpy(np.float64)
        reason = "a gene that no training cell expresses has no median"
    usable = (medians > 0) & (medians < np.inf)
    if not (eligible & usable).any():
        raise InputError(f"No gene can be a token: {reason}. Pass other medians=.")
    if lacking := int(np.count_nonzero(eligible & ~usable)):
        tokens = by_number(lacking, "a token", "tokens")
        note(f"{counted(lacking, 'gene')} will not be {tokens}: {reason}.")
    return np.where(usable, medians, np.nan)


def gene_sort_keys(
    order: str, var: "pd.DataFrame", batch_columns: np.ndarray, eligible: np.ndarray
) -> np.ndarray | None:
    """Return each gene's uint32 key for sorting a sequence, or None to leave it by expression."""
    if order == "expression":
        return None
    if order == "column":
        return batch_columns.astype(np.uint32)
    if "genomic_order" not in var:
        raise InputError(
            "order='genome' needs the genes' positions, and these have none. "
            "Convert with --gene-positions FILE."
        )
    keys = var["genomic_order"].to_numpy(np.int64)
    if unplaced := int(np.count_nonzero(eligible & (keys < 0))):
        report = warn if 2 * unplaced > np.count_nonzero(eligible) else note
        report(
            f"{counted(unplaced, 'gene')} {by_number(unplaced, 'has', 'have')} no position, and "
            "will follow the others in each sequence."
        )
    return np.where(keys < 0, keys.max() + 1 + batch_columns, keys).astype(np.uint32)


def check_panels(panels: np.ndarray, loaded: np.ndarray, eligible: np.ndarray) -> None:
    """Report inputs that measured no eligible gene, because their cells would be only padding."""
    usable = panels[:, eligible].any(axis=1)
    remedy = "Check the organism and the kind of id of genes=, vocabulary= and medians=."
    if not usable.any():
        genes = counted(int(eligible.sum()), "gene")
        raise InputError(
            f"These cells measured none of the {genes} that can be tokens, so every sequence "
            f"would be only padding. {remedy}"
        )
    # The loader has already warned of inputs that measured none of the loaded genes.
    if (~usable & panels[:, loaded].any(axis=1)).any():
        warn(
            "Some inputs measured none of the genes that can be tokens, so their cells are only "
            f"padding. {remedy}"
        )
