"""`measured="panel"` and `loader.panels`, against the genes that each input has."""

import numpy as np
import pytest
import torch
from builders import make_adata
from mix_cases import converted

from shardify import Dense, InputError, Sets, Sparse, open_shards, wds_loader

BY_PANEL = Sparse(measured="panel")


@pytest.fixture(scope="module", params=["one set", "a mix"])
def shards(request, sets, together):
    return together if request.param == "one set" else open_shards(sets)


@pytest.fixture(scope="module")
def genes(together):
    return together.var.index[[40, 3, 35, 10, 0]].tolist()


def assert_masks(batch, loader, shards, inputs):
    """Each cell's panel holds the genes of its input, and that of a blank holds none."""
    assert "measured" not in batch
    assert batch["panel"].dtype == torch.int64
    assert batch["panel"].shape == batch["index"].shape
    masks = loader.panels[batch["panel"].flatten()].numpy()
    for row, mask in zip(batch["index"].flatten().tolist(), masks, strict=True):
        own = [adata for adata in inputs if row >= 0 and shards.obs.index[row] in adata.obs_names]
        assert np.array_equal(mask, loader.var.index.isin(own[0].var_names if own else []))


@pytest.mark.parametrize(
    ("collator", "some_genes", "device"),
    [(Dense, False, None), (Dense, True, "cpu"), (Sparse, False, None), (Sparse, True, None)],
)
@pytest.mark.device
def test_panels_give_each_cells_genes(shards, inputs, genes, collator, some_genes, device):
    options = {"collate": collator(measured="panel"), "genes": genes if some_genes else None}
    loader = wds_loader(shards, batch_size=16, split="all", device=device, **options)
    assert loader.panels.dtype == torch.bool
    for batch in [*loader, shards.take([95, 0, 50, 0], **options)]:
        assert_masks(batch, loader, shards, inputs)


def test_a_batch_sampler_has_panels(shards, inputs, genes):
    loader = wds_loader(shards, batch_sampler=[[95, 0], [50]], collate=BY_PANEL, genes=genes)
    for batch in loader:
        assert_masks(batch, loader, shards, inputs)


@pytest.mark.parametrize("short", ["repeat", "pad"])
def test_sets_and_their_controls_have_panels(shards, inputs, short):
    sets = Sets(7, controls=np.arange(len(shards)) % 4 == 0, short=short)
    loader = wds_loader(shards, sets=sets, batch_size=2, collate=BY_PANEL)
    batches = list(loader)
    assert any((batch["panel"] == -1).any() for batch in batches) == (short == "pad")
    for batch in batches:
        assert_masks(batch, loader, shards, inputs)
        assert_masks(batch["control"], loader, shards, inputs)


def test_unconverted_cells_have_panels(inputs, together):
    loader = wds_loader(inputs[0], like=together, collate=BY_PANEL)
    masks = loader.panels[next(iter(loader))["panel"]].numpy()
    assert (masks == together.var.index.isin(inputs[0].var_names)).all()


def test_changing_the_panels_does_not_change_the_masks(together):
    loader = wds_loader(together, collate=Dense(measured=True))
    loader.panels.fill_(False)
    assert next(iter(loader))["measured"].any()


def test_a_field_named_panel_is_refused(tmp_path):
    adata = make_adata((4, 4))
    adata.obsm["panel"] = np.ones((8, 2), np.float32)
    shards = converted(adata, tmp_path / "out", obsm="panel")
    with pytest.raises(InputError, match="puts 'panel' in each batch"):
        wds_loader(shards, fields=["x", "panel"], collate=BY_PANEL)


def test_samples_that_are_not_cells_have_no_panels(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.ones((4, 3), np.float32))
    with pytest.raises(InputError, match="not cells"):
        _ = wds_loader(converted(tmp_path / "a.npz", tmp_path / "out")).panels
