"""The interface between the plan and an order.

An order describes each epoch as one sequence of full batches, followed by a remainder of fewer than
`batch_size` draws. It knows nothing of which rank takes which batch, or of saved states: the plan
does that work in the same way for every order.

To add an order, subclass `Order` and `EpochOrder`, and return it from `choose_order` in plan.py.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from shardify._sampling.arithmetic import edges_of
from shardify._sampling.options import SamplingOptions
from shardify._sampling.orders.allocation import Allocation
from shardify._sampling.population import Population


class Draws(NamedTuple):
    """Some draws of an epoch, as two arrays of one length.

    Attributes:
        entries: A number for each draw, which `EpochOrder.window` turns into positions. By default
            it is the position. The plan never interprets it, so it may stand for several samples.
        seeds: One for each draw, for a collator's random choices.
    """

    entries: np.ndarray
    seeds: np.ndarray

    def take(self, which: slice | np.ndarray) -> "Draws":
        return Draws(self.entries[which], self.seeds[which])

    @classmethod
    def join(cls, pieces: "list[Draws]") -> "Draws":
        return cls(*(np.concatenate(arrays) for arrays in zip(*pieces, strict=True)))


class SetLayout(NamedTuple):
    """With `Sets`: the group of each position of a window, and whether it is not a filler.

    A batch's positions are those of its sets, set after set, and then those of their controls.
    """

    groups: np.ndarray
    valid: np.ndarray

    def take(self, which: slice | np.ndarray) -> "SetLayout":
        return SetLayout(self.groups[which], self.valid[which])


@dataclass(frozen=True, eq=False)
class Window:
    """Consecutive batches of one rank, which the loader reads into one shuffle buffer.

    Batch `i` is `positions[offsets[i]:offsets[i + 1]]`. `seeds` has one seed for each position.
    """

    positions: np.ndarray
    offsets: np.ndarray
    seeds: np.ndarray
    layout: SetLayout | None = None

    def only(self, wanted: np.ndarray) -> "Window":
        """Return the window of just the `wanted` batches, given a boolean for each."""
        sizes = np.diff(self.offsets)
        kept = np.repeat(wanted, sizes)
        layout = self.layout.take(kept) if self.layout else None
        return Window(self.positions[kept], edges_of(sizes[wanted]), self.seeds[kept], layout)


class EpochOrder(ABC):
    """The draws of one epoch. Every rank makes its own copy, and all must give the same answers."""

    @abstractmethod
    def batches(self, first: int, stop: int) -> Iterator[Draws]:
        """Yield the full batches `first` to `stop - 1`, at most `Order.window` of them at a time.

        A batch must not depend on which others were asked for, since a rank can start anywhere.
        """

    @abstractmethod
    def remainder(self) -> Draws:
        """Return the draws that are left after the last full batch."""

    @abstractmethod
    def split(self, pool: Draws, count: int, wanted: range) -> list[Draws]:
        """Split the epoch's last draws into `count` batches, and return the `wanted` ones.

        Their sizes must differ by at most 1, with the larger batches first.
        """

    def window(self, draws: Draws, offsets: np.ndarray) -> Window:
        """Turn batches of draws, which start at `offsets`, into the positions to read."""
        return Window(draws.entries, offsets, draws.seeds)


class Order(ABC):
    """The rule that says which positions make each batch of each epoch."""

    identity_options: tuple[str, ...] = ("shuffle", "batch_size", "seed", "drop_last")
    """The options that change the order. A state saved with other values of them is refused."""

    def __init__(self, population: Population, sampling: SamplingOptions) -> None:
        self.population, self.sampling = population, sampling

    @abstractmethod
    def allocation(self, epoch: int) -> Allocation:
        """Return the epoch's size, and each class's share of it."""

    @abstractmethod
    def epoch(self, epoch: int, world_size: int) -> EpochOrder:
        """Return the epoch's draws: `allocation(epoch).size(world_size)` of them."""

    @property
    def window(self) -> int:
        """The most batches in a window."""
        return max(self.sampling.shuffle_buffer // self.sampling.batch_size, 1)

    @property
    def stage_starts(self) -> list[int]:
        """The first epoch of each stage of a `Schedule`, or `[0]` if no stages are listed."""
        return [0]

    def identity(self) -> dict[str, Any]:
        """Return what a state records of this order's options, as JSON values."""
        return {name: getattr(self.sampling, name) for name in self.identity_options}

    def history(self, epoch: int, world_size: int) -> str:
        """Return a hash of where earlier epochs stopped in each class, to check when resuming."""
        return ""

    def review(self, allocation: Allocation) -> dict[str, str]:
        """Log this order's notes about an allocation, and return its warnings, by topic."""
        return {}
