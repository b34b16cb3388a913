"""The warning that a loader will ask a URL for few samples at a time, with what would help.

It looks at the plan's first window while the loader is built. So it is given once, in the user's
own process, and before any time is spent.
"""

from contextlib import suppress

import numpy as np

from shardify._core.errors import InputError, warn
from shardify._loading.epoch_state import EpochState
from shardify._loading.selection import Selection
from shardify._sampling.plan import Plan
from shardify._sampling.steps import Progress
from shardify._store.catalog import Catalog

_SHORT_SAMPLES, _SHORT_BYTES = 4, 64 << 10
"""Reads are short if they average fewer samples and fewer bytes than these."""

_MANY_READS = 500
"""Fewer reads than this in a window take little time, however short they are."""


def warn_of_short_reads(catalog: Catalog, selection: Selection, epochs: EpochState) -> None:
    if all(own.is_local() or own.storage.is_cache for own in catalog.sets()):
        return
    plan, world_size = epochs.cursor.plan(), 1
    with suppress(InputError):  # The process group may not exist yet.
        world_size = epochs.world_size
    numbers = next(plan.windows(Progress(), 0, world_size)).positions
    if len(numbers) < _MANY_READS:
        return
    with catalog.storage.fresh() as storage:
        positions = np.unique(selection.positions(catalog, storage, numbers))
    reads = 1 + np.count_nonzero(np.diff(positions) > 1)
    samples = len(positions) / reads
    size = samples * catalog.shard_sizes.sum() / len(catalog)
    if reads >= _MANY_READS and samples < _SHORT_SAMPLES and size < _SHORT_BYTES:
        warn(
            f"Each request to {catalog.storage.url()} will bring only about {samples:.1f} samples, "
            f"which is slow and may be billed. {_remedy(plan, selection)} Or keep what is "
            "fetched, with cache_dir= or in_memory=True."
        )


def _remedy(plan: Plan, selection: Selection) -> str:
    if selection.in_input_order:
        return "shuffle='stored' also gives each sample once, and in long reads."
    remedies = []
    if plan.population.table is not None or selection.where is not None or selection.balance_by:
        remedies.append(
            "Samples are stored by class, and choosing them by other columns cuts the reads. "
            "Convert again with --where, or with those columns as a joint --label."
        )
    if plan.sampling.shuffle and not plan.sampling.block_size:
        remedies.append("block_size=16 lengthens reads where there are many classes or ranks.")
    elif not remedies:
        remedies.append(
            "A read cannot be longer than its class, or than the batches in a shuffle buffer or on "
            "a rank: try a larger block_size and shuffle_buffer, a coarser --label, or fewer ranks."
        )
    return " ".join(remedies)
