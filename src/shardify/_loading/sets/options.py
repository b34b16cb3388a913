"""`Sets`, the value of `wds_loader(sets=...)`."""

from collections.abc import Collection, Iterable
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

from shardify._collate.base import check_choice, check_count
from shardify._core.errors import InputError
from shardify._core.public import public
from shardify._loading.options import checked_names
from shardify._loading.sets.batches import SetShaper
from shardify._sampling.options import MAX_WINDOW
from shardify._tables.where import checked_where


@public
@dataclass(frozen=True, eq=False)
class Sets:
    """Batches of sets. A set is `size` samples of one group, and may come with matched controls.

    >>> sets = Sets(32, by=["line", "drug"], controls="drug == 'DMSO'", match=["line", "plate"])

    A set takes a sample's place: `batch_size`, `epoch_size` and `ratios` count sets. Each tensor
    of a batch is sets × size × ..., and the batch also has `group`, `valid` and `control`.

    Attributes:
        size: The samples in a set.
        by: The obs columns whose values make a group. By default the groups are the classes.
        controls: An expression over obs, or a boolean for each of its rows. These samples are
            drawn as controls, and form no group.
        match: Control `j` of a set agrees with its sample `j` on each of these obs columns.
        unmatched: For samples that no control matches: `"error"`, or `"drop"` with a warning.
        short: For a group's last set, if it is short: `"repeat"` fills it with other samples of
            the group, `"pad"` fills it with blanks, and `"drop"` leaves it out, with a warning.
        control_groups: The controls also form groups of their own.
    """

    size: int
    _: KW_ONLY
    by: str | Iterable[str] | None = None
    controls: Any = None
    match: str | Iterable[str] | None = None
    unmatched: Literal["error", "drop"] = "error"
    short: Literal["repeat", "pad", "drop"] = "repeat"
    control_groups: bool = False

    def __post_init__(self) -> None:
        check_choice("unmatched", self.unmatched, ("error", "drop"))
        check_choice("short", self.short, ("repeat", "pad", "drop"))
        check_choice("control_groups", self.control_groups, (False, True))
        given = self.controls
        checked = {
            "size": check_count("The size of a set", self.size, 1, MAX_WINDOW // 2),
            "by": None if self.by is None else checked_names("by", self.by),
            # A Series keeps its index, by which the loader can tell that it is out of order.
            "controls": given.copy() if hasattr(given, "iloc") else checked_where(given),
            "match": checked_names("match", self.match),
            "control_groups": bool(self.control_groups),
        }
        for name, value in checked.items():
            object.__setattr__(self, name, value)
        if self.by == ():
            raise InputError("by is empty. Name some obs columns, or leave it out for the classes.")
        if self.controls is None and (self.match or self.control_groups):
            name = "match" if self.match else "control_groups"
            raise InputError(f"{name}= has no effect without controls=. Say which they are.")

    @property
    def by_columns(self) -> list[str]:
        return list(self.by or ())

    @property
    def match_columns(self) -> list[str]:
        return list(self.match or ())

    def shaper(self, coded_obs: Collection[str]) -> SetShaper:
        return SetShaper(self.size, self.controls is not None, self.short == "pad", coded_obs)

    def identity(self) -> dict[str, Any]:
        """Return what a state records, as JSON values. A digest covers which the controls are."""
        return {
            "size": self.size,
            "by": self.by_columns,
            "match": self.match_columns,
            "short": self.short,
            "control_groups": self.control_groups,
        }
