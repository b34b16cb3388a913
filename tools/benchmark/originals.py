"""Runs one preset's original, in its own environment: `originals.py NAME FOLDER [CHECKOUT]`.

It reads the inputs that `compare_presets.py` left in FOLDER, and saves its outputs in NAME.npz.
"""

import importlib
import importlib.util
import json
import logging
import pickle
import sys
from pathlib import Path
from unittest import mock

sys.path.remove(str(Path(__file__).parent))  # Its modules would hide others of the same names.

import anndata as ad
import numpy as np
import torch


def import_alone(name, absent=(), **attributes):
    """Import a package's module without its `__init__`, and with mocks for the `absent` modules.

    The packages import LaminDB, torchtext and much else, which their collators never call.
    """
    package = importlib.util.module_from_spec(importlib.util.find_spec(name.partition(".")[0]))
    vars(package).update(attributes)
    sys.modules.setdefault(package.__name__, package)
    sys.modules.update({module: mock.MagicMock() for module in absent})
    return importlib.import_module(name)


def scdataloader(folder, adata, inputs):
    absent = ["lamindb", "django", "django.db", "django.db.utils", "upath", "scdataloader.utils"]
    collator = import_alone("scdataloader.collator", absent)
    collator.load_genes = lambda organisms: adata.var.assign(organism="human")
    cells = [{"X": row, "organism_ontology_term_id": "human"} for row in adata.X.toarray()]
    for case, options in inputs["scdataloader"].items():
        batch = collator.Collator(["human"], **options)(cells)
        yield from ((f"{case}/{key}", batch[key].numpy()) for key in ("genes", "x", "depth"))


def geneformer(folder, adata, inputs):
    from datasets import load_from_disk

    # Its tokenizer reads its three tables from pickles, whose paths are constants of the package.
    tables = {"TOKEN_DICTIONARY": "vocabulary", "GENE_MEDIAN": "medians", "ENSEMBL_MAPPING": "map"}
    paths = {f"{name}_FILE{end}": folder / name for name in tables for end in ("", "_30M")}
    for name, key in tables.items():
        (folder / name).write_bytes(pickle.dumps(inputs[key]))
    tokenizer = import_alone("geneformer.tokenizer", **paths).TranscriptomeTokenizer
    for case, options in inputs["geneformer"].items():
        options = {"model_version": f"V{options['version']}"} | (
            {} if options["mapped"] else {"gene_mapping_file": None}
        )
        tokenizer(**options).tokenize_data(folder, folder, "tokens", file_format="h5ad")
        cells = list(load_from_disk(folder / "tokens.dataset")["input_ids"])
        width = max(map(len, cells))
        yield case, np.array([np.pad(cell, (0, width - len(cell))) for cell in cells])


def scgpt(folder, adata, inputs):
    absent = ["torchtext", "torchtext.vocab"]
    collators = import_alone("scgpt.data_collator", absent, logger=logging.getLogger())
    sys.modules["torchtext.vocab"].Vocab = object
    tokenizer = importlib.import_module("scgpt.tokenizer.gene_tokenizer")
    vocabulary, length = inputs["vocabulary"], adata.n_vars + 1
    known = adata[:, adata.var_names.isin(vocabulary)]
    counts, tokens = known.X.toarray(), np.array([vocabulary[gene] for gene in known.var_names])

    batch = tokenizer.tokenize_and_pad_batch(counts, tokens, length, vocabulary, "<pad>", -2)
    yield from ((f"fine-tuning/{key}", values.numpy()) for key, values in batch.items())

    # It bins tied values at random. With its random numbers fixed, it gives the ends of the range.
    collate = collators.DataCollator(pad_token_id=0, pad_value=-2, max_length=length)
    for end, number in (("lowest", 1 - 1e-9), ("highest", 0)):
        cells = tokenizer.tokenize_batch(counts, tokens, cls_id=vocabulary["<cls>"])
        for _, values, _ in cells:
            values[0] = -2  # As its pretraining and `embed_data` do.
        torch.manual_seed(0)
        with mock.patch.object(np.random, "rand", lambda n, number=number: np.full(n, number)):
            batch = collate([{"genes": genes, "expressions": x} for genes, x, _ in cells])
        yield from ((f"{end}/{key}", values.numpy()) for key, values in batch.items())


if __name__ == "__main__":
    name, folder = sys.argv[1], Path(sys.argv[2])
    sys.path += sys.argv[3:]
    inputs = json.loads((folder / "inputs.json").read_text())
    outputs = globals()[name](folder, ad.read_h5ad(folder / "cells.h5ad"), inputs)
    np.savez(folder / name, **dict(outputs))
