import shutil

import pytest
from shard_sets import convert_everything


@pytest.fixture(scope="session")
def everything(tmp_path_factory):
    """A plain part and a packed one, which no test may change, and each row's fields."""
    folder = tmp_path_factory.mktemp("everything") / "out"
    return folder, convert_everything(folder)


@pytest.fixture
def copy(everything, tmp_path):
    return shutil.copytree(everything[0], tmp_path / "out")
