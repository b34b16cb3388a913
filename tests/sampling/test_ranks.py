import logging

import pytest

from shardify import InputError
from shardify._sampling.ranks import find_rank


@pytest.fixture(autouse=True)
def no_job(monkeypatch):
    monkeypatch.delenv("RANK", raising=False)
    monkeypatch.delenv("WORLD_SIZE", raising=False)


@pytest.fixture
def job(monkeypatch):
    monkeypatch.setenv("RANK", "2")
    monkeypatch.setenv("WORLD_SIZE", "4")


def test_slurm_tasks_are_not_ranks(monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "8")
    monkeypatch.setenv("SLURM_PROCID", "3")
    assert find_rank() == (0, 1)


def test_the_environment_is_used_and_logged(job, caplog):
    with caplog.at_level(logging.INFO, "shardify"):
        assert find_rank() == find_rank(world_size=4) == (2, 4)
    assert "rank 2 of 4, from RANK and WORLD_SIZE" in caplog.text


def test_given_values_come_first(job):
    assert find_rank(1, 2) == (1, 2)
    assert find_rank(world_size=1) == (0, 1)


def test_an_initialised_process_group_comes_before_the_environment(job):
    import torch.distributed as distributed

    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        assert find_rank() == (0, 1)
    finally:
        distributed.destroy_process_group()


@pytest.mark.parametrize("pair", [(2, 2), (-1, 2), (0, 0), ("0", "2"), (1, None), (None, 2)])
def test_impossible_or_partial_values_are_refused(job, pair):
    with pytest.raises(InputError, match="world_size"):
        find_rank(*pair)


def test_a_world_size_without_a_rank_in_the_environment_is_refused(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "4")
    with pytest.raises(InputError, match="RANK='' and WORLD_SIZE='4'"):
        find_rank()
