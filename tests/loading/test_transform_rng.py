"""A transform with a required parameter `rng` gets a generator that follows the draw."""

from functools import partial

import numpy as np
import pytest
import torch

from shardify import convert, wds_loader


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    """One class has a single sample, so balanced ratios repeat it."""
    samples = [{"kind": "ab"[i == 0], "u": np.zeros(2), "v": np.zeros(2)} for i in range(12)]
    return convert(samples, tmp_path_factory.mktemp("rng"), label="kind", quiet=True)


def noise(array, rng):
    return array + rng.random(2)


def of_sample(sample, rng, /):
    return sample | {"w": rng.random(2)}


class OfBatch(torch.nn.Module):
    def forward(self, batch, *, rng):
        return batch | {"z": torch.from_numpy(rng.random((len(batch["u"]), 2)))}


def noisy(shards, **options):
    return wds_loader(
        shards,
        batch_size=4,
        ratios="balanced",
        field_transforms={"u": noise, "v": {"*": noise}},
        sample_transform=of_sample,
        transform=OfBatch(),
        **options,
    )


def numbers(batches):
    return [torch.cat([batch[key] for key in "uvwz"]).ravel().tolist() for batch in batches]


def test_no_two_draws_transforms_epochs_ranks_or_seeds_share_numbers(shards):
    loaders = [noisy(shards, seed=seed, rank=r, world_size=2) for seed in (0, 1) for r in (0, 1)]
    drawn = [n for loader in loaders for _ in range(2) for batch in numbers(loader) for n in batch]
    assert len(set(drawn)) == len(drawn) >= 4 * 12 * 8


@pytest.mark.parametrize(
    "options", [{"threads": 3}, pytest.param({"num_workers": 2}, marks=pytest.mark.slow)]
)
def test_a_resumed_run_draws_the_same_numbers(shards, options):
    whole, resumed = noisy(shards, threads=1), noisy(shards, **options)
    batches = iter(whole)
    next(batches)
    resumed.load_state_dict(whole.state_dict())
    assert numbers(resumed) + numbers(resumed) == numbers(batches) + numbers(whole)


@pytest.mark.parametrize(
    "transform",
    [
        lambda batch, rng="mine": rng,
        partial(lambda batch, rng: rng, rng="mine"),
        lambda batch, **others: others or "mine",
        lambda rng: "mine" if "index" in rng else None,
    ],
)
def test_other_transforms_are_called_as_they_were(shards, transform):
    assert list(wds_loader(shards, transform=transform)) == ["mine"]
