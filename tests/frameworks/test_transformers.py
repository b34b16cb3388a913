"""`ShardTrainer` with a real BERT, in this process and in two others on gloo."""

import json
import os
import re
import runpy
import shutil
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from builders import ROOT, make_adata

from shardify import InputError, Schedule, Sets, ShardifyWarning, convert, wds_loader

pytestmark = pytest.mark.slow

PROGRAM = Path(__file__).with_name("trainer_program.py")


@pytest.fixture(scope="module")
def hf():
    """The program's names. Collecting the tests must not import transformers."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield SimpleNamespace(**runpy.run_path(str(PROGRAM)))
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def folder(shards):
    return Path(shards.path).parent


@pytest.fixture(scope="module")
def one(hf, folder):
    """An unbroken run of two epochs, each of 14 batches in 5 steps."""
    return hf.train(folder, "one")


@pytest.fixture(scope="module")
def two(folder, one):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = str(server.getsockname()[1])
    loopback = "lo" if sys.platform == "linux" else "lo0"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    command = [sys.executable, PROGRAM, folder, port]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert not done.returncode, done.stderr[-8000:]
    return [json.loads((folder / f"trainer-{rank}.json").read_text()) for rank in range(2)]


def batches_of(loader, epochs=2):
    """The rows and tokens of each batch, with BERT's padding token, 0, in place of -1."""
    batches = [batch for _ in range(epochs) for batch in loader]
    return [[batch["index"].tolist(), batch["input_ids"].clip(0).tolist()] for batch in batches]


def draws(*runs):
    """Each row that was trained on, with its masked tokens."""
    return sorted(
        draw for batches in runs for batch in batches for draw in zip(*batch, strict=True)
    )


def test_the_model_gets_the_loaders_batches(hf, folder, one, two):
    assert one["batches"] == batches_of(hf.training_loader(folder))
    assert (one["epochs"], one["steps"]) == ([1, 2], [10, 10])
    for rank, results in enumerate(two):
        loader = hf.training_loader(folder, rank=rank, world_size=2)
        assert results["whole"]["batches"] == batches_of(loader)
        assert results["whole"]["weights"] == two[0]["whole"]["weights"]
        assert "has 2 data-parallel replicas" in results["refusal"]


@pytest.mark.parametrize(("step", "batches"), [(1, 3), (5, 14), (9, 26), (10, 28)])
def test_a_resumed_run_ends_with_the_same_weights(hf, folder, one, step, batches):
    resumed = hf.train(folder, "resumed", f"one/checkpoint-{step}", save_strategy="no")
    assert resumed["batches"] == one["batches"][batches:]
    assert resumed["weights"] == one["weights"]
    assert resumed["read"] == len(draws(resumed["batches"]))


@pytest.mark.parametrize(("step", "batches"), [(2, 6), (3, 7)])
def test_two_processes_resume_to_the_same_weights(two, step, batches):
    for results in two:
        whole, resumed = results["whole"], results[f"from {step}"]
        assert resumed["batches"] == whole["batches"][batches:]
        assert resumed["weights"] == whole["weights"]
        assert resumed["read"] == len(draws(resumed["batches"]))


def test_another_world_size_finishes_the_epoch_and_then_the_run(hf, folder, one, two):
    on_two = [results["from one"] for results in two]
    assert draws(one["batches"][:9], *(run["batches"] for run in on_two)) == draws(one["batches"])
    assert (on_two[0]["epochs"], on_two[0]["steps"]) == ([1, 2], [3 + 1 + 3] * 2)

    on_one = hf.train(folder, "resumed", "two/checkpoint-1", save_strategy="no")
    before = [results["whole"]["batches"][:3] for results in two]
    assert draws(*before, on_one["batches"]) == draws(one["batches"])
    assert (on_one["epochs"], on_one["steps"]) == ([1, 2], [1 + 3 + 5] * 2)


@pytest.mark.parametrize(
    ("options", "batches"), [({"max_steps": 12}, 34), ({"num_train_epochs": 1.5}, 23)]
)
def test_a_run_is_as_long_as_its_arguments_say(hf, folder, one, options, batches):
    resumed = hf.train(folder, "resumed", "one/checkpoint-4", save_strategy="no", **options)
    assert resumed["batches"] == batches_of(hf.training_loader(folder), 3)[12:batches]


def test_epochs_may_differ_in_length(hf, folder):
    options = {"ratios": Schedule({0: "balanced", 1: "natural"}), "epoch_size": "undersample"}
    run = hf.train(folder, "x", loader=hf.training_loader(folder, **options), save_strategy="no")
    assert run["batches"] == batches_of(hf.training_loader(folder, **options))
    assert (run["epochs"], run["steps"]) == ([1, 2], [6, 6])


def test_a_callback_may_end_an_epoch_early(hf, folder, one):
    class Impatient(hf.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_epoch_stop = True

    run = hf.train(folder, "x", callbacks=[Impatient()], save_strategy="no")
    assert run["batches"] == one["batches"][:3] + one["batches"][14:17]


def test_evaluating_on_the_training_loader_leaves_its_place_alone(hf, folder, one):
    loader = hf.training_loader(folder)
    options = {"eval_strategy": "steps", "eval_steps": 4, "eval_on_start": True}
    args = hf.arguments(folder / "x", num_train_epochs=2, gradient_accumulation_steps=3, **options)
    trainer = hf.ShardTrainer(hf.bert(), args, train_dataset=loader, eval_dataset={"own": loader})
    trainer.train(folder / "one/checkpoint-6")
    assert trainer.model.seen == one["batches"][17:]


def test_a_checkpoint_of_the_first_epoch_shortens_no_later_pass(hf, folder, one):
    loader = hf.training_loader(folder)
    args = hf.arguments(folder / "x", num_train_epochs=1, gradient_accumulation_steps=3)
    trainer = hf.ShardTrainer(hf.bert(), args, train_dataset=loader)
    trainer.train(folder / "one/checkpoint-5")  # The epoch is over, so no batch is delivered.
    assert len(trainer.predict(loader).label_ids) == 53
    trainer.train(folder / "one/checkpoint-5")
    trainer.train()
    assert trainer.model.seen == one["batches"][:14]


class SetModel(torch.nn.Embedding):
    """Classifies each cell of a set by how it differs from its control."""

    def forward(self, input_ids, control, labels):
        logits = (super().forward(input_ids) - super().forward(control["input_ids"])).mean(2)
        return {"loss": torch.nn.functional.cross_entropy(logits.mT, labels), "logits": logits}


@pytest.mark.filterwarnings("ignore::shardify.ShardifyWarning")
def test_sets_with_controls_from_a_mix_resume_to_the_same_weights(hf, folder, tmp_path):
    other = convert(make_adata((9, 6), seed=1, prefix="other"), tmp_path / "other", quiet=True)
    shares = {folder / "out": 1, other: 1}
    sets = Sets(4, short="pad", controls="cell_type == 'type 1'")

    def weights(checkpoint):
        torch.manual_seed(0)
        model, args = SetModel(hf.GENES, hf.CLASSES), hf.arguments(tmp_path, save_steps=2)
        loader = wds_loader(shares, sets=sets, collate=hf.PLAIN, batch_size=8)
        hf.ShardTrainer(model, args, train_dataset=loader).train(checkpoint)
        return model.weight

    assert weights(None).equal(weights(tmp_path / "checkpoint-2"))


def test_evaluation_counts_each_cell_once(hf, folder, two):
    from transformers import BertForSequenceClassification

    def whole_split(collate, shuffle):
        (batch,) = wds_loader(folder / "out", split="val", shuffle=shuffle, collate=collate)
        tokens = batch.get("input_ids", batch["genes"]).clip(0)
        return tokens, batch["mask"], batch.get("labels", batch["label"])

    tokens, mask, labels = whole_split(hf.PLAIN, False)
    model = hf.bert(BertForSequenceClassification, num_labels=hf.CLASSES, initializer_range=1.0)
    want = model.eval()(tokens, mask, labels=labels)
    stored = model(*whole_split(hf.PLAIN, "stored")[:2]).logits
    tokens, mask, hidden = whole_split(hf.MASKED, "stored")
    masked = hf.bert(hf.BertForMaskedLM, initializer_range=1.0).eval()(tokens, mask, labels=hidden)

    on_two = [results[name] for results in two for name in ("shared", "replicated")]
    for found in (hf.evaluate(folder), *on_two):
        assert found["test_rows"] == found["test_losses"] == len(labels) == 11
        assert found["labels"] == labels.tolist()
        np.testing.assert_allclose(found["logits"], want.logits.detach(), atol=1e-4)
        both = torch.stack([want.logits, stored]).detach()
        np.testing.assert_allclose(found["without index"], both, atol=1e-4)
        assert found["test_loss"] == pytest.approx(want.loss.item(), rel=1e-4)
        assert found["masked"] == pytest.approx([masked.loss.item()] * 2, rel=1e-4)


class CellModel(torch.nn.Linear):
    def forward(self, x, labels):
        logits = super().forward(x.log1p())
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, -2), labels.ravel())
        return {"loss": loss, "logits": logits}


@pytest.mark.parametrize("short", ["repeat", "pad"])
def test_evaluation_leaves_out_the_fillers_of_sets(hf, folder, tmp_path, short):
    trainer = hf.ShardTrainer(CellModel(hf.GENES, hf.CLASSES), hf.arguments(tmp_path))
    cells, sets = (
        trainer.predict(wds_loader(folder / "out", shuffle=False, batch_size=3, sets=sets))
        for sets in (None, Sets(8, short=short))
    )
    assert sets.label_ids.size > np.count_nonzero(sets.label_ids >= 0) == len(cells.label_ids)
    assert sets.metrics["test_loss"] == pytest.approx(cells.metrics["test_loss"], rel=1e-5)


class Linear(torch.nn.Linear):
    def forward(self, x, labels):
        logits = super().forward(x)
        return {"loss": torch.nn.functional.cross_entropy(logits, labels), "logits": logits}


@pytest.mark.filterwarnings("ignore::shardify.ShardifyWarning")
def test_any_module_is_scored_batch_by_batch_without_its_unlabelled_cells(hf, tmp_path):
    adata = make_adata((9, 6))
    adata.obs.loc[adata.obs_names[:5], "cell_type"] = None
    shards, calls = convert(adata, tmp_path / "out", quiet=True), []

    def score(found, compute_result):
        calls.append((len(found.predictions), compute_result))
        return {}

    model, args = Linear(30, 2), hf.arguments(tmp_path, batch_eval_metrics=True)
    trainer = hf.ShardTrainer(model, args, compute_metrics=score)
    found = trainer.evaluate(wds_loader(shards, batch_size=4, shuffle=False))
    want = model(torch.from_numpy(adata.X[5:].toarray()), torch.tensor(shards.labels[5:]).long())
    assert found["eval_loss"] == pytest.approx(want["loss"].item(), rel=1e-5)
    assert calls == [(4, False)] * 3 + [(3, True)]


def test_what_cannot_work_is_refused_and_what_is_ignored_is_said(hf, folder, one):
    def trainer(loader=None, **options):
        loader = loader or hf.training_loader(folder)
        return hf.ShardTrainer(hf.bert(), hf.arguments(folder / "none", **options), None, loader)

    with pytest.raises(InputError, match="no checkpoint to resume"):
        trainer().train(resume_from_checkpoint=True)
    with pytest.raises(InputError, match="Use the arguments"):
        trainer(hf.training_loader(folder, seed=1)).train(folder / "one/checkpoint-1")
    with pytest.raises(InputError, match="what wds_loader returns"):
        trainer(hf.training_loader(folder).dataset).train()
    with pytest.raises(InputError, match="batch_sampler= has none"):
        trainer(wds_loader(folder / "out", batch_sampler=[[0]])).train()
    with pytest.raises(InputError, match="takes no data_collator"):
        hf.ShardTrainer(hf.bert(), data_collator=list)
    with pytest.raises(InputError, match="names none of the batch's inputs"):
        hf.ShardTrainer(hf.bert(hf.BertForMaskedLM), trainer().args).evaluate(
            wds_loader(folder / "out")
        )
    with pytest.warns(ShardifyWarning, match="does not give each sample once"):
        trainer().evaluate(hf.training_loader(folder, ratios="balanced"))
    with pytest.warns(ShardifyWarning, match="per_device_train_batch_size is ignored"):
        trainer(per_device_train_batch_size=64).get_train_dataloader()

    foreign = shutil.copytree(folder / "one/checkpoint-9", folder / "foreign")
    (foreign / "loader_state.json").unlink()
    with pytest.raises(InputError, match="ignore_data_skip=True"):
        trainer().train(foreign)
    afresh = hf.train(folder, "x", "foreign", ignore_data_skip=True, max_steps=10)
    assert afresh["batches"] == one["batches"][:3]


@pytest.mark.filterwarnings("ignore::shardify.ShardifyWarning")
def test_the_example_learns_and_a_second_run_finds_it_finished(hf, tmp_path, monkeypatch, capsys):
    adata = make_adata((120, 40))
    marks = np.arange(30) // 10 == adata.obs["cell_type"].cat.codes.to_numpy()[:, None]
    adata.X = adata.X.toarray() * marks  # Each class expresses ten genes of its own.
    adata.write_h5ad(tmp_path / "cells.h5ad")
    words = [tmp_path / "cells.h5ad", tmp_path / "run", "--tokens=8", "--epochs=10", "--cpu"]
    monkeypatch.setattr(sys, "argv", ["pretrain_bert.py", *map(str, words)])
    printed = []
    for _ in range(2):
        runpy.run_path(str(ROOT / "examples" / "pretrain_bert.py"), run_name="__main__")
        printed.append(capsys.readouterr().out.splitlines()[-2:])
    loss, guessing, accuracy, _ = map(float, re.findall(r"\d[\d.]*", " ".join(printed[0])))
    assert loss < guessing - 0.1 and accuracy > 0.8
    assert printed[1] == printed[0]
