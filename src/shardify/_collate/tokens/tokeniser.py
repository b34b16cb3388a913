"""`Tokens` bound to a shard set: the tables for its kernels, and their calls for each batch."""

import threading
from typing import Any

import numpy as np

from shardify._collate.arrays import bind_arrays
from shardify._collate.base import Samples, ShardSetInfo, check_keys
from shardify._collate.cells import batch_columns_of
from shardify._collate.dtypes import cast
from shardify._collate.tokens import gene_tables
from shardify._collate.tokens.gene_tables import FrozenMapping, GeneMapping, GeneNames
from shardify._collate.tokens.kernels import (
    BatchCells,
    SequenceOptions,
    Sequences,
    fill_layer,
    fill_tokens,
)
from shardify._collate.tokens.masking import IGNORED, mask_tokens, mask_values
from shardify._collate.tokens.options import TokenOptions
from shardify._collate.tokens.random_choices import ZeroCandidates
from shardify._collate.tokens.ranking import Scratch
from shardify._collate.tokens.renaming import rename
from shardify._core.errors import InputError
from shardify._schema.classes import UNKNOWN
from shardify._schema.fields import MATRIX
from shardify._schema.genes import ranked_features
from shardify._store.codec.encoded_rows import longest_row

_NO_PANELS = np.empty(0, np.int64)
_MLM_KEYS = ("input_ids", "attention_mask", "labels")
_MASKED_VALUES = f"masked_{MATRIX}"


class Tokeniser:
    """`Tokens` bound to a shard set. Calling it turns samples into a batch with the kernel."""

    def __init__(self, options: TokenOptions, info: ShardSetInfo) -> None:
        self.options, self.other_fields = options, bind_arrays(info)
        self.n_genes, self.per_thread = info.n_genes, threading.local()
        self.layers = [f.name for f in info.fields if f.kind == "sparse" and f.name != MATRIX]
        check_keys(["genes", "positions", "mask", "depth"], info)
        check_keys(_MLM_KEYS if options.mlm else (), info)
        check_keys([_MASKED_VALUES] if options.mask_values else (), info)
        columns, n_columns = batch_columns_of(info)
        if columns is None:
            columns = np.arange(info.n_genes, dtype=np.int32)
        var = info.schema().var
        assert var is not None

        # To be a token, a column must be loaded, be a gene, be in the vocabulary and have a median.
        eligible = (columns >= 0) & ranked_features(var)
        if not eligible.any():
            raise InputError("Tokens takes genes, and var['is_gene'] is False for all that load.")
        # Finding the genes' ids is slow, and only the user's mappings need them.
        mappings = options.gene_map, options.vocabulary, options.medians
        has_mapping = any(isinstance(mapping, FrozenMapping) for mapping in mappings)
        genes, panels = GeneNames.of(var if has_mapping else var.iloc[:0]), info.panels
        self.summed_into: np.ndarray | None = None
        if isinstance(options.gene_map, FrozenMapping):
            genes, targets = rename(genes, options.gene_map, eligible)
            if (targets >= 0).any():
                eligible, panels = self._sum_genes(targets, eligible, panels)
        tokens, self.medians = columns, None
        if isinstance(options.vocabulary, GeneMapping):
            tokens = gene_tables.gene_tokens(options.vocabulary, genes, eligible)
            eligible &= tokens >= 0
        if options.medians is not False:
            self.medians = gene_tables.gene_medians(options.medians, info, genes, eligible)
            eligible &= ~np.isnan(self.medians)
        gene_tables.check_panels(panels, columns >= 0, eligible)

        # The arguments of `fill_tokens`, which documents them.
        self.eligible = None if eligible.all() else eligible.view(np.uint8)
        draws_zeros = options.zeros or options.fill
        self.candidates = ZeroCandidates.of(panels, eligible) if draws_zeros else None
        self.sort_keys = gene_tables.gene_sort_keys(options.order, var, columns, eligible)
        self.positions = np.array(var.get("position_bin", []), np.int32)
        is_random = "random" in (options.select, options.ties)
        self.random_among_all = options.select == "random" if is_random else None
        bin_rules = options.bins_over == "expressed", options.bin_ties == "random"
        self.binning = (options.bins, *bin_rules) if options.bins else None
        self.layout = SequenceOptions(
            k=options.k or int(eligible.sum()),
            zeros=options.zeros,
            fill=bool(options.fill),
            tokens=tokens[:0] if (tokens == np.arange(len(tokens))).all() else tokens,
            first=np.array(options._special_token(options.start_token), np.int64),
            last=np.array(options._special_token(options.end_token), np.int64),
            pad_token=options._special_token(options.pad_token)[0],
            pad_value=float(options.pad_value),
        )
        if options.mlm:
            self.replacements = np.unique(tokens[eligible])
            self.mask_token = self._mask_token(n_columns)

    def padding(self) -> dict[str, float]:
        """Return what each entry holds past the end of a sequence, where that is not 0."""
        token, value = self.layout.pad_token, self.layout.pad_value
        padding = {"genes": token, **dict.fromkeys([MATRIX, *self.layers], value)}
        padding["positions"] = UNKNOWN
        if self.options.mlm:
            padding |= {"input_ids": token, "labels": IGNORED}
        if self.options.mask_values:
            padding[_MASKED_VALUES] = value
        return padding

    def _sum_genes(
        self, targets: np.ndarray, eligible: np.ndarray, panels: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Arrange to add genes to their `targets`, and return `eligible` and `panels` for that."""
        if self.options.medians is True:
            raise InputError(
                "gene_map sums some genes, and the shard set has no medians of those sums. "
                "Pass the model's own medians=, or convert with --gene-map."
            )
        self.summed_into = targets
        added = (targets >= 0) & (targets != np.arange(len(targets)))
        panels = panels.copy()
        for column in np.flatnonzero(added):
            panels[:, targets[column]] |= panels[:, column]
        return eligible & ~added, panels

    def _mask_token(self, n_columns: int) -> int:
        """Return the token that was given, or else the number after all other tokens."""
        specials = [*self.layout.first, *self.layout.last, self.layout.pad_token]
        if self.options.mask_token is None:
            return int(max(n_columns - 1, *specials)) + 1
        (token,) = self.options._special_token(self.options.mask_token)
        if token in specials or token in self.replacements:
            other = "another special token" if token in specials else "a gene's token"
            raise InputError(
                f"mask_token={self.options.mask_token!r} is also {other}. Give it a number of its "
                "own."
            )
        return token

    def __call__(self, samples: Samples) -> dict[str, Any]:
        options, layout, count = self.options, self.layout, len(samples)
        cells = BatchCells(
            depths=options._depths(samples),
            seeds=samples.seeds(),
            panels=_NO_PANELS if self.candidates is None else samples.panels(),
        )
        most = layout.k
        if not options.k and not options.fill:
            # In a mix, a stored row may be longer than `k`, and so than the scratch has room for.
            most = min(most, samples.use_rows(MATRIX, longest_row))
        width = self._width(most)
        out = Sequences(
            tokens=samples.empty((count, width), np.int64),
            values=samples.empty((count, width), np.float32),
            mask=samples.empty((count, width), np.bool_),
            positions=samples.empty((count if len(self.positions) else 0, width), np.int64),
            columns=samples.empty((count if self.layers else 0, width), np.int32),
        )
        scratch = self._scratch()
        arguments = (
            cells,
            layout,
            self.summed_into,
            self.eligible,
            self.medians,
            self.random_among_all,
            self.binning,
            self.candidates,
            options._scaling,
            self.sort_keys,
            self.positions,
            scratch,
            out,
        )
        longest = samples.use_rows(MATRIX, lambda rows: fill_tokens(rows, *arguments))
        if options.start_value is not None:
            out.values[:, 0] = options.start_value
        batch = {"genes": out.tokens, MATRIX: cast(out.values, options.dtype), "mask": out.mask}
        batch |= self._masked(samples, cells.seeds, out)
        if len(self.positions):
            batch["positions"] = out.positions
        batch |= {name: self._layer(samples, name, cells.depths, out) for name in self.layers}
        if options.k is None and longest < width:
            batch = {name: entry[:, :longest].copy() for name, entry in batch.items()}
        return batch | {"depth": cells.depths.astype(np.float32)} | self.other_fields(samples)

    def _layer(self, samples: Samples, name: str, depths: np.ndarray, out: Sequences) -> np.ndarray:
        """Return another sparse field's values for the genes that `fill_tokens` has chosen."""
        values, scaling = np.empty_like(out.values), self.options._scaling
        cells = depths, self.summed_into, self._scratch(), out.columns
        pad_value = self.layout.pad_value
        samples.use_rows(name, lambda rows: fill_layer(rows, *cells, scaling, pad_value, values))
        return cast(values, self.options.dtype)

    def _masked(self, samples: Samples, seeds: np.ndarray, out: Sequences) -> dict[str, np.ndarray]:
        """Return the entries that `mlm` and `mask_values` add to a batch."""
        options, shape, entries = self.options, out.tokens.shape, {}
        places = out.mask, (len(self.layout.first), len(self.layout.last)), seeds
        if options.mlm:
            inputs, attention, labels = (samples.empty(shape, np.int64) for _ in _MLM_KEYS)
            rule = float(options.mlm), self.mask_token, self.replacements
            mask_tokens(out.tokens, *places, *rule, (inputs, attention, labels))
            entries = dict(zip(_MLM_KEYS, (inputs, attention, labels), strict=True))
        if options.mask_values:
            hidden = samples.empty(shape, np.float32)
            mask_values(out.values, *places, float(options.mask_values), hidden)
            entries[_MASKED_VALUES] = cast(hidden, options.dtype)
        return entries

    def _scratch(self) -> Scratch:
        """Return this thread's scratch, which is allocated at its first batch."""
        if not hasattr(self.per_thread, "scratch"):
            lead, longest = len(self.layout.first), self._width(max(self.layout.k, self.n_genes))
            self.per_thread.scratch = Scratch.for_genes(self.n_genes, lead, longest)
        return self.per_thread.scratch

    def _width(self, genes: int) -> int:
        """Return the length of a sequence that has this many expressed genes."""
        return len(self.layout.first) + genes + self.layout.zeros + len(self.layout.last)
