import pickle
import tracemalloc

import numpy as np

from shardify._loading.buffers import BufferPool

SHAPE = (256, 1024)


def test_a_block_is_reused_only_once_every_view_of_it_is_gone():
    pool = BufferPool(8)
    view = pool.empty(SHAPE, np.float32)[3:].view(np.uint8).T
    address = view.ctypes.data - 3 * 4096
    other = pool.empty(SHAPE, np.float32)
    assert not np.shares_memory(view, other)
    del view
    assert pool.empty(SHAPE, np.float32).ctypes.data == address


def test_blocks_that_are_no_longer_needed_are_given_back():
    pool = BufferPool(16)
    tracemalloc.start()
    try:
        [pool.empty(SHAPE, np.uint8) for _ in range(16)]
        for _ in range(16):
            pool.empty(SHAPE, np.uint8)
        assert tracemalloc.get_traced_memory()[0] < 2 * 256 * 1024
    finally:
        tracemalloc.stop()


def test_a_pickled_pool_leaves_its_blocks_behind():
    pool = BufferPool(8)
    pool.empty(SHAPE, np.float32)
    assert len(pickle.dumps(pool)) < 200
