"""The genes of a mix. They are matched as when the converter merges the shard sets."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from shardify._core.errors import InputError, listing, warn
from shardify._core.units import by_number, counted
from shardify._resolve.genes.overlap import FAIL_BELOW, WARN_BELOW
from shardify._resolve.genes.stored import with_stored_columns
from shardify._resolve.genes.vocabulary import resolve_genes
from shardify._resolve.options import GeneOptions
from shardify._schema.fields import MATRIX, Field
from shardify._schema.genes import ranked_features
from shardify._schema.schema import Schema
from shardify._sources.base import Block, Genes, Source, Workspace
from shardify._sources.stored.base import StoredGenes


@dataclass(frozen=True)
class _GenesOnly(Source):
    """A source without samples, through which the resolver sees a shard set's genes."""

    title: str
    var: pd.DataFrame

    @property
    def name(self) -> str:
        return self.title

    def fields(self) -> Sequence[Field]:
        return [Field(MATRIX, "sparse")]

    def genes(self) -> Genes:
        ids, symbols = self.var.index.to_numpy(object), self.var["symbol"].to_numpy(object)
        measured = np.ones(len(ids), bool)
        return StoredGenes(self.var, ids, symbols, None, "counts", MATRIX, {}, measured)

    def obs(self) -> pd.DataFrame:
        return pd.DataFrame()

    def read(self, start: int, stop: int, workspace: Workspace) -> Iterator[Block]:
        return iter(())


def align_genes(
    schemas: Sequence[Schema], names: Sequence[str], like: Schema | None
) -> tuple[pd.DataFrame, list[np.ndarray]]:
    """Return the common `var`, and for each set the int32 column there of each of its genes.

    Without `like` it is the union of the genes. With it, a gene that `like` lacks has column -1.
    """
    tables, first = [s.var for s in schemas if s.var is not None], (like or schemas[0]).var
    assert first is not None
    if all(table["symbol"].equals(first["symbol"]) for table in tables):  # This compares ids too.
        return first.copy(), [np.arange(len(first), dtype=np.int32)] * len(tables)
    sources = list(map(_GenesOnly, names, tables))
    # The genes of `like` come first in the union, as in an append.
    union = resolve_genes(sources, [None] * len(tables), GeneOptions("union"), like, frozen=False)
    assert union
    columns = [maps[MATRIX].targets.astype(np.int32) for maps in union.maps]
    if like is None:
        _check_overlap(union.var, columns, names)
        return with_stored_columns(union.var, first, columns[0], new_positions=False), columns
    for own, name in zip(columns, names, strict=True):
        _check_overlap(union.var, [np.arange(len(first)), own], ["like=", name], is_like=True)
    return first.copy(), [np.where(own < len(first), own, np.int32(-1)) for own in columns]


def _check_overlap(
    var: pd.DataFrame, columns: Sequence[np.ndarray], names: Sequence[str], is_like: bool = False
) -> None:
    """Raise or warn if a set has few genes in common with the larger sets, or with `like=`."""
    is_gene = ranked_features(var)
    genes = [np.isin(np.arange(len(var)), own) & is_gene for own in columns]
    order = [0, 1] if is_like else sorted(range(len(genes)), key=lambda n: -genes[n].sum())
    known = genes[order[0]]
    for place, number in enumerate(order[1:], 1):
        own, others = genes[number], " and ".join(names[n] for n in order[:place])
        shared, fewest = int((own & known).sum()), max(min(own.sum(), known.sum()), 1)
        if shared < WARN_BELOW * fewest:
            message = (
                f"{names[number]} has {counted(own.sum(), 'gene')}, and only {shared:,} "
                f"{by_number(shared, 'is', 'are')} among the {known.sum():,} of {others}. It has "
                f"{listing(var.index[own & ~known][:4])}, against "
                f"{listing(var.index[known & ~own][:4])}."
            )
            if shared < FAIL_BELOW * fewest:
                side_by_side = " To keep all genes side by side, merge them with --genes union."
                raise InputError(
                    f"{message} They may be ids and symbols, or of different organisms. Convert "
                    f"it again with a --gene-map.{'' if is_like else side_by_side}"
                )
            warn(message)
        known = known | own
