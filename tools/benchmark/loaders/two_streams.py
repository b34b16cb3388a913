"""The usual hand-written loader of npz chunks: np.load, shuffle buffers and pad_sequence."""

import math
import random
from collections.abc import Iterator
from itertools import cycle
from pathlib import Path

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from benchmark.loaders import BATCH_SIZE, BUFFER
from benchmark.loaders.torch_rows import worker_options

BURST = BUFFER // BATCH_SIZE
SHARES = {"neg": 5 / 6, "pos": 1 / 6}


class _TwoStreams(IterableDataset):
    def __init__(self, store: str, samples: int) -> None:
        self.folder, self.samples = Path(store, "train"), samples

    def __iter__(self) -> Iterator[tuple]:
        workers = worker.num_workers if (worker := get_worker_info()) else 1
        # Filling the buffers weighs more in a short epoch than in a real one, so they are small.
        size = min(BUFFER, self.samples // 20) // workers
        streams = [self._shuffled(name, math.ceil(size * share)) for name, share in SHARES.items()]
        for _ in range(self.samples // workers):
            label = int(random.random() < SHARES["pos"])
            yield next(streams[label]), label

    def _shuffled(self, name: str, size: int) -> Iterator[dict]:
        paths = sorted((self.folder / name).glob("*.npz"))
        random.shuffle(paths)
        buffer = []
        for path in cycle(paths):
            with np.load(path) as file:
                arrays = dict(file)
            for row in range(len(arrays["signal_len"])):
                sample = {key: array[row] for key, array in arrays.items()}
                if len(buffer) < size:
                    buffer.append(sample)
                else:
                    slot = random.randrange(size)
                    yield buffer[slot]
                    buffer[slot] = sample


def _collate(items: list[tuple]) -> tuple:
    samples, labels = zip(*items, strict=True)
    signals = [torch.from_numpy(s["signal_token"][: s["signal_len"]]) for s in samples]
    others = {
        key: torch.from_numpy(np.array([sample[key] for sample in samples]))
        for key in samples[0].keys() - {"signal_token"}
    }
    padded = pad_sequence(signals, batch_first=True)
    mask = torch.arange(padded.shape[1]) < others["signal_len"][:, None]
    return (padded, mask, *others.values()), torch.tensor(labels)


def load(store: str, samples: int, workers: int) -> DataLoader:
    dataset = _TwoStreams(store, samples)
    return DataLoader(dataset, BATCH_SIZE, collate_fn=_collate, **worker_options(workers))
