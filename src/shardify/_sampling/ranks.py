"""Finding this process's rank and the world size, for loaders and samplers."""

import os
import sys

from shardify._core.errors import InputError, note
from shardify._sampling.policies import is_whole


class RankLookup:
    """Call it for this process's `(rank, world_size)`.

    A world size above 1 is remembered. A process that seems to be alone looks again on every call,
    because its process group may not have been set up yet.
    """

    def __init__(self, rank: int | None, world_size: int | None) -> None:
        self.given = rank, world_size
        self._found: tuple[int, int] | None = None

    def __call__(self) -> tuple[int, int]:
        found = self._found or find_rank(*self.given)
        if found[1] > 1:
            self._found = found
        return found


def find_rank(rank: int | None = None, world_size: int | None = None) -> tuple[int, int]:
    """Return the given values, else torch.distributed's, else RANK and WORLD_SIZE, else (0, 1).

    SLURM's variables are never read, because its tasks are often not the ranks of one model.
    """
    if rank is None and world_size == 1:
        rank = 0
    if rank is not None and world_size is not None:
        return _checked(rank, world_size, "the arguments")
    found = _from_torch() or _from_environment()
    if rank is None and world_size is None:
        return _checked(*found) if found else (0, 1)
    # Only one of the two was given. Take the other from a launcher that agrees with that one.
    if found and rank in (None, found[0]) and world_size in (None, found[1]):
        return _checked(*found)
    raise InputError(
        f"Give both rank and world_size, or neither (got rank={rank}, world_size={world_size})."
    )


def _from_torch() -> tuple[int, int, str] | None:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size(), "torch.distributed"
    return None


def _from_environment() -> tuple[int, int, str] | None:
    rank, world_size = (os.environ.get(name, "").strip() for name in ("RANK", "WORLD_SIZE"))
    if not rank and world_size in ("", "1"):
        return None
    try:
        return int(rank), int(world_size), "RANK and WORLD_SIZE"
    except ValueError:
        raise InputError(
            f"The environment has RANK={rank!r} and WORLD_SIZE={world_size!r}. Set both to whole "
            "numbers, initialise torch.distributed first, or pass rank= and world_size=."
        ) from None


def _checked(rank: int, world_size: int, origin: str) -> tuple[int, int]:
    if not (is_whole(rank) and is_whole(world_size)) or not 0 <= rank < world_size:
        raise InputError(
            f"rank={rank!r} and world_size={world_size!r} (from {origin}) must be whole numbers, "
            "with 0 <= rank < world_size."
        )
    if world_size > 1:
        note(f"This is rank {rank} of {world_size}, from {origin}.")
    return int(rank), int(world_size)
