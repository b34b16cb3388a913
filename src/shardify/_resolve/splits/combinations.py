"""Holding out combinations, such as the perturbation `KLF1+CEBPA` of the members KLF1 and CEBPA.

This module works on groups, never on single samples. A group is a set of members, so `A+B` and
`B+A` are one group. So are `A` and `A+ctrl`, once `ctrl` is known to be a control.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable

import numpy as np

from shardify._resolve.random_keys import shuffled


class Combinations:
    """The members of each group.

    Args:
        values: The distinct values of the `--split-by` column.
        controls: The values whose parts are no members, such as `ctrl` or `guide1+guide2`. But in
            a combination, a part that some other value has as its only member stays a member.

    Attributes:
        group_of_value: The group of each of `values`.
        members: Each group's members. A control's group has none.
    """

    def __init__(self, values: Collection[str], separator: str, controls: Collection[str]) -> None:
        def parts(value: str) -> set[str]:
            return {part.strip() for part in value.split(separator)} - {""}

        no_members = set[str]().union(*(some for some in map(parts, controls) if len(some) == 1))
        others = [parts(value) - no_members for value in {*values} - {*controls}]
        singles = set[str]().union(*(some for some in others if len(some) == 1))
        no_members |= set[str]().union(*map(parts, controls)) - singles
        by_value = [tuple(sorted(parts(value) - no_members)) for value in values]
        self.members = sorted(set(by_value))
        numbers = {members: group for group, members in enumerate(self.members)}
        self.group_of_value = np.array([numbers[members] for members in by_value], np.int32)
        self._groups_with: dict[str, list[int]] = defaultdict(list)
        for group, members in enumerate(self.members):
            for member in members:
                self._groups_with[member].append(group)

    def members_in(self, groups: np.ndarray) -> set[str]:
        """Return the members of the groups in a mask."""
        return {member for group in np.flatnonzero(groups) for member in self.members[group]}

    def holding(self, members: Iterable[str]) -> np.ndarray:
        """Return a mask of the groups that hold any of `members`."""
        groups = np.zeros(len(self.members), bool)
        for member in members:
            groups[self._groups_with[member]] = True
        return groups

    def seen(self, in_train: np.ndarray) -> np.ndarray:
        """Count each group's members that occur in a group of the mask `in_train`."""
        trained = self.members_in(in_train)
        return np.array([len(trained.intersection(members)) for members in self.members], np.int16)

    def probable_control(self) -> str | None:
        """Return a member that most groups hold, as `ctrl` is in GEARS's `A+ctrl`."""
        for member, groups in self._groups_with.items():
            if len(groups) > max(len(self.members) // 2, 3):
                return member
        return None

    def hold_out(
        self,
        sizes: np.ndarray,
        in_train: np.ndarray,
        in_test: np.ndarray,
        wanted: int,
        seed: int,
        purpose: str,
    ) -> np.ndarray:
        """Return a mask of groups with about `wanted` samples in all.

        Whole members are held out first, and then combinations of members that stay in train.
        The latter aim at half the share that combinations have among the samples.

        Args:
            sizes: Each group's samples that are free to be held out.
            in_train: A mask of the groups that have samples in train, whatever is chosen here.
            in_test: A mask of the groups already in test. Their members are tried last, so that
                choosing val leaves test's seen members seen, if it can.
        """
        is_combination = np.array([len(members) > 1 for members in self.members])
        for_combinations = wanted * sizes[is_combination].sum() / max(sizes.sum(), 1) / 2
        names = sorted(self.members_in(sizes > 0) - self.members_in(in_train))
        names = [names[number] for number in shuffled(len(names), seed, f"{purpose} members")]
        names.sort(key=self.members_in(in_test).__contains__)
        chosen = self._hold_out_members(names, sizes, wanted - for_combinations)

        # A combination may go only if each of its members stays in train through another group.
        left = (sizes > 0) & ~chosen
        uses = Counter(m for group in np.flatnonzero(left | in_train) for m in self.members[group])
        missing, is_first = wanted - int(sizes[chosen].sum()), True
        order = shuffled(len(sizes), seed, f"{purpose} combinations")
        for group in order[(left & is_combination)[order]]:
            members = self.members[group]
            if (is_first or sizes[group] < 2 * missing) and all(uses[m] > 1 for m in members):
                chosen[group], is_first = True, False
                missing -= sizes[group]
                uses.subtract(members)
        return chosen

    def _hold_out_members(self, names: list[str], sizes: np.ndarray, wanted: float) -> np.ndarray:
        """Take in turn each of `names` that brings the total closer to `wanted`. At least one."""
        chosen, total, everything = np.zeros(len(sizes), bool), 0, sizes.sum()
        for name in names:
            groups = [group for group in self._groups_with[name] if not chosen[group]]
            added = sizes[groups].sum()
            if added < 2 * (wanted - total) and total + added < everything:
                chosen[groups] = True
                total += added
        if names and not total:
            smallest = min(names, key=lambda name: sizes[self._groups_with[name]].sum())
            chosen[self._groups_with[smallest]] = True
        return chosen
