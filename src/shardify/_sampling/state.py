"""The progress of a loader or a sampler through its plan, and the state that saves it.

A state holds no samples. It holds the `Progress`, and enough of the plan's identity to refuse a
plan that would give other batches.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

from shardify._core.errors import InputError, listing, warn
from shardify._core.units import by_number, counted
from shardify._sampling.plan import Plan
from shardify._sampling.policies import MaxRepeats, Schedule, is_whole
from shardify._sampling.steps import Progress

STATE_VERSION = 1
"""Increase it whenever states that were saved earlier would no longer give the same batches."""

MAX_EPOCH = 10_000_000

_NOTABLE_ROUNDING_ERROR = 0.05
START_AFRESH = "To start at an epoch's beginning instead, call set_epoch() and load no state."


@dataclass(frozen=True)
class Checkpoint:
    """Progress through the plan for a shard set's first `parts` parts.

    An epoch that was saved before an append is finished on the parts that it began with.
    """

    parts: int
    progress: Progress
    fixed_rounding: bool = False
    """Whether to resume with the old `MaxRepeats` rounding, which favours the same classes."""


class Codes(Protocol):
    """What the codes of a loader's `obs=` columns stand for."""

    state: dict[str, str | None]

    def changed(self, saved: Mapping[str, Any]) -> list[str]: ...


class Cursor:
    """Decides where each iteration starts, and records how far it has come.

    An iterator calls `begin` before its first batch, and `reach` as it delivers each batch::

        start = cursor.begin(world_size)
        for window in cursor.plan(start).windows(start.progress, rank, world_size):
            for batch in ...:
                steps += 1
                cursor.reach(start, world_size, steps)
                yield batch
    """

    _obs_versions: Callable[[int], dict[str, str]] | None = None  # Older pickles lack these.
    _codes: Codes | None = None

    def __init__(
        self,
        parts: Sequence[str],
        plan_for: Callable[[int], Plan],
        genes: str | None = None,
        obs_versions: Callable[[int], dict[str, str]] | None = None,
        codes: Codes | None = None,
    ) -> None:
        """`parts` are the parts' ids, and `plan_for(n)` builds the plan for the first `n`.

        `genes` is a digest of the genes, if they were chosen from the data and so may change.
        `obs_versions(n)` gives a digest of each column that `annotate` changed in `n` parts.
        `codes` is given for a mix, in which a change to one set can shift another's codes.
        """
        self._genes, self._obs_versions, self._codes = genes, obs_versions, codes
        self._parts = list(parts)
        self._plan_for = plan_for
        self._plans: dict[tuple[int, bool], Plan] = {}
        self._current = Checkpoint(len(self._parts), Progress())
        # Where the next iteration starts. None stands for the epoch after the current one.
        self._next: Checkpoint | None = self._current
        # A state that was loaded, until a batch is delivered.
        self._loaded: Checkpoint | None = None
        # Whether `set_epoch` named the loaded state's epoch. If so, stay in it even if it is over.
        self._stay_in_epoch = False

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_plans": {}}

    @property
    def epoch(self) -> int:
        """The epoch that is in progress, or that was last set."""
        return self._current.progress.epoch

    @property
    def parts(self) -> int:
        """How many parts that epoch draws from."""
        return self._current.parts

    def plan(self, checkpoint: Checkpoint | None = None) -> Plan:
        """Return the plan that `checkpoint` belongs to, or by default the plan for all parts."""
        checkpoint = checkpoint or self._start_of(0)
        key = checkpoint.parts, checkpoint.fixed_rounding
        if key not in self._plans:
            self._plans[key] = (
                self.plan(replace(checkpoint, fixed_rounding=False)).with_fixed_rounding()
                if checkpoint.fixed_rounding
                else self._plan_for(checkpoint.parts)
            )
        return self._plans[key]

    def upcoming(self, world_size: int) -> Checkpoint:
        """Return where `begin` would start, without changing anything."""
        start = self._next
        if start is None or (not self._stay_in_epoch and self._is_over(start, world_size)):
            return self._start_of((start or self._current).progress.epoch + 1)
        return start

    def length(self, world_size: int) -> int:
        """Return the steps of the whole epoch that is in progress, or else of the next epoch."""
        running = self._next is None and not self._is_over(self._current, world_size)
        checkpoint = self._current if running else self.upcoming(world_size)
        return self.plan(checkpoint).steps(checkpoint.progress.epoch, world_size)

    def begin(self, world_size: int) -> Checkpoint:
        """Start an iteration. Until it delivers a batch, another would start at the same place."""
        self.warn_of_loss(world_size)
        self._current = self._next = self.upcoming(world_size)
        self._stay_in_epoch = False
        return self._current

    def warn_of_loss(self, world_size: int) -> None:
        """Warn if a loaded state's epoch cannot be finished on this many ranks."""
        if self._next and (lost := self.plan(self._next).lost(self._next.progress, world_size)):
            last = counted(lost, self.plan(self._next).sampling.unit)
            warn(
                f"Epoch {self._next.progress.epoch} began on another number of ranks, and its last "
                f"{last} cannot be shared out among {world_size}, so the epoch ends early."
            )

    def reach(self, start: Checkpoint, world_size: int, steps: int) -> None:
        """Record that the iteration which began at `start` has delivered `steps` steps in all."""
        progress = start.progress.advance(world_size, steps)
        self._current = Checkpoint(start.parts, progress, start.fixed_rounding)
        self._loaded = None
        if self._next is start:
            self._next = None

    def set_epoch(self, epoch: int) -> None:
        """Make the next iteration that epoch, from its start or from a loaded state's place in it.

        If the loaded state had finished the epoch, that iteration is empty: a loop that resumes
        with `range(saved_epoch, ...)` then neither replays an epoch nor runs one ahead.
        """
        epoch = checked_epoch(epoch)
        if self._loaded and self._loaded.progress.epoch == epoch:
            self._current, self._stay_in_epoch = self._loaded, True
        else:
            self._current, self._stay_in_epoch = self._start_of(epoch), False
        self._next = self._current

    def forget_loaded_state(self) -> None:
        """Make the next `set_epoch` go to an epoch's start, even that of a loaded state."""
        self._loaded = None

    def state_dict(self) -> dict[str, Any]:
        progress, plan = self._current.progress, self.plan(self._current)
        state = {
            "version": STATE_VERSION,
            "epoch": progress.epoch,
            # `Progress.segments`. Earlier releases saved them as "stints", so the key must stay.
            "stints": [list(segment) for segment in progress.segments],
            **self.shards_state(self._current.parts),
            "plan": plan.identity(progress.epoch),
        }
        if _may_limit_repeats(plan) and not self._current.fixed_rounding:
            state["rounding"] = "unbiased"
        if isinstance(plan.sampling.ratios, Schedule) and progress.segments:
            state["history"] = plan.history(progress)
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume from a state, or refuse it and change nothing if it fits another plan."""
        progress, identity = _parse(state)
        parts = self.check_shards(state)
        checkpoint = Checkpoint(parts, progress)
        unbiased = self.plan(checkpoint)
        changed = self._changed_columns(state, parts)
        if changed := [name for name in changed if name in unbiased.obs_columns]:
            raise InputError(
                f"The obs {by_number(len(changed), 'column', 'columns')} {listing(changed)} had "
                "other values when this state was saved, before `shardify annotate`, and the order "
                f"of batches depends on them. Annotate the old values again. {START_AFRESH}"
            )
        # A state without "rounding" predates unbiased `MaxRepeats`, so keep its old batch order.
        if _may_limit_repeats(unbiased) and "rounding" not in state:
            checkpoint = replace(checkpoint, fixed_rounding=True)
        plan = self.plan(checkpoint)
        _compare(identity, plan.identity(progress.epoch))
        plan.check(progress)
        if "history" in state and state["history"] != plan.history(progress):
            raise _mismatch("with other ratios in earlier epochs")
        error = unbiased.rounding_error(progress.epoch) if checkpoint.fixed_rounding else 0
        if error > _NOTABLE_ROUNDING_ERROR:
            warn(
                "This state comes from a run in which MaxRepeats rounds the same classes up in "
                f"every epoch, which puts a class {error:.0%} off its share. The run goes on in "
                f"that order. For exact shares, call set_epoch({progress.epoch + 1}) on a new "
                "loader or sampler and load no state."
            )
        self._current = self._next = self._loaded = checkpoint
        self._stay_in_epoch = False

    def shards_state(self, parts: int | None = None) -> dict[str, Any]:
        """Return the entries of a state that say which shards it is of: by default, all parts."""
        ids = self._parts[:parts]
        state: dict[str, Any] = {"parts": ids}
        if self._genes:
            state["genes"] = self._genes
        if self._obs_versions and (versions := self._obs_versions(len(ids))):
            state["obs"] = versions
        if self._codes:
            state["codes"] = dict(self._codes.state)
        return state

    def check_shards(self, state: Mapping[str, Any]) -> int:
        """Refuse a state whose rows, genes or codes are not ours. Return how many parts it has."""
        _check_entries(
            state,
            parts=lambda v: isinstance(v, list | tuple) and {type(part) for part in v} == {str},
            obs=lambda v: isinstance(v, Mapping) or "obs" not in state,
            codes=lambda v: isinstance(v, Mapping) or "codes" not in state,
        )
        parts = list(state["parts"])
        if parts != self._parts[: len(parts)]:
            if set(parts) < set(self._parts):
                raise InputError(
                    "This state was saved before an append to one of the mixed shard sets, which "
                    "has shifted the rows of the sets after it. Only an append to the last set "
                    f"keeps a state. {START_AFRESH} Pass the model's schema as like=, since the "
                    "mix's genes and codes may have shifted too."
                )
            raise InputError(
                "This state was saved from other shards, or from before they were converted again "
                f"(its parts are {parts}, and these are {self._parts}). {START_AFRESH}"
            )
        if self._genes and state.get("genes", self._genes) != self._genes:
            changed = self._changed_columns(state, len(parts))
            event = f"`shardify annotate` changed {listing(changed)}" if changed else "an append"
            raise InputError(
                "HighlyVariable now gives other genes than when this state was saved, as it may "
                f"after {event}. Pass the genes that the model knows as genes=[...]."
            )
        if self._codes and (changed := self._codes.changed(state.get("codes", {}))):
            raise InputError(
                f"batch['obs'] now has other codes for {listing(changed)} than when this state was "
                "saved, as it may after `shardify annotate` or an append changed one of the mixed "
                f"sets. Pass the schema that the model was trained with as like=. {START_AFRESH}"
            )
        return len(parts)

    def _changed_columns(self, state: Mapping[str, Any], parts: int) -> list[str]:
        """Return the obs columns that have other values than when the state was saved."""
        saved, ours = state.get("obs", {}), self._obs_versions(parts) if self._obs_versions else {}
        return [name for name in {**saved, **ours} if saved.get(name) != ours.get(name)]

    def _start_of(self, epoch: int) -> Checkpoint:
        return Checkpoint(len(self._parts), Progress(epoch), self._current.fixed_rounding)

    def _is_over(self, checkpoint: Checkpoint, world_size: int) -> bool:
        progress = checkpoint.progress
        return bool(progress.segments) and not self.plan(checkpoint).remaining(progress, world_size)


def checked_epoch(epoch: Any) -> int:
    if not is_count(epoch) or epoch > MAX_EPOCH:
        raise InputError(f"An epoch is a whole number from 0 to {MAX_EPOCH:,}, not {epoch!r}.")
    return int(epoch)


def _may_limit_repeats(plan: Plan) -> bool:
    return isinstance(plan.sampling.ratios, MaxRepeats | Schedule)


def is_count(value: Any, least: int = 0) -> bool:
    return is_whole(value) and value >= least


def _is_segment(value: object) -> bool:
    return isinstance(value, list | tuple) and [is_count(v, 1) for v in value] == [True, True]


def _check_entries(state: Mapping[str, Any], **checks: Callable[[Any], bool]) -> None:
    for key, is_valid in checks.items():
        if not is_valid(state.get(key)):
            found = f"{state[key]!r:.200}" if key in state else "missing"
            raise InputError(f"This state is damaged: its {key!r} is {found}. {START_AFRESH}")


def _parse(state: Mapping[str, Any]) -> tuple[Progress, Mapping[str, Any]]:
    """Return a state's progress and its plan's identity, after checking them."""
    if not isinstance(state, Mapping) or "version" not in state:
        raise InputError(f"This is not a state that state_dict() returned: {state!r:.200}")
    if state["version"] != STATE_VERSION:
        raise InputError(
            f"This state has version {state['version']!r}, and this release of shardify resumes "
            f"only version {STATE_VERSION}. {START_AFRESH}"
        )
    _check_entries(
        state,
        epoch=lambda v: is_count(v) and v <= MAX_EPOCH,
        stints=lambda v: isinstance(v, list | tuple) and all(map(_is_segment, v)),
        plan=lambda v: isinstance(v, Mapping),
    )
    progress = Progress(int(state["epoch"]))
    for world_size, steps in state["stints"]:
        progress = progress.advance(int(world_size), int(steps))
    return progress, state["plan"]


def _compare(saved: Mapping[str, Any], ours: Mapping[str, Any]) -> None:
    """Refuse a saved identity that differs from ours, naming the first difference."""
    # An identity has a `block_size` only if one was given.
    saved, ours = {"block_size": None, **saved}, {"block_size": None, **ours}
    for key, value in ours.items():
        if key in saved and saved[key] == value:
            continue
        if key == "samples":
            cause = "over other samples (another split, filter or set of labels)"
        elif key == "ratios":
            cause = "with other ratios"
        else:
            cause = f"with {key}={saved.get(key)!r}, not {key}={value!r}"
        raise _mismatch(cause)


def _mismatch(cause: str) -> InputError:
    return InputError(
        f"This state was saved {cause}, so it does not fit this order of batches. "
        f"Use the arguments that it was saved with. {START_AFRESH}"
    )
