"""Time masked tokens against unmasked ones, and against masking with transformers' own collator.

python tools/bench_masking.py SHARDS [--seconds 1]

SHARDS is made from a generated atlas if it does not exist.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import torch
from atlas import write_atlas
from tokenizers import Tokenizer, models
from transformers import DataCollatorForLanguageModeling, PreTrainedTokenizerFast

from shardify import Tokens, convert, open_shards, wds_loader

SPECIAL_TOKENS = ["<pad>", "<mask>", "<cls>", "<eos>"]


def masking_by_transformers(vocabulary: list[str]):
    """Return a transform, which runs on the loader's threads and is told the special tokens."""
    words = models.WordLevel({name: token for token, name in enumerate(vocabulary)})
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words), mask_token="<mask>")
    collator = DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.15)

    def transform(batch):
        genes = batch["genes"]
        inputs, labels = collator.torch_mask_tokens(genes, genes < len(SPECIAL_TOKENS))
        return {"input_ids": inputs, "attention_mask": batch["mask"].long(), "labels": labels}

    return transform


def cells_per_second(loader, seconds: float) -> float:
    cells, start = 0, time.perf_counter()
    while time.perf_counter() - start < seconds:
        cells += sum(len(batch.get("index", batch.get("labels"))) for batch in loader)
    return cells / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("shards", type=Path)
    parser.add_argument("--seconds", type=float, default=1, help="for each of three trials")
    args = parser.parse_args()
    if not args.shards.exists():
        with tempfile.TemporaryDirectory() as folder:
            atlas = write_atlas(Path(folder, "atlas.h5ad"), 20_000, classes=20)
            convert(atlas, args.shards, encoding="packed", quiet=True)
    shards = open_shards(args.shards)
    vocabulary = [*SPECIAL_TOKENS, *shards.var.index]
    plain, masked = (Tokens.geneformer(vocabulary, length=2048, mlm=mlm) for mlm in (0, 0.15))
    torch.set_num_threads(1)  # The loader's threads already use every core.
    loaders = {
        "unmasked": wds_loader(shards, collate=plain),
        "mlm=0.15": wds_loader(shards, collate=masked),
        "transformers": wds_loader(
            shards, collate=plain, transform=masking_by_transformers(vocabulary)
        ),
    }
    for loader in loaders.values():
        next(iter(loader))  # Compile the kernels.
    if args.seconds:
        trials = [[cells_per_second(x, args.seconds) for x in loaders.values()] for _ in range(3)]
        for name, rates in zip(loaders, zip(*trials, strict=True), strict=True):
            print(f"{name:13} {statistics.median(rates):9,.0f} cells a second")


if __name__ == "__main__":
    main()
