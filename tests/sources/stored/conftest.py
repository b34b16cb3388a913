from typing import Any, NamedTuple

import pytest
from stored_cases import HIERARCHY, STORED, quietly, write_inputs


class Atlas(NamedTuple):
    """Three inputs, and the shard set that `options` made of them."""

    inputs: list
    options: dict
    shards: Any


@pytest.fixture(scope="package")
def atlas(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    inputs = write_inputs(folder, (0, 1, 2))
    (folder / "tree.csv").write_text(HIERARCHY)
    options = STORED | {"hierarchy": {"cell_type": folder / "tree.csv"}, "encoding": "packed"}
    options |= {"val_where": "age < 30", "shard_size": "20KB"}
    return Atlas(inputs, options, quietly(inputs, folder / "atlas", **options))
