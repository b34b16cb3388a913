"""Mix the class tars of a shard set equally, with webdataset alone and no shardify installed.

shardify cells.h5ad out/
python examples/stock_webdataset.py out/

The ratios hold only on average, and there is no length and no resume. It needs the default
encoding, and few enough classes (about a thousand) for each to have tars of its own.
"""

import argparse
import itertools
import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import webdataset as wds


def balanced_batches(folder: Path, batch_size: int) -> Iterator[dict[str, np.ndarray]]:
    """Dense batches, for ever."""
    manifest = json.loads((folder / "manifest.json").read_text())
    tars = defaultdict(list)
    for shard in manifest["shardlist"]:
        if shard["split"] == "train" and shard["label"] != -1:
            tars[shard["label"]].append(str(folder / shard["url"]))
    streams = [
        wds.WebDataset(urls, shardshuffle=False).repeat().shuffle(100).decode()
        for urls in tars.values()
    ]
    cells = iter(wds.RandomMix(streams))
    while True:
        chosen = list(itertools.islice(cells, batch_size))
        x = np.zeros((batch_size, manifest["parts"][-1]["genes"]), np.float32)
        for row, cell in zip(x, chosen, strict=True):
            row[cell["genes.npy"]] = cell["counts.npy"]
        yield {
            "x": x,
            "label": np.array([cell["cls"] for cell in chosen]),
            "index": np.array([int(cell["__key__"]) for cell in chosen]),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("shards", type=Path, help="the folder that shardify wrote")
    folder = parser.parse_args().shards
    classes = json.loads((folder / "manifest.json").read_text())["classes"]
    batches = itertools.islice(balanced_batches(folder, 64), 20)
    drawn = Counter(label for batch in batches for label in batch["label"].tolist())
    for label, count in sorted(drawn.items()):
        print(f"{count:5} {classes[label]}")


if __name__ == "__main__":
    main()
