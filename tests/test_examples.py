import ast
import itertools
import re
import runpy
import socket
import subprocess
import sys

import anndata as ad
import numpy as np
import pytest
import torch
from builders import ROOT
from cellxgene_ontology_guide.ontology_parser import OntologyParser
from sklearn.metrics import f1_score, recall_score

from shardify import convert

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::shardify.ShardifyWarning")]

EXAMPLES = ROOT / "examples"


@pytest.fixture
def run(monkeypatch, capsys):
    """Run an example as a script, in this process, and give what it printed."""

    def run(name, *words):
        monkeypatch.setattr(sys, "argv", [name, *map(str, words)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    threads = torch.get_num_threads()
    # On models this small, torch's threads only get in each other's way.
    torch.set_num_threads(1)
    yield run
    torch.set_num_threads(threads)


@pytest.fixture
def mouse(shared_data):
    return shared_data / "h5ad" / "mouse_cellxgene.h5ad"


def accuracies(printed):
    return [float(number) for number in re.findall(r"val accuracy ([\d.]+)", printed)]


def test_the_classifier_learns_and_a_stopped_run_ends_with_the_same_weights(
    run, shared_data, tmp_path, monkeypatch
):
    command = ["train_classifier.py", shared_data / "h5ad" / "scp1884.h5ad", "--epochs", 3]
    assert accuracies(run(*command, tmp_path / "whole"))[-1] > 0.3  # Chance is 1 in 68.

    steps, loss = itertools.count(), torch.nn.functional.cross_entropy

    def interrupted(*arguments):
        if next(steps) == 49:
            raise KeyboardInterrupt
        return loss(*arguments)

    monkeypatch.setattr(torch.nn.functional, "cross_entropy", interrupted)
    with pytest.raises(KeyboardInterrupt):
        run(*command, tmp_path / "stopped")
    assert torch.load(tmp_path / "stopped" / "checkpoint.pt")["loader"]["stints"] == [[1, 20]]
    run(*command, tmp_path / "stopped")
    whole, stopped = (
        torch.load(tmp_path / name / "checkpoint.pt") for name in ("whole", "stopped")
    )
    torch.testing.assert_close(stopped["model"], whole["model"])


def test_the_classifier_learns_under_torchrun(shared_data, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    script = [EXAMPLES / "train_classifier.py", shared_data / "h5ad" / "scp1884.h5ad", tmp_path]
    done = subprocess.run(
        [sys.executable, *launcher, f"--master-port={port}", *script, "--epochs=3"],
        capture_output=True,
        text=True,
    )
    assert not done.returncode, done.stderr
    assert accuracies(done.stdout)[-1] > 0.3
    assert torch.load(tmp_path / "checkpoint.pt")["loader"]["stints"] == [[2, 13]]


def test_stock_webdataset_mixes_the_class_tars_without_us(run, mouse, tmp_path):
    script = EXAMPLES / "stock_webdataset.py"
    imports = [n for n in ast.walk(ast.parse(script.read_text())) if "Import" in type(n).__name__]
    assert "shardify" not in " ".join(map(ast.unparse, imports))

    shards, adata = convert(mouse, tmp_path, quiet=True), ad.read_h5ad(mouse)
    batch = next(runpy.run_path(str(script))["balanced_batches"](tmp_path, 200))
    cells = adata[batch["index"]]
    assert np.array_equal(batch["x"], cells.X.toarray())
    assert [shards.classes[code] for code in batch["label"]] == list(cells.obs["cell_type"])

    lines = [line.split(maxsplit=1) for line in run(script.name, tmp_path).splitlines()]
    assert [name for _, name in lines] == shards.classes
    assert all(15 < int(count) < 130 for count, _ in lines)  # 61 each, on average


def test_the_hierarchical_classifier_annotates_a_file_with_other_genes(run, mouse, tmp_path):
    adata = ad.read_h5ad(mouse)
    adata[::2].copy().write_h5ad(tmp_path / "reference.h5ad")
    new, truth = adata[1::2, :50:-1].copy(), adata.obs["cell_type_ontology_term_id"][1::2]
    new.obs = new.obs[[]]
    new.write_h5ad(tmp_path / "new.h5ad")

    name, model = "hierarchical_classifier.py", tmp_path / "model"
    run(name, "train", tmp_path / "reference.h5ad", model)
    run(name, "predict", model, tmp_path / "new.h5ad", tmp_path / "annotated.h5ad")
    predicted, parser = ad.read_h5ad(tmp_path / "annotated.h5ad").obs, OntologyParser()
    assert list(predicted.index) == list(new.obs_names)
    right = {
        term: set(map(parser.get_term_label, parser.get_term_descendants(term, include_self=True)))
        for term in set(truth)
    }
    pairs = zip(truth, predicted["predicted_cell_type"], strict=True)
    assert np.mean([leaf in right[term] for term, leaf in pairs]) > 0.75


def test_the_comparison_has_a_line_for_each_way_of_balancing(run, mouse):
    lines = run("compare_ratios.py", mouse, "--seeds=2", "--epochs=2").splitlines()[-3:]
    table = {name: [*map(float, numbers)] for name, *numbers in map(str.split, lines)}
    assert list(table) == ["natural", "tempered", "balanced"]
    assert all(len(row) == 6 and row[0] > 0.4 for row in table.values())


def test_the_comparison_scores_as_scikit_learn_does():
    rng = np.random.default_rng(0)
    labels = np.repeat(np.arange(4), [600, 380, 12, 8])
    predicted = np.where(rng.random(1000) < 0.7, labels, rng.integers(3, size=1000))
    scores = runpy.run_path(str(EXAMPLES / "compare_ratios.py"))["scores"](labels, predicted)
    assert scores["macro-F1"] == pytest.approx(f1_score(labels, predicted, average="macro"))
    recall = recall_score(labels, predicted, labels=[2, 3], average="macro")
    assert scores["rare-class recall"] == pytest.approx(recall)


def test_the_perturbation_model_is_scored_beside_its_baselines(run, shared_data):
    screen = shared_data / "other" / "perturbench.h5ad"
    header, *_, last = run("perturbation_model.py", screen, "--seeds=1", "--epochs=2").splitlines()[
        1:
    ]
    assert header.split() == ["controls", "mean", "effect", "model", "groups"]
    controls, mean_effect, model, groups = map(float, last.split()[1:])
    assert groups > 5 and 0 < mean_effect < 2 * controls and 0 < model < 2 * controls


def test_bags_of_each_size_are_classified_above_chance(run, shared_data):
    printed = run("bag_classifier.py", shared_data / "other" / "perturbench.h5ad", "--steps=60")
    scores = [float(score) for score in re.findall(r"accuracy ([\d.]+)", printed)]
    assert len(scores) == 3 and min(scores) > 0.08  # Chance is 1 in 34.
