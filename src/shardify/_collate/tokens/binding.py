"""`Tokens` bound to a shard set: the tables that its kernel reads, and the call to it."""

import threading
from typing import TYPE_CHECKING, Any

import numpy as np

from shardify._collate.base import Samples, ShardSetInfo
from shardify._collate.checks import check_distinct, check_keys
from shardify._collate.dtypes import cast
from shardify._collate.records import bind_records
from shardify._collate.tokens.gene_tables import GeneMapping
from shardify._collate.tokens.kernels import (
    BatchRows,
    SequenceOptions,
    Sequences,
    fill_layer,
    fill_tokens,
)
from shardify._collate.tokens.random_choices import Pools
from shardify._collate.tokens.ranking import Scratch
from shardify._core.errors import InputError, note, warn
from shardify._schema.fields import MATRIX
from shardify._schema.genes import ranked_features

if TYPE_CHECKING:
    import pandas as pd

    from shardify._collate.tokens.collator import Tokens

_NO_PANELS = np.empty(0, np.int64)


class Tokeniser:
    """Callable as a `Collation`'s `collate`."""

    def __init__(self, options: "Tokens", context: ShardSetInfo) -> None:
        self.options, self.records = options, bind_records(context)
        self.n_genes, self.local = context.n_genes, threading.local()
        self.layers = [f.name for f in context.fields if f.kind == "sparse" and f.name != MATRIX]
        check_keys(["genes", "positions", "mask", "depth"], context)
        check_distinct(context)
        var = context.schema().var
        assert var is not None

        loaded = np.arange(context.n_genes) if context.genes is None else context.genes
        places = np.full(context.n_genes, -1, np.int32)
        places[loaded] = np.arange(len(loaded))
        eligible = (places >= 0) & ranked_features(var)
        if not eligible.any():
            raise InputError("Tokens takes genes, and var['is_gene'] is False for all that load.")
        tokens = places
        if isinstance(options.vocabulary, GeneMapping):
            tokens = _tokens(options.vocabulary, var, eligible)
            eligible &= tokens >= 0
        self.medians = _medians(options, context, var, eligible)
        if self.medians is not None:
            eligible &= ~np.isnan(self.medians)

        _check_panels(context.panels, places >= 0, eligible)
        self.eligible = None if eligible.all() else eligible.view(np.uint8)
        self.pools = _pools(context, eligible) if options.zeros or options.fill else None
        self.order = _order(options, var, places, eligible)
        self.positions = np.array(var.get("position_bin", []), np.int32)
        self.random_among_all = (
            True if options.select == "random" else False if options.ties == "random" else None
        )
        self.binning = (options.bins, options.bins_over == "expressed") if options.bins else None
        self.layout = SequenceOptions(
            k=options.k or int(eligible.sum()),
            zeros=options.zeros,
            fill=bool(options.fill),
            tokens=tokens[:0] if (tokens == np.arange(len(tokens))).all() else tokens,
            first=np.array(options._special(options.start_token), np.int64),
            last=np.array(options._special(options.end_token), np.int64),
            pad_token=options._special(options.pad_token)[0],
            pad_value=float(options.pad_value),
        )

    def __call__(self, samples: Samples) -> dict[str, Any]:
        options, layout, count = self.options, self.layout, len(samples)
        cells = BatchRows(
            *_rows(samples, MATRIX),
            depths=options._depths(samples),
            seeds=samples.seeds(),
            panels=_NO_PANELS if self.pools is None else samples.panels(),
        )
        most = layout.k if options.k or options.fill else int(np.diff(cells.indptr).max())
        width = self._width(most)
        out = Sequences(
            tokens=samples.empty((count, width), np.int64),
            values=samples.empty((count, width), np.float32),
            mask=samples.empty((count, width), np.bool_),
            positions=samples.empty((count if len(self.positions) else 0, width), np.int64),
            columns=samples.empty((count if self.layers else 0, width), np.int32),
        )
        scratch = self._scratch()
        longest = fill_tokens(
            cells,
            layout,
            self.eligible,
            self.medians,
            self.random_among_all,
            self.binning,
            self.pools,
            options._scaling,
            self.order,
            self.positions,
            scratch,
            out,
        )
        batch = {"genes": out.tokens, MATRIX: cast(out.values, options.dtype), "mask": out.mask}
        if len(self.positions):
            batch["positions"] = out.positions
        for name in self.layers:
            layer, values = BatchRows(*_rows(samples, name), *cells[3:]), np.empty_like(out.values)
            fill_layer(layer, scratch, out.columns, options._scaling, layout.pad_value, values)
            batch[name] = cast(values, options.dtype)
        if options.k is None and longest < width:
            batch = {name: entry[:, :longest].copy() for name, entry in batch.items()}
        return batch | {"depth": cells.depths.astype(np.float32)} | self.records(samples)

    def _scratch(self) -> Scratch:
        if not hasattr(self.local, "scratch"):
            lead, longest = len(self.layout.first), self._width(max(self.layout.k, self.n_genes))
            self.local.scratch = Scratch.for_genes(self.n_genes, lead, longest)
        return self.local.scratch

    def _width(self, genes: int) -> int:
        return len(self.layout.first) + genes + self.layout.zeros + len(self.layout.last)


def _rows(samples: Samples, field: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    rows = samples.sparse(field)
    return rows.indptr, rows.indices.view(np.uint32), rows.values


def _tokens(vocabulary: GeneMapping, var: "pd.DataFrame", eligible: np.ndarray) -> np.ndarray:
    tokens = np.nan_to_num(vocabulary.align(var, eligible), nan=-1).astype(np.int32)
    used = tokens[eligible & (tokens >= 0)]
    if shared := len(used) - len(np.unique(used)):
        note(f"{shared:,} genes share a token with another, as genes with one symbol do.")
    return tokens


def _medians(
    options: "Tokens", context: ShardSetInfo, var: "pd.DataFrame", eligible: np.ndarray
) -> np.ndarray | None:
    """float64 for each stored column, NaN where it has no median to divide by."""
    if isinstance(options.medians, GeneMapping):
        medians = options.medians.align(var, eligible)
        reason = "the median given is not a positive number"
        eligible = eligible & ~np.isnan(medians)
    elif options.medians:
        medians = context.statistics()["nonzero_median"].to_numpy(np.float64)
        reason = "no training cell expresses them, so they have no median"
    else:
        return None
    usable = (medians > 0) & (medians < np.inf)
    if not (eligible & usable).any():
        raise InputError(f"No gene can be a token: {reason}. Pass other medians=.")
    if lacking := np.count_nonzero(eligible & ~usable):
        note(f"{lacking:,} genes will not be tokens: {reason}.")
    return np.where(usable, medians, np.nan)


def _check_panels(panels: np.ndarray, loaded: np.ndarray, eligible: np.ndarray) -> None:
    """Cells of an input that measured no eligible gene would be only padding."""
    usable = panels[:, eligible].any(axis=1)
    remedy = "Check the organism and the kind of id of genes=, vocabulary= and medians=."
    if not usable.any():
        raise InputError(
            f"These cells measured none of the {np.count_nonzero(eligible):,} genes that can be "
            f"tokens, so every sequence would be only padding. {remedy}"
        )
    # The loader has already warned of inputs that measured none of the loaded genes.
    if (~usable & panels[:, loaded].any(axis=1)).any():
        warn(
            "Some inputs measured none of the genes that can be tokens, so their cells are only "
            f"padding. {remedy}"
        )


def _pools(context: ShardSetInfo, eligible: np.ndarray) -> Pools:
    panels = np.ascontiguousarray(context.panels & eligible)
    return Pools(np.flatnonzero(eligible).astype(np.uint32), panels, panels.sum(1, dtype=np.int64))


def _order(
    options: "Tokens", var: "pd.DataFrame", places: np.ndarray, eligible: np.ndarray
) -> np.ndarray | None:
    if options.order == "expression":
        return None
    if options.order == "column":
        return places.astype(np.uint32)
    if "genomic_order" not in var:
        raise InputError(
            "order='genome' needs the genes' positions, and these have none. "
            "Convert with --gene-positions FILE."
        )
    order = var["genomic_order"].to_numpy(np.int64)
    if unplaced := np.count_nonzero(eligible & (order < 0)):
        say = warn if 2 * unplaced > np.count_nonzero(eligible) else note
        say(f"{unplaced:,} genes have no position. They follow the others in each sequence.")
    return np.where(order < 0, order.max() + 1 + places, order).astype(np.uint32)
