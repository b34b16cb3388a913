"""`decode=`, `field_transforms=` and `sample_transform=`."""

import gzip
import io
import pickle

import numpy as np
import pytest
import torch
from builders import make_adata
from loader_cases import epoch_of
from other_inputs import write_tar
from PIL import Image

from shardify import InputError, Pad, ShardifyError, convert, unit_scale, wds_loader

LENGTHS = [3, 1, 4, 2, 5, 2]


def png(shade):
    Image.new("RGB", (3, 2), (shade, 0, 255)).save(stream := io.BytesIO(), "png")
    return stream.getvalue()


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    """Classes alternate. Only the first two samples have `extra`."""
    samples = [
        {"kind": "ab"[i % 2], "video": np.full((length, 2), 51 * i, np.uint8)}
        | {"image": ("png", png(i))}
        | ({"extra": np.arange(i + 1.0)} if i < 2 else {})
        for i, length in enumerate(LENGTHS)
    ]
    return convert(samples, tmp_path_factory.mktemp("records"), label="kind", quiet=True)


def only_batch(shards, **arguments):
    (batch,) = wds_loader(shards, shuffle=False, **arguments)
    return batch


def test_a_transformed_ragged_field_is_still_padded(shards):
    batch = only_batch(shards, field_transforms={"video": unit_scale}, collate=Pad(multiple=4))
    assert batch["video"].shape == (6, 8, 2) and batch["video"].dtype == torch.float32
    assert batch["video_length"].tolist() == LENGTHS
    assert batch["video"][:, 0, 0].numpy() == pytest.approx(np.arange(6) / 5)
    assert batch["image"] == [png(i) for i in range(6)]


@pytest.mark.parametrize(("others", "firsts"), [({}, [1, 51]), ({"*": np.zeros_like}, [1, 0])])
def test_each_class_can_have_a_transform_of_its_own(shards, others, firsts):
    batch = only_batch(shards, field_transforms={"video": {"a": np.ones_like, **others}})
    assert batch["video"][:2, 0, 0].tolist() == firsts


def test_doing_nothing_to_each_sample_changes_no_batch(shards):
    """Some of these batches have no `extra` at all, and `Pad` names it."""
    arguments = {"batch_size": 2, "shuffle": False, "collate": Pad(length={"extra": 4})}
    expected = epoch_of(wds_loader(shards, **arguments))
    assert epoch_of(wds_loader(shards, sample_transform=dict, **arguments)) == expected
    assert (
        epoch_of(wds_loader(shards, sample_transform=dict, num_workers=2, **arguments)) == expected
    )


def test_images_are_decoded_and_then_transformed(shards):
    batch = only_batch(shards, decode="torchrgb8", field_transforms={"image": lambda x: x[:, 0]})
    assert batch["image"].tolist() == [[[i] * 3, [0] * 3, [255] * 3] for i in range(6)]
    assert [image.size for image in only_batch(shards, decode="pil")["image"]] == [(3, 2)] * 6
    sizes = only_batch(shards, decode=lambda extension, data: len(data))["image"]
    assert sizes.tolist() == [len(png(i)) for i in range(6)]


def test_decoders_and_transforms_can_be_sent_to_a_spawned_worker(shards):
    steps = {"decode": "torchrgb", "field_transforms": {"video": unit_scale}}
    loader = wds_loader(shards, in_memory=True, **steps)
    assert epoch_of(pickle.loads(pickle.dumps(loader.dataset))) == epoch_of(loader)


def test_a_sample_transform_adds_drops_and_relabels(shards):
    def transform(sample):
        length = len(sample["video"])
        return {
            "label": np.eye(2, dtype=np.float32)[sample["label"]],
            "index": -1,
            "long": np.bool_(length > 2),
            "name": f"row {sample['index']}",
            "half": torch.full((2,), length, dtype=torch.float16, requires_grad=True),
            "swapped": np.array([length], ">i4"),
            "uneven": np.zeros(length),
        }

    batch = only_batch(shards, sample_transform=transform)
    assert "video" not in batch and batch["index"].tolist() == list(range(6))
    assert batch["label"].tolist() == [[1, 0], [0, 1]] * 3
    assert batch["long"].tolist() == [length > 2 for length in LENGTHS]
    assert batch["name"] == [f"row {i}" for i in range(6)]
    assert batch["half"].dtype == torch.float16 and batch["half"][:, 1].tolist() == LENGTHS
    assert batch["swapped"].flatten().tolist() == [len(x) for x in batch["uneven"]] == LENGTHS


def test_cells_keep_their_collator_beside_a_transformed_field(tmp_path):
    adata = make_adata()
    adata.obsm["X_pca"] = np.arange(116.0).reshape(58, 2)
    shards = convert(adata, tmp_path, obsm="X_pca", quiet=True)
    batch = only_batch(shards, fields=["x", "X_pca"], field_transforms={"X_pca": np.sum})
    assert np.array_equal(batch["x"], adata.X.toarray())
    assert np.array_equal(batch["X_pca"], adata.obsm["X_pca"].sum(axis=1))


def test_decoding_never_unpickles(tmp_path):
    data = pickle.dumps([1, 2])
    pickles = dict.fromkeys(["pkl", "pickle", "pyd", "pth"], data) | {"pkl.gz": gzip.compress(data)}
    np.save(objects := io.BytesIO(), np.array([{}]), allow_pickle=True)
    members = pickles | {"txt": b"text", "cls": b"0", "npy.gz": gzip.compress(objects.getvalue())}
    write_tar(tmp_path / "in.tar", {f"key.{name}": content for name, content in members.items()})
    shards = convert(tmp_path / "in.tar", tmp_path / "out", label="cls", quiet=True)
    names = {field.extensions[0]: field.name for field in shards.fields}

    batch = only_batch(shards, decode=True, fields=[names[name] for name in [*pickles, "txt"]])
    assert [batch[names[name]] for name in pickles] == [[data]] * 5
    assert batch[names["txt"]] == ["text"]
    with pytest.raises(ShardifyError, match=r"row 0 cannot be decoded.*allow_pickle"):
        only_batch(shards, decode=True, fields=names["npy.gz"])


def test_an_error_in_a_transform_names_the_row(shards):
    with pytest.raises(IndexError, match="row 1 of obs"):
        only_batch(shards, field_transforms={"video": lambda video: video[1]})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"field_transforms": {"vidoe": abs}}, "Did you mean 'video'"),
        ({"field_transforms": {"video": {"A": abs}}}, "Did you mean 'a'"),
        ({"field_transforms": {"video": 3}}, "not a function"),
        ({"field_transforms": abs}, "maps fields' names to functions"),
        ({"field_transforms": {"extra": unit_scale}}, "takes uint8"),
        ({"sample_transform": 3}, "is a function"),
        ({"sample_transform": len}, "must return the sample's dict"),
        ({"decode": "torchrbg"}, "Did you mean 'torchrgb'"),
        ({"decode": "rgb", "fields": "video"}, "applies to bytes fields"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_wrong_steps_are_refused(shards, arguments, message):
    with pytest.raises(InputError, match=message):
        only_batch(shards, **arguments)
