"""What the loader uses of `multiprocessing` and torch beyond their documentation.

If a new Python or torch fails one of these, the test's name gives the file to change.
"""

import multiprocessing
import pickle
from multiprocessing.context import get_spawning_popen
from multiprocessing.reduction import ForkingPickler
from multiprocessing.util import Finalize

import pytest
import torch


def test_workers_py_forking_pickler_puts_tensors_in_shared_memory():
    tensor = torch.arange(100_000)
    data = bytes(ForkingPickler.dumps(tensor))
    assert tensor.is_shared() and len(data) < 1000
    assert pickle.loads(data).equal(tensor)


def test_worker_sync_py_get_spawning_popen_is_set_only_while_pickling_for_a_child():
    seen = []

    class Spy:
        def __reduce__(self):
            seen.append(get_spawning_popen() is not None)
            raise LookupError("no child needs to start")

    with pytest.raises(LookupError):
        pickle.dumps(Spy())
    with pytest.raises(LookupError):
        multiprocessing.get_context("spawn").Process(target=print, args=(Spy(),)).start()
    assert seen == [False, True]


@pytest.mark.filterwarnings("ignore:.*multi-threaded")
def test_worker_sync_py_finalize_runs_when_its_own_forked_process_exits(tmp_path):
    def child():
        Finalize(None, (tmp_path / "child").touch, exitpriority=0)

    parents = Finalize(None, (tmp_path / "parent").touch, exitpriority=0)
    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    parents.cancel()
    assert [path.name for path in tmp_path.iterdir()] == ["child"]


def test_workers_py_torch_can_stop_a_loaders_workers_at_once():
    """Without this method, workers may outlive an iteration until a garbage collection."""
    from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

    assert callable(_MultiProcessingDataLoaderIter._shutdown_workers)
