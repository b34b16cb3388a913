"""Asking for more than the stated limits, with little memory to spare."""

import random
import resource
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pandas as pd
import psutil
import scipy.sparse as sp
from anndata import AnnData
from builders import make_adata

from campaign.trials import REFUSED, Result, Settings, run_trials
from shardify import Field, InputError, Source, Tokens, convert, wds_loader

_SPARE_BYTES = 1 << 30
_MOST_SECONDS = 60

Case = Callable[[Path], Callable[[], Any]]
"""Makes an input in a folder, and returns the call that must be refused."""


class _HugeSample(Source):
    name = "huge"

    def __init__(self) -> None:
        self.values = np.zeros((1, 2**31), np.uint8)

    def fields(self) -> list[Field]:
        return [Field("signal", "array", "uint8", (2**31,))]

    def obs(self) -> pd.DataFrame:
        return pd.DataFrame({"cell_type": ["a"]})

    def read(self, start: int, stop: int, workspace: Any) -> Iterator[dict[str, np.ndarray]]:
        yield {"signal": self.values}


def _converting(make: Callable[[Path], Any], **options: Any) -> Case:
    return lambda folder: partial(
        convert, make(folder), folder / "new", jobs=1, quiet=True, **options
    )


def _loading(**options: Any) -> Case:
    return lambda folder: lambda: next(iter(wds_loader(folder / "out", **options)))


def _classes(folder: Path) -> AnnData:
    obs = pd.DataFrame({"cell_type": np.arange(1_000_001)})
    return AnnData(sp.csr_matrix((len(obs), 1), dtype=np.float32), obs=obs)


def _genes(folder: Path) -> AnnData:
    return AnnData(sp.csr_matrix((1, 10_000_001), dtype=np.float32), obs={"cell_type": ["a"]})


def _axis(folder: Path) -> Path:
    make_adata().write_h5ad(path := folder / "wide.h5ad")
    with h5py.File(path, "r+") as file:
        file["X"].attrs["shape"] = (58, 2**40)
    return path


def _table(option: str, text: str, prefix: str = "") -> Case:
    def case(folder: Path) -> Callable[[], Any]:
        (folder / "table.csv").write_text(text)
        return _converting(_cells, **{option: f"{prefix}{folder}/table.csv"})(folder)

    return case


def _cells(folder: Path) -> AnnData:
    return make_adata()


_CHAIN = "".join(f"type {n},type {n + 1}\n" for n in range(1002))
_CASES: list[tuple[str, Case]] = [
    ("2 GiB", _converting(lambda _: _HugeSample())),
    ("2,147,483,647", _converting(_axis)),
    ("1,000,000 paths", _converting(lambda folder: f"{folder}/{{0..99999999999}}.h5ad")),
    ("256", _converting(lambda _: [{f"field{n}": np.ones(1) for n in range(257)}])),
    ("2,000", _converting(lambda _: ({"a": np.ones(1), f"key{n}": 1} for n in range(10**9)))),
    ("1,000", _table("hierarchy", f"child,parent\n{_CHAIN}", "cell_type=")),
    ("100,000", _table("rename_labels", ",".join("a" * 100_001))),
    ("64", _loading(where="(" * 10_000 + "age > 1" + ")" * 10_000)),
    ("1,000,000 characters", _loading(where="age > 1 or " * 100_000 + "age > 1")),
    ("100,000,000,000", _loading(epoch_size=10**11 + 1)),
    ("2,000,000,000", _loading(epoch_size=2 * 10**9 + 1, batch_size=1)),
    ("134,217,728", _loading(batch_size=2**27 + 1)),
    ("134,217,728", _loading(shuffle_buffer=2**27 + 1)),
    ("4,194,304", lambda _: partial(Tokens, k=2**22 + 1)),
    ("1,000,000", _converting(_classes)),
    ("10,000,000", _converting(_genes)),
]
"""The limit as the message must state it, and a case past it. The last two are slow to make."""


def _trial(folder: Path, number: int, rng: random.Random) -> tuple[str, str]:
    limit, case = _CASES[number]
    call, limits = case(folder), resource.getrlimit(resource.RLIMIT_DATA)
    cap = psutil.Process().memory_info().data + _SPARE_BYTES
    resource.setrlimit(resource.RLIMIT_DATA, (cap, limits[1]))
    started = time.process_time()
    try:
        call()
    except InputError as error:
        assert limit in str(error), f"{error!s:.300} does not state the limit, {limit}"
    else:
        raise AssertionError(f"the limit of {limit} was passed")
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, limits)
    seconds = time.process_time() - started
    assert seconds < _MOST_SECONDS, f"the limit of {limit} took {seconds:.0f} s to refuse"
    return REFUSED, "within 1 s of CPU" if seconds < 1 else f"after {seconds:.0f} s (limit {limit})"


def run(settings: Settings) -> Iterator[Result]:
    convert(make_adata(), settings.folder / "out", quiet=True)
    count, trial = len(_CASES) - 2 * (settings.scale < 1), partial(_trial, settings.folder)
    yield run_trials(settings, "Past a limit, with 1 GiB to spare", count, trial)
