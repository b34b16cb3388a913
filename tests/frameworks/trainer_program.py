"""Runs of `ShardTrainer`, for this process or for two: `trainer_program.py FOLDER PORT`.

The two processes are forked after the imports, which take longer than everything else.
"""

import json
import os
import sys
from pathlib import Path

import torch
from transformers import BertConfig, BertForMaskedLM, TrainerCallback, TrainingArguments

from shardify import Tokens, wds_loader
from shardify.transformers import ShardTrainer

GENES, CLASSES = 30, 4
PLAIN = Tokens(k=12)
MASKED = Tokens(k=12, mlm=0.3)
CONFIG = {"vocab_size": GENES + 1, "hidden_size": 8, "intermediate_size": 8}
CONFIG |= {"num_hidden_layers": 1, "num_attention_heads": 1, "max_position_embeddings": 12}


class Recorder(BertForMaskedLM):
    """Notes each batch that it is trained on."""

    def forward(self, input_ids, attention_mask, labels, index):
        if self.training:
            self.seen.append([index.tolist(), input_ids.tolist()])
        return super().forward(input_ids=input_ids, attention_mask=attention_mask, labels=labels)


class Epochs(TrainerCallback):
    def __init__(self):
        self.ended = []

    def on_epoch_end(self, args, state, control, **_):
        self.ended.append(state.epoch)


def arguments(folder, **options):
    quiet = {"report_to": [], "disable_tqdm": True, "use_cpu": True, "learning_rate": 0.01}
    return TrainingArguments(str(folder), **quiet | options)


def bert(kind=Recorder, **config):
    torch.manual_seed(0)
    model = kind(BertConfig(**CONFIG | config))
    model.seen = []
    return model


def training_loader(folder, **options):
    """On two ranks, the 53 cells make 7 batches, and 3 steps of 3, 3 and 1 batches."""
    return wds_loader(folder / "out", batch_size=4, shuffle_buffer=8, collate=MASKED, **options)


def train(folder, name, resume=None, loader=None, callbacks=(), **options):
    loader, epochs = loader or training_loader(folder), Epochs()
    usual = {"num_train_epochs": 2, "gradient_accumulation_steps": 3, "save_steps": 1}
    args = arguments(folder / name, **usual | options)
    trainer = ShardTrainer(bert(), args, train_dataset=loader, callbacks=[epochs, *callbacks])
    trainer.train(resume and folder / resume)
    return {
        "batches": trainer.model.seen,
        "weights": torch.cat([p.detach().ravel() for p in trainer.model.parameters()]).tolist(),
        "read": loader.reads.samples,
        "epochs": epochs.ended,
        "steps": [trainer.state.global_step, trainer.state.max_steps],
    }


def only_inputs(batch):
    return {name: batch[name] for name in ("genes", "mask", "label")}


def evaluate(folder, **ranks):
    """Score the 11 val cells, which two ranks share unequally."""
    from transformers import BertForSequenceClassification

    def score(found):
        return {"rows": len(found.predictions), "losses": len(found.losses)}

    options = {"split": "val", "batch_size": 4, **ranks}
    args = arguments(folder / "eval", include_for_metrics=["loss"])
    model = bert(BertForSequenceClassification, num_labels=CLASSES, initializer_range=1.0)
    trainer = ShardTrainer(model, args, compute_metrics=score)
    output = trainer.predict(wds_loader(folder / "out", shuffle=False, collate=PLAIN, **options))
    in_pairs = options | {"batch_size": 2, "collate": PLAIN, "transform": only_inputs}
    without_index = [
        trainer.predict(wds_loader(folder / "out", shuffle=order, **in_pairs)).predictions.tolist()
        for order in (False, "stored")
    ]
    masked = wds_loader(folder / "out", shuffle="stored", collate=MASKED, **options)
    trainer = ShardTrainer(bert(BertForMaskedLM, initializer_range=1.0), args, eval_dataset=masked)
    return output.metrics | {
        "logits": output.predictions.tolist(),
        "labels": output.label_ids.tolist(),
        "without index": without_index,
        "masked": [trainer.evaluate()["eval_loss"] for _ in range(2)],
    }


def main(rank, folder, port):
    os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": "2"}
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "LOCAL_WORLD_SIZE": "2"}
    results = {"whole": train(folder, "two")}
    torch.distributed.barrier()
    for step in (2, 3):
        results[f"from {step}"] = train(folder, "again", f"two/checkpoint-{step}")
    results["from one"] = train(folder, "again", "one/checkpoint-3")
    results["shared"] = evaluate(folder)
    results["replicated"] = evaluate(folder, rank=0, world_size=1)
    try:
        train(folder, "again", loader=training_loader(folder, rank=0, world_size=1))
    except ValueError as error:
        results["refusal"] = str(error)
    (folder / f"trainer-{rank}.json").write_text(json.dumps(results))
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(
        main, (Path(sys.argv[1]), sys.argv[2]), nprocs=2, start_method="fork"
    )
