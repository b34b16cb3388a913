"""What tools/bench_sets.py runs in fresh processes: the inputs, and the rates of both loaders.

A rate counts only valid cells and their controls. Fillers and their controls cost time, and count
for nothing.
"""

import logging
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np

from benchmark.consumer import touch

GENES, SETS_IN_A_BATCH, ORDINARY_BATCH = 2_000, 16, 256
GROUP, MATCH, CONTROL = ["cell_line_id", "sample"], ["cell_line_id", "plate"], "DMSO_TF"


def prepare(screen: str, work: str) -> None:
    """Write each loader's input, with the most variable genes of the screen.

    cell-load gets what its README asks for: cells sorted by line and perturbation, with the genes
    as a dense `obsm["X_hvg"]`. shardify gets a shard set of all genes, and one of just those.
    """
    import anndata as ad

    from shardify import HighlyVariable, convert, wds_loader

    folder, options = Path(work), {"label": GROUP, "encoding": "packed", "quiet": True}
    shards = convert(Path(screen, "data"), folder / "all", overwrite=True, **options)
    loader = wds_loader(shards, genes=HighlyVariable(GENES), shuffle=False, output="numpy")
    (folder / "genes.txt").write_text("\n".join(loader.var.index))
    x = np.concatenate([batch["x"] for batch in loader])
    obs = shards.obs[["drug", "plate", *GROUP]].astype(str)
    var = loader.var[[]]
    convert(ad.AnnData(x, obs, var), folder / "chosen", overwrite=True, **options)

    obs["perturbation"] = obs["sample"].where(obs["drug"] != CONTROL, CONTROL)
    order = np.lexsort((obs["perturbation"], obs["cell_line_id"]))
    adata = ad.AnnData(x[order], obs.iloc[order].astype("category"), var)
    adata.obsm["X_hvg"] = adata.X
    (folder / "h5ad").mkdir(exist_ok=True)
    adata.write_h5ad(folder / "h5ad" / "screen.h5ad")


def shardify_rates(work: str, store: str, sizes: list[int], rounds: int) -> dict[str, float]:
    """Return the median rates of ordinary batches and of sets, which take turns."""
    from shardify import Sets, wds_loader

    warnings.simplefilter("ignore")
    path, genes = Path(work, store), Path(work, "genes.txt").read_text().split()
    options = {"genes": genes} if store == "all" else {}

    def ordinary(batch: dict) -> int:
        return touch((batch["x"], batch["label"]))

    def in_sets(batch: dict) -> int:
        touch(((batch["x"], batch["control"]["x"]), batch["group"]))
        return 2 * int(batch["valid"].numpy().sum())

    loaders = {"ordinary": (wds_loader(path, batch_size=ORDINARY_BATCH, **options), ordinary)}
    for size in sizes:
        sets = Sets(size, by=GROUP, controls=f"drug == '{CONTROL}'", match=MATCH)
        loader = wds_loader(path, sets=sets, batch_size=SETS_IN_A_BATCH, **options)
        loaders[str(size)] = loader, in_sets
    # The first round loads the kernels and fills the page cache.
    runs = [{name: _rate(*pair) for name, pair in loaders.items()} for _ in range(rounds + 1)]
    return {name: statistics.median(run[name] for run in runs[1:]) for name in loaders}


def cell_load_rates(work: str, sizes: list[int], settings: list[dict]) -> list[dict[str, float]]:
    """Return cell-load's rates over one epoch, for each of the settings."""
    import anndata as ad
    import h5py
    from cell_load.data_modules import PerturbationDataModule

    from benchmark import disk

    logging.disable()
    warnings.simplefilter("ignore")
    folder = Path(work, "h5ad")
    with h5py.File(folder / "screen.h5ad") as file:
        treated = int((ad.io.read_elem(file["obs"])["perturbation"] != CONTROL).sum())
    disk.read_through(str(folder))

    def rate(config: str, size: int, options: dict) -> float:
        module = PerturbationDataModule(
            config,
            embed_key="X_hvg",
            pert_col="perturbation",
            cell_type_key="cell_line_id",
            batch_col="plate",
            control_pert=CONTROL,
            should_yield_control_cells=False,
            cell_sentence_len=size,
            batch_size=SETS_IN_A_BATCH,
            **options,
        )
        module.setup()
        loader = module.train_dataloader()
        began = time.perf_counter()
        for batch in loader:
            x = batch["pert_cell_emb"], batch["ctrl_cell_emb"]
            assert x[0].shape[1] == x[1].shape[1] == GENES
            touch((x, x[0]))
        # An epoch has each treated cell once, and fills short sets with repeats.
        return 2 * treated / (time.perf_counter() - began)

    with tempfile.NamedTemporaryFile("w", suffix=".toml") as config:
        config.write(f"[datasets]\nscreen = '{folder}'\n[training]\nscreen = 'train'\n")
        config.flush()
        return [{str(n): rate(config.name, n, options) for n in sizes} for options in settings]


def _rate(loader: Iterable, count: Callable[[dict], int]) -> float:
    began = time.perf_counter()
    return sum(map(count, loader)) / (time.perf_counter() - began)
