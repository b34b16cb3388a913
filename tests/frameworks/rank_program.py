"""What each rank runs under torchrun: `rank_program.py FOLDER first|resume|resize`.

Every scenario shares the one launch, since starting a process costs more than all of them.
"""

import json
import os
import sys
import warnings
from datetime import timedelta
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

from shardify import Sets, wds_loader

SETS = Sets(3, by=["cell_type", "donor_id"], controls="cell_type == 'type 1'", match="donor_id")
LOADERS = {
    "natural": ("out", {"batch_size": 4, "shuffle_buffer": 16}),
    "balanced": ("out", {"batch_size": 4, "ratios": "balanced", "num_workers": 2}),
    "one shard": ("one", {"batch_size": 3}),
    "block_size": ("out", {"batch_size": 4, "shuffle_buffer": 16, "block_size": 4}),
    # As many sets as the other loaders have samples.
    "sets": ("out", {"batch_size": 4, "ratios": "balanced", "epoch_size": 53, "sets": SETS}),
}
STOP = 3


def draws_of(batch):
    """A batch's rows, or for each of its sets a list of its rows and its controls' rows."""
    if "control" in batch:
        return torch.hstack([batch["index"], batch["control"]["index"]]).tolist()
    return batch["index"].tolist()


def steps_of(batches):
    """Each batch's draws, after a collective that any rank with fewer steps would leave waiting."""
    for batch in batches:
        dist.all_reduce(torch.ones(1))
        yield draws_of(batch)


def plain(folder, phase, name):
    shards, options = LOADERS[name]
    loader, saved = wds_loader(folder / shards, **options), folder / f"{name}.json"
    if phase != "first":
        loader.load_state_dict(json.loads(saved.read_text()))
        return {"epochs": [list(steps_of(loader)) for _ in range(2)]}
    result = {"length": len(loader), "epochs": [list(steps_of(loader)) for _ in range(3)]}
    loader.set_epoch(1)
    for step, _ in enumerate(steps_of(loader), 1):
        if step == STOP:
            break
    if dist.get_rank() == 0:
        saved.write_text(json.dumps(loader.state_dict()))
    return result | {"state": loader.state_dict()}


def stateful(folder, phase):
    from torchdata.stateful_dataloader import StatefulDataLoader

    loader = wds_loader(folder / "out", **LOADERS["natural"][1])
    batches = StatefulDataLoader(loader.dataset, batch_size=None, num_workers=2)
    saved = folder / f"stateful-{dist.get_rank()}.json"
    if phase == "resume":
        batches.load_state_dict(json.loads(saved.read_text()))
        return [list(steps_of(batches)) for _ in range(2)]
    epochs = [list(steps_of(batches)), []]
    for rows in steps_of(batches):
        epochs[1].append(rows)
        if len(epochs[1]) == STOP:
            saved.write_text(json.dumps(batches.state_dict()))
    return epochs


def accelerated(folder, phase):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    torch.manual_seed(0)
    model = torch.nn.Linear(30, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    loader = wds_loader(folder / "out", **LOADERS["natural"][1])
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    accelerator.register_for_checkpointing(loader)
    if phase == "resume":
        accelerator.load_state(folder / "accelerate")
    trained = []
    for epoch in range(loader.epoch, 3):
        loader.set_epoch(epoch)
        for batch in loader:
            with accelerator.accumulate(model):
                loss = torch.nn.functional.cross_entropy(model(batch["x"]), batch["label"])
                accelerator.backward(loss)
                optimizer.step()
                optimizer.zero_grad()
            trained.append(batch["index"].tolist())
            if phase == "first" and len(trained) == len(loader) + STOP:
                accelerator.save_state(folder / "accelerate")
    validated = []
    for batch in wds_loader(folder / "out", split="val", shuffle="stored", batch_size=4):
        validated += accelerator.gather_for_metrics(batch["index"].tolist())
    weight = accelerator.unwrap_model(model).weight.tolist()
    return {"trained": trained, "weight": weight, "validated": validated}


def lightning(folder, phase):
    from lightning_runs import CASES, TWO_RANK_CASES, Recorder, SaveEverywhere, fit, trainer_of

    from shardify.lightning import ShardDataModule

    results, two = {}, {"devices": 2, "strategy": "ddp"}
    for name in TWO_RANK_CASES:
        case = CASES[name]
        if phase == "first":
            model = fit(folder / "out", callbacks=SaveEverywhere(folder / name), **two, **case)
        else:
            steps = case.get("limit_train_batches", 4)
            done = steps + steps // 2
            model = fit(folder / "out", folder / name / f"{done}-batch.ckpt", **two, **case)
        results[name] = {
            "trained": model.trained,
            "validated": model.validated[-2:],
            "weight": model.weight.tolist(),
            "row": model.trainer.callback_metrics["row"].item(),
        }
    with warnings.catch_warnings(record=True, action="always") as caught:
        model, data = Recorder(), ShardDataModule(folder / "one")
        (metrics,) = trainer_of(**two).validate(model, data, verbose=False)
    results["tiny"] = metrics | {"warnings": [str(warning.message) for warning in caught]}
    data = ShardDataModule(folder / "out", batch_size=5)
    results["predicted"] = torch.cat(trainer_of(**two).predict(model, data)).tolist()
    return results


def tensor_parallel(folder):
    """The recipe of docs/distributed.md, with one replica split over both processes."""
    from accelerate import Accelerator, ParallelismConfig
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state()
    with mock.patch.object(Accelerator, "multi_device", True):  # It refuses to split over CPUs.
        accelerator = Accelerator(cpu=True, parallelism_config=ParallelismConfig(tp_size=2))
    page = (Path(__file__).parents[2] / "docs/distributed.md").read_text()
    recipe = page.partition("accelerator = Accelerator()\n")[2].partition("accelerator.register")[0]
    names = {"accelerator": accelerator, "wds_loader": wds_loader}
    exec(recipe.replace('"out/"', repr(str(folder / "out"))), names)
    return [batch["index"].tolist() for batch in names["loader"]]


def main(folder, phase):
    early = wds_loader(folder / "out", **LOADERS["natural"][1])
    dist.init_process_group("gloo", timeout=timedelta(seconds=120))
    results = {name: plain(folder, phase, name) for name in LOADERS}
    results["early"] = list(steps_of(early))
    if phase != "resize":
        for scenario in (stateful, accelerated, lightning):
            results[scenario.__name__] = scenario(folder, phase)
    if phase == "first":
        results["tensor parallel"] = tensor_parallel(folder)
    (folder / f"{phase}-{os.environ['RANK']}.json").write_text(json.dumps(results))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
