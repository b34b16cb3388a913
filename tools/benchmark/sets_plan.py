"""The plan for `Sets` at the size of Tahoe-100M: 50 lines by 1,340 samples, on 14 plates.

No such shard set fits on a small disk. So a tiny one gets the manifest and the obs table of the
large one, which is all that building a loader reads. The time ends when the plan has given the
positions of the rank's first window, since there are no tars to read them from.
"""

import time
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np

LINES, SAMPLES, PLATES = 50, 1_340, 14
LABEL = ["cell_line_id", "sample"]
RANKS = 512


def prepare(folder: str, cells: int) -> None:
    import anndata as ad
    import pandas as pd

    from shardify import convert
    from shardify._native.crc import crc32
    from shardify._store.manifest import INDEX, OBS, ORDER, TOTALS, StoredFile
    from shardify._store.obs.checked_file import checksums_key, piece_checksums
    from shardify._store.shard_set import catalog_of
    from shardify._tables.parquet import ROW_GROUP, FrameWriter

    rng, codes = np.random.default_rng(0), np.arange(LINES * SAMPLES)
    samples = codes % SAMPLES
    by_class = pd.DataFrame(
        {
            "cell_line_id": [f"line {line:02}" for line in codes // SAMPLES],
            "sample": [f"sample {sample:04}" for sample in samples],
            "drug": [f"drug {n % 379}" if n // PLATES > 1 else "DMSO_TF" for n in samples],
            "plate": [f"plate {sample % PLATES}" for sample in samples],
        }
    ).astype("category")
    tiny = ad.AnnData(np.ones((SAMPLES, 2), np.float32), by_class[:SAMPLES].rename(index=str))
    tiny.var_names = ["A", "B"]
    manifest = catalog_of(convert(tiny, folder, label=LABEL, overwrite=True, quiet=True)).manifest
    (part,), shard = manifest.parts, manifest.shardlist[0]

    # As in the atlas, a plate's cells follow each other, and its wells are mixed.
    weights, counts = rng.lognormal(0, 0.8, len(codes)), np.zeros(len(codes), np.int64)
    path, starts = Path(folder, part.files[OBS].url), range(0, cells, ROW_GROUP)
    with FrameWriter(path, summary_by="_label") as writer:
        for start in starts:
            own = codes[samples % PLATES == start * PLATES // cells]
            drawn = rng.multinomial(
                min(ROW_GROUP, cells - start), weights[own] / weights[own].sum()
            )
            labels = rng.permutation(np.repeat(own, drawn)).astype(np.int32)
            counts[own] += drawn
            writer.write(by_class.iloc[labels].reset_index(drop=True).assign(_label=labels))

    def stored(url: str) -> StoredFile:
        data = np.fromfile(Path(folder, url), np.uint8)
        return StoredFile(url, len(data), crc32(data))

    files = {**part.files, OBS: stored(part.files[OBS].url)}
    piece_checksums([np.fromfile(path, np.uint8)]).tofile(f"{path}.crc")
    files[checksums_key(files[OBS])] = stored(f"{files[OBS].url}.crc")
    for name in (INDEX, ORDER, TOTALS):
        files[name] = replace(files[name], filesize=files[name].filesize // SAMPLES * cells)
    present = np.flatnonzero(counts).tolist()
    runs = {"split": [0] * len(present), "label": present, "samples": counts[present].tolist()}
    sources = (replace(part.sources[0], samples=cells),)
    manifest = replace(
        manifest,
        classes=tuple(by_class[LABEL].itertuples(index=False, name=None)),
        parts=(replace(part, samples=cells, runs=runs, files=files, sources=sources),),
        shardlist=(replace(shard, nsamples=cells, label=None),),
    )
    Path(folder, "manifest.json").write_bytes(manifest.to_bytes())


def seconds_to_start(folder: str, options: dict, resumed_epoch: int | None) -> float:
    """Time opening the shards, building the last rank's loader, and planning its first window."""
    from shardify import Sets, wds_loader

    warnings.simplefilter("ignore")
    began = time.perf_counter()
    ranks = {"rank": RANKS - 1, "world_size": RANKS}
    loader = wds_loader(folder, sets=Sets(32, **options), batch_size=16, ratios="balanced", **ranks)
    if resumed_epoch is not None:
        progress = {"epoch": resumed_epoch, "stints": [[RANKS, len(loader) - 1]]}
        loader.load_state_dict(loader.state_dict() | progress)
    next(loader._epochs.begin()())
    return time.perf_counter() - began
