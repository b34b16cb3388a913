import pickle
import tracemalloc

import h5py
import numpy as np
import pytest
from other_inputs import (
    assert_same,
    blocks_of,
    loaded_samples,
    samples_of,
    sources_of,
    write_session,
)

from shardify import InputError, ShardifyWarning

LATENTS = [np.full((n, 2), n, np.float32) for n in (3, 0, 5, 4)]


def test_trials_come_in_numeric_order_and_the_path_gives_the_class(tmp_path):
    trials = write_session(tmp_path / "lab/expt/mouse/day1", trials=12)
    for given in (tmp_path, tmp_path / "lab/expt", tmp_path / "lab/*/*/*/data.hdf5"):
        (source,) = sources_of(given)
        assert_same(samples_of(source, 1, 12, memory=3000), trials[1:])
        assert source.default_label() == ("session",)
        assert source.obs().iloc[10].to_dict() == {
            "session": "lab/expt/mouse/day1",
            "lab": "lab",
            "expt": "expt",
            "animal": "mouse",
            "session_name": "day1",
            "trial": 10,
        }


def test_sessions_may_differ_in_neurons_and_in_signals(converted, tmp_path):
    write_session(tmp_path / "a/day1", neurons=3)
    write_session(tmp_path / "b/day1", neurons=5, signals=["neural"])
    shards = converted(tmp_path / "a", tmp_path / "b")
    assert shards.obs["session"].nunique() == 2
    fields = shards.schema.fields
    assert [(f.name, f.shape, f.optional) for f in fields] == [
        ("images", (None, 1, 4, 5), True),
        ("neural", (None, None), False),
    ]


def test_a_trial_may_lack_a_signal_and_other_groups_are_passed_over(tmp_path):
    trials = write_session(tmp_path)
    with h5py.File(tmp_path / "data.hdf5", "a") as file:
        del file["images/trial_1"], trials[1]["images"]
        file["regions/indxs/all"] = np.arange(3)
    (source,) = sources_of(tmp_path)
    assert_same(samples_of(source), trials)
    assert source.ignored == ["regions"]


def save_hdf5(path):
    with h5py.File(path, "w") as file:
        file.update({f"latents/trial_{k:04}": values for k, values in enumerate(LATENTS)})


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("side.npz", lambda path: np.savez(path, *LATENTS)),
        ("side.npz", lambda path: np.savez(path, **{f"trial_{k}": LATENTS[k] for k in (3, 0, 2)})),
        ("side.h5", save_hdf5),
        ("side.pkl", lambda path: path.write_bytes(pickle.dumps({"latents": LATENTS, "n": 1}))),
    ],
)
@pytest.mark.slow
def test_a_joined_signal_lands_on_its_own_trials(converted, tmp_path, name, save):
    trials = write_session(tmp_path / "s")
    save(tmp_path / "s" / name)
    for k in (0, 2, 3):
        trials[k]["latents"] = LATENTS[k]
    shards = converted(tmp_path, join="latents=side.*", allow_pickle=name.endswith("pkl"))
    assert_same(loaded_samples(shards), trials)


class Opens:
    """Creates a file when it is unpickled."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")


@pytest.mark.parametrize(("name", "cause"), [("a.pkl", "--allow-pickle"), ("a.npz", "object")])
def test_nothing_is_unpickled_unasked(converted, tmp_path, name, cause):
    write_session(tmp_path)
    (tmp_path / "a.pkl").write_bytes(pickle.dumps(Opens(tmp_path / "ran")))
    np.savez(tmp_path / "a.npz", latents=np.array([Opens(tmp_path / "ran")]))
    with pytest.raises(InputError, match=cause):
        converted(tmp_path, join=f"latents={name}")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("arrays", "join", "cause"),
    [
        ({"latents": np.ones((3, 2))}, "latents=a.npz", "3 arrays of 'latents'.* 4 trials"),
        ({"trial_9": np.ones(2)}, "latents=a.npz", "trials that its session lacks: 9"),
        ({"latent": np.ones((4, 2))}, "latents=a.npz", "Did you mean 'latent'"),
        ({}, "latents=b.npz", "no session has that file"),
        ({}, "neural=a.npz", "already has the signal"),
    ],
)
def test_a_join_that_does_not_fit_is_refused(converted, tmp_path, arrays, join, cause):
    write_session(tmp_path)
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(InputError, match=cause):
        converted(tmp_path, join=join)


def test_sessions_without_the_joined_file_get_a_warning(converted, tmp_path):
    write_session(tmp_path / "a")
    write_session(tmp_path / "b")
    np.savez(tmp_path / "a/side.npz", *LATENTS)
    with pytest.warns(ShardifyWarning, match="1 session has no file for 'latents'"):
        converted(tmp_path, join="latents=side.npz")


def test_a_damaged_trial_is_named_and_skipped_at_discovery(tmp_path):
    write_session(tmp_path / "a")
    write_session(tmp_path / "b")
    path = tmp_path / "b/data.hdf5"
    with h5py.File(path) as file:
        offset = file["neural/trial_2"].id.get_chunk_info(0).byte_offset
    data = bytearray(path.read_bytes())
    data[offset + 9] ^= 255
    path.write_bytes(data)
    with pytest.raises(InputError, match=r"Trial 2 of 'neural' in .*b.data\.hdf5"):
        samples_of(sources_of(tmp_path)[1])
    with pytest.warns(ShardifyWarning, match="Left out"):
        assert len(sources_of(tmp_path, skip_bad=True)) == 1


def test_a_truncated_session_is_named(converted, tmp_path):
    write_session(tmp_path)
    path = tmp_path / "data.hdf5"
    path.write_bytes(path.read_bytes()[:2000])
    with pytest.raises(InputError, match=r"data\.hdf5 cannot be read"):
        converted(tmp_path)


def test_samples_of_100_mb_are_held_one_at_a_time(tmp_path):
    with h5py.File(tmp_path / "data.hdf5", "w") as file:
        for trial in range(4):
            file.create_dataset(f"images/trial_{trial}", (100, 1000, 1000), np.uint8)
    (source,) = sources_of(tmp_path)
    tracemalloc.start()
    sizes = list(map(lambda block: len(block["images"]), blocks_of(source)))  # noqa: C417
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert sizes == [1] * 4
    assert peak < 110_000_000
