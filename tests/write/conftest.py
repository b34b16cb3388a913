from concurrent.futures import Executor, Future

import pytest
from builders import files_of, make_adata

from shardify import convert


class SerialExecutor(Executor):
    """Runs each task at once, in this thread, and lists it in `calls`.

    To imitate a stopped run, it raises `error` instead of running task number `fail_at`.
    """

    def __init__(self, fail_at=None, error=KeyboardInterrupt):
        self.fail_at, self.error, self.calls = fail_at, error, []

    def submit(self, function, *args):
        if len(self.calls) == self.fail_at:
            raise self.error
        self.calls.append((function, args))
        future = Future()
        future.set_result(function(*args))
        return future


@pytest.fixture
def serial_executor():
    return SerialExecutor


@pytest.fixture(scope="session")
def atlas(tmp_path_factory):
    """The inputs, the options and the resulting files of a conversion with several tasks a pass."""
    folder = tmp_path_factory.mktemp("atlas")
    for seed, name in enumerate(("csr", "csc")):
        adata = make_adata((1900, 600, 200, 1), genes=2000, seed=seed, prefix=name)
        adata.X = adata.X.asformat(name)
        adata.write_h5ad(folder / f"{name}.h5ad")
    inputs = [folder / "csr.h5ad", folder / "csc.h5ad"]
    options = {"shard_size": "2MB", "max_per_class": 3000}
    convert(inputs, folder / "out", quiet=True, jobs=2, **options)
    return inputs, options, files_of(folder / "out")
