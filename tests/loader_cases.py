"""Running loaders as a group of ranks would, and comparing what they give."""

import contextlib
import gc
import itertools
import json
import threading
import time
import tracemalloc
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import psutil
import pytest
import torch
from builders import make_adata

from shardify import ShardifyWarning, convert, wds_loader


def plain(value):
    """A batch as nested lists, which compare with `==`."""
    if isinstance(value, dict):
        return {name: plain(item) for name, item in value.items()}
    if isinstance(value, list):
        return [plain(item) for item in value]
    return value.to_dense().tolist() if isinstance(value, torch.Tensor) else value


def epoch_of(loader):
    return [plain(batch) for batch in loader]


def gathered(loader, key="index"):
    """One entry of all of an epoch's batches, end to end."""
    return torch.cat([batch[key].to_dense() for batch in loader]).numpy()


def ranks(shards, world_size, **arguments):
    return [
        wds_loader(shards, rank=r, world_size=world_size, **arguments) for r in range(world_size)
    ]


def saved(loader):
    return json.loads(json.dumps(loader.state_dict()))


def assert_resumes_from_every_step(build, epochs=2):
    """A state taken after any batch goes on exactly as the unbroken run did, into later epochs."""
    loader, unbroken = build(), []
    states = [saved(loader)]
    for _ in range(epochs):
        for batch in loader:
            unbroken.append(plain(batch))
            states.append(saved(loader))
    unbroken += epoch_of(loader)
    for step, state in enumerate(states):
        resumed = build()
        resumed.load_state_dict(state)
        rest = epoch_of(resumed)
        if state["epoch"] < epochs - 1:
            rest += epoch_of(resumed)
        assert rest
        assert rest == unbroken[step : step + len(rest)], step


def times_drawn(batches, size):
    return np.bincount([row for batch in batches for row in batch["index"]], minlength=size)


@contextmanager
def open_file_limit(count):
    """Act as `ulimit -n` does. Files that earlier tests' shard sets keep open do not count."""
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= limits[1] < count:
        pytest.skip(f"this process may not have {count} open files")
    resource.setrlimit(resource.RLIMIT_NOFILE, (count, limits[1]))
    try:
        with mock.patch("shardify._store.local._KEPT_FDS", set()):
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def open_under(folder):
    """How many files in `folder` are open. The process has others, which come and go."""
    return sum(Path(file.path).is_relative_to(folder) for file in psutil.Process().open_files())


@contextlib.contextmanager
def leaving_nothing():
    """No thread, child process or open file outlives the block."""
    process = psutil.Process()

    def held():
        files = {file.path for file in process.open_files()}
        return set(threading.enumerate()) | set(process.children()) | files

    gc.collect()
    before = held()
    yield
    left = held() - before
    assert not left, left


def peak_of(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def drain(shards, pause=0.0, steps=None, **arguments):
    for _ in itertools.islice(wds_loader(shards, **arguments), steps):
        time.sleep(pause)


def in_two_parts(folder):
    """A shard set in two parts, with uneven donors."""
    rng = np.random.default_rng(0)
    for part in range(2):
        adata = make_adata((120, 40, 20), seed=part, prefix=f"part{part}-")
        adata.obs["donor_id"] = pd.Categorical(rng.choice(list("abc"), 180, p=[0.6, 0.25, 0.15]))
        with pytest.warns(ShardifyWarning):
            made = convert(adata, folder, val=0.2, append=bool(part), quiet=True)
    return made
