import itertools
import shutil

import pytest

import shardify


@pytest.fixture
def convert(tmp_path):
    """Convert the inputs into a new folder. With `append_to`, it starts as a copy of that set."""
    numbers = itertools.count()

    def convert(*inputs, append_to=None, **options):
        out = tmp_path / f"out{next(numbers)}"
        if append_to is not None:
            shutil.copytree(append_to.path, out)
            options["append"] = True
        return shardify.convert(list(inputs), out, quiet=True, jobs=1, **options)

    return convert


@pytest.fixture
def saved(tmp_path):
    """Save text as a table, and return its path."""

    def save(text, encoding="utf-8"):
        path = tmp_path / "table.csv"
        path.write_bytes(text.encode(encoding))
        return path

    return save
