"""Searches for the whole groups to hold out that come closest to the goal for every class.

The cost of a choice is the mean, over classes, of the squared error in the class's held-out
fraction, plus a term for the error in the total. With few groups, every choice is tried. With
more, the search starts from a random choice of about the right size, and makes the best single
addition, removal or swap until none lowers the cost.

Each group is a vector `v` of its scaled class counts, so the classes cost `|sum(v) - target|²`.
With `e = sum(v) - target`, adding a group changes that by `2 e·v + v·v`. The code calls `2 e·v`
the group's slope, and needs only the slopes and the groups' inner products.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from shardify._resolve.random_keys import shuffled

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_MAX_EXHAUSTIVE = 18  # The most groups for which every choice is tried.
_MAX_COMPARED = 256  # The most groups that are compared with each other at once.
_EFFORT = 2048  # Restarts × groups. A search among fewer groups is cheaper, and gets stuck more.
_MAX_ROUNDS = 24
_SLACK = 0.1  # Past this relative error in the total, the total outweighs the classes.


@dataclass(frozen=True)
class Goal:
    """What to hold out.

    Attributes:
        counts: The samples of each class that the chosen groups should hold.
        sizes: The size of each class, by which an error in its count is divided.
        total: The samples that the chosen groups should hold.
        min_groups: The fewest groups to choose.
        max_groups: The most groups to choose.
    """

    counts: np.ndarray
    sizes: np.ndarray
    total: int
    min_groups: int
    max_groups: int


def hold_out_groups(counts: "csr_array", goal: Goal, seed: int, purpose: str) -> np.ndarray:
    """Return a mask of the chosen groups. `counts` has a row for each, and a column per stratum."""
    search = _Search(counts, goal)
    count = len(search.sizes)
    if count <= _MAX_EXHAUSTIVE:
        return search.best_of_all(shuffled(count, seed, purpose))
    if count > _MAX_COMPARED:
        return search.in_rounds(search.random_start(seed, purpose))
    all_groups = np.arange(count)
    products = search.products(all_groups)
    tries = [
        search.random_start(seed, f"{purpose} {attempt}") for attempt in range(_EFFORT // count)
    ]
    for chosen in tries:
        search.descend(chosen, all_groups, products)
    return min(tries, key=lambda chosen: round(search.cost(chosen), 12))


def random_groups(
    sizes: np.ndarray, values: np.ndarray, spare: np.ndarray, goal: Goal, seed: int, purpose: str
) -> np.ndarray:
    """Return a mask of random groups: each in turn is taken if it brings the total closer.

    `values` has a row for each group. At most `spare[v]` groups with the value `v` are taken,
    unless that would leave the split empty.
    """
    chosen, missing, room = np.zeros(len(sizes), bool), goal.total, goal.max_groups
    order, spare = shuffled(len(sizes), seed, purpose), spare.copy()
    for group in order.tolist():
        if room and sizes[group] < 2 * missing and spare[values[group]].min() > 0:
            chosen[group] = True
            spare[values[group]] -= 1
            missing, room = missing - sizes[group], room - 1
    if goal.min_groups and not chosen.any():
        is_needed = spare[values[order]].min(axis=1) <= 0
        chosen[order[np.lexsort((sizes[order], is_needed))[0]]] = True
    return chosen


def _subset_sums(values: np.ndarray) -> np.ndarray:
    """Return the sum of every subset. Bit `i` of a subset's index stands for `values[i]`."""
    sums = np.zeros(1, values.dtype)
    for value in values:
        sums = np.append(sums, sums + value)
    return sums


class _Search:
    """The costs and moves of one search. A choice, `chosen`, is a mask over the groups.

    Sums avoid BLAS, whose results depend on the number of threads.
    """

    def __init__(self, counts: "csr_array", goal: Goal) -> None:
        from scipy import sparse

        self.goal = goal
        self.sizes = counts.sum(axis=1)
        # No choice comes near the fraction of a very small class, so such a class weighs less.
        weights = goal.sizes / (goal.sizes + 10)
        scale = np.sqrt(weights / weights.sum()) / np.maximum(goal.sizes, 1)
        self.vectors = sparse.csr_array(
            (counts.data * scale[counts.indices], counts.indices, counts.indptr), shape=counts.shape
        )
        self.target = goal.counts * scale

    def random_start(self, seed: int, purpose: str) -> np.ndarray:
        """Return a random choice of about the right total."""
        order = shuffled(len(self.sizes), seed, purpose)
        totals = np.append(0, np.cumsum(self.sizes[order]))
        count = int(np.abs(totals - self.goal.total).argmin())
        chosen = np.zeros(len(order), bool)
        chosen[order[: min(max(count, self.goal.min_groups), self.goal.max_groups)]] = True
        return chosen

    def errors(self, chosen: np.ndarray) -> np.ndarray:
        return self.vectors.T @ chosen.astype(float) - self.target

    def total_cost(self, total: np.ndarray) -> np.ndarray:
        """Return the cost of holding out `total` samples, which rises steeply past `_SLACK`."""
        error = np.abs(total - self.goal.total)
        beyond = np.maximum(error / max(self.goal.total, 1) - _SLACK, 0)
        samples = self.goal.sizes.sum()
        return (error / samples) ** 2 + 10 * self.goal.total / samples * beyond**2

    def cost(self, chosen: np.ndarray) -> float:
        return float((self.errors(chosen) ** 2).sum() + self.total_cost(self.sizes[chosen].sum()))

    def products(self, some: np.ndarray) -> np.ndarray:
        """Return the groups' inner products, with a last row and column of zeros for "no group"."""
        vectors = self.vectors[some]
        return np.pad((vectors @ vectors.T).toarray(), (0, 1))

    def best_of_all(self, order: np.ndarray) -> np.ndarray:
        """Try every choice. Bit `i` of its index stands for `order[i]`, so `order` breaks ties."""
        products, slopes = self.products(order), -2 * (self.vectors @ self.target)[order]
        costs = np.zeros(1)
        for i, slope in enumerate(slopes):
            gain = slope + products[i, i] + 2 * _subset_sums(products[i, :i])
            costs = np.append(costs, costs + gain)
        costs += self.total_cost(_subset_sums(self.sizes[order]))
        counts = _subset_sums(np.ones(len(order), np.int8))
        costs[(counts < self.goal.min_groups) | (counts > self.goal.max_groups)] = np.inf
        chosen = np.zeros(len(order), bool)
        chosen[order] = costs.round(14).argmin() >> np.arange(len(order)) & 1
        return chosen

    def in_rounds(self, chosen: np.ndarray) -> np.ndarray:
        """Improve `chosen` in rounds, each among the groups whose move looks best at its start."""
        squares = self.vectors.multiply(self.vectors).sum(axis=1)
        for _ in range(_MAX_ROUNDS):
            slopes = 2 * (self.vectors @ self.errors(chosen))
            order = np.argsort(squares + np.where(chosen, -slopes, slopes), kind="stable")
            inside, outside = order[chosen[order]], order[~chosen[order]]
            some = np.append(inside[: _MAX_COMPARED // 2], outside[: _MAX_COMPARED // 2])
            if not self.descend(chosen, some, self.products(some)):
                break
        return chosen

    def descend(self, chosen: np.ndarray, some: np.ndarray, products: np.ndarray) -> bool:
        """Improve `chosen` in place by moves among `some` groups. Return whether any was made."""
        no_group = len(some)
        sizes, squares = np.append(self.sizes[some], 0), products.diagonal()
        slopes = np.append(2 * (self.vectors @ self.errors(chosen))[some], 0)
        total, count = self.sizes[chosen].sum(), int(chosen.sum())
        for step in range(4 * no_group):
            # Swap each chosen group with each other one. A swap with `no_group` adds or removes.
            leave = np.append(np.flatnonzero(chosen[some]), no_group)
            enter = np.append(np.flatnonzero(~chosen[some]), no_group)
            changes = (squares - slopes)[leave, None] + (squares + slopes)[enter]
            changes -= 2 * products[np.ix_(leave, enter)]
            changes += self.total_cost(total - sizes[leave, None] + sizes[enter])
            changes -= self.total_cost(total)
            if count <= self.goal.min_groups:
                changes[:, -1] = np.inf
            if count >= self.goal.max_groups:
                changes[-1, :] = np.inf
            row, column = divmod(int(changes.round(14).argmin()), len(enter))
            if changes[row, column] > -1e-13:
                return step > 0
            for group, sign in ((leave[row], -1), (enter[column], 1)):
                if group != no_group:
                    chosen[some[group]] = sign > 0
                    slopes += 2 * sign * products[group]
                    total, count = total + sign * sizes[group], count + sign
        return True
