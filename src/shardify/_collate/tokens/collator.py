"""The `Tokens` collator: its options, its presets, and the call to its kernel for each batch."""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, Literal, Self

import numpy as np

from shardify._collate.arrays import bind_arrays, rows_are_independent
from shardify._collate.base import (
    Collation,
    Samples,
    ShardSetInfo,
    check_choice,
    check_count,
    check_keys,
)
from shardify._collate.cells import CellCollator, batch_columns_of
from shardify._collate.dtypes import cast
from shardify._collate.tokens import gene_tables
from shardify._collate.tokens.gene_tables import GeneMapping
from shardify._collate.tokens.kernels import (
    BatchRows,
    SequenceOptions,
    Sequences,
    fill_layer,
    fill_tokens,
)
from shardify._collate.tokens.random_choices import ZeroCandidates
from shardify._collate.tokens.ranking import Scratch
from shardify._core.errors import InputError, suggest
from shardify._core.public import public
from shardify._schema.classes import UNKNOWN
from shardify._schema.fields import MATRIX
from shardify._schema.genes import ranked_features

TokenNames = Mapping[str, int] | Sequence[str]

_MAX_TOKENS = 2**22
_TOKEN_BYTES = 13
"""An int64 token, its float32 value and its mask."""
_NO_PANELS = np.empty(0, np.int64)


@public
@dataclass(frozen=True, kw_only=True)
class Tokens(CellCollator):
    """Cells as sequences of genes: `genes`, their values `x`, `mask`, `depth` and `positions`.

    It also takes `normalize`, `log1p`, `depth`, `dtype` and `assume_counts`, as `Dense` does.

    >>> collate = Tokens(k=1000, zeros=100, order="genome", normalize=1e4, log1p=True)

    Attributes:
        k: How many expressed genes to keep. None keeps all, and pads to the batch's longest.
        select: Keep the `top` k, or a `random` k.
        ties: Among genes tied for the k-th place, keep the first `stored`, or `random` ones.
        medians: Rank by count over the gene's non-zero median, and drop genes that have none.
            A mapping from ids or symbols, or True for those of the training split. For a fold,
            pass `shards.gene_statistics(where=...)["nonzero_median"]`.
        zeros: How many zero-count genes to add, drawn from those that the cell's input measured.
        fill: Draw more zero-count genes for a cell with fewer than `k`, instead of padding.
        order: `expression` (highest first), `genome` (by position) or `column` (as in `Dense`).
        bins: Give each value's quantile bin in its cell, from 1 to `bins - 1`. Zero stays 0.
        bins_over: Take the quantiles of all `expressed` genes, or of those `kept`.
        vocabulary: A model's tokens: a mapping from ids or symbols, or a list of them. Other
            genes are dropped. By default a gene's token is its column.
        start_token: The token before the genes: a number, or a name in the vocabulary.
        end_token: The token after the genes.
        pad_token: The token that fills the rest of a sequence.
        pad_value: The value in `x` wherever the token is not a gene.
    """

    k: int | None = 1000
    select: Literal["top", "random"] = "top"
    ties: Literal["stored", "random"] = "stored"
    medians: Mapping[str, float] | bool = False
    zeros: int = 0
    fill: bool = False
    order: Literal["expression", "genome", "column"] = "expression"
    bins: int | None = None
    bins_over: Literal["expressed", "kept"] = "expressed"
    vocabulary: TokenNames | None = None
    start_token: int | str | None = None
    end_token: int | str | None = None
    pad_token: int | str = UNKNOWN
    pad_value: float = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("select", self.select, ("top", "random"))
        check_choice("ties", self.ties, ("stored", "random"))
        check_choice("order", self.order, ("expression", "genome", "column"))
        check_choice("bins_over", self.bins_over, ("expressed", "kept"))
        check_choice("fill", self.fill, (False, True))
        checked: dict[str, object] = {"zeros": check_count("zeros", self.zeros, 0, _MAX_TOKENS)}
        if self.k is not None:
            checked["k"] = check_count("k", self.k, 1, _MAX_TOKENS)
        if self.bins is not None:
            # Up to this number, the type holds whole numbers exactly.
            exact = {"bfloat16": 2**8, "float16": 2**11}.get(self.dtype, 2**24)
            checked["bins"] = check_count(f"bins, in {self.dtype},", self.bins, 2, exact)
            if self._scaling or self.medians is not False:
                raise InputError(
                    "bins are quantiles of a cell's own values, which normalize= and log1p= do "
                    "not change and medians= does not rank by. Leave those out."
                )
        if self.vocabulary is not None:
            checked["vocabulary"] = GeneMapping("vocabulary", self.vocabulary, whole=True)
        if not isinstance(self.medians, bool):
            checked["medians"] = GeneMapping("medians", self.medians, whole=False)
        for name, value in checked.items():
            object.__setattr__(self, name, value)
        if self.pad_token is None or not isinstance(self.pad_value, Real):
            raise InputError("pad_token must be a number or a name, and pad_value a number.")
        for token in (self.start_token, self.end_token, self.pad_token):
            self._special_token(token)

    def __getstate__(self) -> dict[str, Any]:
        """Pickle the gene mappings as dicts, so that a checkpoint names no private class."""
        state = vars(self).items()
        return {name: dict(v) if isinstance(v, GeneMapping) else v for name, v in state}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.__post_init__()

    @classmethod
    def scdataloader(
        cls,
        *,
        how: Literal["most expr", "random expr", "all", "some"] = "most expr",
        max_len: int = 1000,
        add_zero_genes: int = 100,
        norm_to: float | None = None,
        logp1: bool = False,
        n_bins: int = 0,
        **options: Any,
    ) -> Self:
        """scDataLoader's collator, with its argument names. `some` uses the loader's `genes=`.

        Unlike the original, it never serves a gene that the cell's input did not measure.
        """
        check_choice("how", how, ("most expr", "random expr", "all", "some"))
        preset: dict[str, Any] = {"fill": True}
        if how in ("all", "some"):
            preset |= {"k": None, "order": "column"}
        else:
            select = "top" if how == "most expr" else "random"
            preset |= {"k": max_len, "select": select, "zeros": add_zero_genes}
        if n_bins:
            preset |= {"bins": n_bins, "bins_over": "kept"}
        else:
            preset |= {"normalize": norm_to, "log1p": 2 if logp1 else False}
        return cls(**preset | options)

    @classmethod
    def geneformer(
        cls,
        vocabulary: TokenNames | None = None,
        *,
        medians: Mapping[str, float] | Literal[True] = True,
        length: int = 4096,
        **options: Any,
    ) -> Self:
        """Geneformer's rank encoding, `length` tokens long with any special ones.

        `<cls>`, `<eos>` and `<pad>` are used where the vocabulary has them. A pretrained model
        needs its own `medians` as well as its own vocabulary.
        """
        known = () if vocabulary is None else vocabulary
        names = {"start_token": "<cls>", "end_token": "<eos>", "pad_token": "<pad>"}
        preset = {option: name for option, name in names.items() if name in known}
        fixed = {"vocabulary": vocabulary, "medians": medians}
        return cls._of_length(length, fixed | preset | options)

    @classmethod
    def scgpt(
        cls,
        vocabulary: TokenNames | None = None,
        *,
        length: int = 1200,
        bins: int = 51,
        **options: Any,
    ) -> Self:
        """scGPT's input: a random sample of the expressed genes, with binned values.

        With a vocabulary, a sequence opens with `<cls>` and is padded with `<pad>`.
        """
        preset = {"select": "random", "order": "column", "bins": bins, "pad_value": -2}
        if vocabulary is not None:
            preset |= {"vocabulary": vocabulary, "start_token": "<cls>", "pad_token": "<pad>"}
        return cls._of_length(length, preset | options)

    @classmethod
    def _of_length(cls, length: int, options: dict[str, Any]) -> Self:
        """Build a preset with `k` set so that genes, zeros and special tokens total `length`."""
        if "k" in options:
            raise InputError("This preset takes length=, which counts special tokens, not k=.")
        others = sum(options.get(token) is not None for token in ("start_token", "end_token"))
        others += check_count("zeros", options.get("zeros", 0), 0, _MAX_TOKENS)
        return cls(k=check_count("length", length, others + 1, _MAX_TOKENS) - others, **options)

    def bind(self, info: ShardSetInfo) -> Collation:
        if not any(field.kind == "sparse" and field.name == MATRIX for field in info.fields):
            raise InputError(
                f"Tokens needs the cells' sparse field {MATRIX!r}, which is not being loaded."
            )
        self._check_counts(info)
        fixed = self.k is not None and rows_are_independent(info)
        return Collation(
            _Tokeniser(self, info),
            needs_totals=self.depth is None,
            needs_obs=self._needs_obs,
            row_bytes=_TOKEN_BYTES * ((self.k or 0) + self.zeros) if fixed else None,
        )

    def _special_token(self, token: int | str | None) -> list[int]:
        """Return a list of the special token's number, or an empty list for None."""
        if token is None:
            return []
        if not isinstance(token, str):
            return [check_count("A special token", token, -(2**31))]
        if not isinstance(self.vocabulary, GeneMapping):
            raise InputError(f"The token {token!r} is a name, so it needs a vocabulary=.")
        if token not in self.vocabulary:
            raise InputError(f"The vocabulary has no {token!r}. {suggest(token, self.vocabulary)}")
        return [self.vocabulary[token]]


class _Tokeniser:
    """`Tokens` bound to a shard set. Calling it turns samples into a batch with the kernel."""

    def __init__(self, options: Tokens, info: ShardSetInfo) -> None:
        self.options, self.other_fields = options, bind_arrays(info)
        self.n_genes, self.per_thread = info.n_genes, threading.local()
        self.layers = [f.name for f in info.fields if f.kind == "sparse" and f.name != MATRIX]
        check_keys(["genes", "positions", "mask", "depth"], info)
        columns, _ = batch_columns_of(info)
        if columns is None:
            columns = np.arange(info.n_genes, dtype=np.int32)
        var = info.schema().var
        assert var is not None

        # To be a token, a column must be loaded, be a gene, be in the vocabulary and have a median.
        eligible = (columns >= 0) & ranked_features(var)
        if not eligible.any():
            raise InputError("Tokens takes genes, and var['is_gene'] is False for all that load.")
        tokens, self.medians = columns, None
        if isinstance(options.vocabulary, GeneMapping):
            tokens = gene_tables.gene_tokens(options.vocabulary, var, eligible)
            eligible &= tokens >= 0
        if options.medians is not False:
            self.medians = gene_tables.gene_medians(options.medians, info, var, eligible)
            eligible &= ~np.isnan(self.medians)
        gene_tables.check_panels(info.panels, columns >= 0, eligible)

        # The arguments of `fill_tokens`, which documents them.
        self.eligible = None if eligible.all() else eligible.view(np.uint8)
        draws_zeros = options.zeros or options.fill
        self.candidates = ZeroCandidates.of(info.panels, eligible) if draws_zeros else None
        self.sort_keys = gene_tables.gene_sort_keys(options.order, var, columns, eligible)
        self.positions = np.array(var.get("position_bin", []), np.int32)
        is_random = "random" in (options.select, options.ties)
        self.random_among_all = options.select == "random" if is_random else None
        self.binning = (options.bins, options.bins_over == "expressed") if options.bins else None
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

    def __call__(self, samples: Samples) -> dict[str, Any]:
        options, layout, count = self.options, self.layout, len(samples)
        cells = BatchRows(
            *_rows(samples, MATRIX),
            depths=options._depths(samples),
            seeds=samples.seeds(),
            panels=_NO_PANELS if self.candidates is None else samples.panels(),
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
            self.candidates,
            options._scaling,
            self.sort_keys,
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
        return batch | {"depth": cells.depths.astype(np.float32)} | self.other_fields(samples)

    def _scratch(self) -> Scratch:
        """Return this thread's scratch, which is allocated at its first batch."""
        if not hasattr(self.per_thread, "scratch"):
            lead, longest = len(self.layout.first), self._width(max(self.layout.k, self.n_genes))
            self.per_thread.scratch = Scratch.for_genes(self.n_genes, lead, longest)
        return self.per_thread.scratch

    def _width(self, genes: int) -> int:
        """Return the length of a sequence that has this many expressed genes."""
        return len(self.layout.first) + genes + self.layout.zeros + len(self.layout.last)


def _rows(samples: Samples, field: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    rows = samples.sparse(field)
    return rows.indptr, rows.indices.view(np.uint32), rows.values
