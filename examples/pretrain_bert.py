"""Pretrain a small BERT on masked gene tokens, then fine-tune it with balanced classes.

python examples/pretrain_bert.py cells.h5ad run/ --label cell_type

It needs `shardify[transformers]`. If it is stopped, the same command resumes it. For several
processes, put `torchrun --nproc-per-node N` in place of `python`.
"""

import argparse
from pathlib import Path

import numpy as np
from transformers import (
    BertConfig,
    BertForMaskedLM,
    BertForSequenceClassification,
    TrainingArguments,
    set_seed,
)
from transformers.trainer_utils import get_last_checkpoint

from shardify import Tokens, convert, open_shards, wds_loader
from shardify.transformers import ShardTrainer

SPECIAL_TOKENS = ["<pad>", "<mask>", "<cls>"]


def arguments(folder: Path, options: argparse.Namespace) -> TrainingArguments:
    return TrainingArguments(
        str(folder),
        num_train_epochs=options.epochs,
        learning_rate=3e-3,
        warmup_steps=0.1,
        save_steps=100,
        save_total_limit=2,
        use_cpu=options.cpu,
        report_to=[],
    )


def fit(model, args, shards, tokens: Tokens, ratios: str, score=None) -> ShardTrainer:
    trainer = ShardTrainer(
        model,
        args,
        train_dataset=wds_loader(shards, batch_size=32, ratios=ratios, collate=tokens),
        eval_dataset=wds_loader(shards, split="val", batch_size=32, shuffle=False, collate=tokens),
        compute_metrics=score,
    )
    trainer.train(resume_from_checkpoint=get_last_checkpoint(args.output_dir))
    return trainer


def balanced_accuracy(found) -> dict[str, float]:
    labels, right = found.label_ids, found.predictions.argmax(1) == found.label_ids
    recalls = [right[labels == code].mean() for code in np.unique(labels[labels >= 0])]
    return {"balanced_accuracy": np.mean(recalls)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("h5ad", type=Path, help="cells with raw counts")
    parser.add_argument("run", type=Path, help="a folder for the shards and the checkpoints")
    parser.add_argument("--label", default="cell_type", help="the obs column to predict")
    parser.add_argument("--tokens", type=int, default=64, help="the length of a sequence")
    parser.add_argument("--epochs", type=int, default=10, help="for each of the two stages")
    parser.add_argument("--cpu", action="store_true", help="needed for several CPU processes")
    options = parser.parse_args()

    args = arguments(options.run / "pretraining", options)
    with args.main_process_first(local=False):
        if not (options.run / "shards" / "manifest.json").exists():
            convert(options.h5ad, options.run / "shards", label=options.label, val=0.2)
    shards = open_shards(options.run / "shards")
    vocabulary = [*SPECIAL_TOKENS, *shards.var.index]

    set_seed(0)
    config = BertConfig(
        vocab_size=len(vocabulary),
        max_position_embeddings=options.tokens,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    masked = Tokens.geneformer(vocabulary, length=options.tokens, mlm=0.15)
    trainer = fit(BertForMaskedLM(config), args, shards, masked, "natural")
    loss = trainer.evaluate()["eval_loss"]
    with args.main_process_first(local=False):
        trainer.save_model(str(options.run / "pretrained"))

    classifier = BertForSequenceClassification.from_pretrained(
        options.run / "pretrained", num_labels=len(shards.classes)
    )
    args = arguments(options.run / "fine-tuning", options)
    plain = Tokens.geneformer(vocabulary, length=options.tokens)
    trainer = fit(classifier, args, shards, plain, "balanced", balanced_accuracy)
    accuracy = trainer.evaluate()["eval_balanced_accuracy"]
    if trainer.is_world_process_zero():
        print(f"masked val loss {loss:.2f}, where guessing gives {np.log(len(vocabulary)):.2f}")
        print(f"balanced val accuracy {accuracy:.3f}, over {len(shards.classes)} classes")


if __name__ == "__main__":
    main()
