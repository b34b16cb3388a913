"""The `Tokens` collator and its presets."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

from shardify._collate.arrays import rows_are_independent
from shardify._collate.base import Collation, ShardSetInfo, check_choice, check_count
from shardify._collate.tokens.options import MAX_TOKENS, TokenNames, TokenOptions
from shardify._collate.tokens.tokeniser import Tokeniser
from shardify._core.errors import InputError
from shardify._core.public import public
from shardify._schema.fields import MATRIX

_TOKEN_BYTES = 13
"""An int64 token, its float32 value and its mask."""
_MLM_BYTES, _MASKED_VALUE_BYTES = 24, 4
"""What `mlm` and `mask_values` add to that."""


@public
@dataclass(frozen=True, kw_only=True)
class Tokens(TokenOptions):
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
        bin_ties: A value that equals several edges takes a `random` one of their bins, as in scGPT,
            or the `highest`, as `np.digitize` gives.
        gene_map: New ids for some genes, by which the vocabulary and the medians know them. Genes
            that get the same id are summed.
        vocabulary: A model's tokens: a mapping from ids or symbols, or a list of them. Other
            genes are dropped. By default a gene's token is its column.
        start_token: The token before the genes: a number, or a name in the vocabulary.
        end_token: The token after the genes.
        pad_token: The token that fills the rest of a sequence.
        pad_value: The value in `x` wherever the token is not a gene.
        start_value: Another value than `pad_value` for the start token.
        mlm: The share of genes to predict, as BERT does. It adds `input_ids`, `attention_mask` and
            `labels`.
        mask_token: What `mlm` puts in a hidden gene's place. The default is the vocabulary's
            `<mask>`, or without a vocabulary the number after all other tokens.
        mask_values: The share of genes whose values to hide, as scGPT does. It adds `masked_x`,
            which is `x` with -1 at those.
    """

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

        Unlike the original, it never serves a gene that the cell's input did not measure. To match
        its `DataModule`, pass `how="random expr"` and `add_zero_genes=0`.
        """
        check_choice("how", how, ("most expr", "random expr", "all", "some"))
        preset: dict[str, Any] = {"fill": True}
        if how in ("all", "some"):
            preset |= {"k": None, "order": "column"}
        else:
            select = "top" if how == "most expr" else "random"
            preset |= {"k": max_len, "select": select, "zeros": add_zero_genes}
        if n_bins:
            preset |= {"bins": n_bins, "bins_over": "kept", "bin_ties": "highest"}
        else:
            preset |= {"normalize": norm_to, "log1p": 2 if logp1 else False}
        return cls(**preset | options)

    @classmethod
    def geneformer(
        cls,
        vocabulary: TokenNames | None = None,
        *,
        medians: Mapping[str, float] | Literal[True] = True,
        version: Literal[1, 2] = 2,
        length: int | None = None,
        **options: Any,
    ) -> Self:
        """Geneformer's rank encoding, `length` tokens long with any special ones.

        Version 2 has 4,096 tokens, with `<cls>` and `<eos>` where the vocabulary has them. Version
        1 has 2,048, and neither. Both pad with the vocabulary's `<pad>`. A pretrained model needs
        its own `medians` and `gene_map` as well as its own vocabulary.
        """
        check_choice("version", version, (1, 2))
        known = () if vocabulary is None else vocabulary
        names = {"pad_token": "<pad>"}
        if version == 2:
            names |= {"start_token": "<cls>", "end_token": "<eos>"}
        if length is None:
            length = 4096 if version == 2 else 2048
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

        With a vocabulary, a sequence opens with `<cls>` and is padded with `<pad>`. scGPT's
        pretraining adds `mask_values=0.15`, and its fine-tuning `start_value=0`.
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
        others += check_count("zeros", options.get("zeros", 0), 0, MAX_TOKENS)
        return cls(k=check_count("length", length, others + 1, MAX_TOKENS) - others, **options)

    def bind(self, info: ShardSetInfo) -> Collation:
        if not any(field.kind == "sparse" and field.name == MATRIX for field in info.fields):
            raise InputError(
                f"Tokens needs the cells' sparse field {MATRIX!r}, which is not being loaded."
            )
        self._check_counts(info)
        fixed = self.k is not None and rows_are_independent(info)
        token_bytes = _TOKEN_BYTES + _MLM_BYTES * bool(self.mlm)
        token_bytes += _MASKED_VALUE_BYTES * bool(self.mask_values)
        tokeniser = Tokeniser(self, info)
        return Collation(
            tokeniser,
            needs_totals=self.depth is None,
            needs_obs=self._needs_obs,
            row_bytes=token_bytes * ((self.k or 0) + self.zeros) if fixed else None,
            padding=tokeniser.padding(),
        )
