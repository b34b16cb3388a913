import os

import pytest

from shardify._core.cores import usable_cores


@pytest.fixture(autouse=True)
def cgroups_in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.setattr("shardify._core.cgroups.ROOT", tmp_path)
    monkeypatch.setattr("shardify._core.cgroups.MEMBERSHIP", tmp_path / "membership")


VERSION_1 = {"cpu/job/cpu.cfs_quota_us": "300000\n", "cpu/job/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("files", "own", "sharers", "cores"),
    [
        ({}, 16, 1, 16),
        ({}, 16, 4, 4),
        ({}, 16, 64, 1),
        ({}, 4, 4, 4),
        ({"cpu.max": "max 100000\n"}, 16, 1, 16),
        ({"cpu.max": "20000 100000\n"}, 16, 1, 1),
        ({"job/cpu.max": "600000 100000\n", "job/step/cpu.max": "800000 100000\n"}, 16, 2, 3),
        (VERSION_1, 16, 1, 3),
        (VERSION_1 | {"cpu/job/cpu.cfs_quota_us": "-1\n"}, 16, 1, 16),
    ],
)
def test_cores_follow_the_affinity_the_tightest_quota_and_the_sharers(
    tmp_path, monkeypatch, files, own, sharers, cores
):
    for name, text in {**files, "membership": "0::/job/step\n"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(16 if pid else own), False)
    assert usable_cores(sharers) == cores


def test_without_affinity_or_cgroups_every_core_counts(monkeypatch):
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    assert usable_cores(1) == os.cpu_count()
