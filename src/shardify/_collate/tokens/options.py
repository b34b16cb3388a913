"""The options of `Tokens`, and their checks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, Literal

from shardify._collate.base import check_choice, check_count
from shardify._collate.cells import CellCollator
from shardify._collate.tokens.gene_tables import FrozenMapping, GeneMapping
from shardify._collate.tokens.masking import HIDDEN_VALUE
from shardify._collate.tokens.renaming import checked_gene_map
from shardify._core.errors import InputError, suggest
from shardify._schema.classes import UNKNOWN

TokenNames = Mapping[str, int] | Sequence[str]

MAX_TOKENS = 2**22


@dataclass(frozen=True, kw_only=True)
class TokenOptions(CellCollator):
    """The base of `Tokens`, which documents these options."""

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
    start_value: float | None = None
    bin_ties: Literal["random", "highest"] = "random"
    gene_map: Mapping[str, str] | None = None
    mlm: float = 0
    mask_token: int | str | None = None
    mask_values: float = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("select", self.select, ("top", "random"))
        check_choice("ties", self.ties, ("stored", "random"))
        check_choice("order", self.order, ("expression", "genome", "column"))
        check_choice("bins_over", self.bins_over, ("expressed", "kept"))
        check_choice("bin_ties", self.bin_ties, ("random", "highest"))
        check_choice("fill", self.fill, (False, True))
        checked: dict[str, object] = {"zeros": check_count("zeros", self.zeros, 0, MAX_TOKENS)}
        if self.k is not None:
            checked["k"] = check_count("k", self.k, 1, MAX_TOKENS)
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
        if self.gene_map is not None:
            checked["gene_map"] = checked_gene_map(self.gene_map)
        for name, value in checked.items():
            object.__setattr__(self, name, value)
        if self.pad_token is None or not isinstance(self.pad_value, Real):
            raise InputError("pad_token must be a number or a name, and pad_value a number.")
        for token in (self.start_token, self.end_token, self.pad_token):
            self._special_token(token)
        if self.start_value is not None and (
            self.start_token is None or not isinstance(self.start_value, Real)
        ):
            raise InputError("start_value must be a number, and needs a start_token=.")
        self._check_masking()

    def _check_masking(self) -> None:
        for name in ("mlm", "mask_values"):
            share = getattr(self, name)
            if isinstance(share, bool) or not isinstance(share, Real) or not 0 <= float(share) <= 1:
                raise InputError(
                    f"{name} is the share of genes to hide, such as 0.15, not {share!r}."
                )
        if self.mask_values and HIDDEN_VALUE in (self.pad_value, self.start_value):
            raise InputError(
                f"mask_values marks hidden values with {HIDDEN_VALUE}, so pad_value and "
                "start_value must be other numbers."
            )
        if self.mask_token is None and self.mlm and self.vocabulary is not None:
            if "<mask>" not in self.vocabulary:
                raise InputError(
                    "mlm needs a token for hidden genes, and the vocabulary has no '<mask>'. "
                    "Give its name or number as mask_token=."
                )
            object.__setattr__(self, "mask_token", "<mask>")
        for number in self._special_token(self.mask_token):
            check_count("mask_token", number, 0)

    def __getstate__(self) -> dict[str, Any]:
        """Pickle the gene mappings as dicts, so that a checkpoint names no private class."""
        state = vars(self).items()
        return {name: dict(v) if isinstance(v, FrozenMapping) else v for name, v in state}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.__post_init__()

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
