"""Cells as sequences of gene tokens."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, Literal, Self

from shardify._collate.base import Collation, ShardSetInfo
from shardify._collate.checks import check_choice, check_count
from shardify._collate.records import are_rows
from shardify._collate.scaling import CellCollator
from shardify._collate.tokens.binding import Tokeniser
from shardify._collate.tokens.gene_tables import GeneMapping
from shardify._core.errors import InputError, suggest
from shardify._core.public import public
from shardify._schema.classes import UNKNOWN
from shardify._schema.fields import MATRIX

TokenNames = Mapping[str, int] | Sequence[str]

_MOST_TOKENS = 2**22
_TOKEN_BYTES = 13
"""A token, its value and its mask."""


@public
@dataclass(frozen=True, kw_only=True)
class Tokens(CellCollator):
    """Cells as sequences of genes: `genes`, their values `x`, `mask`, `depth` and `positions`.

    It also takes `normalize`, `log1p`, `depth`, `dtype` and `assume_counts`, as `Dense` does.

    >>> collate = Tokens(k=1000, zeros=100, order="genome", normalize=1e4, log1p=True)

    Attributes:
        k: Expressed genes to keep. None keeps them all, and pads to the batch's longest.
        select: The `top` k, or a `random` k.
        ties: Which of the genes that tie at the cut stay: the first `stored`, or `random` ones.
        medians: Rank by count over the gene's non-zero median, and drop genes that have none.
            A mapping from ids or symbols, or True for those of the training split. For a fold,
            pass `shards.gene_statistics(where=...)["nonzero_median"]`.
        zeros: Zero-count genes to add, drawn from those that the cell's input measured.
        fill: Draw more of those where a cell has fewer than `k` genes, instead of padding.
        order: By falling `expression`, along the `genome`, or by `column`, as `Dense` has them.
        bins: Give each value's quantile bin in its cell, from 1 to `bins - 1`. Zero stays 0.
        bins_over: Take the quantiles of all `expressed` genes, or of those `kept`.
        vocabulary: A model's tokens: a mapping from ids or symbols, or a list of them. Other
            genes are dropped. By default a gene's token is its column.
        start_token: Put before the genes: a number, or a name in the vocabulary.
        end_token: Put after the genes.
        pad_token: Fills the rest.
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
        settled: dict[str, object] = {"zeros": check_count("zeros", self.zeros, 0, _MOST_TOKENS)}
        if self.k is not None:
            settled["k"] = check_count("k", self.k, 1, _MOST_TOKENS)
        if self.bins is not None:
            exact = {"bfloat16": 2**8, "float16": 2**11}.get(self.dtype, 2**24)
            settled["bins"] = check_count(f"bins, in {self.dtype},", self.bins, 2, exact)
            if self._scaling or self.medians is not False:
                raise InputError(
                    "bins are quantiles of a cell's own values, which normalize= and log1p= do "
                    "not change and medians= does not rank by. Leave those out."
                )
        if self.vocabulary is not None:
            settled["vocabulary"] = GeneMapping("vocabulary", self.vocabulary, whole=True)
        if not isinstance(self.medians, bool):
            settled["medians"] = GeneMapping("medians", self.medians, whole=False)
        for name, value in settled.items():
            object.__setattr__(self, name, value)
        if self.pad_token is None or not isinstance(self.pad_value, Real):
            raise InputError("pad_token must be a number or a name, and pad_value a number.")
        for token in (self.start_token, self.end_token, self.pad_token):
            self._special(token)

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
        """scDataLoader's collator, under its own names. `some` takes the loader's `genes=`.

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
        if "k" in options:
            raise InputError("This preset takes length=, which counts special tokens, not k=.")
        others = sum(options.get(token) is not None for token in ("start_token", "end_token"))
        others += check_count("zeros", options.get("zeros", 0), 0, _MOST_TOKENS)
        return cls(k=check_count("length", length, others + 1, _MOST_TOKENS) - others, **options)

    def bind(self, context: ShardSetInfo) -> Collation:
        if not any(field.kind == "sparse" and field.name == MATRIX for field in context.fields):
            raise InputError(
                f"Tokens needs the cells' sparse field {MATRIX!r}, which is not being loaded."
            )
        self._check_counts(context)
        fixed = self.k is not None and are_rows(context)
        return Collation(
            Tokeniser(self, context),
            needs_totals=self.depth is None,
            needs_obs=self._needs_obs,
            row_bytes=_TOKEN_BYTES * ((self.k or 0) + self.zeros) if fixed else None,
        )

    def _special(self, token: int | str | None) -> list[int]:
        """The special token's number, if there is one."""
        if token is None:
            return []
        if not isinstance(token, str):
            return [check_count("A special token", token, -(2**31))]
        if not isinstance(self.vocabulary, GeneMapping):
            raise InputError(f"The token {token!r} is a name, so it needs a vocabulary=.")
        if token not in self.vocabulary:
            raise InputError(f"The vocabulary has no {token!r}. {suggest(token, self.vocabulary)}")
        return [self.vocabulary[token]]
