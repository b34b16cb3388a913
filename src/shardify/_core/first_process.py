"""Which one of a run's ranks and workers gives a message that all of them would."""

import multiprocessing
import os
import sys

_RANKS = ("RANK", "LOCAL_RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK")
_IMPORTED_IN = os.getpid()


def is_first_process() -> bool:
    """True for a program on its own or rank 0, and for the first worker that it forks.

    A worker that was spawned cannot know what its parent has said, so it is never the first.
    """
    ranks = [int(rank) for name in _RANKS if (rank := os.environ.get(name, "")).isdecimal()]
    # This must not import torch, and another thread may be halfway through doing so.
    distributed, data = sys.modules.get("torch.distributed"), sys.modules.get("torch.utils.data")
    if distributed and hasattr(distributed, "is_initialized") and distributed.is_initialized():
        ranks.append(distributed.get_rank())
    if data and hasattr(data, "get_worker_info") and (worker := data.get_worker_info()):
        if worker.id or os.getpid() == _IMPORTED_IN:
            return False
        ranks.append(0)
    return not any(ranks) if ranks else multiprocessing.parent_process() is None
